"""Random models, put together from conjugate parts whose evidence and posterior are known."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from tests.evidence.common import as_draws, assert_right, evidence

N, T = pm.Normal, pm.distributions.transforms
SIZE = (4, 500)


def counts(name, rng):
    a, b, y = rng.uniform(1, 5), rng.uniform(0.2, 3), rng.poisson(4, 2)
    pm.Poisson(f"{name}_y", pm.Gamma(name, a, b, shape=2), observed=y)
    draws = rng.gamma(a + y, 1 / (b + 1), (*SIZE, 2))
    return stats.nbinom.logpmf(y, a, b / (b + 1)).sum(), {name: draws}


def shares(name, rng):
    a = rng.uniform(0.7, 4, rng.integers(2, 5))
    y = rng.poisson(3, len(a)) + 1
    pm.Multinomial(f"{name}_y", y.sum(), pm.Dirichlet(name, a), observed=y)
    return stats.dirichlet_multinomial.logpmf(y, a, y.sum()), {name: rng.dirichlet(a + y, SIZE)}


def linear(name, variable, covariance, rng):
    """Unit noise about a normal vector, whose covariance may be singular."""
    y, total = rng.normal(size=len(covariance)), covariance + np.eye(len(covariance))
    N(f"{name}_y", variable, observed=y)
    gain = covariance @ np.linalg.inv(total)
    prior, noise = (
        rng.multivariate_normal(0 * y, c, SIZE) for c in (covariance, total - covariance)
    )
    return stats.multivariate_normal.logpdf(y, cov=total), {
        name: prior + (y - prior - noise) @ gain
    }


def zero_sum(name, rng):
    k, sigma = int(rng.integers(2, 5)), rng.uniform(0.3, 3)
    value, draws = linear(
        name, pm.ZeroSumNormal(name, sigma, shape=k), sigma**2 * (np.eye(k) - 1 / k), rng
    )
    return value, {name: draws[name] - draws[name].mean(axis=2, keepdims=True)}


def spatial(name, rng):
    near, alpha, tau = np.eye(3, k=1) + np.eye(3, k=-1), rng.uniform(0, 0.9), rng.uniform(0.5, 3)
    covariance = np.linalg.inv(tau * (np.diag(near.sum(axis=0)) - alpha * near))
    return linear(name, pm.CAR(name, np.zeros(3), near, alpha, tau), covariance, rng)


def restricted(name, rng):
    """A normal that a transform cuts down, with one observation missing."""
    mean, y, (low, high) = rng.normal(), rng.normal(), rng.uniform([-2, 0.5], [0, 2])
    x = N(name, mean, transform=T.Interval(low, high), initval=(low + high) / 2)
    N(f"{name}_y", x, observed=np.array([y, np.nan]))
    after, before = stats.norm((mean + y) / 2, 0.5**0.5), stats.norm(mean)
    kept = np.diff(after.cdf([low, high]))[0] / np.diff(before.cdf([low, high]))[0]
    draws = after.ppf(rng.uniform(*after.cdf([low, high]), SIZE))
    missing = {f"{name}_y_unobserved": rng.normal(draws)[..., None]}
    return stats.norm.logpdf(y, mean, 2**0.5) + np.log(kept), {name: draws} | missing


def ordered(name, rng):
    means, y = rng.choice([0.0, 1.0]) * np.array([-0.5, 0.5]), rng.normal([-0.5, 0.5], 0.7)
    N(f"{name}_y", N(name, means, transform=T.ordered, initval=[-1, 1.0]), observed=y)
    draws = rng.normal((means + y) / 2, 0.5**0.5, (100 * SIZE[1], 2))
    draws = draws[draws[:, 0] < draws[:, 1]][: np.prod(SIZE)].reshape(*SIZE, 2)
    after, before = special.log_ndtr([np.diff(means + y)[0] / 2, np.diff(means)[0] / 2**0.5])
    return stats.norm.logpdf(y, means, 2**0.5).sum() + after - before, {name: draws}


def penalised(name, rng):
    """A prior Potential that doubles the precision."""
    pm.Potential(f"{name}_penalty", -0.5 * ((x := N(name, shape=2)) ** 2).sum())
    return linear(name, x, np.eye(2) / 2, rng)


def thinned(name, rng):
    """A latent count, of which each is seen with probability 1/2."""
    a, y = rng.uniform(1, 4), rng.poisson(2)
    pm.Binomial(f"{name}_y", pm.Poisson(f"{name}_n", pm.Gamma(name, a, 1)), 0.5, observed=y)
    return stats.nbinom.logpmf(y, a, 2 / 3), {name: rng.gamma(a + y, 1 / 1.5, SIZE)}


def correlations(name, rng):
    """They touch no data, and so must leave the evidence as it is."""
    eta = float(rng.choice([1, 2, 4]))
    pm.LKJCholeskyCov(name, n=2, eta=eta, sd_dist=pm.Gamma.dist(3, 1, shape=2), compute_corr=False)
    r, (first, second) = 2 * rng.beta(eta, eta, SIZE) - 1, rng.gamma(3, size=(2, *SIZE))
    return 0.0, {name: np.dstack([first, second * r, second * np.sqrt(1 - r**2)])}


PARTS = [counts, shares, zero_sum, spatial, restricted, ordered, penalised, thinned, correlations]


def evidence_of_parts(parts, seed):
    """Our estimate, and the exact value."""
    rng = np.random.default_rng(seed)
    with pm.Model() as model:
        values, draws = zip(*(part(f"x{i}", rng) for i, part in enumerate(parts)), strict=True)
    posterior = as_draws(**{name: x for each in draws for name, x in each.items()})
    potentials = {potential.name: "prior" for potential in model.potentials}
    return evidence(model, posterior, potentials), sum(values)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("examples", [2, pytest.param(60, marks=pytest.mark.slow)])
def test_the_evidence_of_independent_parts_is_their_product(examples):
    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.sampled_from(PARTS), min_size=2, max_size=4), st.integers(0, 2**16))
    def check(parts, seed):
        assert_right(*evidence_of_parts(parts, seed))

    check()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_a_few_values_that_are_far_from_normal_get_no_laplace_layer():
    """With one, chains were flung to rates at which the sum over a count took minutes."""
    found, exact = evidence_of_parts([ordered, thinned, restricted], 11445)
    assert_right(found, exact)
    assert found.overlap > 0.6
