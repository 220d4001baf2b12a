"""Bambi models are passed as they are, with the draws that Bambi stores."""

import bambi as bmb
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pmdecide as dec
from pmdecide.draws import group
from pmdecide.evidence.points import posterior_points
from pmdecide.model.audit.audited import audit
from tests.evidence.common import as_draws, assert_right, evidence
from tests.models import gallery

pytestmark = pytest.mark.filterwarnings("ignore")

TABLE = gallery.TABLE[:36].assign(x=gallery.X[:36] + 5, g=np.arange(36) % 4)
QUIET = {"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}


def built(formula, **options):
    model = bmb.Model(formula, TABLE, **options)
    model.build()
    return model


def linear(**options):
    """With known scales, so that its evidence is that of a normal vector."""
    normal = bmb.Prior("Normal", mu=0, sigma=2)
    groups = bmb.Prior("Normal", mu=0, sigma=bmb.Prior("Gamma", mu=2, sigma=1e-3))
    priors = {"Intercept": normal, "x": normal, "1|g": groups, "sigma": 1.0}
    return built("y ~ x + (1 | g)", priors=priors, **options)


def design(centred=True):
    x = TABLE["x"] - centred * TABLE["x"].mean()
    return np.column_stack([np.ones(36), x, np.eye(4)[TABLE["g"]]])


def exact(centred=True):
    covariance = 4 * design(centred) @ design(centred).T + np.eye(36)
    return stats.multivariate_normal.logpdf(TABLE["y"], cov=covariance)


def as_bambi_stores_them():
    """The intercept is at x = 0, and the effects have replaced their offsets."""
    rng, covariance = np.random.default_rng(0), np.linalg.inv(design().T @ design() + np.eye(6) / 4)
    beta = rng.multivariate_normal(covariance @ design().T @ TABLE["y"], covariance, (4, 500))
    stored = {"Intercept": beta[..., 0] - beta[..., 1] * TABLE["x"].mean(), "x": beta[..., 1]}
    stored |= {"1|g": beta[..., 2:], "1|g_sigma": rng.normal(2, 1e-3, (4, 500))}
    return as_draws(**stored).assign_attrs(modeling_interface="bambi")


@pytest.mark.filterwarnings("error::FutureWarning:pmdecide")
def test_the_intercept_is_centred_and_the_offsets_are_recovered():
    model, draws = linear(), as_bambi_stores_them()
    result = evidence(model, draws)
    assert_right(result, exact())
    assert "left to Bambi" in repr(result)
    back = audit(model).dataset(posterior_points(audit(model), draws), np.random.default_rng(0))
    for name in draws:
        np.testing.assert_allclose(back[name], draws[name], atol=1e-9)
    with pytest.raises(dec.DrawsError, match="Pass the Bambi model itself"):
        evidence(model.backend.model, draws)


def test_flat_priors_are_refused():
    with pytest.raises(dec.ModelError, match="'Intercept' is improper"):
        audit(built("y ~ x", auto_scale=False))


def test_weights_must_count_observations():
    assert audit(built("weighted(y, grade + 1) ~ x")).layout.size == 3
    with pytest.raises(dec.ModelError, match=r"weights .* not whole numbers"):
        audit(built("weighted(y, share) ~ x"))


@pytest.mark.slow
def test_thresholds_are_renormalised():
    table = gallery.TABLE.assign(grade=gallery.TABLE["grade"].astype("category").cat.as_ordered())
    model = bmb.Model("grade ~ x", table, family="cumulative")
    model.build()
    drawn = pm.draw(model.backend.model["threshold"], 20_000, random_seed=0, mode="FAST_COMPILE")
    in_order = (np.diff(drawn) > 0).all(axis=1).mean()
    assert evidence(model).log_prior_mass == pytest.approx(np.log(in_order), abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"center_predictors": False}, {"noncentered": False}], ids=str
)
def test_bambis_own_draws(options):
    model = linear(**options)
    assert_right(evidence(model, model.fit(**QUIET)), exact(model.center_predictors))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("arm ~ x + (0 + w | g)", {"family": "categorical"}),
        ("arm ~ x + (C(hit) | g)", {"family": "categorical"}),
        ("y ~ 0 + arm + x:arm + (0 + arm | g)", {}),
        (bmb.Formula("y ~ poly(x, 2) + offset(w)", "sigma ~ x + (1 | g)"), {}),
        ("p(hit, grade + 1) ~ x + arm", {"family": "binomial"}),
    ],
    ids=str,
)
def test_the_points_have_the_density_that_the_sampler_stored(formula, options):
    model = bmb.Model(formula, TABLE, **options)
    model.set_alias({"x": "slope"} if "x + arm" in str(formula) else {})
    idata = model.fit(50, 100, **QUIET)
    statistics, audited = group(idata, "sample_stats"), audit(model)
    stored = statistics["lp" if "lp" in statistics else "logp"].to_numpy().ravel()
    points = posterior_points(audited, idata).reshape(100, -1)
    np.testing.assert_allclose(audited.target.log_density(points), stored, atol=1e-6)
