import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pmdecide as dec
from tests.empirical.common import fit
from tests.models.published_hierarchies import schools


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", pm.Normal("above")), pm.HalfNormal("tau")
        pm.Normal("idle", mu)
        pm.Uniform("bounded", 0, tau)
        theta = pm.Normal("theta", mu + model["bounded"], tau, shape=3)
        pm.Deterministic("variance", tau**2)
        shift = pm.Bernoulli("shift", 0.5) * pm.Data("whole", np.array([1, 1, 2]))
        pm.Normal("y", theta + shift, observed=pm.Data("data", [1.0, 2.0, 4.0]))
    return model


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["mu", "tua"], dec.InputError, "no variable 'tua'. Did you mean 'tau'"),
        ("tau_log__", dec.InputError, "Did you mean 'tau'"),
        ("y", dec.InputError, "'y' is observed"),
        ("data", dec.InputError, "'data' is observed"),
        ("variance", dec.ModelError, r"'variance' is a Deterministic, computed from \['tau'\]"),
        ("idle", dec.ModelError, "likelihood does not depend on 'idle'"),
        (["mu", "above"], dec.ModelError, "not depend on 'above': it only sets the prior of 'mu'"),
        ("shift", dec.ModelError, "'shift' is discrete"),
        ("whole", dec.ModelError, "Give it a float value"),
        ("bounded", dec.ModelError, "range of 'bounded' depends on 'tau'"),
        (None, dec.InputError, "left out only for a Bambi model"),
        ([], dec.InputError, "var_names is empty"),
        (xr.Dataset(), dec.InputError, "any draws as idata="),
    ],
)
def test_names(model, names, error, message):
    with pytest.raises(error, match=message):
        fit(model, names)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"draws": 3}, dec.InputError, "draws is 3"),
        ({"max_values": None}, dec.InputError, "max_values is None"),
        ({"level": 95}, dec.InputError, "level is 95"),
        ({"target_mcse": 0}, dec.InputError, "target_mcse is 0"),
        ({"max_evaluations": 0}, dec.InputError, "max_evaluations is 0"),
        ({"profile": "theta"}, dec.InputError, "profile names 'theta'"),
        ({"reml": True}, dec.InputError, "give them pm.Flat priors"),
        ({"reml": "yes"}, dec.InputError, "reml must be True or False"),
        ({"idata": "fit.nc"}, dec.DrawsError, "no posterior draws"),
    ],
)
def test_options(model, options, error, message):
    with pytest.raises(error, match=message):
        fit(model, "mu", **options)


def test_the_audit_refuses_what_it_refuses_elsewhere():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=np.ones(3), total_size=30)
    with pytest.raises(dec.ModelError, match="total_size"):
        fit(model, "mu")


@pytest.mark.parametrize(("error", "scaled"), [(0.0, False), (np.nan, False), (0.0, True)])
def test_a_standard_error_of_zero_is_named(error, scaled):
    with pm.Model(coords={"study": list("ABC")}) as model:
        theta = pm.Normal("theta", 0, pm.HalfNormal("tau"), dims="study")
        errors = np.array([1, error, 2]) * (pm.HalfNormal("scale") if scaled else 1)
        pm.Normal("y", theta, errors, observed=[1.0, 2.0, 4.0], dims="study")
    with pytest.raises(dec.ModelError, match=r"'y' needs sigma > 0, which fails for y\[B\]"):
        fit(model, "tau")


def test_the_limit_on_work_says_where_it_was_reached():
    with pytest.raises(dec.LimitError, match=r"50 evaluations.*maximising in 'mu' and 'tau'"):
        fit(schools().model, ["mu", "tau"], max_evaluations=50)


def test_an_integral_that_diverges_is_refused():
    with pm.Model() as model:
        mean = pm.Flat("mean", shape=2)
        pm.Normal("y", mean.sum(), pm.HalfNormal("sigma"), observed=[1.0, 2.0, 4.0])
    with pytest.raises(dec.ModelError, match="prior of 'mean' is improper"):
        fit(model, "sigma", max_evaluations=100)


def test_a_redundant_intercept_beside_hundreds_of_flat_effects_is_named():
    groups = np.repeat(np.arange(250), 3)
    with pm.Model() as model:
        mean = pm.Flat("intercept") + pm.Flat("effect", shape=250)[groups]
        y = np.random.default_rng(0).normal(size=750)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
    with pytest.raises(dec.ModelError, match="'intercept' and 'effect' is improper"):
        fit(model, "sigma")


def test_an_observation_out_of_range_is_named():
    with pm.Model(coords={"gene": list("ABC")}) as model:
        rate = pm.Gamma("rate", 2, pm.HalfNormal("scale"), dims="gene")
        pm.Gamma("variance", 2.5, rate, observed=[0.3, 0.0, 1.2], dims="gene")
    with pytest.raises(dec.ModelError, match=r"'variance' has no density for variance\[B\]"):
        fit(model, "scale")


@pytest.mark.parametrize(
    "kind", ["Gamma", "Beta", pytest.param("Dirichlet", marks=pytest.mark.slow)]
)
def test_a_shape_that_goes_to_zero_is_refused_with_a_remedy_that_finds_it(kind):
    counts = 4 * np.eye(3, dtype=int)[[0, 1, 2, 0]]
    with pm.Model() as latent:
        a = pm.HalfFlat("a")
        if kind == "Gamma":
            pm.Poisson("y", pm.Gamma("t", a, 1, shape=4), observed=[0] * 4)
        elif kind == "Beta":
            pm.Binomial("y", 4, pm.Beta("t", a, a, shape=4), observed=counts[:, 0])
        else:
            pm.Multinomial("y", 4, pm.Dirichlet("t", a * np.ones(3), shape=(4, 3)), observed=counts)
    with pytest.raises(dec.ModelError, match=r"'a', 't' piles up.*compound distribution"):
        fit(latent, "a")

    with pm.Model() as compound:
        a = pm.HalfFlat("a")
        if kind == "Gamma":
            pm.NegativeBinomial("y", n=a, p=0.5, observed=[0] * 4)
        elif kind == "Beta":
            pm.BetaBinomial("y", a, a, 4, observed=counts[:, 0])
        else:
            pm.DirichletMultinomial("y", 4, a * np.ones(3), observed=counts)
    assert fit(compound, "a").estimate["a"] == 0


@pytest.mark.parametrize("exposure", [0.01, 0.001])
def test_a_ripple_of_the_quadrature_rule_is_no_maximum(exposure):
    """The likelihood is (1 + exposure) ** (-6 a), which a rule's error swamps as a nears 0."""
    with pm.Model() as model:
        pm.Poisson("y", exposure * pm.Gamma("t", pm.HalfFlat("a"), 1, shape=6), observed=[0] * 6)
    with pytest.raises(dec.ModelError, match="'t' piles up"):
        fit(model, "a")


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.slow), 5])
def test_a_wall_that_the_data_set_for_a_latent_value_is_named(seed):
    """With one seed the chains stick, and with the other the transport fails."""
    tops = 5 * (1 + np.random.default_rng(7).pareto(3, 12))
    y = np.random.default_rng(6).uniform(0, tops[:, None], (12, 4))
    with pm.Model() as model:
        top = pm.Pareto("top", pm.HalfFlat("alpha"), 2, shape=12)
        pm.Uniform("y", 0, top[:, None], observed=y)
    with pytest.raises(dec.ModelError, match=r"or on the data.*meet a wall.*pm.CustomDist"):
        fit(model, "alpha", random_seed=seed)


def test_an_infinite_slope_beside_a_wall_does_not_spoil_the_search():
    tops = 5 * (1 + np.random.default_rng(7).pareto(3, 12))
    y = np.random.default_rng(6).uniform(0, tops[:, None], (12, 4))
    above = pm.distributions.transforms.Interval(bounds_fn=lambda *_: (y.max(axis=1).clip(2), None))
    with pm.Model() as model:
        top = pm.Pareto("top", pm.HalfFlat("alpha"), 2, shape=12, default_transform=above)
        pm.Uniform("y", 0, top[:, None], observed=y)
    with pytest.raises(dec.ModelError, match="meet a wall"):
        fit(model, "alpha", random_seed=1)
