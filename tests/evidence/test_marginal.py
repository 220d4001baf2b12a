"""The call, its result, and the reuse of a model's density."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats

import pmdecide as dec
from pmdecide.evidence.marginal import check_same_data
from pmdecide.evidence.prior import prior_points
from pmdecide.inference.integral import log_integral
from pmdecide.inference.sampler import sample
from pmdecide.model.audit.audited import audit
from tests.evidence.common import as_draws, assert_right, build, evidence
from tests.harness import assert_calibrated
from tests.models.exact_hierarchies import beta_binomial

N = pm.Normal
DRAWS = as_draws(rate=np.random.default_rng(0).gamma(6, 0.5, (4, 500)))


def counting():
    pm.Poisson("y", pm.Gamma("rate", pm.Data("shape", 2.0), 1), observed=pm.Data("events", 4))


@pytest.fixture(scope="module")
def model():
    return build(counting)


@pytest.fixture(scope="module")
def result(model):
    return evidence(model, DRAWS)


def test_the_result_in_each_form(result, tmp_path):
    assert_right(result, stats.nbinom.logpmf(4, 2, 0.5))
    assert "The log marginal likelihood is -2.5" in repr(result).replace("−", "-")
    assert all(check.name in result._repr_html_() for check in result.checks)
    assert result.summary()["mcse"].item() == result.mcse
    result.to_datatree().to_netcdf(tmp_path / "result.nc")
    with xr.open_datatree(tmp_path / "result.nc") as read:
        assert read["marginal_likelihood/log_marginal_likelihood"] == result.log_marginal_likelihood
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def test_the_figure_shows_two_densities_that_overlap(result):
    areas = [np.trapezoid(curve.y, curve.x) for curve in result.chart().curves]
    assert areas == pytest.approx([1, 1], abs=0.05)
    assert result.plot(Figure().subplots()).has_data()


def test_a_model_with_nothing_to_integrate_needs_no_draws():
    model = build(lambda: pm.Binomial("y", 5, 0.5, observed=3))
    result = dec.marginal_likelihood(None, model=model)
    assert result.log_marginal_likelihood == pytest.approx(np.log(10 / 32))
    assert result.plot(Figure().subplots()).has_data()


def test_the_seed_repeats_the_result_on_any_thread(model, result):
    fresh = build(counting)
    with ThreadPoolExecutor(3) as pool:
        again = [*pool.map(lambda _: evidence(fresh, DRAWS).log_marginal_likelihood, range(3))]
    assert again == [result.log_marginal_likelihood] * 3
    with model:
        first = dec.marginal_likelihood(DRAWS)
        second = dec.marginal_likelihood(DRAWS, random_seed=first.random_seed)
    assert first.log_marginal_likelihood == second.log_marginal_likelihood


@pytest.mark.parametrize(
    "options",
    [
        {"target_mcse": 0},
        {"target_mcse": np.nan},
        {"max_evaluations": "many"},
        {"max_discrete_terms": None},
        {"backend": "gpu"},
    ],
)
def test_a_bad_option_is_named(model, options):
    with pytest.raises(dec.InputError, match=next(iter(options))):
        evidence(model, DRAWS, **options)


def test_the_density_is_reused_until_the_model_changes():
    model = build(counting)
    assert audit(model).target is audit(model).target
    pm.set_data({"events": 9}, model=model)
    draws = as_draws(rate=np.random.default_rng(0).gamma(11, 0.5, (4, 500)))
    assert_right(evidence(model, draws), stats.nbinom.logpmf(9, 2, 0.5))
    with model:
        N("more", observed=1.0)
    assert_right(evidence(model, draws), stats.nbinom.logpmf(9, 2, 0.5) + stats.norm.logpdf(1))


def test_an_audit_keeps_the_data_that_it_was_made_with(model):
    changing, rng = build(counting), np.random.default_rng(0)
    audited, point = audit(changing), np.array([[0.3]])
    pm.set_data({"events": 9, "shape": 50.0}, model=changing)
    with changing:
        N("later")
    expected = audit(model).target.value_and_gradient(point)
    np.testing.assert_equal(audited.target.value_and_gradient(point), expected)
    assert audited.observed == audit(model).observed
    assert np.exp(prior_points(audited, rng)).mean() == pytest.approx(2, abs=0.1)


def test_the_density_goes_with_its_model():
    model = build(counting)
    attributes, result = set(vars(model)), evidence(model, DRAWS)
    assert set(vars(model)) == attributes
    alive = [weakref.ref(model), weakref.ref(audit(model).target)]
    del model
    # The first pass frees the model, and the second what was cached for it.
    gc.collect()
    gc.collect()
    assert [each() for each in alive] == [None, None]
    assert result.mcse < 0.01


def observing(**data):
    model = build(lambda: [pm.Poisson(name, 2.0, observed=y) for name, y in data.items()])
    return dec.marginal_likelihood(None, model=model)


def test_models_are_comparable_if_pymc_sees_the_same_data():
    first = observing(y=[1, 2, 3])
    check_same_data({"a": first, "b": observing(u=[3], v=[2, 1]), "c": observing(y=[1.7, 2.2, 3])})
    for other in ([1, 2], [1, 2, 4]):
        with pytest.raises(dec.InputError, match="'a' and 'b' were fitted to different"):
            check_same_data({"a": first, "b": observing(y=other)})


def test_bounds_hold_even_if_the_model_does_not_check_them():
    model = build(lambda: pm.Bernoulli("y", N("p", 0.5), observed=1), check_bounds=False)
    assert audit(model).target.log_density(np.array([[2.0]])) == -np.inf


@pytest.mark.parametrize(("a", "b"), [(3000.0, 97000.0), (300, 9700), (100, 100), (30000, 9700)])
def test_numbers_that_pytensor_types_narrowly(a, b):
    """In their own types, these round the normaliser or overflow in a + b."""
    with pm.Model() as model:
        pm.Binomial("y", 40, pm.Beta("p", a, b), observed=3)
    draws = as_draws(p=np.random.default_rng(0).beta(a + 3, b + 37, (4, 1000)))
    found = dec.marginal_likelihood(draws, model=model, random_seed=0)
    assert_right(found, stats.betabinom.logpmf(3, 40, a, b))


def test_draws_of_a_density_that_overflowed_are_refused():
    with pm.Model() as model:
        pm.Normal("y", pm.HalfStudentT("x", 4, sigma=25), 30, observed=5.0)
        if np.isclose(pm.logp(model["x"], 50.0).eval(), np.log(2 * stats.t.pdf(50, 4, 0, 25))):
            pytest.skip("This PyMC does not overflow.")
        idata = pm.sample(300, tune=300, chains=2, cores=1, random_seed=0, progressbar=False)
    with pytest.raises(dec.DrawsError, match="overflow in PyMC's density of 'x'"):
        dec.marginal_likelihood(idata, model=model, random_seed=0)


def test_rounding_and_a_harmless_overflow_are_not_blamed():
    """PyMC has 1 / 2.5**2 in single precision, and rewrites 3 * 10**2 before it wraps."""
    with pm.Model():
        pm.HalfStudentT("s", 3, sigma=10)
        pm.StudentT("b", 3, sigma=2.5, shape=10)
        pm.Normal("y", pm.Normal("x"), 1, observed=pm.Data("data", 0.5))
        idata = pm.sample(300, tune=300, chains=2, cores=1, random_seed=0, progressbar=False)
        found = dec.marginal_likelihood(idata, random_seed=0)
        assert_right(found, stats.norm.logpdf(0.5, 0, np.sqrt(2)))
        pm.set_data({"data": 2.0})
        with pytest.raises(dec.DrawsError, match=r"The data .* have changed"):
            dec.marginal_likelihood(idata, random_seed=0)


def test_single_precision_models():
    import pytensor

    with pytensor.config.change_flags(floatX="float32"):
        model = build(lambda: pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=4))
        assert_right(evidence(model, DRAWS.astype(np.float32)), stats.nbinom.logpmf(4, 2, 0.5))


def test_the_error_on_a_small_hierarchy_is_neither_too_small_nor_too_large():
    model, exact = beta_binomial(6)
    target, start = (audited := audit(model)).target, audited.start
    found = [
        log_integral(target, sample(target, start, rng).points, rng=rng)
        for rng in np.random.default_rng(0).spawn(16)
    ]
    assert_calibrated([f.log_value for f in found], [f.mcse for f in found], exact())
