"""Minimax over all rules."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import integrate, stats

import pmdecide as dec
from tests.models.conjugate_families import (
    binomial,
    binomial_minimax_risk,
    normal,
    normal_sample,
    poisson,
)
from tests.rules.common import assert_risk, data

P = np.linspace(0, 1, 101)
SQUARED_P, SQUARED = dec.losses.squared("p"), dec.losses.squared("theta")
SIZES = [
    n if n in (1, 2, 10, 37, 100) else pytest.param(n, marks=pytest.mark.slow)
    for n in range(1, 101)
]


@pytest.mark.parametrize("n", SIZES)
def test_the_binomial_minimax_risk(n):
    result = dec.minimax(SQUARED_P, dec.Continuous(0, 1), at={"p": P}, model=binomial(n))
    truth = binomial_minimax_risk(n)
    assert truth * 0.999 < result.lower_bound <= result.value < truth * 1.001
    assert result.lower_bound <= truth * (1 + 1e-6)


@pytest.mark.parametrize("loss", [SQUARED_P, lambda d, a: (d["p"] - a) ** 2])
def test_the_binomial_rule_and_its_prior(loss):
    result = dec.minimax(loss, dec.Continuous(0, 1), at={"p": P}, model=binomial())
    assert result.value == pytest.approx(0.014430, abs=1e-6)
    x, half = np.arange(11), np.sqrt(10) / 2
    np.testing.assert_allclose(result.rule(data(x=x)), (x + half) / (10 + 2 * half), atol=1e-3)
    # The data see only a prior's first n + 1 moments, and those are the Beta's.
    moments = [float((result.prior * P**k).sum()) for k in range(12)]
    np.testing.assert_allclose(moments, [stats.beta(half, half).moment(k) for k in range(12)], 1e-3)


def test_the_certificate_holds_when_checked_from_outside():
    loss = dec.losses.absolute("p")
    p, x = P[::4], np.arange(6)
    result = dec.minimax(loss, dec.Continuous(0, 1), at={"p": p}, model=binomial(5))
    risks = dec.risk(result.rule, loss, at={"p": p}, model=binomial(5)).value
    assert float(risks.max()) == pytest.approx(result.upper_bound)
    joint = result.prior.values[:, None] * stats.binom.pmf(x, 5, p[:, None])
    bayes_risk = (abs(p[:, None] - p) @ joint).min(axis=0).sum()
    assert bayes_risk == pytest.approx(result.lower_bound)
    assert result.upper_bound - result.lower_bound < 1e-3 * result.value


def test_the_worst_risk_is_over_the_whole_grid_and_not_only_the_priors_support():
    """Beyond about 1.057, the Bayes rule for the two end points does worst at zero."""
    theta = np.linspace(-1.5, 1.5, 31)
    ends = dec.minimax(SQUARED, at={"theta": theta[[0, -1]]}, model=normal())
    whole = dec.minimax(SQUARED, at={"theta": theta}, model=normal())
    at_zero = dec.risk(ends.rule, SQUARED, at={"theta": 0.0}, model=normal(), random_seed=1)
    assert ends.value < whole.lower_bound <= whole.value < at_zero.value.item() - 0.1
    assert whole.prior.sel(theta=0, method="nearest") > 0.1


@pytest.mark.parametrize(
    ("loss", "actions"),
    [(SQUARED, None), (lambda d, a: (d["theta"] - a) ** 2, dec.Continuous(-1, 1))],
)
def test_a_normal_mean_within_one_of_zero(loss, actions):
    result = dec.minimax(loss, actions, at={"theta": np.linspace(-1, 1, 21)}, model=normal())
    np.testing.assert_allclose(result.prior[[0, -1]], 0.5, atol=1e-4)
    x = np.linspace(-6, 6, 97)
    np.testing.assert_allclose(result.rule(data(x=x)), np.tanh(x), atol=2e-4)
    truth = integrate.quad(lambda x: (np.tanh(x) - 1) ** 2 * stats.norm.pdf(x - 1), -12, 12)[0]
    assert result.lower_bound == pytest.approx(truth, rel=1e-5)
    assert result.upper_bound == pytest.approx(truth, rel=1e-4)


def test_a_minimax_test_randomises():
    loss = dec.losses.hypothesis(lambda d: d["p"] < 0.5)
    result = dec.minimax(loss, at={"p": [0.25, 0.75]}, model=binomial(2))
    assert result.value == pytest.approx(1 / 16 + 3 / 16)
    rejected = result.rule(data(x=np.tile([0, 1, 2], 4000)), rng=0) == "reject"
    np.testing.assert_allclose(rejected.values.reshape(-1, 3).mean(0), [0, 0.5, 1], atol=0.032)


def test_a_minimax_test_of_a_normal_mean_with_unequal_costs():
    loss = dec.losses.hypothesis(lambda d: d["theta"] <= 0, false_rejection=3)
    result = dec.minimax(loss, at={"theta": [-1, 0, 2, 3]}, model=normal())
    cut = np.linspace(0, 3, 300_001)
    truth = np.maximum(3 * stats.norm.sf(cut), stats.norm.cdf(cut - 2)).min()
    assert result.lower_bound == pytest.approx(truth, rel=1e-3)
    assert result.upper_bound == pytest.approx(truth, rel=1e-3)


def test_minimax_regret_of_a_treatment_choice():
    """Against a known rate of 1/2, follow the majority: the regret is (p - 1/2) P(it misleads)."""

    def loss(d, action):
        return -d["p"] if action == "new" else -0.5

    result = dec.minimax(loss, ["old", "new"], at={"p": P}, regret=True, model=binomial(5))
    assert result.value == pytest.approx(((P - 0.5) * stats.binom.cdf(2, 5, P)).max(), rel=1e-4)
    assert list(result.rule(data(x=np.arange(6)), rng=0).values) == ["old"] * 3 + ["new"] * 3
    assert result.upper_bound - result.lower_bound < 1e-4 * result.value


def test_a_weighted_loss_makes_the_proportion_minimax():
    loss = dec.losses.squared("p", weight=lambda d: 1 / (d["p"] * (1 - d["p"])))
    grid = stats.beta.ppf(np.linspace(0, 1, 202)[1:-1], 0.4, 0.4)
    result = dec.minimax(loss, at={"p": grid}, model=binomial(4))
    assert 0.249 < result.lower_bound <= result.value <= 0.25


def test_a_vector_of_multinomial_probabilities():
    with pm.Model(coords={"face": list("abc")}) as model:
        pm.Multinomial("x", 4, pm.Dirichlet("p", [1, 1, 1], dims="face"), observed=[4, 0, 0])
    simplex = [(i, j, 18 - i - j) for i in range(19) for j in range(19 - i)]
    grid = xr.DataArray(np.array(simplex) / 18, dims=("point", "face"))
    result = dec.minimax(SQUARED_P, at={"p": grid}, model=model)
    assert result.value == pytest.approx((2 / 3) / (1 + np.sqrt(4)) ** 2, rel=1e-3)


def test_whole_number_actions_for_an_unbounded_count():
    def loss(d, stock):
        return abs(d["rate"] - stock)

    options = {"at": {"rate": np.linspace(1, 6, 11)}, "model": poisson()}
    result = dec.minimax(loss, dec.Integer(0, 8), **options)
    assert result.upper_bound - result.lower_bound < 1e-3 * result.value
    simulated = dec.risk(result.rule, loss, method="simulate", random_seed=2, **options)
    assert_risk(simulated, result.risk.values, cap=0.02)


def test_what_it_cannot_solve_is_refused():
    with pytest.raises(dec.ModelError, match="sufficient statistic"):
        dec.minimax(SQUARED, at={"theta": [0, 1]}, model=normal_sample())
    with pytest.raises(dec.InputError, match=r"must give values of \['p'\]"):
        dec.minimax(SQUARED_P, at={}, model=binomial())
    with pytest.raises(dec.InputError, match="Give actions"):
        dec.minimax(lambda d, a: d["p"] - a, at={"p": P}, model=binomial())
