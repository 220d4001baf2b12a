"""With no data the evidence is 1, whatever PyMC's own density integrates to."""

from math import factorial, log, pi

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import sparse, stats
from scipy.special import gammaln, log_ndtr

from pmdecide.evidence.prior import log_prior_mass, prior_points
from pmdecide.model.audit.audited import audit
from tests.evidence.common import assert_right, build, evidence
from tests.harness import assert_near

N, T = pm.Normal, pm.distributions.transforms
PATH = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
PYMC_6_3 = pm.__version__.startswith("6.3.")
INVERTS_LKJ = pm.__version__.startswith("5.") or PYMC_6_3
PRIOR = {"p": "prior"}


def ordered(k, dist=N, *args, **options):
    start = np.arange(1, k + 1) / (k + 1)
    return dist("x", *args, **{"shape": k, "transform": T.ordered, "initval": start} | options)


def lkj_excess(n, eta):
    k = np.arange(1, n)
    volume = np.sum(k / 2 * log(pi) + gammaln(eta + (n - 1 - k) / 2) - gammaln(eta + (n - 1) / 2))
    return 2 * volume * INVERTS_LKJ


def lkj_cov(n, eta, sd=None):
    sd = pm.LogNormal.dist(0, 0.3, shape=n) if sd is None else sd
    pm.LKJCholeskyCov("x", n=n, eta=eta, sd_dist=sd, compute_corr=False)


# Each has the log of what PyMC's density integrates to.
EXACT = {
    "ordered 2": (lambda: ordered(2), -log(2)),
    "ordered 3": (lambda: ordered(3), -log(6)),
    "ordered 4": (lambda: ordered(4), -log(24)),
    "ordered 12": (lambda: ordered(12), -log(factorial(12))),
    "ordered, with no initval": (lambda: ordered(3, initval=None), -log(6)),
    "ordered rows": (lambda: ordered(2, shape=(2, 2), initval=[[0, 1.0]] * 2), -2 * log(2)),
    "ordered given a mean": (lambda: ordered(2, N, N("m"), 1), -log(2)),
    "ordered gamma": (lambda: ordered(3, pm.Gamma, 3, 1), -log(6)),
    "ordered beta": (lambda: ordered(2, pm.Beta, 2, 2), -log(2)),
    "ordered uniform": (lambda: ordered(2, pm.Uniform, -1, 2), -log(2)),
    "ordered equicorrelated": (
        lambda: ordered(3, pm.MvNormal, np.zeros(3), np.eye(3) + 1),
        -log(6),
    ),
    "explicit chain": (
        lambda: pm.Gamma(
            "x", 3, 1, shape=2, default_transform=T.Chain([T.log, T.ordered]), initval=[1, 2.0]
        ),
        -log(2),
    ),
    "ordered and positive": (lambda: ordered(2, transform=T.Ordered(positive=True)), -log(8)),
    "ordered Dirichlet": (
        lambda: ordered(3, pm.Dirichlet, np.full(3, 2.0), initval=[0.2, 0.3, 0.5]),
        -log(2),
    ),
    "log on a normal": (lambda: N("x", transform=T.log, initval=1.0), -log(2)),
    "log on a shifted normal": (lambda: N("x", 1, 1, transform=T.log), log_ndtr(1)),
    "log far in a tail": (lambda: N("x", -9, 1, transform=T.log, initval=0.1), log_ndtr(-9)),
    "softplus on normals": (
        lambda: N("x", shape=3, transform=T.log_exp_m1, initval=np.ones(3)),
        -3 * log(2),
    ),
    "interval on a normal": (
        lambda: N("x", transform=T.Interval(-1, 2)),
        log(stats.norm.cdf(2) - stats.norm.cdf(-1)),
    ),
    "interval inside a uniform": (
        lambda: pm.Uniform("x", 0, 4, default_transform=T.Interval(1, 3)),
        -log(2),
    ),
    "circle on a normal": (
        lambda: N("x", 0, 2, transform=T.circular),
        log(2 * stats.norm.cdf(pi / 2) - 1),
    ),
    **{
        f"LKJCorr {n} {eta}": (
            lambda n=n, eta=eta: pm.LKJCorr("x", n=n, eta=eta),
            lkj_excess(n, eta),
        )
        for n, eta in [(2, 1), (2, 2), (3, 1), (3, 2), (4, 2)]
    },
    **{
        f"LKJCholeskyCov {n} {eta}": (lambda n=n, eta=eta: lkj_cov(n, eta), lkj_excess(n, eta))
        for n, eta in [(2, 1), (2, 2), (3, 1), (3, 2), (5, 2)]
    },
    "sd_dist below zero": (
        lambda: lkj_cov(2, 2, N.dist(0.01, 1, shape=2)),
        2 * log_ndtr(0.01) + lkj_excess(2, 2),
    ),
    "CAR": (lambda: pm.CAR("x", np.zeros(3), PATH, 0.5, 2.0), 1.5 * log(2 * pi) - log(2) / 2),
    "CAR rows, sparse": (
        lambda: pm.CAR(
            "x", np.zeros(3), sparse.csr_matrix(PATH * 1.0), pm.Beta("a", 2, 2), 2.0, shape=(2, 3)
        ),
        3 * log(2 * pi) - log(2),
    ),
    "ICAR": (lambda: pm.ICAR("x", W=PATH, sigma=1, zero_sum_stdev=0.5), log(2 * pi / 3)),
    "ICAR, wider": (lambda: pm.ICAR("x", W=PATH, sigma=2, zero_sum_stdev=0.5), log(8 * pi / 3)),
}

ESTIMATED = {
    "ordered, not exchangeable": (
        lambda: N("x", [-1, 1], 1, transform=T.ordered),
        log_ndtr(2**0.5),
    ),
    "ordered against the means": (lambda: ordered(2, N, [1, -1], 1), log_ndtr(-(2**0.5))),
    "ordered far against the means": (lambda: ordered(2, N, [4, -4], 1), log_ndtr(-4 * 2**0.5)),
    "ordered MvNormal": (
        lambda: ordered(2, pm.MvNormal, [0, 1.0], [[1, 0.5], [0.5, 1]]),
        log_ndtr(1),
    ),
    "ordered zero sum": (
        lambda: pm.ZeroSumNormal("x", shape=3, transform=T.ordered, initval=[-1, 0, 1.0]),
        -log(2),
    ),
    "log with a random mean": (
        lambda: N("x", N("m", 1, 1), 1, transform=T.log),
        log_ndtr(0.5**0.5),
    ),
    "hard constraint": (lambda: pm.Potential("p", pt.switch(N("x") > 0, 0, -np.inf)), -log(2)),
    "soft constraint": (
        lambda: pm.Potential("p", pm.logp(N.dist(0, 0.5), N("x", shape=2).sum())),
        stats.norm.logpdf(0, 0, 1.5),
    ),
    "tight constraint": (
        lambda: pm.Potential("p", pm.logp(N.dist(0, 0.001), N("x", shape=4).sum())),
        stats.norm.logpdf(0, 0, 2),
    ),
    "Potential as a prior": (lambda: pm.Potential("p", -0.5 * pm.Flat("x") ** 2), log(2 * pi) / 2),
    "normalised Potential": (lambda: pm.Potential("p", pm.logp(N.dist(), pm.Flat("x"))), 0.0),
    "own logp": (lambda: pm.CustomDist("x", logp=lambda v: -0.5 * v**2), log(2 * pi) / 2),
    "invalid scale": (lambda: N("x", 0, N("s", 1, 1)), log_ndtr(1)),
    "invalid root": (lambda: N("x", 0, pt.sqrt(N("v", 1, 1))), log_ndtr(1)),
    "invalid logarithm": (lambda: N("x", pt.log(N("m", 1, 1))), log_ndtr(1)),
    "invalid covariance": (
        lambda: pm.MvNormal("x", np.zeros(2), np.eye(2) + N("r") * (1 - np.eye(2))),
        log(2 * stats.norm.cdf(1) - 1),
    ),
}


def declared(model):
    return PRIOR if model.potentials else None


def few_by_default(names, chosen):
    return [
        name if name in chosen else pytest.param(name, marks=pytest.mark.slow) for name in names
    ]


# These repeat another case at a different size.
REPEATS = {"ordered 2", "ordered 4", "ordered 12", "ICAR, wider"} | {
    name for name in EXACT if "LKJ" in name and not name.endswith("3 2")
}


@pytest.mark.parametrize("name", few_by_default(EXACT, EXACT.keys() - REPEATS))
def test_closed_forms(name):
    builder, log_mass = EXACT[name]
    audited = audit(build(builder))
    assert audited.log_exact_mass == pytest.approx(log_mass, abs=1e-6, rel=1e-7)
    lacks_jacobian = PYMC_6_3 and name.startswith(("LKJCorr 3", "LKJCorr 4"))
    assert bool(audited.findings.weighted) == lacks_jacobian
    assert bool(audited.notes) == bool(log_mass)


def test_an_lkj_prior_has_unit_mass_on_any_release():
    model = build(lambda: (pm.LKJCorr("x", n=3, eta=2), N("y", observed=0.0)))
    assert_right(evidence(model), -0.5 * log(2 * pi))


@pytest.mark.parametrize("name", ESTIMATED)
def test_estimated_masses(name):
    builder, log_mass = ESTIMATED[name]
    model = build(builder)
    audited = audit(model, potentials=declared(model))
    mass = log_prior_mass(audited, np.random.default_rng(0))
    total = audited.log_exact_mass + mass.log_value
    assert_near(total, mass.mcse, log_mass, cap=0.005, known_to=1e-6)


QUICK = {"ordered 3", "CAR"}


@pytest.mark.parametrize(
    "name",
    few_by_default([name for name in EXACT | ESTIMATED if name != "invalid scale"], QUICK),
)
def test_the_corrected_prior_integrates_to_one(name):
    model = build((EXACT | ESTIMATED)[name][0])
    assert_right(evidence(model, potentials=declared(model)), 0.0)


def test_the_prior_is_divided_as_a_whole_and_the_result_says_so():
    with pm.Model() as model:
        N("y", N("x", N("m", 0, 2), 1, transform=T.log, initval=1.0), 0.5, observed=0.2)
    result = evidence(model)
    variance = 5.25
    positive = log_ndtr(0.2 * 5 / variance / np.sqrt(5 * 0.25 / variance))
    assert_right(result, stats.norm.logpdf(0.2, 0, variance**0.5) + positive + log(2))
    assert "divided as a whole" in repr(result)


def test_a_closed_form_follows_pinned_variables():
    with pm.Model() as model:
        N("x", N("m"), 1, transform=T.log, initval=1.0)
    audited = audit(model, without=["m"])
    grid = np.linspace(-30, 3, 3000)
    for mean in (-2.0, 1.5):
        points = np.column_stack([np.full_like(grid, mean), grid])
        mass = np.trapezoid(np.exp(audited.target.log_density(points)), grid)
        assert mass == pytest.approx(1, abs=1e-5)
    assert not audited.mass_depends_on


def test_an_estimated_mass_is_taken_at_the_pinned_values():
    with pm.Model() as model:
        N("x", pm.Data("gap", 1.0) * np.array([0, 1]), 1, transform=T.ordered)
    audited = audit(model, data_names=["gap"])
    mass = log_prior_mass(audited, np.random.default_rng(0), at=np.array([0, 0, -1.0]))
    assert audited.mass_depends_on == {"gap"}
    assert_near(mass.log_value, mass.mcse, log_ndtr(-(0.5**0.5)), cap=0.005)


def test_a_vague_prior_that_underflows_is_not_taken_for_an_invalid_one():
    with pm.Model() as model:
        N("y", 0, tau=pm.Gamma("tau", 0.001, 0.001), observed=1.0)
        pm.Gamma("z", 2, pt.exp(N("eta", 0, 1000) * 100), observed=1.0)
        pm.NegativeBinomial("n", mu=pt.exp(N("slope") * 2000), alpha=2, observed=3)
        N("masked", pt.switch((m := N("m")) > 0, pt.sqrt(m), 0), observed=1.0)
    assert not audit(model).findings.weighted


@pytest.mark.parametrize("far", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_prior_draws_are_those_that_the_sampler_saw(far):
    edge = 4.0 if far else 0.0
    with pm.Model() as model:
        x = ordered(2)
        z = N("z")
        pm.Potential("p", pt.switch(z > edge, 0, -np.inf))
        N("child", x[1] + z, 1)
        pm.Bernoulli("coin", 0.25)
    audited, rng = audit(model, potentials=PRIOR), np.random.default_rng(0)
    draws = audited.dataset(prior_points(audited, rng), rng, prior=True)
    mean_z = stats.truncnorm.mean(edge, np.inf)
    assert draws["z"].min() > edge
    assert draws["x"].mean(("chain", "draw")).values == pytest.approx([-0.564, 0.564], abs=0.08)
    assert draws["child"].mean() == pytest.approx(0.564 + mean_z, abs=0.1)
    assert draws["coin"].mean() == pytest.approx(0.25, abs=0.03)
    part = audited.dataset(prior_points(audited, rng, only=["x"]), rng, prior=True)
    assert part["x"].mean(("chain", "draw")).values == pytest.approx([-0.564, 0.564], abs=0.08)
    assert np.ptp(part["z"].values) == 0
