"""Published data sets, against quadrature and R."""

import numpy as np
import pytest

from tests.empirical.common import assert_matches, fit
from tests.models import published_hierarchies as published
from tests.models.latent_processes import LATENT_PROCESSES, gp_regression
from tests.models.mixed_models import MIXED_MODELS


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(b, marks=[pytest.mark.slow] * (b is published.toenail))
        for b in published.PUBLISHED
    ],
)
def test_reference_values(build, shared_csv):
    case = build(shared_csv)
    result = fit(case.model, case.names)
    assert_matches(result, case.estimate, case.log_maximum)
    for name, error in case.standard_error.items():
        assert result.summary()["standard_error"][name] == pytest.approx(error, rel=0.015)
    assert all(check.passed for check in result.checks)


def test_profile_interval_of_bcg(shared_csv):
    result = fit(published.bcg(shared_csv).model, ["mu", "tau"])
    ends = np.square([result.lower["tau"], result.upper["tau"]])
    np.testing.assert_allclose(ends, [0.1051, 0.8339], rtol=2e-3)


@pytest.mark.slow
def test_profile_intervals_of_sleepstudy_are_those_of_lme4():
    case = published.sleepstudy()
    table = fit(case.model, case.names, profile=True).summary()
    expected = {
        "chol_stds[0]": (14.381, 37.716),
        "chol_corr[0, 1]": (-0.4815, 0.6850),
        "chol_stds[1]": (3.8012, 8.7534),
        "sigma": (22.898, 28.858),
        "beta[0]": (237.681, 265.130),
    }
    for name, ends in expected.items():
        row = table.loc[name]
        assert row["interval"] == "profile"
        np.testing.assert_allclose(
            [row["lower"], row["upper"]], ends, atol=0.01 * row["standard_error"]
        )


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(b, marks=[pytest.mark.slow] * (b is not gp_regression))
        for b in [*MIXED_MODELS, *LATENT_PROCESSES]
    ],
)
def test_models_with_no_published_answer(build):
    case = build()
    result = fit(case.model, case.names)
    estimate, errors, top = case.truth_near(result.summary())
    assert_matches(result, dict(zip(case.elements, estimate, strict=True)), top, rounding=0.005)
    np.testing.assert_allclose(result.summary()["standard_error"][case.elements], errors, rtol=0.05)
