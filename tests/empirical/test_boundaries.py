"""Maxima on several boundaries at once, against closed forms and constrained optimisers."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats
from scipy.special import expit, logit, xlogy

import pmdecide as dec
from tests.empirical.common import assert_matches, fit
from tests.harness import assert_near
from tests.models.marginal_likelihoods import maximum_of

slow = pytest.mark.slow
CUT = stats.chi2.ppf(0.95, 1) / 2
ORDERED = pm.distributions.transforms.ordered


def best(function, *starts, **options):
    """The highest value that SciPy's constrained optimiser finds from any of the starts."""
    options |= {"method": "SLSQP", "tol": 1e-11}
    runs = (optimize.minimize(lambda x: -function(x), start, **options) for start in starts)
    return max(-run.fun for run in runs if run.success)


def assert_ends(result, name, profile, limits=(-np.inf, np.inf)):
    """Each end is where the true profile crosses the cut, or a limit that it does not exclude."""
    row = result.summary().loc[name]
    assert row["interval"] == "profile"
    assert row["lower"] <= row["estimate"] <= row["upper"], name
    for end in (row["lower"], row["upper"]):
        if end not in limits:
            assert result.log_marginal_likelihood - profile(end) == pytest.approx(CUT, abs=0.03)
        elif np.isfinite(end):
            assert result.log_marginal_likelihood - profile(end) < CUT + 0.03


@pytest.mark.parametrize(
    ("counts", "trials", "latent"),
    [
        ([5, 6, 4, 5, 5, 6, 4, 5, 7, 3], 20, False),
        pytest.param([5, 6, 4, 5, 5, 6, 4, 5, 7, 3], 20, True, marks=slow),
        pytest.param([31, 28, 33, 26, 30, 35, 29, 27], 50, True, marks=slow),
    ],
)
def test_two_variables_that_go_to_infinity_together(counts, trials, latent):
    with pm.Model() as model:
        a, b = pm.HalfNormal("a", 50), pm.HalfNormal("b", 50)
        pm.Deterministic("mean", a / (a + b))
        if latent:
            pm.Binomial("y", trials, pm.Beta("p", a, b, shape=len(counts)), observed=counts)
        else:
            pm.BetaBinomial("y", n=trials, alpha=a, beta=b, observed=counts)
    result, rate = fit(model, ["a", "b"]), np.mean(counts) / trials
    top = stats.binom.logpmf(counts, trials, rate).sum()
    assert_matches(result, {"a": np.inf, "b": np.inf, "mean": rate}, top)
    others = np.geomspace(1, 1000, 2000)[:, None]
    for name, other in ("ab", "ba"):

        def profile(end, name=name, other=other):
            logs = stats.betabinom.logpmf(counts, trials, **{name: end, other: others})
            return logs.sum(axis=1).max()

        assert_ends(result, name, profile)
    if latent:
        table = result.shrinkage()
        np.testing.assert_allclose(table["shrunken"], rate, atol=2e-3)
        assert (table["upper"] - table["lower"]).min() > 0.08


@pytest.mark.parametrize("counts", [[12, 0, 5, 3], [0, 12, 0, 5, 3, 0], [0, 20, 0]])
def test_a_face_of_a_simplex(counts):
    with pm.Model() as model:
        pm.Multinomial("y", 20, pm.Dirichlet("w", np.full(len(counts), 5.0)), observed=counts)
    result, shares = fit(model, "w", profile=True), np.array(counts) / 20
    top = stats.multinomial.logpmf(counts, 20, shares)
    assert result.log_marginal_likelihood == pytest.approx(top, abs=1e-4)
    np.testing.assert_allclose(result.estimate["w"], shares, rtol=1e-4)
    np.testing.assert_array_equal(result.at_boundary["w"], shares % 1 == 0)
    assert result.estimate["w"].sum() == pytest.approx(1, abs=1e-12)
    for i, count in enumerate(counts):

        def profile(end, count=count):
            return top + np.subtract(*stats.binom.logpmf(count, 20, [end, count / 20]))

        assert_ends(result, f"w[{i}]", profile, (0, 1))


def test_weights_of_a_scale_mixture_come_off_their_faces_in_profiles():
    rng, scales = np.random.default_rng(0), np.hypot(1, [0, 0.5, 1, 2, 4, 8])
    y = np.where(rng.random(300) < 0.2, rng.normal(0, 3, 300), 0) + rng.normal(size=300)
    with pm.Model() as model:
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(6)), np.zeros(6), scales, observed=y)
    result, densities = fit(model, "w", profile=True), stats.norm.pdf(y[:, None], 0, scales)

    def profile(i=None, end=None):
        bounds = [(end, end) if k == i else (0, 1) for k in range(6)]
        total = optimize.LinearConstraint(np.ones(6), 1, 1)
        mean = best(
            lambda w: np.log(densities @ w).mean(), np.ones(6) / 6, bounds=bounds, constraints=total
        )
        return 300 * mean

    assert_matches(result, {"w[1]": 0, "w[2]": 0, "w[5]": 0}, profile())
    assert result.other_maxima.empty
    for i in range(6):
        assert_ends(result, f"w[{i}]", lambda end, i=i: profile(i, end), (0, 1))


def effects_of_rank(order, rank):
    """Rows with unit noise, whose likeliest covariance is the sample's, shrunk and clipped."""
    rng = np.random.default_rng(4)
    y = rng.normal(size=(30, rank)) @ rng.normal(1, 1, (rank, order))
    y += 0.6 * rng.normal(size=y.shape)
    values, vectors = np.linalg.eigh(y.T @ y / 30)
    assert (values > 1).sum() == rank
    return y, (vectors * np.maximum(values - 1, 0)) @ vectors.T


def with_covariance(y, centred, **options):
    order = y.shape[1]
    with pm.Model() as model:
        sds = pm.HalfNormal.dist(3, shape=order)
        root = pm.LKJCholeskyCov("L", n=order, eta=1, sd_dist=sds, **options)
        root = pm.math.expand_packed_triangular(order, root) if options else root[0]
        if centred:
            effects = pm.MvNormal("u", np.zeros(order), chol=root, shape=y.shape)
        else:
            effects = pm.Normal("z", shape=y.shape) @ root.T
        pm.Normal("y", effects, 1, observed=y)
    return model


def log_marginal(y, covariance):
    total = covariance + np.eye(len(covariance))
    squares = np.trace(np.linalg.solve(total, y.T @ y))
    return -(len(y) * np.linalg.slogdet(2 * np.pi * total)[1] + squares) / 2


@pytest.mark.parametrize(
    ("order", "rank", "centred"),
    [
        (2, 1, True),
        pytest.param(2, 1, False, marks=slow),
        pytest.param(3, 1, True, marks=slow),
        pytest.param(4, 2, True, marks=slow),
    ],
)
def test_a_singular_covariance(order, rank, centred):
    y, covariance = effects_of_rank(order, rank)
    result = fit(with_covariance(y, centred), "L", profile=["L_stds", "L_corr"])
    sds, table = np.sqrt(np.diag(covariance)), result.summary()
    estimate = {f"L_stds[{i}]": sd for i, sd in enumerate(sds)}
    assert_matches(result, estimate, log_marginal(y, covariance))
    assert list(table.index[: order + 1]) == [*estimate, "L_corr[0, 1]"]
    assert not table[["lower", "upper"]].isna().any().any()
    if centred:
        shrunken = y @ np.linalg.solve(covariance + np.eye(order), covariance)
        np.testing.assert_allclose(
            result.idata["posterior"]["u"].mean(["chain", "draw"]), shrunken, atol=2e-3
        )
    starts = [
        np.eye(order).ravel() + np.random.default_rng(k).normal(0, 0.3, order**2) for k in (0, 1)
    ]

    def squared(root):
        return root.reshape(order, order) @ root.reshape(order, order).T

    def profile(function, end):
        held = optimize.NonlinearConstraint(lambda root: function(squared(root)), end, end)
        return best(lambda root: log_marginal(y, squared(root)), *starts, constraints=held)

    assert_ends(result, "L_stds[1]", lambda end: profile(lambda s: s[1, 1] ** 0.5, end))
    for i in range(1, order):

        def correlation(s, i=i):
            return s[0, i] / np.sqrt(s[0, 0] * s[i, i])

        row = table.loc[name := f"L_corr[0, {i}]"]
        assert row["at_boundary"] == (rank == 1)
        assert row["estimate"] == pytest.approx(
            correlation(covariance), abs=1e-12 + 1e-3 * (rank > 1)
        )
        assert_ends(result, name, lambda end: profile(correlation, 0.999999 * end), (-1, 1))


@pytest.mark.parametrize("small", [0.003, 0.01])
def test_a_singular_covariance_with_a_tiny_sd_has_no_correlation_beyond_one(small):
    """The smaller sd is within 0.03 standard errors of zero, and then its correlation is 0 / 0."""
    covariance = np.outer([1.5, small], [1.5, small])
    total = np.eye(2) + covariance - 0.05 * np.outer([-small, 1.5], [-small, 1.5])
    white = np.linalg.qr(np.random.default_rng(0).normal(size=(30, 2)))[0] * 30**0.5
    y = white @ np.linalg.cholesky(total).T
    result = fit(with_covariance(y, centred=False), "L")
    assert_matches(result, {"L_stds[0]": 1.5}, log_marginal(y, covariance))
    estimate = result.summary()["estimate"]
    assert estimate["L_stds[1]"] == pytest.approx(small, abs=0.004)
    assert estimate.get("L_corr[0, 1]") == (1 if estimate["L_stds[1]"] else None)


@pytest.mark.parametrize("centred", [False, pytest.param(True, marks=slow)])
def test_a_covariance_of_zero(centred):
    y, covariance = effects_of_rank(2, 0)
    result = fit(with_covariance(y, centred, compute_corr=False), "L")
    table = result.summary()
    assert not table["estimate"].any()
    assert table.loc[["L_stds[0]", "L_stds[1]"], "at_boundary"].all()
    assert "L_corr[0, 1]" not in table.index
    assert result.log_marginal_likelihood == pytest.approx(log_marginal(y, covariance), abs=1e-4)
    assert not any("just inside" in note for note in result.assumptions)
    assert "highest at L_stds[0] = 0 (on its boundary)" in repr(result)


@slow
def test_a_correlation_matrix_of_rank_one():
    y, covariance = effects_of_rank(3, 1)
    with pm.Model() as model:
        root = pm.LKJCorr("R", n=3, eta=1)
        if has_wall := root.ndim < 2:
            # PyMC 5 bounds each correlation alone, so singular matrices are a wall.
            matrix = pm.math.concatenate([[1.0], root])[np.array([[0, 1, 2], [1, 0, 3], [2, 3, 0]])]
            root = pt.linalg.cholesky(matrix)
        root = pm.HalfNormal("sds", shape=3)[:, None] * root
        pm.Normal("y", pm.Normal("z", shape=y.shape) @ root.T, 1, observed=y)
    if has_wall:
        with pytest.raises((dec.ModelError, dec.ConvergenceError), match=r"'R\["):
            fit(model, ["sds", "R"])
        return
    result = fit(model, ["sds", "R"])
    estimate = {f"sds[{i}]": covariance[i, i] ** 0.5 for i in range(3)}
    assert_matches(result, estimate, log_marginal(y, covariance))
    np.testing.assert_array_equal(result.estimate["R"][:, 0], np.sign(covariance[0]))
    assert result.upper["R"][1, 0] == 1


def test_the_intervals_of_a_bivariate_meta_analysis_are_those_of_metafor():
    """Berkey et al. (1998), by `rma.mv(method = "ML")` and `confint`."""
    y = np.array([[0.47, -0.32], [0.2, -0.6], [0.4, -0.12], [0.26, -0.31], [0.56, -0.39]])
    packed = [[75, 30, 77], [57, 9, 8], [21, 7, 14], [29, 9, 15], [148, 72, 304]]
    errors = np.array(packed)[:, [[0, 1], [1, 2]]] / 1e4
    with pm.Model() as model:
        root = pm.LKJCholeskyCov("L", n=2, eta=1, sd_dist=pm.HalfNormal.dist(1))[0]
        effects = pm.MvNormal("theta", pm.Flat("mu", shape=2), chol=root, shape=(5, 2))
        pm.MvNormal("y", effects, cov=errors, observed=y)
    table = fit(model, ["mu", "L"], profile=["L_stds", "L_corr"]).summary()
    found = table.loc[["L_stds[0]", "L_stds[1]", "L_corr[0, 1]"], ["estimate", "lower", "upper"]]
    expected = [[0.08368, 0, 0.2521], [0.16169, 0.09102, 0.36374], [0.69923, -1, 1]]
    np.testing.assert_allclose(found, expected, rtol=3e-3)


@pytest.mark.parametrize("centred", [True, pytest.param(False, marks=slow)])
def test_crossed_effects_with_two_scales_at_zero(centred):
    y = np.random.default_rng(3).normal(size=(5, 8))
    y += 5 - 0.8 * (y.mean(axis=0) + y.mean(axis=1, keepdims=True))
    with pm.Model() as model:
        effects = []
        for name, shape in (("rows", (5, 1)), ("columns", 8)):
            mean, scale = pm.Normal(f"{name}_mean", 0, 10), pm.Uniform(f"{name}_sd", 0, 100)
            own = pm.Normal(name, *((mean, scale) if centred else ()), shape=shape)
            effects.append(own if centred else mean + scale * own)
        pm.Normal("y", sum(effects), pm.Uniform("sigma", 0, 100), observed=y)
    found = optimize.minimize_scalar(
        lambda sigma: -stats.multivariate_normal.logpdf(y.ravel(), cov=200 + sigma**2 * np.eye(40)),
        bounds=(0.1, 10),
    )
    result = fit(model, ["rows_sd", "columns_sd", "sigma"])
    assert_matches(result, {"rows_sd": 0, "columns_sd": 0, "sigma": found.x}, -found.fun)
    assert (result.idata_with_uncertainty["posterior"]["rows_sd"].std() > 0.05).item()


@pytest.mark.parametrize("centred", [True, pytest.param(False, marks=slow)])
def test_three_kinds_of_boundary_in_a_model_of_counts(centred):
    y = np.random.default_rng(1).binomial(8, 0.4, (12, 3))
    with pm.Model() as model:
        mean, tau = pm.Flat("mean"), pm.HalfNormal("tau")
        own = pm.Normal("u", *((mean, tau) if centred else ()), shape=(12, 1))
        rates = pm.math.exp(own if centred else mean + tau * own)
        share, alpha = pm.Beta("share", 1, 1), pm.HalfFlat("alpha")
        pm.ZeroInflatedNegativeBinomial("y", share, mu=rates, alpha=alpha, observed=y)
    result = fit(model, ["mean", "tau", "share", "alpha"])
    estimate = {"mean": np.log(y.mean()), "tau": 0, "alpha": np.inf}
    assert_matches(result, estimate, stats.poisson.logpmf(y, y.mean()).sum())
    assert result.estimate["share"] == 1


def test_an_ordered_vector_with_ties_is_an_isotonic_regression():
    y = np.array([1, 3, 2, 1.6, 6])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", np.arange(5), transform=ORDERED), 1, observed=y)
    result, pooled = fit(model, "x"), optimize.isotonic_regression(y).x
    estimate = {f"x[{i}]": value for i, value in enumerate(pooled)}
    assert_matches(result, estimate, stats.norm.logpdf(y, pooled).sum())
    assert np.ptp(result.estimate["x"][1:4].to_numpy()) == 0
    assert any("x[1], x[2] and x[3] each tie" in note for note in result.assumptions)

    def profile(end):
        below, above = (optimize.isotonic_regression(part).x for part in (y[:2], y[3:]))
        return stats.norm.logpdf(y, np.r_[below.clip(max=end), end, above.clip(min=end)]).sum()

    assert_ends(result, "x[2]", profile)


def test_cutpoints_of_empty_categories():
    counts = np.array([0, 5, 0, 8, 7, 0])
    with pm.Model() as model:
        cuts = pm.Normal("cuts", np.arange(5), transform=ORDERED)
        pm.OrderedLogistic("y", 0, cuts, observed=np.repeat(range(6), counts), compute_p=False)
    result = fit(model, "cuts")
    estimate = {f"cuts[{i}]": cut for i, cut in enumerate(logit(counts.cumsum()[:-1] / 20))}
    assert_matches(result, estimate, xlogy(counts, counts / 20).sum())
    assert expit(result.upper["cuts"][0]) == pytest.approx(1 - np.exp(-CUT / 20), rel=0.01)


def test_an_empty_baseline_takes_every_coefficient_to_infinity():
    counts = np.array([0, 4, 7])
    with pm.Model() as model:
        a, b = pm.Flat("a"), pm.Flat("b", shape=2)
        pm.Deterministic("second", a + b[0])
        pm.Binomial("y", 10, logit_p=a + b @ np.eye(3)[1:], observed=counts)
    result, top = fit(model, ["a", "b"]), stats.binom.logpmf(counts, 10, counts / 10).sum()
    assert_matches(
        result, {"a": -np.inf, "b[0]": np.inf, "b[1]": np.inf, "second": logit(0.4)}, top
    )

    def profile(end):
        return best(
            lambda a: stats.binom.logpmf(counts, 10, expit([a[0], a[0] + end, logit(0.7)])).sum(),
            [-1],
        )

    assert_ends(result, "b[0]", profile)


SQUARES = np.subtract.outer(range(25), range(25)) ** 2 / 2


def process_in_noise(y):
    with pm.Model() as model:
        shape = pm.math.exp(-SQUARES / pm.Gamma("length", 2, 1) ** 2)
        covariance = np.eye(25) + pm.HalfNormal("amplitude") ** 2 * shape
        pm.MvNormal("y", np.zeros(25), covariance, observed=y)
    return fit(model, ["amplitude", "length"])


@pytest.mark.parametrize(("seed", "length"), [(128, 2.2), (54, 0), (180, 0), (93, np.inf)])
def test_an_amplitude_just_off_zero_at_a_few_length_scales(seed, length):
    """These data sets have a maximum that is only 0.002 to 0.011 above that of no process."""
    y = 0.9 * np.random.default_rng(seed).normal(size=25)

    def log_marginal(amplitude, length=length):
        shape = np.exp(-SQUARES / max(length, 1e-3) ** 2)
        return stats.multivariate_normal.logpdf(y, cov=np.eye(25) + amplitude**2 * shape)

    inside = {"length": length} if 0 < length < np.inf else {}
    estimate, top = maximum_of(log_marginal, amplitude=0.1, **inside)
    assert_matches(process_in_noise(y), {"length": length} | estimate, top, rounding=0.01)


@pytest.mark.parametrize("seed", [1, 3])
def test_an_amplitude_of_zero_leaves_its_length_scale_idle(seed):
    y = 0.85 * np.random.default_rng(seed).normal(size=25)
    result = process_in_noise(y)
    assert_matches(result, {"amplitude": 0}, stats.norm.logpdf(y).sum())
    row = result.summary().loc["length", ["estimate", "lower", "upper", "at_boundary"]]
    np.testing.assert_array_equal(row.astype(float), [np.nan, 0, np.inf, 0])
    assert "any value of length" in " ".join(result.assumptions)

    def profile(end):
        shapes = (np.exp(-SQUARES / length**2) for length in np.geomspace(0.1, 1e4, 60))
        return max(stats.multivariate_normal.logpdf(y, cov=np.eye(25) + end**2 * s) for s in shapes)

    assert_ends(result, "amplitude", profile, (0,))


def test_a_lower_plateau_does_not_make_a_clear_maximum_flat():
    """Each barrier is centred so far from the top that its path ends on a plateau."""
    rng = np.random.default_rng(3)
    y = rng.normal(size=25) * rng.uniform(0.85, 1.1)
    variance = (y**2).mean()
    estimate = {"amplitude": np.sqrt(variance - 1), "length": 0}
    assert_matches(process_in_noise(y), estimate, stats.norm.logpdf(y, 0, variance**0.5).sum())

    rng = np.random.default_rng(13)
    y = rng.normal(size=(12, 1)) @ rng.normal(0, 0.6, (1, 2)) + 0.95 * rng.normal(size=(12, 2))
    covariance = y.T @ y / 12 - np.eye(2)
    estimate = {f"L_stds[{i}]": covariance[i, i] ** 0.5 for i in range(2)}
    result = fit(with_covariance(y, centred=bool(rng.integers(2))), "L")
    assert_matches(result, estimate, log_marginal(y, covariance))


def test_a_total_scale_of_zero_leaves_its_shares_idle():
    y = np.array([0.3, -0.5, 0.1, 0.4, -0.6, 0.2])
    with pm.Model() as model:
        share = pm.Beta("share", 1, 1)
        pairs = share**0.5 * pm.Normal("pairs", shape=3)[np.arange(6) // 2]
        own = (1 - share) ** 0.5 * pm.Normal("own", shape=6)
        pm.Normal("y", pm.HalfNormal("scale") * (pairs + own), 1, observed=y)
    result = fit(model, ["scale", "share"])
    assert_matches(result, {"scale": 0}, stats.norm.logpdf(y).sum())
    assert np.isnan(result.estimate["share"])
    assert (result.lower["share"], result.upper["share"]) == (0, 1)
    drawn = result.idata_with_uncertainty["posterior"]
    assert drawn["scale"].std() > 0.1
    assert 0.01 < drawn["share"].min() == drawn["share"].max() < 0.99


@pytest.mark.parametrize("family", [pm.HalfNormal, pm.Exponential])
def test_a_centred_scale_of_zero_for_skewed_latent_values(family):
    """A stochastic frontier whose residuals lean the wrong way is an ordinary normal."""
    y = np.random.default_rng(0).gamma(30, size=25)
    assert stats.skew(y) > 0
    with pm.Model() as model:
        spread = {"sigma" if family is pm.HalfNormal else "scale": pm.HalfNormal("spread")}
        frontier = pm.Flat("top") - family("shortfall", **spread, shape=25)
        pm.Normal("y", frontier, pm.HalfNormal("noise"), observed=y)
    result = fit(model, ["top", "spread", "noise"])
    log_maximum = stats.norm.logpdf(y, y.mean(), y.std()).sum()
    assert_matches(result, {"spread": 0, "noise": y.std()}, log_maximum)
    # The likelihood falls only with the cube of the spread, so the top is extrapolated far.
    assert_near(result.estimate["top"], result.mcse["top"], y.mean(), cap=0.02 * stats.sem(y))


@pytest.mark.parametrize(
    ("zeros", "at_risk"), [(30, 1), (200, 1), pytest.param(200, 0.95, marks=slow)]
)
def test_a_tiny_shape_keeps_its_mass_below_the_least_float(zeros, at_risk):
    y = np.r_[3, np.zeros(zeros, int)]
    with pm.Model() as model:
        rate = pm.Gamma("rate", pm.HalfFlat("a"), 1, shape=len(y))
        exposed = pm.Bernoulli("exposed", at_risk, shape=len(y)) if at_risk < 1 else 1
        pm.Poisson("y", exposed * rate, observed=y)

    def log_marginal(a):
        return np.log(at_risk * stats.nbinom.pmf(y, a, 0.5) + (1 - at_risk) * (y == 0)).sum()

    result, (estimate, top) = fit(model, "a"), maximum_of(log_marginal, a=0.02)
    assert_matches(result, estimate, top)
    if zeros == 30:
        # The rule that suits the maximum is far too narrow at the lower end.
        for end in (result.lower, result.upper):
            assert top - log_marginal(float(end["a"])) == pytest.approx(CUT, abs=0.04)
