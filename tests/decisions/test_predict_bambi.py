"""Bambi's predictions, against formulas worked by hand and against the model that it builds."""

from inspect import signature

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pmdecide as dec
from tests.decisions.common import assert_within_error
from tests.decisions.predictions import assert_moments, constant, predicted

bmb = pytest.importorskip("bambi")
pytestmark = pytest.mark.filterwarnings("ignore")

RNG, N = np.random.default_rng(0), 24
TABLE = pd.DataFrame(
    {
        "x": RNG.normal(2, 0.5, N),
        "w": RNG.normal(size=N),
        "y": RNG.uniform(0.35, 0.9, N),
        "k": RNG.integers(0, 4, N),
        "j": RNG.integers(1, 4, N),
        "n": RNG.integers(4, 9, N),
        "hit": np.arange(N) % 2,
        "g": np.tile(list("abc"), N // 3),
        "site": np.repeat([7, 9], N // 2),
        "arm": np.tile(list("uuvvwwwu"), N // 8),
        "grade": pd.Categorical.from_codes(np.arange(N) % 3, ["low", "mid", "high"], ordered=True),
        "state": np.tile(["none", "right"], N // 2),
    }
)
NEW = pd.DataFrame({"x": [1.0, 2.5], "n": [3, 20], "k": [1, 4], "j": [2, 6]})


def built(formula, alias=None, **options):
    if "hsgp" in formula and "drop_first" not in signature(pm.gp.HSGP).parameters:
        pytest.skip("Bambi cannot build an hsgp term on this PyMC")
    model = bmb.Model(bmb.Formula(*formula.split("; ")), TABLE, **options)
    model.set_alias(alias or {})
    model.build()
    return model


def of(distribution, weight=1.0):
    """The mean and variance of a distribution that is mixed with zeros."""
    mean = weight * distribution.mean()
    return mean, weight * (distribution.var() + distribution.mean() ** 2) - mean**2


ETA = 0.2 + 0.3 * NEW["x"].to_numpy()
MU, P, TRIALS = np.exp(ETA), special.expit(ETA), NEW["n"].to_numpy()
POISSON, NEGATIVE = stats.poisson(MU), stats.nbinom(3, 3 / (3 + MU))
GAMMA, BINOMIAL = stats.gamma(3, scale=MU / 3), stats.binom(TRIALS, P)
FAMILIES = {
    "gaussian": ("y", {"sigma": 2}, of(stats.norm(ETA, 2))),
    "t": ("y", {"sigma": 2, "nu": 9}, of(stats.t(9, ETA, 2))),
    "laplace": ("y", {"b": 2}, of(stats.laplace(ETA, 2))),
    "asymmetriclaplace": (
        "y",
        {"b": 2, "kappa": 1.5},
        of(stats.laplace_asymmetric(1.5, ETA, 0.5)),
    ),
    "exgaussian": ("y", {"sigma": 2, "nu": 1}, of(stats.exponnorm(0.5, ETA, 2))),
    "lognormal": ("y", {"sigma": 0.3}, of(stats.lognorm(0.3, scale=MU))),
    "vonmises": ("y", {"kappa": 50}, (ETA, stats.vonmises(50).expect(np.square))),
    "beta": ("y", {"kappa": 5}, of(stats.beta(5 * P, 5 - 5 * P))),
    "gamma": ("y", {"alpha": 3}, of(stats.gamma(3, scale=1 / ETA / 3))),
    "exponential": ("y", {}, of(stats.expon(scale=MU))),
    "weibull": ("y", {"alpha": 2}, of(stats.weibull_min(2, scale=MU / special.gamma(1.5)))),
    "wald": ("y", {"lam": 9}, (ETA**-0.5, ETA**-1.5 / 9)),
    "bernoulli": ("hit", {}, of(stats.bernoulli(P))),
    "binomial": ("p(k, n)", {}, of(BINOMIAL)),
    "beta_binomial": ("p(k, n)", {"kappa": 5}, of(stats.betabinom(TRIALS, 5 * P, 5 - 5 * P))),
    "poisson": ("k", {}, of(POISSON)),
    "negativebinomial": ("k", {"alpha": 3}, of(NEGATIVE)),
    "zero_inflated_poisson": ("k", {"psi": 0.7}, of(POISSON, 0.7)),
    "zero_inflated_binomial": ("p(k, n)", {"psi": 0.7}, of(BINOMIAL, 0.7)),
    "zero_inflated_negativebinomial": ("k", {"psi": 0.7, "alpha": 3}, of(NEGATIVE, 0.7)),
    "hurdle_poisson": ("k", {"psi": 0.7}, of(POISSON, 0.7 / POISSON.sf(0))),
    "hurdle_negativebinomial": ("k", {"psi": 0.7, "alpha": 3}, of(NEGATIVE, 0.7 / NEGATIVE.sf(0))),
    "hurdle_gamma": ("y", {"psi": 0.7, "alpha": 3}, of(GAMMA, 0.7)),
    "hurdle_lognormal": ("y", {"psi": 0.7, "sigma": 0.3}, of(stats.lognorm(0.3, scale=MU), 0.7)),
}
BY_LEVEL = ["categorical", "cumulative", "sratio", "multinomial", "dirichlet_multinomial"]
BUILT_IN = bmb.defaults.families.BUILTIN_FAMILIES


@pytest.mark.parametrize("family", sorted(set(BUILT_IN) - set(BY_LEVEL)))
def test_every_family_has_its_mean_and_variance(family):
    response, values, moments = FAMILIES[family]
    model = built(f"{response} ~ x", family=family)
    draws = constant(model, {"Intercept": 0.2, "x": 0.3, **values})
    assert_moments(predicted(model, draws, response, NEW[["x", "n"]])[response], *moments)


@pytest.mark.parametrize("family", BY_LEVEL[:3])
def test_categories_have_their_chances(family):
    model, x = built("grade ~ x", family=family), NEW[["x"]].to_numpy()
    if family == "categorical":
        values = {"Intercept": [0.5, -1], "x": [0.3, 0.6]}
        chances = special.softmax([0, 0.5, -1] + x * [0, 0.3, 0.6], axis=1)
    else:
        values = {"threshold": [-0.5, 1], "x": 0.3}
        first, second = special.expit([-0.5, 1] - 0.3 * x).T
        second = second - first if family == "cumulative" else second * (1 - first)
        chances = np.column_stack([first, second, 1 - first - second])
    found = predicted(model, constant(model, values), ["p", "grade"], NEW)
    np.testing.assert_allclose(found["p"].sel(grade_dim=["low", "mid", "high"])[0, 0], chances)
    mean = chances @ [0, 1, 2]
    assert_moments(found["grade"], mean, chances @ [0, 1, 4] - mean**2)


@pytest.mark.parametrize("family", BY_LEVEL[3:])
def test_counts_by_level_add_up_to_the_new_totals(family):
    model, totals = built("c(k, j) ~ x", family=family), np.array([[3], [10]])
    if family == "multinomial":
        draws, chances, spread = constant(model, {"Intercept": 0.2, "x": 0.3}), [1 - P, P], 1
    else:
        draws = constant(model, {"Intercept": [0, 0.2], "x": [0, 0.3]})
        chances, spread = [1 - P, P], (totals + 1 + MU[:, None]) / (2 + MU[:, None])
    chances = np.transpose(chances)
    found = predicted(model, draws, "c(k, j)", NEW)["c(k, j)"]
    assert found["c(k, j)_dim"].values.tolist() == ["k", "j"]
    assert_moments(found, totals * chances, totals * chances * (1 - chances) * spread)


@pytest.mark.parametrize(
    ("response", "lower", "upper"),
    [
        ("truncated(y, 0.3)", 0.3, np.inf),
        ("truncated(y, ub=n)", -np.inf, TRIALS),
        ("constrained(y, 0, 1)", 0, 1),
        ("censored(y, state)", -np.inf, np.inf),
        ("weighted(y, n)", -np.inf, np.inf),
    ],
)
def test_bounds_on_the_response(response, lower, upper):
    model = built(f"{response} ~ x")
    draws = constant(model, {"Intercept": 0.2, "x": 0.3, "sigma": 2})
    truth = stats.truncnorm((lower - ETA) / 2, (upper - ETA) / 2, ETA, 2)
    assert_moments(predicted(model, draws, "y", NEW)["y"], *of(truth))


HSGP = "hsgp(x, m=5, c=2)"


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ offset(w) + offset(n) + x + offset(2)", {}),
        ("y ~ x * arm + C(site) + g:arm", {}),
        ("y ~ 0 + arm + S(g) + scale(x):center(w)", {}),
        ("y ~ bs(x, df=5) + poly(w, 2) + log(n)", {"center_predictors": False}),
        ("y ~ x + (x | g) + (1 | site) + (0 + arm | g:site)", {}),
        ("y ~ (0 + poly(x, 2) | C(site)); sigma ~ w + (1 | g)", {"noncentered": False}),
        (f"y ~ w + {HSGP}; sigma ~ hsgp(x, w, m=3, c=2, centered=True)", {}),
        ("y ~ 0 + hsgp(x, by=g, m=4, c=2) + offset(w)", {}),
        ("arm ~ x + g + (1 | site)", {"family": "categorical"}),
        ("k ~ x + arm", {"family": "poisson", "priors": {"arm": bmb.Prior("Horseshoe")}}),
        ("y ~ x + arm + (w | g)", {"alias": {"arm": "A", "w|g": "W", "mu": "m", "Intercept": "I"}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rows_that_were_fitted_get_the_values_of_the_pymc_model(formula, options):
    """In any order of the rows, and of the labels and the axes of the draws."""
    model = built(formula, **options)
    pymc_model = model.backend.model
    names = [v.name for v in [*pymc_model.free_RVs, *pymc_model.deterministics]]
    fixed = {rv: np.full(rv.shape.eval(mode="FAST_COMPILE"), 0.5) for rv in pymc_model.free_RVs}
    fixed = {rv: x + RNG.uniform(0, 0.3, x.shape) for rv, x in fixed.items()}
    values = pm.draw([pm.do(pymc_model, fixed)[name] for name in names], mode="FAST_COMPILE")
    draws = constant(model, dict(zip(names, values, strict=True)), (1, 200))
    truths = draws[[name for name in names if "__obs__" in draws[name].dims]]
    for part in model.backend.distributional_components.values():
        if part.design_matrix_without_intercept is not None:
            intercept, terms = part.component.intercept_term, part.component.common_terms.values()
            level = draws[intercept.alias or intercept.name]
            slopes = [
                draws[t.alias or t.name].values.reshape(200, -1, level[0, 0].size) for t in terms
            ]
            gain = part.design_matrix_without_intercept.mean(0) @ np.concatenate(slopes, axis=1)
            draws[level.name] = level - gain.reshape(level.shape)
    draws = draws.drop_dims("__obs__").drop_vars([n for n in names if n.endswith("_offset")])
    draws = draws.isel(dict.fromkeys(draws.indexes, slice(None, None, -1))).transpose()
    rows = [17, 3, 4, 12, 3]
    for data, where in [(None, slice(None)), (TABLE.iloc[rows], rows), (TABLE[5:6], [5])]:
        found = predicted(model, draws, list(truths), data)
        for name, truth in truths.items():
            np.testing.assert_allclose(found[name][0, 0], truth[0, 0, where], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("noncentered", [True, False])
def test_each_new_group_has_its_own_effects(noncentered):
    model = built("y ~ 1 + (x | g); sigma ~ 1 + (1 | g)", noncentered=noncentered)
    values = {"Intercept": 1, "1|g": [-9, 0, 9], "1|g_sigma": 3, "x|g": 1, "x|g_sigma": 2}
    values |= {"sigma_Intercept": 0, "sigma_1|g": 0, "sigma_1|g_sigma": 0.5}
    rows = pd.DataFrame({"g": ["new", "a", "other", "new", "new"], "x": [0, 2, 0, 0, 2]})
    found = predicted(model, constant(model, values), ["mu", "sigma"], rows)
    mu = found["mu"]
    assert_moments(mu, [1, -6, 1, 1, 1], [9, 0, 9, 9, 25])
    assert (mu[..., 0] == mu[..., 3]).all()
    assert_moments(mu[..., 0] - mu[..., 2], 0, 18)
    assert_moments(mu[..., 0] - 6 * np.log(found["sigma"][..., 0]), 1, 18)
    assert_moments(mu[0:1, :, 0] - mu[1, :, 0].values, 0, 18)
    alone = predicted(model, constant(model, values), "mu", rows[2:3])
    np.testing.assert_allclose(alone["mu"][..., 0], mu[..., 2])


def test_groups_are_known_by_value_and_new_ones_vary_by_level():
    model = built("y ~ 0 + (0 + arm | site)")
    values = {"arm|site": [[1, 2, 3], [4, 5, 6]], "arm|site_sigma": [1, 2, 3], "sigma": 1}
    draws = constant(model, values)
    rows = {"site": [9.0, 8.0, 8.0], "arm": ["v", "u", "w"]}
    found = predicted(model, draws, "mu", rows)
    assert_moments(found["mu"], [5, 0, 0], [0, 1, 9])


@pytest.fixture(scope="module")
def line():
    model = built("y ~ x * hit")
    return model, constant(model, {"Intercept": 1, "x": 2, "hit": 1, "x:hit": -1, "sigma": 1})


@pytest.mark.parametrize("actions", [[0, 1], ["no", "yes"]])
def test_a_named_index_labels_the_rows_of_a_function(line, actions):
    model, draws = line
    rows = pd.DataFrame({"x": [0.0, 3.0]}, pd.Index(["ann", "bo"], name="customer"))
    request = dec.Predict("mu", data=lambda action: rows.assign(hit=actions.index(action)))
    found = dec.decide(
        draws,
        utility=lambda d, a: d["mu"],
        actions=actions,
        per="customer",
        predict=request,
        model=model,
    )
    assert found.action.to_series().to_dict() == {"ann": actions[1], "bo": actions[0]}
    turned = predicted(model, draws, "mu", rows.assign(hit=0), coords={"customer": ["bo", "ann"]})
    assert turned["mu"].sel(customer="bo").mean() == pytest.approx(7)


def test_terms_that_read_other_rows_read_the_fitted_ones():
    model = built("y ~ 0 + binary(g) + I(x / np.max(x))", {"I(x / np.max(x))": "scaled"})
    draws = constant(model, {"binary(g)": 10, "scaled": 1, "sigma": 1})
    found = predicted(model, draws, "mu", {"g": ["b", "c"], "x": [0.5, 1.0]})["mu"]
    np.testing.assert_allclose(found[0, 0], np.array([0.5, 1]) / TABLE["x"].max())
    with pytest.raises(dec.ModelError, match="computed from all the rows"):
        predicted(model, draws, "mu", {"g": "a", "x": 50.0})


def test_draws_and_model_must_mean_the_same_intercept(line):
    model, draws = line
    with pytest.raises(dec.DrawsError, match="Pass the Bambi model itself"):
        predicted(model.backend.model, draws, "y")
    with pytest.raises(dec.DrawsError, match="from Bambi's PyMC model"):
        predicted(model, xr.Dataset(draws.data_vars, attrs={"inference_library": "pymc"}), "y")


@pytest.mark.parametrize(
    ("formula", "rows", "message"),
    [
        ("y ~ x + w", {"x": 1.0}, "cannot evaluate 'w'"),
        ("y ~ x", {"x": np.nan}, "'x' is missing"),
        ("y ~ g", {"g": "z"}, "Only a grouping factor"),
        ("y ~ (1 | g)", {"g": [None]}, "Give each new group a label"),
        (f"y ~ {HSGP}", {"x": 50.0}, "past the boundary"),
        ("y ~ hsgp(x, by=g, m=4, c=2)", {"x": 2.0, "g": "z"}, "has a curve only for"),
    ],
)
def test_rows_that_cannot_be_predicted(formula, rows, message):
    model = built(formula)
    names = set(model.backend.model.named_vars) - {"y", "mu"}
    with pytest.raises(dec.InputError, match=message):
        predicted(model, constant(model, dict.fromkeys(names, 1.0), (1, 200)), "mu", rows)


def test_a_model_that_departs_from_its_formula_is_refused():
    """Bambi multiplies these slopes along the levels of the response."""
    model = built("arm ~ 1 + (0 + C(hit) | g)", family="categorical")
    values = {"Intercept": 0, "C(hit)|g": RNG.normal(size=(3, 2, 2))}
    with pytest.raises(dec.ModelError, match="as its formula reads"):
        predicted(model, constant(model, values), "p")


def test_risk_takes_the_intercept_as_bambi_stores_it():
    model = built("y ~ x + arm; sigma ~ x")
    at = {"Intercept": [1.0, 5.0], "x": 2.0, "arm": 0.0, "sigma_Intercept": -9.0, "sigma_x": 1.0}
    found = dec.risk(
        lambda data: data["y"].mean("__obs__"),
        lambda d, a: (a - d["Intercept"] - 2 * TABLE["x"].mean()) ** 2,
        at=at,
        model=model,
        random_seed=1,
    )
    truth = np.exp(2 * (TABLE["x"] - 9)).mean() / N
    assert_within_error(found.value.values, found.mcse.values, truth, cap=truth / 10)


def test_bayes_risk_and_the_bayes_rule_estimate_the_stored_intercept():
    prior = bmb.Prior("Normal", mu=0, sigma=2)
    model = built("y ~ x", priors={"Intercept": prior, "x": prior, "sigma": 1.0})
    design = np.column_stack([np.ones(N), TABLE["x"] - TABLE["x"].mean()])
    covariance = np.linalg.inv(design.T @ design + np.eye(2) / 4)
    back, loss = np.array([1, -TABLE["x"].mean()]), dec.losses.squared("Intercept")
    rule = dec.rules.bayes(loss, model=model, random_seed=1)
    estimate = rule({"y": TABLE["y"].to_numpy()})
    assert float(estimate) == pytest.approx(back @ covariance @ design.T @ TABLE["y"], abs=0.02)
    weights = xr.DataArray(back @ covariance @ design.T, dims="__obs__")
    found = dec.bayes_risk(
        lambda data: (data["y"] * weights).sum("__obs__"), loss, model=model, random_seed=1
    )
    assert_within_error(found.value, found.mcse, back @ covariance @ back, cap=0.05)


@pytest.mark.parametrize(
    ("formula", "family", "at", "truth"),
    [
        ("grade ~ x", "cumulative", {"threshold": [-1, 2], "x": 0}, special.expit([1, -2]).sum()),
        (
            "truncated(y, 0.3) ~ x",
            "gaussian",
            {"Intercept": 0, "x": 0, "sigma": 1},
            stats.truncnorm.mean(0.3, np.inf),
        ),
    ],
)
def test_risk_simulates_ordinal_and_truncated_responses(formula, family, at, truth):
    def mean(data):
        return data[formula.partition(" ~")[0]].mean("__obs__")

    # Bambi would scale its own priors by the infinite bound.
    priors = {name: bmb.Prior("HalfNormal", sigma=1) for name in at if name != "threshold"}
    model = built(formula, family=family, priors=priors)
    found = dec.risk(mean, lambda d, a: a, at=at, model=model, random_seed=1)
    assert_within_error(found.value, found.mcse, truth, cap=0.01)
