"""Modes of unequal mass that no chain visited are added up, or the model is refused."""

from itertools import permutations, product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pmdecide as dec
from tests.evidence.common import as_draws, assert_right, build, evidence, folds_about
from tests.harness import assert_near

N = pm.Normal
Y = np.array([-8.5, -8, -7.4, -7.9, 0.3, -0.4, 8.2, 9])
LABELS = np.array([0, 0, 0, 0, 1, 1, 2, 2])
ALPHA, SPREAD, SHAPE = 1.5, 8.0, (4, 500)
QUIET = {"random_seed": 1, "progressbar": False}
slow = pytest.mark.slow


def later(counts):
    return counts[..., ::-1].cumsum(axis=-1)[..., -2::-1]


def by_enumeration(k, spread=SPREAD):
    """Over every allocation of the data to k components, with stick-breaking weights."""
    members = np.eye(k)[np.array([*product(range(k), repeat=len(Y))])]
    n, sums = members.sum(axis=1), Y @ members
    weights = special.betaln(1 + n[:, :-1], ALPHA + later(n)) - special.betaln(1, ALPHA)
    fits = (sums**2 / (n + spread**-2) - np.log1p(n * spread**2)) / 2
    return special.logsumexp(weights.sum(axis=1) + fits.sum(axis=1)) + stats.norm.logpdf(Y).sum()


def log_fit_of_clusters():
    clusters = [Y[k == LABELS] for k in range(3)]
    return sum(
        stats.multivariate_normal.logpdf(y, cov=np.eye(len(y)) + SPREAD**2) for y in clusters
    )


def one_labelling(k):
    rng, members = np.random.default_rng(0), np.eye(k)[LABELS]
    n = members.sum(axis=0)
    precision = n + SPREAD**-2
    mu = rng.normal(Y @ members / precision, precision**-0.5, (*SHAPE, k))
    return rng.beta(1 + n[:-1], ALPHA + later(n), (*SHAPE, k - 1)), mu


def by_gibbs(k):
    """With a spare component, which splits a cluster at times."""
    rng, count = np.random.default_rng(0), np.prod(SHAPE)
    members = np.tile(np.eye(k)[LABELS], (count, 1, 1))
    for _ in range(100):
        n = members.sum(axis=1)
        v, precision = rng.beta(1 + n[:, :-1], ALPHA + later(n)), n + SPREAD**-2
        mu = rng.normal(Y @ members / precision, precision**-0.5)
        w = np.c_[v, np.ones(count)] * np.c_[np.ones(count), (1 - v).cumprod(axis=1)]
        odds = np.log(w[:, None]) - (Y[:, None] - mu[:, None]) ** 2 / 2
        members = np.eye(k)[(odds + rng.gumbel(size=odds.shape)).argmax(axis=2)]
    return v.reshape(*SHAPE, -1), mu.reshape(*SHAPE, -1)


def pieces(v):
    return pt.concatenate([v, [1.0]]) * pt.concatenate([[1.0], pt.cumprod(1 - v)])


def mixture(w, k, spread=SPREAD):
    pm.NormalMixture("y", w, N("mu", 0, spread, shape=k), 1, observed=Y)


@pytest.mark.parametrize(
    ("k", "form"),
    [
        (3, "by hand"),
        *(pytest.param(*c, marks=slow) for c in [(4, "by hand"), (3, "built in"), (3, "unread")]),
    ],
)
def test_stick_breaking(k, form):
    v, mu = one_labelling(k) if k == 3 else by_gibbs(k)
    with pm.Model() as model:
        if form == "built in":
            mixture(pm.StickBreakingWeights("v", ALPHA, k - 1), k)
            v = np.dstack([v, np.ones(SHAPE)]) * np.dstack([np.ones(SHAPE), (1 - v).cumprod(2)])
        elif form == "unread":
            mixture(pieces(pm.Beta("v", 1, ALPHA, shape=k)[:-1]), k)
            v = np.dstack([v, np.random.default_rng(1).beta(1, ALPHA, SHAPE)])
        else:
            mixture(pieces(pm.Beta("v", 1, ALPHA, shape=k - 1)), k)
    assert_right(evidence(model, as_draws(v=v, mu=mu)), by_enumeration(k))


def test_the_sum_over_orders_of_sticks_has_the_right_gradient():
    model = build(lambda: mixture(pieces(pm.Beta("v", 1, ALPHA, shape=3)), 4))
    fit = folds_about(model, {"v": [0.4, 0.3, 0.6], "mu": [-8, 0, 8, 3]})[1]
    points, step = fit.points[:5], 1e-6 * np.random.default_rng(0).normal(size=7)
    change = fit.target.log_density(points + step) - fit.target.log_density(points - step)
    np.testing.assert_allclose(fit.target.value_and_gradient(points)[1] @ step, change / 2, 1e-5)
    assert fit.folds


@slow
def test_bayes_factors_and_empirical_bayes_count_every_order():
    v, mu = one_labelling(3)
    with pm.Model() as model:
        w, shift = pieces(pm.Beta("v", 1, ALPHA, shape=2)), N("shift", 0, 1e-3)
        pm.NormalMixture("y", w, N("mu", 0, SPREAD, shape=3) + shift, 1, observed=Y)
    shift = np.random.default_rng(2).normal(0, 1e-3, SHAPE)
    test = dec.bayes_factor(as_draws(v=v, mu=mu, shift=shift), {"shift": 0}, model=model, **QUIET)
    assert_near(test.log_bf10, test.mcse, 0, cap=0.01)
    with pm.Model() as model:
        mixture(pieces(pm.Beta("v", 1, pm.Gamma("alpha", 2, 1), shape=2)), 3)
    with pytest.raises(dec.ModelError, match="shares change with 'alpha'"):
        dec.empirical_bayes("alpha", model=model, **QUIET)


@pytest.mark.parametrize("form", ["by hand", pytest.param("built in", marks=slow)])
def test_a_long_stick_is_refused(form):
    k, v = 40, np.r_[0.5, 0.5, 0.9, np.full(37, 0.5)]
    with pm.Model() as model:
        if form == "by hand":
            mixture(pieces(pm.Beta("v", 1, ALPHA, shape=k))[:-1], k)
        else:
            mixture(pm.StickBreakingWeights("v", ALPHA, k - 1), k)
            v = pieces(pt.as_tensor(v[:-1])).eval(mode="FAST_COMPILE")
    with pytest.raises(dec.ModelError, match=r"40 components of .*'mu'.*Dirichlet"):
        folds_about(model, {"v": v, "mu": np.r_[-8, 0, 8.5, np.linspace(-9, 9, k - 3)]})


@slow
def test_a_softmax_with_a_reference_category():
    axis, width = np.linspace(-7, 7, 281, retstep=True)
    grid, rng = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2), np.random.default_rng(0)
    log_weights = special.log_softmax(np.c_[np.zeros(len(grid)), grid], axis=1)
    prior = stats.norm.pdf(grid).prod(axis=1) * width**2
    # The large cluster is the reference in two of the six orders.
    each = [prior * np.exp(log_weights @ n) for n in ([4, 2, 2], [2, 4, 2], [2, 2, 4])]
    eta = (
        rng.choice(grid, SHAPE, p=each[0] / each[0].sum())
        + rng.uniform(-0.5, 0.5, (*SHAPE, 2)) * width
    )
    model = build(lambda: mixture(pm.math.softmax(pt.concatenate([[0.0], N("eta", shape=2)])), 3))
    result = evidence(model, as_draws(eta=eta, mu=one_labelling(3)[1]))
    assert_right(result, np.log(2 * np.sum(each)) + log_fit_of_clusters(), 1e-3)


@slow
def test_fixed_weights_that_differ():
    w = np.array([0.4, 0.35, 0.25])
    orders = special.logsumexp(np.log([*permutations(w)]) @ np.bincount(LABELS))
    result = evidence(build(lambda: mixture(w, 3)), as_draws(mu=one_labelling(3)[1]))
    assert_right(result, orders + log_fit_of_clusters())


@slow
def test_a_component_and_the_distance_to_another():
    y, rng, design = Y[:6], np.random.default_rng(0), np.c_[np.ones(6), LABELS[:6]]
    with pm.Model() as model:
        p, first = pm.Beta("p", 1, 1), N("first", 0, SPREAD)
        means = pt.stack([first, first + N("distance", 0, SPREAD)])
        pm.NormalMixture("y", pt.stack([p, 1 - p]), means, 1, observed=y)
    cov = np.linalg.inv(design.T @ design + np.eye(2) / SPREAD**2)
    first, distance = rng.multivariate_normal(cov @ design.T @ y, cov, SHAPE).transpose(2, 0, 1)
    orders = [
        stats.multivariate_normal.logpdf(y, cov=np.eye(6) + SPREAD**2 * x @ x.T)
        for x in (design, design @ [[1, 1], [0, -1]])
    ]
    result = evidence(model, as_draws(p=rng.beta(5, 3, SHAPE), first=first, distance=distance))
    assert_right(result, special.logsumexp(orders) + special.betaln(5, 3))


@slow
def test_a_long_stick_whose_components_have_priors_of_their_own_is_refused():
    k, rng = 30, np.random.default_rng(0)
    with pm.Model() as model:
        w, tau = pieces(pm.Beta("v", 1, ALPHA, shape=k))[:-1], pm.Gamma("tau", 1, 1, shape=k)
        pm.NormalMixture("y", w, N("mu", 0, tau=tau / 50, shape=k), tau=tau, observed=Y)
    v, mu = np.r_[0.5, 0.5, 0.9, rng.uniform(0.3, 0.9, 27)], np.r_[-8, 0, 8.5, rng.normal(0, 5, 27)]
    with pytest.raises(dec.ModelError, match="30 components"):
        folds_about(model, {"v": v, "mu": mu, "tau": rng.uniform(0.5, 2, k)})


@slow
def test_probit_sticks():
    """No relabelling keeps volume here, so the search finds each of the six orders."""
    axis, width = np.linspace(-6, 6, 241, retstep=True)
    grid, rng = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2), np.random.default_rng(0)
    log_weights = np.c_[stats.norm.logcdf(grid), 0 * axis.repeat(len(axis))]
    log_weights[:, 1:] += stats.norm.logsf(grid).cumsum(axis=1)
    prior = stats.norm.pdf(grid).prod(axis=1) * width**2
    each = [prior * np.exp(log_weights @ n) for n in ([4, 2, 2], [2, 4, 2], [2, 2, 4])]
    eta = rng.choice(grid, SHAPE, p=each[0] / each[0].sum())
    eta += rng.uniform(-0.5, 0.5, eta.shape) * width
    model = build(lambda: mixture(pieces(pm.math.invprobit(N("eta", shape=2))), 3))
    result = evidence(model, as_draws(eta=eta, mu=one_labelling(3)[1]))
    assert_right(result, np.log(2 * np.sum(each)) + log_fit_of_clusters(), 1e-3)


TIMES = np.linspace(0, 12, 40)
# The priors of the amplitude and the phase, their densities, and the true phase.
POSITIVE = lambda: pm.HalfNormal("a", 3), stats.halfnorm(0, 3)
SIGNED = lambda: N("a", 0, 3), stats.norm(0, 3)
ONE_TURN = lambda: pm.Uniform("phase", 0, 2 * np.pi), stats.uniform(0, 2 * np.pi), (0, 2 * np.pi)
WIDE = lambda: N("phase", 0, 10), stats.norm(0, 10), (-60, 60)
CIRCLE = lambda: pm.VonMises("phase", 0, 0.1), stats.vonmises(0.1), (-np.pi, np.pi)
WAVES = {
    "signed amplitude": (SIGNED, ONE_TURN, 1),
    "wide phase": (POSITIVE, WIDE, 1),
    "signed, on a circle": (SIGNED, CIRCLE, 1),
    "at the end": (POSITIVE, ONE_TURN, 0.03),
}


@pytest.mark.parametrize(
    "name", [n if n == "signed amplitude" else pytest.param(n, marks=slow) for n in WAVES]
)
def test_every_phase_that_fits_counts(name):
    (amplitude, of_amplitude), (phase, of_phase, ends), truth = WAVES[name]
    y, rng = 2 * np.sin(TIMES + truth), np.random.default_rng(0)
    model = build(lambda: N("y", amplitude() * pt.sin(TIMES + phase()), 0.5, observed=y))
    edges, width = np.linspace(*ends, int(np.ptp(ends) / 0.005), retstep=True)
    a, p = np.arange(-2.99, 3, 0.02)[:, None], edges[:-1] + width / 2
    waves = np.sin(TIMES + p[:, None])
    log_density = 4 * a * (waves @ y) - 2 * a**2 * (waves**2).sum(axis=1)
    log_density += of_amplitude.logpdf(a) + of_phase.logpdf(p) + stats.norm.logpdf(y, 0, 0.5).sum()
    seen = special.softmax(np.where((a > 0) & (abs(p - truth) < 1), log_density, -np.inf))
    rows, columns = np.unravel_index(rng.choice(seen.size, SHAPE, p=seen.ravel()), seen.shape)
    jitter = rng.uniform(-0.5, 0.5, (2, *SHAPE))
    draws = as_draws(a=a[rows, 0] + 0.02 * jitter[0], phase=p[columns] + width * jitter[1])
    exact = special.logsumexp(log_density) + np.log(0.02 * width)
    assert_right(evidence(model, draws), exact, 1e-4)
