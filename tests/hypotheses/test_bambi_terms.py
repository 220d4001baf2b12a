"""Tests of a Bambi model's terms, its mean and its group effects, and what is said of them."""

from functools import cache

import bambi as bmb
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pmdecide as dec
from pmdecide.model.bambi import terms
from tests.hypotheses.common import assert_log_bf10, factor, sampled

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "x": RNG.normal(3, 1, 24),
        "y": RNG.normal(size=24),
        "supp": np.tile(["OJ", "VC"], 12),
        "dose": np.repeat(["a", "b", "c"], 8),
    }
)
NORMAL = bmb.Prior("Normal", mu=0, sigma=2)


def built(formula, table=TABLE, **options):
    model = bmb.Model(formula, table, **options)
    model.build()
    return model


@cache
def line():
    model = built("y ~ x", priors={"Intercept": NORMAL, "x": NORMAL, "sigma": 1.0})
    return model, sampled(model)


def fitted_value(x):
    """Its prior and its posterior."""
    design, row = np.column_stack([np.ones(24), TABLE.x - TABLE.x.mean()]), [1, x - TABLE.x.mean()]
    covariance = np.linalg.inv(design.T @ design + np.eye(2) / 4)
    centre, spread = row @ covariance @ design.T @ TABLE.y, np.sqrt(row @ covariance @ row)
    return stats.norm(0, 2 * np.linalg.norm(row)), stats.norm(centre, spread)


def test_a_region_reads_the_mean():
    before, after = (x.logsf(0.1) - x.logcdf(0.1) for x in fitted_value(TABLE.x[3]))
    result = factor(line(), lambda d: d["mu"][..., 3] < 0.1)
    assert_log_bf10(result, after - before)
    assert not any("left to Bambi" in note for note in result.assumptions)


def test_an_equality_reads_the_mean_and_the_intercept_as_it_is_stored():
    for null, x in [({"mu[3]": 0}, TABLE.x[3]), (dec.Equal(lambda d: d["Intercept"]), 0)]:
        before, after = (each.logpdf(0) for each in fitted_value(x))
        assert_log_bf10(factor(line(), null), before - after)


def test_a_group_effect_at_zero_is_its_scale_at_zero():
    groups = bmb.Prior("Normal", mu=0, sigma=bmb.Prior("HalfNormal", sigma=1))
    model = built("y ~ (1|dose)", priors={"Intercept": NORMAL, "1|dose": groups, "sigma": 1.0})
    scales, same = np.linspace(0, 6, 301), TABLE.dose.to_numpy()[:, None] == TABLE.dose.to_numpy()
    heights = np.array(
        [stats.multivariate_normal(cov=np.eye(24) + 4 + s**2 * same).pdf(TABLE.y) for s in scales]
    )
    result = factor((model, sampled(model)), {"1|dose": 0})
    assert result.null == "1|dose_sigma = 0"
    exact = np.trapezoid(heights * stats.halfnorm.pdf(scales), scales) / heights[0]
    assert_log_bf10(result, np.log(exact))


def test_the_notes_are_about_the_tested_terms():
    model = built("y ~ supp * dose + x", priors={"x": NORMAL})
    fitted = model, sampled(model)
    main, slope = (" ".join(factor(fitted, {name: 0}).assumptions) for name in ("supp", "x"))
    assert "'supp' is the effect where dose is at its reference level, a," in main
    assert "The prior of 'supp' was left to Bambi" in main
    assert "reference level" not in slope
    assert "left to Bambi" not in slope


@pytest.mark.parametrize(
    ("formula", "tested", "where"),
    [
        ("y ~ supp * C(dose, Treatment('c'))", ["supp"], "at its reference level, c,"),
        ("y ~ supp * x", ["supp"], "where x is 0,"),
        ("y ~ supp * dose * x", ["x"], "level, OJ and dose is at its reference level, a,"),
        ("y ~ supp * dose", ["supp", "supp:dose"], None),
        ("y ~ supp * dose", ["supp:dose"], None),
        ("y ~ S(supp) * S(dose)", ["S(supp)"], None),
    ],
)
def test_where_an_effect_is_measured(formula, tested, where):
    notes = list(terms.conditional_effects(built(formula), tested))
    assert [where in note for note in notes] == [True] if where else not notes


def test_the_notes_leave_out_an_intercept_that_cancels():
    model = built("y ~ supp + x")
    fitted = model, sampled(model)

    def gap(d):
        return d["mu"][..., 0] - d["mu"][..., 2]

    for null in (dec.Equal(gap), lambda d: gap(d) > 0, lambda d: abs(gap(d) - 3) < 0.01):
        notes = " ".join(factor(fitted, null).assumptions)
        assert "The prior of 'x' was left to Bambi" in notes
        assert "Intercept" not in notes
    for null in (lambda d: d["mu"][..., 0] > 0, {"x": 0, "mu[0]": 0}):
        notes = " ".join(factor(fitted, null).assumptions)
        assert "The prior of 'Intercept', 'supp' and 'x' was left to Bambi" in notes
