"""empirical_prior against brute-force integrals, optimality conditions and outside references."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import optimize, special, stats

import pmdecide as dec
from pmdecide.draws import posterior
from pmdecide.empirical.prior import fit as fitting
from pmdecide.empirical.prior.families import KINDS
from pmdecide.model.latent.element_likelihood import ElementLikelihood
from pmdecide.stats.mixture_weights import mixture_weights

SIZE = 200
RNG = np.random.default_rng(3)
EFFECT = (RNG.random(SIZE) < 0.3) * RNG.normal(0, 3, SIZE)
ERRORS = RNG.uniform(0.5, 2, SIZE)
X = EFFECT + ERRORS * RNG.normal(size=SIZE)
HEAVY = EFFECT + ERRORS * RNG.standard_t(3, SIZE)
COUNTS = RNG.poisson(2 * ERRORS * np.exp(EFFECT / 3))
HITS = RNG.binomial(8, special.expit(EFFECT / 2))
REPEATS = EFFECT + RNG.standard_cauchy((3, SIZE))
GENES = [f"gene {i}" for i in range(SIZE)]


def model_of(observe, prior=pm.Normal, **parameters):
    with pm.Model(coords={"gene": GENES}) as model:
        observe(prior("effect", dims="gene", **parameters))
    return model


def estimates(x, errors=1.0):
    with pm.Model() as model:
        pm.Normal("x", pm.Normal("effect", shape=np.shape(x)), errors, observed=x)
    return model


def fit(model, family="point_normal", name="effect", **options):
    return dec.empirical_prior(name, family=family, model=model, random_seed=1, **options)


# Each model, and its log likelihood by SciPy at a column of values.
CASES = {
    "normal": (
        lambda: model_of(lambda e: pm.Normal("x", e, ERRORS, observed=X)),
        lambda t: stats.norm.logpdf(X, t, ERRORS),
    ),
    "positive": (
        lambda: model_of(lambda e: pm.Normal("x", e, ERRORS, observed=X), pm.HalfNormal),
        lambda t: stats.norm.logpdf(X, t, ERRORS),
    ),
    "Student": (
        lambda: model_of(lambda e: pm.StudentT("x", nu=3, mu=e, sigma=ERRORS, observed=HEAVY)),
        lambda t: stats.t.logpdf(HEAVY, 3, t, ERRORS),
    ),
    "Laplace": (
        lambda: model_of(lambda e: pm.Laplace("x", e, ERRORS, observed=HEAVY)),
        lambda t: stats.laplace.logpdf(HEAVY, t, ERRORS),
    ),
    "several Cauchy": (
        lambda: model_of(lambda e: pm.Cauchy("x", e, 1, observed=REPEATS)),
        lambda t: sum(stats.cauchy.logpdf(row, t) for row in REPEATS),
    ),
    "log rate": (
        lambda: model_of(lambda e: pm.Poisson("y", 2 * ERRORS * pm.math.exp(e), observed=COUNTS)),
        lambda t: stats.poisson.logpmf(COUNTS, 2 * ERRORS * np.exp(t.clip(max=50))),
    ),
    "rate": (
        lambda: model_of(
            lambda e: pm.Poisson("y", ERRORS * e, observed=COUNTS), pm.Exponential, lam=1
        ),
        lambda t: stats.poisson.logpmf(COUNTS, ERRORS * t),
    ),
    "log odds": (
        lambda: model_of(lambda e: pm.Binomial("y", 8, logit_p=e, observed=HITS)),
        lambda t: stats.binom.logpmf(HITS, 8, special.expit(t)),
    ),
    "chance": (
        lambda: model_of(lambda e: pm.Binomial("y", 8, e, observed=HITS), pm.Uniform),
        lambda t: stats.binom.logpmf(HITS, 8, t),
    ),
}


def brute_force(result, log_likelihood, cells=2000):
    """By the midpoint rule on each side of the mode, from nothing but the table of the prior."""
    values, weights = [], []
    for c in result.prior.itertuples():
        if c.kind == "point":
            values, weights = [*values, [c.location]], [*weights, [c.weight]]
            continue
        reach = {"normal": 9, "laplace": 20, "uniform": 1}[c.kind] * c.scale
        ends = np.clip([c.location - reach, c.location + reach], c.lower, c.upper)
        shares = (np.arange(cells) + 0.5) / cells
        at = np.concatenate([c.location + shares * (end - c.location) for end in ends])
        shape = {"normal": stats.norm, "laplace": stats.laplace}.get(c.kind)
        mass = np.abs(ends - c.location).repeat(cells)
        mass = mass * (shape.pdf(at, c.location, c.scale) if shape else 1)
        values, weights = [*values, at], [*weights, c.weight * mass / mass.sum()]
    at, weights = np.concatenate(values)[:, None], np.concatenate(weights)[:, None]
    joint = weights * np.exp(log_likelihood(at))
    chances = joint / joint.sum(axis=0)
    mean = (chances * at).sum(axis=0)
    below, null, above = (chances.T @ (np.sign(at[:, 0] - result.mode) == s) for s in (-1, 0, 1))
    return np.log(joint.sum(axis=0)).sum(), {
        "mean": mean,
        "sd": np.sqrt((chances * (at - mean) ** 2).sum(axis=0)),
        "lfdr": null,
        "lfsr": null + np.minimum(below, above),
    }


QUICK = {(case, family) for case, family in zip(CASES, 2 * list(KINDS), strict=False)}
QUICK |= {("normal", "point_laplace"), ("normal", "unimodal")}


@pytest.mark.parametrize(
    ("case", "family"),
    [
        pytest.param(case, family, marks=[pytest.mark.slow] * ((case, family) not in QUICK))
        for case in CASES
        for family in KINDS
    ],
)
def test_the_likelihood_and_posteriors_are_those_of_the_prior_and_the_draws_follow(case, family):
    build, log_likelihood = CASES[case]
    result = fit(build(), family, draws=250)
    value, expected = brute_force(result, log_likelihood)
    assert result.log_marginal_likelihood - result.shortfall == pytest.approx(value, abs=2e-3)
    for name, column in expected.items():
        np.testing.assert_allclose(result.posterior[name], column, atol=1e-3, rtol=1e-3)
    drawn = posterior(result.idata)["effect"].stack(sample=["chain", "draw"])
    assert (abs((drawn == result.mode).mean("sample") - expected["lfdr"]) < 2.1e-3).all()
    assert (abs(drawn.mean("sample") - expected["mean"]) < 0.1 * expected["sd"] + 0.01).all()
    assert drawn.var("sample").sum() == pytest.approx((expected["sd"] ** 2).sum(), rel=0.01)


def test_the_point_normal_prior_is_the_maximum_of_its_closed_form():
    def loss(p):
        slab = stats.norm.pdf(X, 0, np.hypot(p[1], ERRORS))
        return -np.log(p[0] * stats.norm.pdf(X, 0, ERRORS) + (1 - p[0]) * slab).sum()

    best = optimize.minimize(loss, [0.5, 2], method="Nelder-Mead", tol=1e-9)
    result = fit(estimates(X, ERRORS))
    assert result.log_marginal_likelihood == pytest.approx(-best.fun, abs=1e-5)
    assert [result.null_probability, result.prior["scale"][1]] == pytest.approx(best.x, rel=1e-3)


@pytest.mark.parametrize("family", ["scale_mixture", "unimodal", "nonparametric"])
def test_no_component_of_the_family_could_raise_the_likelihood(family):
    """Lindsay's condition, on a finer grid than any that the search tried."""
    result = fit(estimates(X, ERRORS), family, null_weight=1)
    at = np.linspace(-15, 15, 3000)[:, None]

    def marginal(kind, position):
        if kind == "uniform":
            return (special.ndtr((position - X) / ERRORS) - special.ndtr(-X / ERRORS)) / position
        centre, scale = (position, 0) if kind == "point" else (0, position)
        return stats.norm.pdf(X, centre, np.hypot(scale, ERRORS))

    density = sum(
        c.weight * marginal(c.kind, c.scale if c.kind == "normal" else (c.lower or c.upper))
        for c in result.prior.itertuples()
    )
    assert (marginal(KINDS[family], at) / density).mean(axis=1).max() < 1 + 1e-3


def test_the_weights_are_those_that_em_reaches():
    table = stats.norm.pdf(X, 0, np.hypot(ERRORS, np.array([0, 1, 3, 9, 27])[:, None]))
    counts, slow = np.arange(SIZE) % 3 + 1.0, np.full(5, 0.2)
    for _ in range(5000):
        slow = slow * (table @ (counts / (slow @ table))) + [4, 0, 0, 0, 0]
        slow /= slow.sum()
    weights, value = mixture_weights(list(table), counts, np.ones(5), 4.0)
    np.testing.assert_allclose(weights, slow, atol=1e-4)
    assert value == pytest.approx(counts @ np.log(slow @ table) + 4 * np.log(slow[0]), abs=1e-5)
    assert weights[-1] == 0


AWKWARD = {
    "an outlier far in the slab's tail": (np.r_[1.5 * np.tile(X / X.std(), 10), 70], 1.0),
    "errors over nine decades": (X, np.geomspace(1e-4, 1e5, SIZE)),
    "large and precise": (1e6 * EFFECT + X, ERRORS),
    "tiny units": (1e-7 * X, 1e-7 * ERRORS),
    "all the same": (np.zeros(5), 1.0),
}


@pytest.mark.parametrize(
    "family",
    [
        "point_normal",
        *(pytest.param(f, marks=pytest.mark.slow) for f in ("point_laplace", "unimodal")),
    ],
)
@pytest.mark.parametrize("case", AWKWARD)
def test_quadrature_agrees_with_the_closed_forms_on_awkward_data(case, family, monkeypatch):
    model = estimates(*AWKWARD[case])
    exact = fit(model, family, null_weight=1)
    monkeypatch.setattr(fitting, "as_normal", lambda *_: None)
    general = fit(model, family, null_weight=1)
    assert "closed form" in exact.assumptions[0]
    assert "quadrature" in general.assumptions[0]
    assert general.log_marginal_likelihood == pytest.approx(exact.log_marginal_likelihood, abs=0.02)
    if family != "unimodal":  # Its grids differ in their last digits.
        gap = abs(general.posterior - exact.posterior)
        assert (gap["mean"] + gap["sd"] <= 0.01 * exact.posterior["sd"] + 1e-12).all()


def test_null_effects_are_not_passed_off_as_small_ones():
    x = stats.norm.ppf((np.arange(1000) + 0.5) / 1000)
    model = estimates(1.03 * x / x.std())
    for family in ("point_normal", "scale_mixture", "unimodal", "nonparametric"):
        usual, highest = fit(model, family), fit(model, family, null_weight=1)
        assert highest.discoveries().sum() > 900
        assert usual.discoveries().sum() == 0
        assert usual.log_marginal_likelihood == pytest.approx(
            highest.log_marginal_likelihood, abs=1e-3
        )
        assert 0 < usual.shortfall < 2
        assert "null_weight=10" in str(usual)


def test_a_few_effects_do_not_lose_their_spike_to_a_wide_slab():
    """Normal quantiles, whose best prior is a slab alone, though half might be null."""
    model = estimates(1.6 * stats.norm.ppf((np.arange(100) + 0.5) / 100))
    assert fit(model, null_weight=1).discoveries().all()
    assert fit(model).discoveries().sum() < 10


@pytest.mark.parametrize("half", [1, 8])
def test_uniform_noise_has_its_closed_form(half):
    x = EFFECT + half * np.random.default_rng(0).uniform(-1, 1, SIZE)
    result = fit(model_of(lambda e: pm.Uniform("x", e - half, e + half, observed=x)))
    null, scale = result.null_probability, result.prior["scale"].max()
    spike = null * (abs(x) < half)
    total = spike + (1 - null) * np.diff(special.ndtr(np.c_[x - half, x + half] / scale))[:, 0]
    value = result.log_marginal_likelihood - result.shortfall
    assert value == pytest.approx(np.log(total / 2 / half).sum(), abs=1e-3)
    np.testing.assert_allclose(result.posterior["lfdr"], spike / total, atol=1e-4)


def test_likelihoods_that_differ_only_in_a_wall_do_not_share_a_row():
    x = ERRORS * (1 + COUNTS % 3)
    model = model_of(lambda e: pm.Uniform("x", 0, e, observed=x), pm.HalfNormal)
    result = fit(model, "nonparametric")
    np.testing.assert_allclose(result.raw, x, rtol=1e-5)
    value = brute_force(result, lambda t: stats.uniform.logpdf(x, 0, t.clip(min=1e-9)))[0]
    assert result.log_marginal_likelihood - result.shortfall == pytest.approx(value)


@pytest.mark.parametrize(
    "observe",
    [
        lambda e: pm.Poisson(
            "y", pm.Data("size", ERRORS) * np.c_[[2, 3]] * pm.math.exp(e), observed=[HITS, COUNTS]
        ),
        lambda e: pm.Binomial("y", 8, logit_p=e[::-1][:, None], observed=np.c_[HITS, HITS // 2]),
        lambda e: [pm.Gamma("x", 2, e, observed=ERRORS), pm.Normal("one", e[7], observed=1.0)],
    ],
)
def test_some_elements_alone_have_the_likelihoods_that_they_have_among_all(observe):
    whole = ElementLikelihood(model_of(observe), "effect", None, None)
    chosen, rows = np.array([150, 7, 31]), np.arange(SIZE) % 3
    rows[chosen] = range(3)
    values = np.array([[0.3, 1.1, 2.0], [-1.0, 0.2, 4.0]])
    np.testing.assert_allclose(
        whole.restricted(chosen, rows)(values), whole(values[:, rows])[:, chosen]
    )


def test_an_overflow_in_one_element_is_not_taken_for_a_tie():
    def observe(effect):
        pm.Poisson("y", np.eye(SIZE) @ pm.math.exp(effect), observed=COUNTS)
        pm.Poisson("unrelated", 2.0, observed=3)

    with np.errstate(all="ignore"):
        assert ElementLikelihood(model_of(observe), "effect", None, None).has_data.all()


def test_narrow_second_peaks_are_found_and_steep_slopes_cost_no_panels():
    squares = fit(model_of(lambda e: pm.Normal("x", e**2, 1e-3, observed=1 + X**2)))
    np.testing.assert_allclose(squares.posterior["mean"], 0, atol=1e-3)
    np.testing.assert_allclose(squares.posterior["sd"], np.sqrt(1 + X**2), rtol=1e-3)
    assert fit(CASES["log rate"][0](), max_values=400 * SIZE).checks


def test_a_bambi_group_effect_gives_the_same_as_in_pymc():
    bmb = pytest.importorskip("bambi")
    data = pd.DataFrame({"y": COUNTS, "g": np.arange(SIZE) // 4})
    found = fit(bmb.Model("y ~ 0 + (1|g)", data, family="poisson"), name="1|g")
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(pm.Normal("effect", shape=50)[data.g.values]), observed=COUNTS)
    np.testing.assert_allclose(found.summary(), fit(model).summary(), atol=1e-4)


def test_dozens_of_elements_fail_a_check():
    result = fit(estimates(X[:30], ERRORS[:30]))
    assert [check.name for check in result.checks if not check.passed] == ["Elements"]


def test_effects_about_another_centre_fail_the_check_until_the_mode_is_estimated():
    model = estimates(X + 6, ERRORS)
    assert [check.name for check in fit(model).checks if not check.passed] == ["Family"]
    result = fit(model, mode="estimate")
    assert all(check.passed for check in result.checks)
    assert result.mode == pytest.approx(6, abs=0.3)
    for other in (result.mode - 0.03, result.mode + 0.03):
        assert fit(model, mode=other).log_marginal_likelihood < result.log_marginal_likelihood


def test_the_answer_does_not_depend_on_how_the_model_is_written():
    expected, order = fit(estimates(X, ERRORS)), np.random.default_rng(0).permutation(SIZE)
    with pm.Model() as non_centred:
        effect = pm.Deterministic("effect", pm.HalfNormal("tau") * pm.Normal("z", shape=SIZE))
        pm.Normal("first", effect[order[:50]], ERRORS[order[:50]], observed=X[order[:50]])
        pm.Normal("rest", effect[order[50:]], ERRORS[order[50:]], observed=X[order[50:]])
    with pm.Model() as table:
        effect = pm.Flat("effect", shape=(10, 20))
        pm.Normal("x", np.eye(SIZE) @ effect.ravel(), pm.Data("s", ERRORS), observed=X)
    with pm.Model() as potential:
        parts = [pm.DiracDelta.dist(0.0), pm.Normal.dist()]
        effect = pm.Mixture("effect", [0.5, 0.5], parts, shape=SIZE)
        pm.Potential("score", pm.logp(pm.Normal.dist(effect, ERRORS), X).sum())
    others = fit(non_centred), fit(table), fit(potential, potentials={"score": "likelihood"})
    for other in others:
        assert other.log_marginal_likelihood == pytest.approx(expected.log_marginal_likelihood)
        np.testing.assert_allclose(other.summary(), expected.summary(), atol=1e-4)
    assert others[1].posterior["mean"].shape == (10, 20)


def test_named_dimensions_give_the_same():
    pmd = pytest.importorskip("pymc.dims")
    with pm.Model(coords={"gene": GENES}) as model:
        x, errors = (pmd.as_xtensor(v, dims=["gene"]) for v in (X, ERRORS))
        pmd.Normal("x", pmd.HalfNormal("effect", 1, dims="gene"), errors, observed=x)
    xr.testing.assert_allclose(fit(model).posterior, fit(CASES["positive"][0]()).posterior)


@pytest.mark.filterwarnings("ignore:Data in")
@pytest.mark.parametrize("family", ["point_laplace", "unimodal"])
@pytest.mark.parametrize("noise", [pm.Normal, pm.Logistic])
def test_an_element_with_no_data_keeps_the_prior(noise, family):
    with pm.Model() as model:
        noise("x", pm.Normal("effect", shape=SIZE + 1), 1.0, observed=np.r_[X, np.nan])
        pm.Poisson("unrelated", 2.0, observed=3)
    with pm.Model() as complete:
        noise("x", pm.Normal("effect", shape=SIZE), 1.0, observed=X)
    result = fit(model, family)
    expected = fit(complete, family).log_marginal_likelihood + stats.poisson.logpmf(3, 2)
    assert result.log_marginal_likelihood == pytest.approx(expected, abs=1e-3)
    last, prior = result.summary().iloc[-1], brute_force(result, lambda t: 0 * t)[1]
    assert np.isnan(last["raw"])
    assert last[list(prior)].tolist() == pytest.approx([x[0] for x in prior.values()], abs=1e-3)
    assert posterior(result.idata)["effect"][..., -1].std() == pytest.approx(last["sd"], rel=0.03)


def test_a_deterministic_rate_gets_the_range_of_its_likelihood():
    with pm.Model(coords={"gene": GENES}) as model:
        rate = pm.Deterministic("rate", pm.math.exp(pm.Normal("z", dims="gene")), dims="gene")
        pm.Poisson("y", ERRORS * rate, observed=COUNTS)
    found, expected = (
        fit(model, "unimodal", "rate", mode=2),
        fit(CASES["rate"][0](), "unimodal", mode=2),
    )
    xr.testing.assert_allclose(found.posterior, expected.posterior, atol=1e-3)


def test_an_invalid_parameter_rules_out_only_its_own_element():
    model = model_of(lambda e: pm.Poisson("y", 2 * ERRORS + e, observed=COUNTS + 1))
    result = fit(model)

    def log_likelihood(t):
        return stats.poisson.logpmf(COUNTS + 1, (2 * ERRORS + t).clip(min=0))

    assert result.log_marginal_likelihood - result.shortfall == pytest.approx(
        brute_force(result, log_likelihood)[0], abs=2e-3
    )


def test_the_result_feeds_a_decision_and_keeps_the_data_that_it_was_fitted_to():
    with pm.Model(coords={"gene": GENES}) as model:
        effect, x = pm.Normal("effect", dims="gene"), pm.Data("data", HEAVY)
        pm.Deterministic("residual", x - effect, dims="gene")
        pm.StudentT("x", nu=3, mu=effect, sigma=ERRORS, observed=x)
    result = fit(model)
    pm.set_data({"data": 0 * HEAVY}, model=model)
    draws = posterior(result.idata)
    assert result.idata is result.idata
    np.testing.assert_allclose((draws["residual"] + draws["effect"])[0, 0], HEAVY)
    loss = dec.losses.false_discovery(lambda d: d["effect"] == 0, 0.1)
    chosen = dec.decide(result.idata, loss).action == "reject"
    assert chosen.any()
    assert (chosen == result.discoveries(0.1)).all()
    assert result.posterior["lfdr"].where(chosen).mean() <= 0.1


@pytest.mark.parametrize("family", ["point_laplace", "nonparametric"])
def test_the_result_prints_plots_and_exports(family):
    import matplotlib.pyplot as plt

    result = fit(CASES["log odds"][0](), family)
    assert f"{result.log_marginal_likelihood:,.2f}" in str(result)
    assert "gene " in result._repr_html_()
    assert list(result.summary().index) == GENES
    assert result.to_datatree()["posterior"]["lfsr"].shape == (SIZE,)
    assert result.plot().get_ylabel() == "Posterior mean"
    assert result.plot(kind="prior").get_xlabel() == "effect"
    plt.close("all")
    copy = pickle.loads(pickle.dumps(result))
    xr.testing.assert_identical(posterior(copy.idata), posterior(result.idata))


def observe(mean, **options):
    return pm.Normal("x", mean, **{"sigma": 1.0, "observed": X} | options)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda e: observe(e + 1e-3 * e[::-1]), "reads several elements"),
        (lambda e: observe(e - e.mean()), "reads several elements"),
        (lambda e: observe(pm.math.maximum(e, e[np.r_[1:SIZE, 0]])), "reads several elements"),
        (
            lambda e: pm.Uniform("x", e + e[::-1] - 1, e + e[::-1] + 1, observed=X),
            "reads several elements",
        ),
        (lambda e: observe(e, sigma=pm.HalfNormal("sigma")), "also reads 'sigma'.*pm.do"),
        (lambda e: observe(pm.Normal("child", e)), "No observation reads 'effect'"),
        (
            lambda e: observe(e, sigma=1.0 * (np.arange(SIZE) != 7)),
            "sigma > 0, which fails at position 7",
        ),
        (lambda e: observe(e, observed=np.r_[X[1:], np.inf]), "'x' at position 199 is zero"),
        (lambda e: observe(e[0]), "Only one element"),
    ],
)
def test_a_model_that_is_not_element_by_element_is_refused(build, words):
    with pytest.raises(dec.ModelError, match=words):
        fit(model_of(build))


def test_a_constrained_prior_is_refused():
    with pytest.raises(dec.ModelError, match="constrain each other"):
        fit(model_of(observe, pm.ZeroSumNormal))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"family": "normal"}, "family must be 'point_normal'"),
        ({"name": "efect"}, "Did you mean 'effect'"),
        ({"mode": -1}, "lies between 0 and inf"),
        ({"mode": "mean"}, "a number, 'estimate' or None"),
        ({"null_weight": 0.5}, "from 1"),
        ({"draws": 3}, "at least 25"),
    ],
)
def test_malformed_options_are_refused(options, words):
    with pytest.raises(dec.InputError, match=words):
        fit(CASES["positive"][0](), **options)


def test_limits_on_memory_stop_only_what_would_pass_them():
    result = fit(estimates(X), draws=1000, max_values=1000)
    with pytest.raises(dec.LimitError, match="need no draws"):
        _ = result.idata
    with pytest.raises(dec.LimitError, match="not normal"):
        fit(CASES["Student"][0](), max_values=1000)


@pytest.mark.slow
@pytest.mark.parametrize("slab", ["Normal", "Laplace"])
def test_a_mixture_with_a_spike_gives_empirical_bayes_the_same_maximum(slab):
    x, errors = X[:60], ERRORS[:60]
    with pm.Model() as model:
        null, parts = pm.Beta("null", 1, 1), [pm.DiracDelta.dist(0.0)]
        parts.append(getattr(pm, slab).dist(0, pm.HalfNormal("tau")))
        pm.Normal("x", pm.Mixture("effect", [null, 1 - null], parts, shape=60), errors, observed=x)
    expected = fit(model, f"point_{slab.lower()}", null_weight=1)
    found = dec.empirical_bayes(["null", "tau"], model=model, random_seed=1)
    assert found.log_marginal_likelihood == pytest.approx(
        expected.log_marginal_likelihood, abs=5e-3
    )
    assert found.estimate["null"] == pytest.approx(expected.null_probability, abs=2e-3)
    zeros = (posterior(found.idata)["effect"] == 0).mean(["chain", "draw"])
    np.testing.assert_allclose(zeros, expected.posterior["lfdr"], atol=0.04)


@pytest.mark.parametrize("unit", [1e-12, 1e11, 1e22])
def test_every_observation_is_read_in_any_units(unit):
    plain, scaled = (fit(estimates(u * X, u * ERRORS)) for u in (1.0, unit))
    expected = plain.log_marginal_likelihood - SIZE * np.log(unit)
    assert scaled.log_marginal_likelihood == pytest.approx(expected, abs=1e-4)
    np.testing.assert_allclose(scaled.posterior["lfdr"], plain.posterior["lfdr"], atol=1e-4)
