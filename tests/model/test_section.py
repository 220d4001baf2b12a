"""A null model's density is a section of the original's wherever the two agree, and only there."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.special import logit

from pmdecide.hypotheses.family import Member, Settings
from pmdecide.model.audit.section import Section
from pmdecide.model.symmetry.probe import _own_slopes

SETTINGS = Settings(None, None, 0.01)


@pytest.fixture(scope="module")
def full():
    with pm.Model() as model:
        mu, tau = pm.StudentT("mu", nu=4, mu=0.3), pm.HalfNormal("tau")
        theta = pm.Normal("theta", mu, tau, shape=3)
        scales = pm.Gamma("scales", [2, 3, 4], 2)
        weights = pm.Dirichlet("weights", [1.0, 2.0, 3.0])
        pm.Normal("y", theta + weights, scales, observed=[0.2, -1.0, 2.0])
    return SETTINGS.audit(model)


@pytest.mark.parametrize(
    "atom", [{"mu": 0.5, "tau": 2}, {"scales[1]": 0.7}, {"weights": [0.2, 0.5, 0.3]}]
)
def test_a_section_equals_the_derived_models_own_density(full, atom):
    shared = Member.of_atom(full, atom, SETTINGS).audited
    own = Member.of(full, atom, SETTINGS).audited
    assert isinstance(shared.target, Section)
    assert not isinstance(own.target, Section)
    assert shared.target.names == own.target.names
    assert np.array_equal(shared.target.blocks, own.target.blocks)
    points = np.random.default_rng(0).normal(0, 2, (50, own.layout.size))
    value, gradient = own.target.value_and_gradient(points)
    assert shared.target.log_density(points) == pytest.approx(value, rel=1e-10)
    assert shared.target.value_and_gradient(points)[0] == pytest.approx(value, rel=1e-10)
    assert shared.target.value_and_gradient(points)[1] == pytest.approx(gradient)
    assert _own_slopes(shared, points) == pytest.approx(_own_slopes(own, points))


@pytest.mark.parametrize("atom", [{"tau": 0}, {"theta[0]": 0}, {"weights": [0.0, 0.5, 0.5]}])
def test_a_boundary_or_a_prior_with_free_parents_gets_a_density_of_its_own(full, atom):
    assert not isinstance(Member.of_atom(full, atom, SETTINGS).audited.target, Section)


def test_a_section_has_the_exact_normaliser_of_the_other_priors():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("shift") + pm.Beta("p", 3000.0, 97000.0), observed=0.1)
    shared = Member.of_atom(SETTINGS.audit(model), {"shift": 0}, SETTINGS).audited
    assert isinstance(shared.target, Section)
    exact = stats.beta.logpdf(0.03, 3000, 97000) + np.log(0.03 * 0.97) + stats.norm.logpdf(0.07)
    assert shared.target.log_density(logit([[0.03]])) == pytest.approx(exact, abs=1e-8)


def test_a_model_that_differs_by_more_than_a_constant_gets_a_density_of_its_own():
    def audited(y, *, fixed):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("a") + (0 if fixed else pm.Normal("b")), observed=y)
        return SETTINGS.audit(model)

    for y, is_same in ((1.0, True), (1.001, False)):
        derived = audited(y, fixed=True)
        derived.borrow_density(audited(1.0, fixed=False), {"b": np.ma.masked_array(0.0)})
        assert isinstance(derived.target, Section) == is_same
