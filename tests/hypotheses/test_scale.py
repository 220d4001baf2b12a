"""Curves over the width of any prior, with no pm.Data in the model."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pmdecide as dec
from pmdecide.draws import posterior
from tests.harness import assert_near
from tests.hypotheses import common
from tests.hypotheses.common import factor, fit, normal_mean
from tests.hypotheses.test_sensitivity import assert_curve, ship
from tests.models.normal_mean import normal_log_bf10, normal_posterior
from tests.models.variable_selection import Regression

slow = pytest.mark.slow
FACTORS = np.array([0.5, 1, 2])


def widen(result, scale, **options):
    return dec.prior_sensitivity(result, scale=scale, **common.QUIET | options)


def test_a_test_and_its_flip():
    result = widen(factor(normal_mean(2.5), {"delta": 0}), {"delta": [40, 1, 0.5]})
    assert result.curve["delta"].values.tolist() == [40, 1, 0.5]
    assert_curve(result, normal_log_bf10(2.5, result.curve["delta"].values))
    (flip,) = result.flips.itertuples()
    assert flip.name == "delta"
    assert normal_log_bf10(2.5, flip.at) == pytest.approx(0, abs=0.03)
    assert result.log_bf10_bound == pytest.approx(2.5**2 / 2, abs=0.005)
    assert "near scale factor of delta = 22" in " ".join(repr(result).split())


def test_beside_values_and_with_a_name_that_the_curve_uses():
    def build():
        pm.Normal("y", pm.Normal("method", 0, pm.Data("width", 1.0)), observed=2.5)

    test = factor(fit(build), {"method": 0})
    result = widen(test, {"method": [1, 1.1]}, values={"width": [0.9]}, bound=False)
    assert result.curve["log_bf10"].dims == ("width", "scale factor of method")
    assert_curve(result, normal_log_bf10(2.5, 0.9 * np.array([1, 1.1])))


def test_a_decision():
    model, draws = normal_mean(2.5)
    curve = widen(ship(draws), {"delta": [0.6, 2]}, model=model).curve
    assert curve["action"].values.tolist() == ["hold", "ship"]
    gain = normal_posterior(2.5, 2).mean() - 1
    assert abs(curve["expected_utility"][1] - gain) <= 4 * curve["mcse"][1]


@slow
def test_a_region():
    result = widen(factor(normal_mean(1.28), lambda d: d["delta"] < 0.5), {"delta": FACTORS})
    before, after = stats.norm.cdf(0.5, 0, FACTORS), normal_posterior(1.28, FACTORS).cdf(0.5)
    assert_curve(result, special.logit(before) - special.logit(after))


@slow
def test_an_equality_and_its_place_among_other_models():
    def build():
        pm.Normal("y", pm.Normal("m", shape=2), observed=[2.0, -1.0])

    fitted, z = fit(build), 3 / np.sqrt(2)
    test = factor(fitted, dec.Equal(lambda d: d["m"].diff("m_dim_0")))
    result = widen(test, {"m": [0.5, 2]})
    assert_curve(result, normal_log_bf10(z, np.array([0.5, 2])))
    other = factor(
        fitted, dec.Equal(lambda d: d["m"][..., 1] - d["m"][..., 0]), alternative={"m": 0}
    )
    models = dec.model_probabilities({"free": test, "zero": other})
    exact = [normal_log_bf10(z), -normal_log_bf10(1 / np.sqrt(2)), 0]
    assert_near(models.probability, models.mcse, special.softmax(exact), cap=0.005, known_to=1e-5)


@slow
def test_a_uniform_prior_whose_support_grows():
    def build():
        pm.Normal("y", pm.Uniform("delta", -2, 2), observed=2.5)

    result, ends = widen(factor(fit(build), {"delta": 0}), {"delta": FACTORS}), 2 * FACTORS
    mass = (stats.norm.cdf(ends, 2.5) - stats.norm.cdf(-ends, 2.5)) / (2 * ends)
    assert_curve(result, np.log(mass) - stats.norm.logpdf(2.5))


@cache
def mixed_model():
    """Normal but for the groups' sd, so the evidence is an integral over that alone."""
    bmb = pytest.importorskip("bambi")
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(6), 4)
    x = rng.normal(3, 1, 24)
    y = 0.5 * x + rng.normal(size=6)[groups] + rng.normal(size=24)
    data = pd.DataFrame({"y": y, "x": x, "g": groups.astype(str)})
    normal = bmb.Prior("Normal", mu=0, sigma=2)
    effects = bmb.Prior("Normal", mu=0, sigma=bmb.Prior("HalfNormal", sigma=1))
    priors = {"Intercept": normal, "x": normal, "1|g": effects, "sigma": 1.0}
    model = bmb.Model("y ~ x + (1|g)", data, priors=priors)
    model.build()
    centred, same, sds = x - x.mean(), groups[:, None] == groups, np.arange(0.005, 9, 0.01)

    def log_evidence(slope=1.0, group=1.0):
        fixed = np.eye(24) + 4 + (2 * slope) ** 2 * np.outer(centred, centred)
        if not group:
            return stats.multivariate_normal.logpdf(y, cov=fixed)
        cov = fixed + sds[:, None, None] ** 2 * same
        fits = -(np.linalg.inv(cov) @ y @ y + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2
        return special.logsumexp(fits + stats.halfnorm.logpdf(sds, 0, group), b=0.01)

    return (model, common.sampled(model)), log_evidence


def test_a_group_effect_of_bambi_on_workers():
    fitted, exact = mixed_model()
    test = factor(fitted, {"1|g_sigma": 0})
    with ThreadPoolExecutor(1) as executor:
        result = widen(test, {"1|g": FACTORS}, bound=False, executor=executor)
    assert_curve(result, np.array([exact(group=k) - exact(group=0) for k in FACTORS]))
    assert "'1|g_sigma' from zero" in repr(result)


@slow
def test_a_slope_of_bambi_and_a_decision_on_its_intercept():
    (model, draws), exact = mixed_model()
    test = factor((model, draws), {"x": 0})
    result = widen(test, {"x": [0.05, 1, 2]})
    assert_curve(result, np.array([exact(slope=k) - exact(slope=0) for k in (0.05, 1, 2)]))
    decision = dec.decide(draws, dec.losses.squared("Intercept"))
    curve = widen(decision, {"x": [1]}, model=model).curve
    assert float(curve["action"][0]) == pytest.approx(float(decision.action))


@slow
@pytest.mark.parametrize(("term", "option"), [("a", "r_fixed"), ("x", "r_continuous")])
def test_a_term_of_a_default_model_is_widened_as_by_its_r(term, option):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": list("pqr") * 10, "x": rng.normal(size=30)})
    data["w"] = data["x"] + rng.normal(size=30)
    data["y"] = 0.4 * data["x"] + 0.8 * (data["a"] == "p") + rng.normal(size=30)
    model = dec.default_model("y ~ a + x + w", data)
    test = factor((model, common.sampled(model)), {term: 0})
    found = widen(test, {term: [3]}, bound=False).curve
    other = dec.default_model("y ~ a + x + w", data, **{option: 3 * model[option].get_value()})
    expected = factor((other, common.sampled(other)), {term: 0})
    error = np.hypot(found["mcse"], expected.mcse)
    assert_near(found["log_bf10"], error, expected.log_bf10, cap=0.02)


def test_refusals():
    test = factor(normal_mean(2.5), {"delta": 0})
    for scale, message in [
        (None, "Pass a dict"),
        ([0.5, 2], "must be a dict"),
        ({"delta": 2}, "list or an array"),
        ({"delta": [0, 1]}, "above 0"),
        ({"delta": [[1, 2]]}, "above 0"),
        ({"delta": ["wide"]}, "above 0"),
        ({3: [1]}, "tuple of names"),
        ({"detla": [1]}, "no free variable"),
        ({"width": [1]}, "values="),
        ({"y": [1]}, "no prior to widen"),
    ]:
        with pytest.raises(dec.InputError, match=message):
            widen(test, scale)
    with pytest.raises(dec.InputError, match="scale="):
        dec.prior_sensitivity(test, {"delta": [1]})


@cache
def orthogonal():
    """Independent elements, so that each inclusion Bayes factor is that of a normal mean."""
    z = np.array([2.5, 0.5])
    with pm.Model(coords={"g": ["a", "b"]}) as model:
        pm.Normal("y", pm.Normal("beta", dims="g"), observed=z)
    values = normal_posterior(z, 1).rvs((4, 1000, 2), random_state=0)
    draws = xr.Dataset({"beta": (("chain", "draw", "g"), values)}, {"g": ["a", "b"]})
    return z, dec.spike_and_slab(draws, "beta", model=model, **common.QUIET)


def test_a_selection():
    (z, selection), factors = orthogonal(), np.array([1.0, 10, 40])
    result = widen(selection, {"beta": factors})
    curve, exact = result.curve, normal_log_bf10(z, factors[:, None])
    assert curve["element"].values.tolist() == ["beta[a]", "beta[b]"]
    assert_near(curve["inclusion"], curve["mcse"], special.expit(exact), cap=0.005, known_to=1e-5)
    (flip,) = result.flips.itertuples()
    assert (flip.before, flip.after, flip.lower, flip.upper) == (
        "beta[a] in",
        "beta[a] out",
        10,
        40,
    )
    assert normal_log_bf10(2.5, flip.at) == pytest.approx(0, abs=0.03)
    assert "from beta[a] in to beta[a] out" in " ".join(repr(result).split())
    assert result.plot().lines


def test_a_decision_on_the_draws_of_a_selection():
    z, selection = orthogonal()
    decision = dec.decide(selection.idata, dec.losses.squared("beta"))
    curve = widen(decision, {"beta[a]": [20]}, averaged_over=selection).curve
    widths = np.array([[20, 1]])
    mean = special.expit(normal_log_bf10(z, widths)) * normal_posterior(z, widths).mean()
    assert_near(curve["action"], curve["action_mcse"], mean, cap=0.05)
    for other in (None, factor(normal_mean(2.5), {"delta": 0})):
        with pytest.raises(dec.InputError, match="averaged_over="):
            widen(decision, {"beta": [2]}, averaged_over=other)


def test_the_terms_of_a_default_model_that_was_never_sampled(tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": list("pqr") * 10, "b": np.repeat(["u", "v"], 15)})
    data["y"] = 1.2 * (data["a"] == "p") + rng.normal(size=30)

    def table(**options):
        model = dec.default_model("y ~ a * b", data, **options)
        return dec.spike_and_slab(None, model=model, **common.QUIET)

    written, expected = table(), table(r_fixed=2.0).summary()
    for request in ({"scale": {("a", "b", "a:b"): [4]}}, {"values": {"r_fixed": [2]}}):
        result = dec.prior_sensitivity(written, **request, **common.QUIET)
        found = result.curve.squeeze()
        error = np.hypot(found["log_matched_bf10_mcse"], expected["log_matched_bf10_mcse"].values)
        assert_near(found["log_matched_bf10"], error, expected["log_matched_bf10"].values, cap=0.03)
    assert repr(dec.load(result.save(tmp_path / "curve.nc"))) == repr(result)
    with pytest.raises(dec.DrawsError, match="At r_fixed = -1"):
        dec.prior_sensitivity(written, {"r_fixed": [-1]}, **common.QUIET)
    decision = dec.decide(written.idata, dec.losses.squared("a"))
    curve = widen(decision, {"a": [0.01, 1]}, averaged_over=written).curve
    assert abs(curve["action"][0]).max() < abs(curve["action"][1]).max()


@slow
def test_a_selection_by_reversible_jump():
    problem = Regression.simulated(5, 1.0)
    model = problem.model()
    selection = dec.spike_and_slab(common.sampled(model), "beta", model=model, **common.QUIET)
    curve = widen(selection, {"beta": [0.3, 5]}).curve
    exact = [special.expit(replace(problem, slab=k).exact()[0]) for k in (0.3, 5)]
    assert_near(curve["inclusion"], curve["mcse"], np.array(exact), cap=0.005, known_to=1e-5)


@slow
def test_the_terms_of_bambi_on_workers():
    (model, draws), exact = mixed_model()
    selection = dec.spike_and_slab(draws, ["x", "1|g"], whole=True, model=model, **common.QUIET)
    with ThreadPoolExecutor(1) as executor:
        found = widen(selection, {"1|g": [3]}, executor=executor).curve.squeeze()
    evidence = np.array([[exact(slope, group) for group in (0, 3)] for slope in (0, 1)])
    shares = special.softmax(evidence)
    inclusion = np.array([shares[1].sum(), shares[:, 1].sum()])
    assert_near(found["inclusion"], found["mcse"], inclusion, cap=0.005, known_to=1e-5)


def test_a_decision_is_averaged_only_over_the_result_that_it_was_made_on():
    own, other = (factor(normal_mean(2.5), {"delta": value}) for value in (0, 1))
    decision = ship(posterior(own.idata).isel(draw=slice(None, None, -2)))
    curve = widen(decision, {"delta": [1]}, averaged_over=own).curve
    gain = normal_posterior(2.5, 1).mean() * special.expit(normal_log_bf10(2.5)) - 1
    assert abs(curve["expected_utility"][0] - max(gain, 0)) <= 4 * curve["mcse"][0]
    with pytest.raises(dec.InputError, match="not made on the idata of averaged_over"):
        widen(decision, {"delta": [1]}, averaged_over=other)


def test_a_variable_has_one_key():
    with pytest.raises(dec.InputError, match="name the same variables"):
        widen(factor(normal_mean(2.5), {"delta": 0}), {"delta": [2], ("delta",): [3]})
