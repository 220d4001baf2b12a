"""Modes that differ only in labels or signs all count, whichever of them the chains saw."""

from itertools import permutations

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pmdecide as dec
from pmdecide.model.audit.audited import audit
from pmdecide.model.symmetry.folding import fitted
from tests.evidence.common import as_draws, assert_right, build, evidence, folds_about

N = pm.Normal
SPREAD = 15.0
# So far apart that every observation's component is certain, which makes the evidence exact.
CLUSTERS = [c + np.linspace(-1, 1, n) for c, n in [(-16, 6), (1, 9), (18, 4)]]


def data(k):
    return np.concatenate(CLUSTERS[:k])


def log_evidence_of(prior_means, spread=SPREAD):
    """For each labelling, with flat Dirichlet weights and unit noise."""
    k = len(prior_means)
    sizes = np.array([len(y) for y in CLUSTERS[:k]])
    weights = special.gammaln([k, *(sizes + 1)]).sum() - special.gammaln(k + sizes.sum())
    return [
        weights
        + sum(
            stats.multivariate_normal.logpdf(y - mean, cov=np.eye(len(y)) + spread**2)
            for y, mean in zip(CLUSTERS, means, strict=False)
        )
        for means in permutations(prior_means)
    ]


def one_labelling(prior_means, spread=SPREAD):
    k, rng = len(prior_means), np.random.default_rng(0)
    sizes, sums = np.array([(len(y), y.sum()) for y in CLUSTERS[:k]]).T
    precision = sizes + spread**-2
    mean = (sums + np.array(prior_means) / spread**2) / precision
    return rng.dirichlet(sizes + 1, (4, 500)), rng.normal(mean, precision**-0.5, (4, 500, k))


def mixture(prior_means, spread=SPREAD):
    k = len(prior_means)
    w, mu = pm.Dirichlet("w", np.ones(k)), N("mu", prior_means, spread)
    pm.NormalMixture("y", w, mu, 1, observed=data(k))


@pytest.fixture(scope="module")
def model():
    return build(lambda: mixture([0, 0, 0]))


@pytest.mark.parametrize("labellings", ["one", "by chain", "by draw"])
def test_exchangeable_components(model, labellings):
    shape = {"one": (1, 1, 1), "by chain": (4, 1, 1), "by draw": (4, 500, 1)}[labellings]
    order = np.random.default_rng(0).permuted(np.tile(np.arange(3), shape), axis=2)
    w, mu = (np.take_along_axis(x, order, axis=2) for x in one_labelling([0, 0, 0]))
    result = evidence(model, as_draws(w=w, mu=mu))
    assert_right(result, special.logsumexp(log_evidence_of([0, 0, 0])))
    assert "all 3! ways" in repr(result)


@pytest.mark.slow
def test_components_with_latent_labels():
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=len(data(3)))
        N("y", N("mu", 0, SPREAD, shape=3)[z], observed=data(3))
    w, mu = one_labelling([0, 0, 0])
    exact = special.logsumexp(log_evidence_of([0, 0, 0]))
    assert_right(evidence(model, as_draws(w=w, mu=mu)), exact)


def test_components_with_names_of_their_own():
    with pm.Model() as model:
        p, low, high = pm.Beta("p", 1, 1), N("low", 0, SPREAD), N("high", 0, SPREAD)
        pm.Mixture("y", [p, 1 - p], [N.dist(low), N.dist(high)], observed=data(2))
    w, mu = one_labelling([0, 0])
    draws = as_draws(p=w[..., 0], low=mu[..., 0], high=mu[..., 1])
    assert_right(evidence(model, draws), special.logsumexp(log_evidence_of([0, 0])))


@pytest.mark.parametrize(
    "prior_means",
    [pytest.param([-5, 0, 5], marks=pytest.mark.slow), [30, -30]],
    ids=["near", "minor mode"],
)
def test_components_whose_priors_differ(prior_means):
    model = build(lambda: mixture(prior_means))
    w, mu = one_labelling(prior_means)
    each = log_evidence_of(prior_means)
    assert special.logsumexp(each) > each[0] + 0.5
    assert_right(evidence(model, as_draws(w=w, mu=mu)), special.logsumexp(each))


def test_the_sum_over_labellings_has_the_right_gradient_and_draws():
    means, rng = [-5, 0, 5], np.random.default_rng(0)
    audited, (w, mu) = audit(build(lambda: mixture(means))), one_labelling(means)
    fit = fitted(audited, audited.unconstrain({"w": w[0], "mu": mu[0]}))
    points, step = fit.points[:5], 1e-6 * rng.normal(size=5)
    change = fit.target.log_density(points + step) - fit.target.log_density(points - step)
    np.testing.assert_allclose(fit.target.value_and_gradient(points)[1] @ step, change / 2, 1e-5)
    restored = audited.constrain(fit.restored(np.tile(fit.points, (8, 1)), rng))["mu"]
    in_order = (np.diff(restored) > 0).all(axis=1).mean()
    assert in_order == pytest.approx(special.softmax(log_evidence_of(means))[0], abs=0.03)


def test_priors_that_rule_other_labellings_out_leave_the_density_alone():
    means = [-16, 1, 18]
    audited, (w, mu) = audit(build(lambda: mixture(means, 2))), one_labelling(means, 2)
    assert not fitted(audited, audited.unconstrain({"w": w[0], "mu": mu[0]})).folds


def test_too_many_unequal_components_are_refused():
    centres = 10.0 * np.arange(8)
    with pm.Model() as model:
        pm.NormalMixture("y", np.ones(8) / 8, N("mu", np.arange(8), 100), 1, observed=centres)
    mu = np.random.default_rng(0).normal(centres, 1, (4, 100, 8))
    with pytest.raises(dec.ModelError, match=r"8 components of 'mu'.*ordered"):
        evidence(model, as_draws(mu=mu))


def test_a_sign_that_the_data_cannot_tell():
    model = build(lambda: N("y", N("x", 0, 3) ** 2, 0.5, observed=9.0))
    x = np.linspace(0, 5, 50_001)
    density = stats.norm.pdf(x, 0, 3) * stats.norm.pdf(9, x**2, 0.5)
    positive = np.random.default_rng(0).choice(x, (4, 500), p=density / density.sum())
    assert_right(evidence(model, as_draws(x=positive)), np.log(2 * np.trapezoid(density, x)))


@pytest.mark.parametrize("gap", [0.8, 1.6])
def test_components_that_overlap(gap):
    y = np.concatenate([stats.norm.ppf(np.linspace(0.05, 0.95, 8), m) for m in (-gap, gap)])
    model = build(lambda: pm.NormalMixture("y", [0.5, 0.5], N("mu", 0, 2, shape=2), 1, observed=y))
    axis, width = np.linspace(-9, 9, 900, retstep=True)
    each, prior = stats.norm.pdf(y, axis[:, None]), stats.norm.pdf(axis, 0, 2)
    density = ((each + each[:, None]) / 2).prod(axis=2) * prior * prior[:, None]
    rng = np.random.default_rng(0)
    cells = rng.choice(density.size, (4, 1000), p=density.ravel() / density.sum())
    mu = axis[np.stack(np.unravel_index(cells, density.shape), axis=2)]
    mu += width * rng.uniform(-0.5, 0.5, mu.shape)
    assert_right(evidence(model, as_draws(mu=mu)), np.log(density.sum() * width**2))


def hidden_markov():
    moves, mu = pm.Dirichlet("moves", np.ones((2, 2))), N("mu", 0, 9, shape=2)
    z = pm.Bernoulli("z", 0.5, shape=15)
    pm.Potential("p", pt.log(moves[z[:-1], z[1:]]).sum())
    N("y", mu[z], observed=data(2))
    return {"moves": [[0.8, 0.2], [0.1, 0.9]], "mu": [-16, 1]}


def with_a_background():
    parts = [N.dist(0, 50), *(N.dist(N(f"mu{i}", 0, 9), pm.HalfNormal(f"s{i}")) for i in (1, 2))]
    pm.Mixture("y", pm.Dirichlet("w", np.ones(3)), parts, observed=data(2))
    return {"w": [0.1, 0.4, 0.5], "mu1": -16, "mu2": 1, "s1": 1, "s2": 0.7}


def of_angles():
    parts = pm.VonMises.dist(pm.VonMises("mu", 0, 0.1, shape=2), 30)
    pm.Mixture("y", pm.Dirichlet("w", np.ones(2)), parts, observed=[3.1, -3.1, 3, 1, 1.1])
    return {"w": [0.6, 0.4], "mu": [3.1, 1]}


def by_logsumexp():
    w, mu, s = pm.Dirichlet("w", np.ones(3)), N("mu", 0, 9, shape=3), pm.HalfNormal("s", shape=3)
    each = pt.log(w) + pm.logp(N.dist(mu, s), data(3)[:, None])
    pm.Potential("p", pt.logsumexp(each, axis=1).sum())
    return {"w": [0.3, 0.5, 0.2], "mu": [-16, 1, 18], "s": [1, 0.7, 0.8]}


def by_the_forward_algorithm():
    moves, first = pm.Dirichlet("moves", np.ones((3, 3))), pm.Dirichlet("first", np.ones(3))
    each = pm.logp(N.dist(N("mu", 0, 9, shape=3)), data(3)[::3, None])
    forward = pt.log(first) + each[0]
    for t in range(1, 7):
        forward = pt.logsumexp(forward[:, None] + pt.log(moves), axis=0) + each[t]
    pm.Potential("p", pt.logsumexp(forward))
    moves = [[0.6, 0.3, 0.1], [0.1, 0.7, 0.2], [0.15, 0.05, 0.8]]
    return {"moves": moves, "first": [0.5, 0.3, 0.2], "mu": [-16, 1, 18]}


def with_chances_of_staying():
    stay, each = (
        pm.Beta("stay", 2, 1, shape=2),
        pm.logp(N.dist(N("mu", 0, 9, shape=2)), data(2)[::3, None]),
    )
    forward = each[0] - np.log(2)
    for t in range(1, 5):
        forward = pt.logaddexp(forward + pt.log(stay), (forward + pt.log1p(-stay))[::-1]) + each[t]
    pm.Potential("p", pt.logsumexp(forward))
    return {"stay": [0.6, 0.8], "mu": [-16, 1]}


def one_factor():
    loadings, scores = N("loadings", shape=3), N("scores", shape=4)
    N("y", scores[:, None] * loadings, 0.1, observed=np.outer([1, -1, 2, 1], [1, 2, 1]))
    return {"loadings": [1, 2, 1], "scores": [1, -1, 2, 1]}


@pytest.mark.parametrize(
    "builder",
    [
        one_factor,
        *(
            pytest.param(b, marks=pytest.mark.slow)
            for b in (
                hidden_markov,
                with_a_background,
                of_angles,
                by_logsumexp,
                by_the_forward_algorithm,
                with_chances_of_staying,
            )
        ),
    ],
)
def test_all_that_moves_together_is_found(builder):
    with pm.Model() as model:
        mode = builder()
    (fold,) = folds_about(model, mode)[1].folds
    assert fold.symmetry.exact
    assert {*fold.symmetry.names} == {*mode}


def test_exchangeable_variables_with_one_mode_are_left_alone():
    with pm.Model() as model:
        N("y", N("a") + N("b") + N("same", shape=3), observed=np.ones(3))
        N("unused", shape=4)
    assert not fitted(audit(model), np.random.default_rng(0).normal(size=(50, 9))).folds


def test_a_mixture_for_each_group_has_labels_of_its_own():
    with pm.Model() as model:
        w, mu = pm.Dirichlet("w", np.ones((2, 3))), N("mu", 0, SPREAD, shape=(2, 3))
        pm.NormalMixture("y", w, mu, 1, observed=np.c_[data(3), -data(3)])
    (w, mu), exact = one_labelling([0, 0, 0]), special.logsumexp(log_evidence_of([0, 0, 0]))
    draws = as_draws(w=np.stack([w, w[::-1]], axis=2), mu=np.stack([mu, -mu[::-1]], axis=2))
    assert_right(evidence(model, draws), 2 * exact)
