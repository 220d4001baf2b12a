"""Discrete variables are summed out exactly."""

from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import gammaln, logsumexp, softmax

import pmdecide as dec
from pmdecide.model.audit.audited import audit
from pmdecide.model.density import Density
from pmdecide.model.discrete.states import StateSum
from tests.evidence.common import as_draws, assert_right, build, evidence

N = pm.Normal
Y = np.array([-1.2, 0.3, 2.2, 1.9, -0.4])
COUNTS = np.array([4, 5, 3, 6, 1, 0, 1, 2])

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def labels():
    label = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=5)
    N("y", N("mu", [-1, 0, 1], shape=3)[label], observed=Y)


def markov_chain():
    z = pm.Bernoulli("z", 0.5, shape=5)
    pm.Potential(
        "p", pt.log(pt.switch(pt.eq(z[1:], z[:-1]), stay := pm.Beta("s", 2, 2), 1 - stay)).sum()
    )
    N("y", N("mu") * z, observed=Y)


def two_switch_points():
    first = pm.DiscreteUniform("z", 1, 4)
    second = pm.DiscreteUniform("z2", first, 6)
    rate = pm.Gamma("rate", 2, 1, shape=3)
    pm.Poisson("y", rate[(np.arange(8) >= first) * 1 + (np.arange(8) >= second)], observed=COUNTS)


def occupancy():
    present = pm.Bernoulli("z", pm.Beta("psi", 2, 2), shape=4)
    pm.Binomial("y", 3, present * pm.Beta("detect", 2, 2), observed=[0, 2, 0, 1])


def indicators():
    design = np.random.default_rng(0).normal(size=(5, 3))
    chosen = pm.Bernoulli("z", 0.5, shape=3)
    N("y", design @ (chosen * N("beta", shape=3)), 1 + pm.Binomial("z2", 2, 0.3), observed=Y)


def uneven_ranges():
    z = pm.DiscreteUniform("z", [-2, 0, 1], [0, 0, 4])
    N("y", z * N("slope"), observed=Y[:3])


RANGES = {
    labels: [range(3)] * 5,
    markov_chain: [range(2)] * 5,
    two_switch_points: [range(8)] * 2,
    occupancy: [range(2)] * 4,
    indicators: [range(3)] * 4,
    uneven_ranges: [range(-3, 6)] * 3,
}


@pytest.mark.parametrize("builder", RANGES)
def test_sum_gradient_and_draws_agree_with_enumeration(builder):
    model = build(builder)
    audited = audit(model, potentials={p.name: "likelihood" for p in model.potentials})
    rng, space = np.random.default_rng(0), audited.space
    points = audited.start + rng.normal(size=(3, audited.layout.size))
    states = np.array(list(product(*RANGES[builder])))
    discrete = np.isin(space.layout.blocks, [list(space.inputs).index(n) for n in audited.discrete])
    every = np.repeat(audited.in_space(points), len(states), axis=0)
    every[:, discrete] = np.tile(states, (3, 1))
    joint = np.nan_to_num(Density(space).log_density(every), nan=-np.inf).reshape(3, -1)

    value, gradient = audited.target.value_and_gradient(points)
    np.testing.assert_allclose(value, logsumexp(joint, axis=1), rtol=1e-9)
    np.testing.assert_allclose(audited.target.elements(points).sum(axis=1), value, rtol=1e-9)
    step = 1e-6 * rng.normal(size=audited.layout.size)
    change = audited.target.log_density(points + step) - audited.target.log_density(points - step)
    np.testing.assert_allclose(gradient @ step, change / 2, rtol=1e-5)

    drawn = audited.in_space(np.repeat(points[:1], 4000, axis=0), rng)[:, discrete]
    moments = (states.T * np.exp(joint[0] - value[0])) @ states
    np.testing.assert_allclose(drawn.T @ drawn / 4000, moments, rtol=0.06, atol=0.06)


def test_a_switch_point():
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2, [1, 2])
        pm.Poisson("y", rate[(np.arange(8) >= pm.DiscreteUniform("z", 0, 8)) * 1], observed=COUNTS)

    def part(y, b):
        return 2 * np.log(b) + gammaln(2 + y.sum()) - (2 + y.sum()) * np.log(b + len(y))

    each = [part(COUNTS[:z], 1) + part(COUNTS[z:], 2) for z in range(9)]
    result = evidence(model)
    assert_right(result, logsumexp(each) - np.log(9) - gammaln(COUNTS + 1).sum())
    assert "'z' is summed out" in repr(result)


def test_many_labels_cost_no_more_states_than_one():
    y = np.random.default_rng(0).normal(size=700)
    model = build(lambda: N("y", N("mu") * pm.Bernoulli("z", 0.3, shape=700), observed=y))
    direct = np.log(0.7 * stats.norm.pdf(y) + 0.3 * stats.norm.pdf(y, 1.5)).sum()
    value = audit(model, max_discrete_terms=2 * 1400).target.log_density(np.array([[1.5]]))
    assert value[0] == pytest.approx(direct + stats.norm.logpdf(1.5))


def test_imputed_counts_drop_out():
    data = np.ma.masked_less([3, -1, 5, -1], 0)
    model = build(lambda: pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=data))
    draws = as_draws(rate=np.random.default_rng(0).gamma(10, 1 / 3, (4, 500)))
    assert_right(evidence(model, draws), gammaln(10) - 10 * np.log(3) - gammaln([4, 6]).sum())
    imputed = audit(model).constrain(np.full((4000, 1), np.log(7)), np.random.default_rng(0))
    assert imputed["y_unobserved"].mean(axis=0) == pytest.approx([7, 7], abs=0.17)


def test_counts_that_must_add_up():
    data = np.ma.masked_less([2, -1, -1], 0)
    model = build(lambda: pm.Multinomial("y", 15, pm.Dirichlet("p", np.ones(3)), observed=data))
    audited = audit(model)
    prior = audited.own_prior(["p"]).log_density(audited.start)
    likelihood = audited.target.log_density(audited.start) - prior
    assert likelihood == pytest.approx(stats.binom.logpmf(2, 15, 1 / 3))


@pytest.mark.parametrize("scale", [1, 40])
def test_an_unbounded_count_is_summed_as_far_as_it_reaches(scale):
    caught = scale * np.array([3, 0, 6])
    with pm.Model() as model:
        population = pm.Poisson("n", pm.LogNormal("rate"), shape=3)
        pm.Binomial("y", population, 0.4, observed=caught)
    log_rates = np.log(scale * np.array([0.1, 8, 30]))
    thinned = stats.poisson.logpmf(caught, 0.4 * np.exp(log_rates)[:, None]).sum(axis=1)
    value = audit(model).target.log_density(log_rates[:, None])
    np.testing.assert_allclose(value, thinned + stats.norm.logpdf(log_rates), atol=1e-6)


def test_no_window_is_widened_for_a_count_that_is_out_of_reach(monkeypatch):
    model = build(lambda: pm.Binomial("y", pm.Poisson("n", pm.LogNormal("rate")), 0.4, observed=3))
    target, windows, table = audit(model).target, [], StateSum._table

    def recorded(self, points, counts, tree):
        windows.append(counts.max())
        return table(self, points, counts, tree)

    monkeypatch.setattr(StateSum, "_table", recorded)
    assert target.log_density(np.array([[20.0]])) < -1e6
    assert max(windows) < 100


def test_a_count_with_a_second_mode_far_away():
    model = build(lambda: N("y", pm.ZeroInflatedPoisson("n", 0.01, 300), 500, observed=0.0))
    n = np.arange(1000)
    chances = (0.99 * (n == 0) + 0.01 * stats.poisson.pmf(n, 300)) * stats.norm.pdf(0, n, 500)
    assert_right(evidence(model, as_draws(n=np.zeros((2, 50)))), np.log(chances.sum()))


@pytest.mark.parametrize("size", [25, 60])
def test_a_sum_past_the_limit_is_refused(size):
    model = build(lambda: N("y", pm.Bernoulli("z", 0.5, shape=size).sum() + N("m"), observed=1.0))
    with pytest.raises(dec.LimitError, match=r"'z'.*max_discrete_terms.*spike_and_slab"):
        _ = audit(model).target


def test_infinity_lifts_the_limit_on_a_sum_that_has_an_end():
    bounded = build(lambda: N("y", pm.Bernoulli("n", 0.5), observed=1.0))
    draws = as_draws(n=np.ones((2, 50)))
    found = evidence(bounded, draws, max_discrete_terms=np.inf)
    assert_right(found, np.log(stats.norm.pdf([0, 1]).mean()))
    endless = build(lambda: N("y", pm.Poisson("n", 0.5), observed=1.0))
    with pytest.raises(dec.InputError, match="no upper bound"):
        evidence(endless, draws, max_discrete_terms=np.inf)


def test_a_bayes_factor_takes_the_limit_too():
    model = build(lambda: N("y", pm.Bernoulli("z", 0.5, shape=4).sum() + N("m"), observed=1.0))
    draws = as_draws(m=np.zeros((2, 50)), z=np.zeros((2, 50, 4)))
    with pytest.raises(dec.LimitError, match="max_discrete_terms=8"):
        dec.bayes_factor(draws, {"m": 0}, model=model, max_discrete_terms=8)


def test_labels_that_a_threshold_hides_at_the_start_are_summed_out():
    x = np.arange(20.0)
    y = np.where((x > 2) & (x % 3 > 0), 3.0, 0.0)
    with pm.Model() as model:
        onset, responds = pm.Uniform("onset", 0, 20), pm.Bernoulli("z", 0.6, shape=20)
        N("y", pt.switch(x > onset, 3.0 * responds, 0.0), observed=y)
    off, on = stats.norm.logpdf(y), stats.norm.logpdf(y, 3)
    mixed = np.logaddexp(np.log(0.4) + off, np.log(0.6) + on)
    by_gap = np.where(x > x[:, None], mixed, off).sum(axis=1)
    rng = np.random.default_rng(0)
    drawn = rng.choice(x, (4, 1000), p=softmax(by_gap)) + rng.random((4, 1000))
    chance = np.where(x > drawn[..., None], np.exp(np.log(0.6) + on - mixed), 0.6)
    idata = as_draws(onset=drawn, z=rng.binomial(1, chance))
    result = dec.marginal_likelihood(idata, model=model, random_seed=0)
    assert abs(result.log_marginal_likelihood - logsumexp(by_gap) + np.log(20)) < 4 * result.mcse


def test_sensitivity_follows_the_bound_of_a_discrete_prior():
    with pm.Model() as model:
        size = pm.DiscreteUniform("size", 10, pm.Data("most", 101.0))
        pm.Binomial("caught", size, pm.Beta("p", 2, 2), observed=10)
    sizes, rng = np.arange(10, 102), np.random.default_rng(0)
    free, fixed = stats.betabinom.pmf(10, sizes, 2, 2), stats.binom.pmf(10, sizes, 0.2)
    drawn = rng.choice(sizes, (4, 1000), p=free / free.sum())
    idata = as_draws(size=drawn, p=rng.beta(12, drawn - 8))
    test = dec.bayes_factor(idata, {"p": 0.2}, model=model, random_seed=0)
    curve = dec.prior_sensitivity(test, {"most": [30, 90]}, bound=False, random_seed=0).curve
    exact = np.log(free.cumsum() / fixed.cumsum())[[20, 80]]
    assert (abs(curve["log_bf10"] - exact) < 4 * curve["mcse"]).all()
