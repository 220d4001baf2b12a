"""Point hypotheses against closed forms and published values."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import integrate, special, stats

import pmdecide as dec
from pmdecide.draws import group, posterior
from tests.hypotheses import common
from tests.hypotheses.common import assert_log_bf10, factor, fit, normal_mean, scalar_draws
from tests.models.eight_schools import (
    schools_at,
)
from tests.models.normal_mean import cauchy_log_bf10, normal_log_bf10
from tests.models.sleep import SLEEP

slow = pytest.mark.slow


def binomial(successes, trials, shape):
    with pm.Model() as model:
        pm.Binomial("x", trials, pm.Beta("p", shape, shape), observed=successes)
    return model, scalar_draws("p", stats.beta(shape + successes, shape + trials - successes))


def test_three_of_five():
    result = factor(binomial(3, 5, 1), {"p": 0.5})
    assert_log_bf10(result, -np.log(15 / 8))
    assert result.bf01 == pytest.approx(15 / 8, rel=4 * result.mcse)
    assert result.bf10 * result.bf01 == pytest.approx(1)
    assert result.posterior_null == pytest.approx(15 / 23, abs=4 * result.posterior_null_mcse)
    assert result.probability_of_null(0.2) == pytest.approx(15 / 47, abs=0.002)


@pytest.mark.parametrize(
    ("successes", "expected"), list(enumerate([0.005512, 0.09527, 0.3737, 0.6416, 0.7688, 0.8025]))
)
def test_binomial_table(successes, expected):
    result = factor(binomial(successes, 10, 0.5), {"p": 0.5})
    assert_log_bf10(result, -special.logit(expected), known_to=4e-4)


NORMAL_TABLE = {
    1.0: [0.5858, 0.5575, 0.4842, 0.3512],
    10**0.5: [0.7683, 0.7288, 0.6116, 0.3665],
    10.0: [0.9095, 0.8888, 0.8170, 0.6001],
}


@pytest.mark.parametrize("width", NORMAL_TABLE)
def test_normal_table(width):
    for z, expected in zip([0.0, 0.68, 1.28, 1.96], NORMAL_TABLE[width], strict=True):
        result = factor(normal_mean(z, width), {"delta": 0})
        assert_log_bf10(result, -special.logit(expected), known_to=7e-4)


@pytest.mark.parametrize(
    ("slab", "exact"), [(normal_mean, normal_log_bf10), (common.cauchy_mean, cauchy_log_bf10)]
)
@pytest.mark.parametrize(
    "z", [0.0, 14.5, *(pytest.param(z, marks=slow) for z in (2.0, 4.0, 7.0, 10.0))]
)
def test_any_distance(slab, exact, z):
    assert_log_bf10(factor(slab(z), {"delta": 0}), exact(z))


def test_an_extreme_value_stays_finite_on_the_log_scale():
    result = factor(normal_mean(60.0), {"delta": 0})
    assert_log_bf10(result, normal_log_bf10(60.0))
    assert (result.bf10, result.posterior_null) == (np.inf, 0)
    assert "BF10 = 10^390.7" in " ".join(repr(result).split())


@pytest.mark.parametrize("centred", [False, True])
def test_eight_schools_on_the_boundary(centred):
    result = factor(common.schools(centred), {"tau": 0})
    assert_log_bf10(result, -np.log(1.59538))
    draws = posterior(result.idata)
    is_null = draws["tau"] == 0
    assert is_null.mean() == pytest.approx(result.posterior_null, abs=1 / 4000)
    assert (is_null == (group(result.idata, "sample_stats")["hypothesis"] == 0)).all()
    assert ((draws["theta"] == draws["mu"]).all("school") == is_null).all()
    pooled = schools_at(np.zeros(1))[1]
    assert draws["mu"].where(is_null).mean() == pytest.approx(pooled.mean()[0], abs=0.3)


def test_default_t_test_with_a_shared_improper_prior():
    result = factor(common.sleep(), {"delta": 0})
    assert_log_bf10(result, np.log(17.25888))
    draws = posterior(result.idata)
    xr.testing.assert_allclose(draws["mean"], draws["delta"] * draws["s"])
    assert any("improper" in note for note in result.assumptions)


def test_an_improper_prior_written_as_a_potential():
    def build():
        variance = pm.HalfFlat("variance")
        pm.Potential("jeffreys", -pm.math.log(variance))
        mean = pm.Cauchy("mean", 0, pm.math.sqrt(variance / 2))
        pm.Normal("y", mean, pm.math.sqrt(variance), observed=SLEEP)

    potentials = {"jeffreys": "prior"}
    assert_log_bf10(
        factor(fit(build, potentials), {"mean": 0}, potentials=potentials), np.log(17.25888)
    )


def test_an_atom_leaves_other_priors_as_written_and_does_not_condition_them():
    y = np.array([0.8, 2.1, -0.4, 1.9])

    def build():
        sigma = pm.LogNormal("sigma", 0, 1)
        pm.Normal("y", pm.Normal("beta", 0, sigma), sigma, observed=y)

    def evidence(correlation, weight=lambda sigma: 1):
        def joint(s):
            likelihood = stats.multivariate_normal(cov=s**2 * (np.eye(4) + correlation)).pdf(y)
            return likelihood * stats.lognorm.pdf(s, 1) * weight(s)

        return np.log(integrate.quad(joint, 0.05, 100)[0])

    result = factor(fit(build), {"beta": 0})
    assert_log_bf10(result, evidence(1) - evidence(0))
    conditioned = evidence(1) - evidence(0, lambda sigma: np.exp(-0.5) / sigma)
    assert abs(result.log_bf10 - conditioned) > 0.5
    assert "not conditioned on the atom" in " ".join(repr(result).split())


Z = xr.DataArray([0.5, 2.0, 3.0], coords={"g": ["a", "b", "c"]})


@pytest.fixture(scope="module")
def means():
    def build():
        pm.Normal("y", pm.Normal("m", dims="g"), observed=Z.values)
        pm.Normal("w", pm.Normal("k"), observed=1.0)

    model, draws = fit(build, coords={"g": Z.g.values})
    return model, draws.sel(g=["c", "a", "b"]).transpose("g", "draw", "chain")


@pytest.mark.parametrize(
    ("null", "distances", "name"),
    [
        ({"m": 0}, [0.5, 2.0, 3.0], "m = 0"),
        ({"m": {"c": 0}}, [3.0], "m[c] = 0"),
        ({"m[b]": 0, "k": 0}, [2.0, 1.0], "m[b] = 0 and k = 0"),
    ],
)
def test_vectors_elements_and_several_variables(means, null, distances, name):
    result = factor(means, null)
    assert_log_bf10(result, normal_log_bf10(np.array(distances)).sum())
    assert result.null == name
    assert result.plot().get_legend() is not None


def test_two_atoms_give_the_likelihood_ratio_and_the_neyman_pearson_test():
    with pm.Model() as flat:
        pm.Normal("y", pm.Flat("delta"), observed=2.0)
    result = factor(
        (flat, scalar_draws("delta", stats.norm(2))), {"delta": 0}, alternative={"delta": 1}
    )
    assert result.log_bf10 == pytest.approx(1.5)
    assert set(np.unique(posterior(result.idata)["delta"])) == {0, 1}
    assert result.decide(false_rejection=4.4).action == "reject"
    assert result.decide(false_rejection=4.6).action == "accept"


def test_the_bayes_test():
    result = factor(normal_mean(1.96), {"delta": 0}, prior_null=0.8)
    chance = special.expit(np.log(4) - normal_log_bf10(1.96))
    test = result.decide(false_rejection=1, false_acceptance=3)
    assert (test.action, test.threshold, test.is_tied) == ("reject", 0.75, False)
    np.testing.assert_allclose(test.expected_loss, [3 * (1 - chance), chance], atol=0.005)
    assert result.decide(1, 2).action == "accept"
    close = result.decide(1, result.bf01 * 4)
    assert close.is_tied
    assert "Too close to call" in repr(close)
    loss = dec.losses.hypothesis(lambda d: d["delta"] == 0, false_acceptance=3)
    assert dec.decide(result.idata, loss).action == "reject"


def test_the_stopping_rule_does_not_matter():
    with pm.Model() as model:
        pm.NegativeBinomial("heads", n=3, p=1 - pm.Beta("p", 1, 1), observed=9)
    fixed = binomial(9, 12, 1)
    until = factor((model, fixed[1]), {"p": 0.5})
    assert until.log_bf10 == pytest.approx(factor(fixed, {"p": 0.5}).log_bf10, abs=1e-6)


def test_potentials_on_both_sides():
    def build():
        delta = pm.Normal("delta", initval=1.0)
        pm.Potential("tilt", -(delta**2) * 1.5)
        pm.Potential("data", pm.logp(pm.Normal.dist(delta), 2.0))

    potentials = {"tilt": "prior", "data": "likelihood"}
    fitted = fit(build, potentials)
    assert_log_bf10(factor(fitted, {"delta": 0}, potentials=potentials), normal_log_bf10(2, 0.5))
    with pytest.raises(dec.ModelError, match="potentials="):
        factor(fitted, {"delta": 0})


@slow
def test_a_discrete_nuisance_variable():
    def build():
        noise = 1 + 2 * pm.Bernoulli("is_noisy", 0.3)
        pm.Normal("y", pm.Normal("delta", 0, 2), noise, observed=3.0)

    def evidence(width):
        return stats.norm.pdf(3, 0, np.hypot(width, [1, 3])) * [0.7, 0.3]

    fitted = fit(build)
    assert_log_bf10(factor(fitted, {"delta": 0}), np.log(evidence(2).sum() / evidence(0).sum()))
    by_region = factor(fitted, lambda d: d["is_noisy"] == 0)
    assert_log_bf10(by_region, np.log(evidence(2)[1] / 0.3 / (evidence(2)[0] / 0.7)))
    hypothesis = group(by_region.idata, "sample_stats")["hypothesis"]
    assert (posterior(by_region.idata)["is_noisy"] == hypothesis).all()


def test_a_seed_repeats_the_result_and_nothing_passed_in_changes():
    model, draws = common.sleep()
    before, names = draws.copy(deep=True), list(model.named_vars)
    one, other = (factor((model, draws), {"delta": 0}, random_seed=5) for _ in range(2))
    assert one.log_bf10 == other.log_bf10
    xr.testing.assert_identical(posterior(one.idata), posterior(other.idata))
    xr.testing.assert_identical(draws, before)
    assert list(model.named_vars) == names


def test_a_flat_slab_is_refused():
    with pm.Model() as flat:
        pm.Normal("y", pm.Flat("delta"), observed=2.0)
    fitted = flat, scalar_draws("delta", stats.norm(2))
    with pytest.raises(dec.ModelError, match=r"'delta' is improper.*arbitrary"):
        factor(fitted, {"delta": 0})
    with pytest.raises(dec.ModelError, match=r"'delta', whose prior is improper"):
        factor(fitted, lambda d: d["delta"] < 0)


def test_an_improper_prior_that_the_null_leaves_unused_is_refused():
    def build():
        pm.Normal("y", pm.Flat("size") * pm.Uniform("share", 0.5, 1), observed=2.0)

    with pytest.raises(dec.ModelError, match="say nothing about 'size'"):
        factor(fit(build), {"share": 0})


@pytest.mark.parametrize(
    ("null", "options", "error", "message"),
    [
        ({"theta": 0}, {}, dec.ModelError, "is infinite.*'tau'"),
        ({"tau": -1}, {}, dec.InputError, "outside the values"),
        ({"taux": 0}, {}, dec.InputError, "no free variable 'taux'"),
        ({"z": {"Q": 0}}, {}, dec.InputError, "'Q' is not the label"),
        ({"scale": 1}, {}, dec.InputError, "prior_sensitivity"),
        ({"mu": np.nan}, {}, dec.InputError, "NaN"),
        ({}, {}, dec.InputError, "empty"),
        ("tau", {}, dec.InputError, "Pass a dict"),
        ({"tau": 0}, {"prior_null": 1}, dec.InputError, "prior_null"),
        ({"tau": 0}, {"target_mcse": 0}, dec.InputError, "target_mcse"),
    ],
)
def test_refusals(null, options, error, message):
    with pytest.raises(error, match=message):
        factor(common.schools(), null, **options)


def test_data_that_the_null_rules_out_and_draws_of_another_model_are_refused():
    with pytest.raises(dec.ModelError, match="impossible"):
        factor(binomial(3, 5, 1), {"p": 0})
    assert_log_bf10(factor(binomial(0, 5, 1), {"p": 0}), -np.log(6))
    with pytest.raises(dec.DrawsError):
        factor((normal_mean(0.0)[0], normal_mean(1.96)[1]), {"delta": 0})
