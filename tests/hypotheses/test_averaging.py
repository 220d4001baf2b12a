"""Model probabilities, and draws averaged over models."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from scipy import stats
from scipy.special import softmax

import pmdecide as dec
from pmdecide.draws import group, posterior
from tests.hypotheses import common
from tests.models.normal_mean import normal_posterior

WIDTHS = {"narrow": 0.3, "unit": 1.0, "wide": 10.0}


def evidence(z, width):
    model, draws = common.normal_mean(z, width)
    return dec.marginal_likelihood(draws, model=model, **common.QUIET)


@pytest.fixture(scope="module")
def models():
    return {name: evidence(2.5, width) for name, width in WIDTHS.items()}


def test_probabilities_and_averaged_draws(models):
    result = dec.model_probabilities(
        models, prior={"wide": 2, "unit": 1, "narrow": 1}, random_seed=0
    )
    widths = np.array(list(WIDTHS.values()))
    exact = softmax(stats.norm.logpdf(2.5, 0, np.hypot(1, widths)) + np.log([1, 1, 2]))
    assert (abs(result.probability - exact) <= 4 * result.mcse + 1e-6).all()
    assert result.mcse.max() < 0.002
    draws, source = posterior(result.idata), group(result.idata, "sample_stats")["model"]
    assert draws["delta"].mean() == pytest.approx(
        exact @ normal_posterior(2.5, widths).mean(), abs=0.05
    )
    np.testing.assert_allclose(np.bincount(source.values.ravel()) / 4000, exact, atol=0.002)
    assert len(np.unique(draws["delta"])) == 4000


def test_errors_are_those_of_perturbed_inputs(models):
    errors = dict(zip(models, [0.01, 0.03, 0.02], strict=True))
    result = dec.model_probabilities({n: replace(m, mcse=errors[n]) for n, m in models.items()})
    noise = np.random.default_rng(0).normal(0, list(errors.values()), (100_000, 3))
    spread = softmax(result.log_marginal_likelihood.values + noise, axis=1).std(axis=0)
    np.testing.assert_allclose(result.mcse, spread, rtol=0.02)


def test_only_variables_with_the_same_labels_are_averaged(models):
    def with_draws(result, labels, **others):
        level = xr.DataArray([ord(label) for label in labels], {"g": list(labels)})
        ones = xr.ones_like(result.idata["delta"])
        return replace(
            result, idata=xr.Dataset({"m": level * ones} | {n: x * ones for n, x in others.items()})
        )

    one = with_draws(models["unit"], "ab", own=1, k=xr.DataArray([1], {"h": ["x"]}))
    other = with_draws(models["wide"], "ba", k=xr.DataArray([1], {"h": ["y"]}))
    result = dec.model_probabilities({"one": one, "other": other})
    draws = posterior(result.idata)
    assert list(draws) == ["m"]
    assert (draws["m"].sel(g="b") == ord("b")).all()
    assert any("Not averaged" in note and "k" in note for note in result.assumptions)


def test_a_tie_and_an_extreme(models):
    far = replace(models["unit"], log_marginal_likelihood=-5000.0)
    result = dec.model_probabilities({"a": models["unit"], "b": models["unit"], "c": far})
    assert "Too close to call between a and b" in repr(result)
    assert np.isfinite(result.log_probability).all()


def test_refusals(models):
    with pytest.raises(dec.InputError, match="different observed data"):
        dec.model_probabilities({"a": models["unit"], "b": evidence(1.96, 1.0)})
    for given, prior in [
        ({"a": -3.0, "b": -4.0}, None),
        ([*models.values()], None),
        (models, {"unit": 1}),
    ]:
        with pytest.raises(dec.InputError):
            dec.model_probabilities(given, prior=prior)
    with pytest.raises(dec.InputError, match="'wide' is -1"):
        dec.model_probabilities(models, prior={"narrow": 1, "unit": 1, "wide": -1})
