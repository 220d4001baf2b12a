import numpy as np
import pytest
from scipy import stats

from pmdecide.stats.coupling import CoupledGenerator

COUNT = 20_000


def generator():
    return CoupledGenerator(np.random.PCG64(0))


@pytest.mark.parametrize(
    ("method", "arguments", "exact"),
    [
        *(("poisson", (mean,), stats.poisson(mean)) for mean in (0.01, 3, 700, 1e6)),
        *(("binomial", pair, stats.binom(*pair)) for pair in [(1, 0.3), (7, 0.99), (5000, 0.002)]),
    ],
)
def test_counts_are_exact_quantiles(method, arguments, exact):
    found = getattr(generator(), method)(*arguments, size=2000)
    np.testing.assert_array_equal(found, exact.ppf(generator().random(2000)))


@pytest.mark.parametrize(
    ("method", "arguments", "exact"),
    [
        ("gamma", (0.2, 3), stats.gamma(0.2, scale=3)),
        ("gamma", (40, 1), stats.gamma(40)),
        ("beta", (0.5, 4), stats.beta(0.5, 4)),
        ("standard_t", (3,), stats.t(3)),
        ("negative_binomial", (2.5, 0.1), stats.nbinom(2.5, 0.1)),
        ("geometric", (0.2,), stats.geom(0.2)),
    ],
)
def test_draws_have_the_right_distribution_and_move_with_their_parameters(method, arguments, exact):
    found = getattr(generator(), method)(*arguments, size=COUNT)
    points = exact.ppf([0.01, 0.2, 0.5, 0.8, 0.99])
    shares = (found[:, None] <= points).mean(axis=0)
    np.testing.assert_allclose(shares, exact.cdf(points), atol=4 * 0.5 / np.sqrt(COUNT))
    nearby = getattr(generator(), method)(arguments[0] * 1.02, *arguments[1:], size=COUNT)
    assert stats.spearmanr(found, nearby).statistic > 0.98


def test_multinomial_counts_and_certain_outcomes():
    counts = generator().multinomial(10, [0.2, 0.0, 0.8], size=COUNT)
    np.testing.assert_allclose(counts.mean(axis=0), [2, 0, 8], atol=0.04)
    assert generator().binomial([0, 5, 5], [0.5, 0, 1]).tolist() == [0, 0, 5]
    assert generator().poisson(0.0) == 0
