"""Ordinary priors and likelihoods pass the audit untouched, and do have mass 1."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from scipy import stats
from scipy.special import logsumexp

import pmdecide as dec
from pmdecide.evidence.marginal import log_evidence
from pmdecide.model.audit.audited import audit
from pmdecide.model.audit.distribution import Distribution
from pmdecide.model.audit.refusals import check_likelihood
from tests.evidence.common import as_draws, assert_right, build, evidence
from tests.harness import assert_near

N, T = pm.Normal, pm.distributions.transforms
PYMC_5 = pm.__version__.startswith("5.")
PYMC_6_3 = pm.__version__.startswith("6.3.")
COV = np.array([[1, 0.3], [0.3, 2]])
GRID = np.linspace(0, 1, 4)[:, None]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

SCALARS = [
    lambda x: pm.Beta(x, 2, 3),
    lambda x: pm.Beta(x, 0.05, 0.05),
    lambda x: pm.Kumaraswamy(x, 2, 3),
    lambda x: pm.Exponential(x, 2),
    lambda x: pm.Laplace(x, 0, 1),
    lambda x: pm.AsymmetricLaplace(x, kappa=2, mu=0, b=1),
    lambda x: pm.StudentT(x, 4),
    lambda x: pm.HalfStudentT(x, 4, 2),
    lambda x: pm.Cauchy(x, 0, 1),
    lambda x: pm.HalfCauchy(x, 2),
    lambda x: pm.InverseGamma(x, 3, 2),
    lambda x: pm.ChiSquared(x, 3),
    lambda x: pm.Weibull(x, 2, 1.5),
    lambda x: pm.Wald(x, 1, 2),
    lambda x: pm.Wald(x, mu=1, lam=2, alpha=1),
    lambda x: pm.Pareto(x, 3, 1),
    lambda x: pm.SkewNormal(x, alpha=3),
    lambda x: pm.SkewStudentT(x, a=3, b=4),
    lambda x: pm.Triangular(x, lower=0, upper=3, c=1),
    lambda x: pm.Gumbel(x, 0, 2),
    lambda x: pm.Logistic(x, 0, 2),
    lambda x: pm.LogitNormal(x, 0, 1),
    lambda x: pm.Rice(x, 1, 2),
    lambda x: pm.Moyal(x, 0, 2),
    lambda x: pm.ExGaussian(x, mu=0, sigma=1, nu=2),
    lambda x: pm.ExGaussian(x, mu=0, sigma=1, nu=0.04),
    lambda x: pm.Dirichlet(x, [1.0, 2.0]),
    lambda x: pm.StickBreakingWeights(x, 2.0, 1),
    lambda x: pm.HalfNormal(x, default_transform=T.log_exp_m1),
    lambda x: pm.VonMises(x, 0.5, 2, default_transform=None),
    lambda x: pm.Truncated(x, pm.Gamma.dist(2, 1), lower=1, upper=3),
    lambda x: pm.Truncated(x, pm.Exponential.dist(1), upper=1),
    lambda x: pm.NormalMixture(x, [0.3, 0.7], [-1, 2], [1, 0.5]),
    lambda x: pm.Mixture(x, [0.3, 0.7], [pm.Gamma.dist(2, 1), pm.LogNormal.dist()]),
    lambda x: pm.Mixture(x, [0.3, 0.7], [pm.HalfNormal.dist(), N.dist()]),
    lambda x: pm.Interpolated(x, np.array([0, 1, 3.0]), np.array([1, 5, 2.0])),
    lambda x: pm.Gamma(x, 2, 1, default_transform=None),
    lambda x: pm.Beta(x, 2, 3, default_transform=None),
    lambda x: pm.LogNormal(x, default_transform=None),
    lambda x: pm.CustomDist(x, dist=lambda size: pt.exp(N.dist(size=size))),
    lambda x: pm.CustomDist(x, dist=lambda size: pt.abs(N.dist(size=size))),
]


def test_scalar_priors_by_quadrature():
    model = build(lambda: [make(f"x{i}") for i, make in enumerate(SCALARS)])
    audited = audit(model)
    assert not audited.notes
    assert not audited.findings.weighted
    steps, width = np.linspace(-11, 11, 20_000, retstep=True)
    points = np.repeat(np.sinh(steps)[:, None], len(SCALARS), axis=1)
    terms = [term.sum() for (term,) in audited.findings.terms.values()]
    values = np.nan_to_num(audited.space.function(terms)(points), nan=-np.inf, posinf=-np.inf)
    log_masses = logsumexp(values, b=width * np.cosh(steps), axis=1)
    wrong = {i: mass for i, mass in enumerate(log_masses) if not abs(mass) < 2e-3}
    assert not wrong


@pytest.mark.parametrize("name", ["Gamma", "Dirichlet"])
def test_a_prior_that_underflows_is_right_or_refused(name):
    """PyMC 5 gives zero density to nearly half of each, so its draws stop short."""
    rng = np.random.default_rng(0)
    logs = np.log(rng.gamma(1.001, size=(2, 4, 1000))) - rng.exponential(1000, (2, 4, 1000))
    if name == "Gamma":
        model, points = build(lambda: pm.Gamma("x", 0.001, 0.001)), logs[0] + np.log(1000)
    else:
        model, points = build(lambda: pm.Dirichlet("x", [0.001, 0.001])), (logs[0] - logs[1]) / 2
    if PYMC_5:
        with pytest.raises(dec.ModelError, match=r"'x'.*underflows"):
            log_evidence(audit(model), points[abs(points) < 370].reshape(1, -1, 1), rng)
    else:
        found = log_evidence(audit(model), points[..., None], rng)
        assert_near(found.log_value, found.mcse, 0, cap=0.01)


def named_dimensions():
    import pymc.dims as pmd

    pm.modelcontext(None).add_coords({"a": range(3), "b": range(2)})
    pmd.HalfNormal("half", 1, dims="a")
    pmd.Beta("beta", 2, 3, dims="b")
    pmd.Dirichlet("shares", pmd.as_xtensor(np.array([1, 2, 3.0]), dims=("a",)), core_dims="a")
    pmd.ZeroSumNormal("one_axis", sigma=2.0, core_dims="a")
    pmd.ZeroSumNormal("two_axes", sigma=2.0, core_dims=("a", "b"))
    pmd.ZeroSumNormal("rows", sigma=2.0, core_dims="a", dims=("b", "a"))
    pmd.Uniform("uniform", -1, 2, dims="b")
    pmd.TruncatedNormal("truncated", 0, 1, lower=0, dims="b")
    if hasattr(pmd, "VonMises"):
        pmd.VonMises("angle", 0, 2)


def simplexes():
    pm.Dirichlet("three", np.arange(1.0, 4))
    pm.Dirichlet("four", np.arange(1.0, 5))
    pm.Dirichlet("rows", np.full((2, 3), 2.0))
    pm.Dirichlet("other_transform", np.full(3, 3.0), default_transform=T.SumTo1())
    pm.StickBreakingWeights("sticks", 2.0, 3)


def zero_sums():
    pm.ZeroSumNormal("plain", sigma=2.5, shape=4)
    pm.ZeroSumNormal("two_axes", sigma=0.5, shape=(3, 3), n_zerosum_axes=2)
    pm.ZeroSumNormal("rows", sigma=np.array([[0.5], [2.0]]), shape=(2, 3))
    pm.ZeroSumNormal("scaled", sigma=pm.LogNormal("s", 0, 0.3), shape=3)


def dependent_bounds():
    pm.TruncatedNormal("truncated", N("m"), 1, lower=0)
    pm.Uniform("uniform", 0, pm.Gamma("u", 3, 1))


def matrices():
    pm.MatrixNormal("matrix", np.zeros((2, 2)), rowcov=COV, colcov=np.eye(2) / 2)
    pm.KroneckerNormal("kronecker", np.zeros(4), covs=[COV, np.eye(2) / 2], sigma=0.5)
    pm.MvStudentT("student", nu=5, mu=np.zeros(2), scale=COV)
    pm.MvNormal("precision", mu=np.zeros(2), tau=COV)


def covariances():
    pm.WishartBartlett("bartlett", np.eye(2), 6)
    if not PYMC_5:
        pm.Wishart("wishart", nu=5, V=COV)
        pm.LKJCorr("correlation", n=2, eta=pm.LogNormal("e", 1, 0.3))


def series():
    pm.GaussianRandomWalk("walk", init_dist=N.dist(), steps=2)
    pm.GaussianRandomWalk("default_start", steps=2)
    pm.AR("ar", [0.5], init_dist=N.dist(), shape=3)
    start = pm.MvNormal.dist(np.zeros(2), np.eye(2))
    pm.MvGaussianRandomWalk("walks", mu=np.zeros(2), cov=np.eye(2), init_dist=start, steps=1)
    pm.EulerMaruyama("sde", 0.5, lambda x, a: (-a * x, 1.0), (0.5,), init_dist=N.dist(), shape=2)


def garch():
    pm.GARCH11("x", 0.5, 0.2, 0.3, 1.0, shape=2)


def gaussian_processes():
    pm.gp.HSGP(m=[3], c=1.5, cov_func=pm.gp.cov.ExpQuad(1, 1.0)).prior("basis", X=GRID)
    pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(1, 1.0)).prior("latent", X=GRID[::3])


def angles():
    pm.VonMises("peaked", [0.5, np.pi], 2)
    pm.Uniform("flat", -np.pi, np.pi, default_transform=T.circular)


SLOW = [
    zero_sums,
    named_dimensions,
    simplexes,
    matrices,
    covariances,
    series,
    garch,
    gaussian_processes,
]


@pytest.mark.parametrize(
    "builder",
    [
        dependent_bounds,
        angles,
        *(pytest.param(builder, marks=pytest.mark.slow) for builder in SLOW),
    ],
)
def test_other_priors_by_bridge_sampling(builder):
    result = evidence(build(builder))
    assert_right(result, 0.0)
    # That release's LKJCorr lacks a Jacobian, and so has a mass to divide out.
    assert (result.log_prior_mass != 0) == (PYMC_6_3 and builder is covariances)


@pytest.mark.parametrize("start", [None, 10])
def test_the_default_start_of_a_series_is_pointed_out(start):
    with pm.Model() as model:
        given = {"init_dist": N.dist(0, start)} if start else {}
        pm.GaussianRandomWalk("walk", steps=2, **given)
        pm.AR("y", [0.5], observed=np.zeros(3), **given)
    assert sum("Normal(0, 100)" in note for note in audit(model).notes) == (0 if start else 2)


def test_discrete_and_censored_likelihoods_pass():
    with pm.Model() as model:
        pm.BetaBinomial("a", n=5, alpha=1, beta=2, observed=2)
        pm.ZeroInflatedPoisson("b", 0.5, 2, observed=0)
        pm.HurdleGamma("c", 0.5, 2, 1, observed=0.0)
        pm.Censored("d", N.dist(), -1, 1, observed=1.0)
        pm.OrderedProbit("e", 0.0, [-1, 1], observed=1, compute_p=False)
        pm.Multinomial("f", 2, [0.5, 0.5], observed=[1, 1])
    check_likelihood(model)
    assert not any(Distribution(model, rv).has_own_logp for rv in model.observed_RVs)
    tail = stats.norm.cdf(-1)
    chances = [4 / 21, 0.5 + 0.5 * np.exp(-2), 0.5, tail, 1 - 2 * tail, 0.5]
    assert_right(evidence(model, as_draws(unused=np.zeros((1, 9)))), np.log(chances).sum())


def sparse_process(approx):
    process = pm.gp.MarginalApprox(cov_func=pm.gp.cov.ExpQuad(1, 1.0), approx=approx)
    process.marginal_likelihood("y", GRID, GRID[::3], np.arange(4.0), sigma=1.0)


def process_evidence():
    covariance = np.exp(-0.5 * (GRID - GRID.T) ** 2) + np.eye(4)
    return stats.multivariate_normal.logpdf(np.arange(4.0), cov=covariance)


MISSING = np.array([0.5, np.nan])
LIKELIHOODS = {
    "Potential": (
        lambda: pm.Potential("p", pm.logp(N.dist(N("x"), 1), 0.5)),
        stats.norm.logpdf(0.5, 0, 2**0.5),
    ),
    "black box": (
        lambda: N("y", wrap_py([pt.dscalar], [pt.dscalar])(np.copy)(N("x")), observed=0.5),
        stats.norm.logpdf(0.5, 0, 2**0.5),
    ),
    "largest of three": (
        lambda: pm.CustomDist("x", dist=lambda size: pt.max(N.dist(size=3))),
        0.0,
    ),
    "imputed normal": (lambda: N("y", observed=MISSING), stats.norm.logpdf(0.5)),
    "imputed gamma": (lambda: pm.Gamma("y", 2, 1, observed=MISSING), stats.gamma.logpdf(0.5, 2)),
    "partly imputed vector": (
        lambda: pm.MvNormal("y", [0, 0.0], COV, observed=MISSING),
        stats.norm.logpdf(0.5),
    ),
    "observed CAR": (
        lambda: pm.CAR("y", np.zeros(2), 1 - np.eye(2), 0.5, 2.0, observed=[0.5, 1]),
        stats.multivariate_normal.logpdf([0.5, 1], cov=np.linalg.inv([[2, -1], [-1, 2]])),
    ),
    "Gaussian process": (
        lambda: pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, 1.0)).marginal_likelihood(
            "y", GRID, np.arange(4.0), sigma=1.0
        ),
        process_evidence(),
    ),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_likelihoods(name):
    builder, exact = LIKELIHOODS[name]
    model = build(builder)
    assert_right(
        evidence(model, potentials={"p": "likelihood"} if model.potentials else None), exact
    )


@pytest.mark.parametrize("approx", ["VFE", "FITC"])
def test_a_sparse_process_is_a_likelihood_and_a_bound_is_called_one(approx):
    result = evidence(build(lambda: sparse_process(approx)))
    assert ("lower bound" in result.assumptions[0]) == (approx == "VFE")
    assert result.log_marginal_likelihood == pytest.approx(process_evidence(), abs=0.05)


def test_an_angle_whose_posterior_straddles_the_cut():
    data = np.array([3.0, -3.1, 2.9, -2.8])
    model = build(lambda: pm.VonMises("y", pm.VonMises("mu", 0.5, 1), 4, observed=data))
    resultant = np.exp(0.5j) + 4 * np.exp(1j * data).sum()
    exact = np.log(np.i0(abs(resultant)) / np.i0(1) / (2 * np.pi * np.i0(4)) ** len(data))
    mu = np.random.default_rng(0).vonmises(np.angle(resultant), abs(resultant), (4, 500))
    assert_right(evidence(model, as_draws(mu=mu)), exact)
