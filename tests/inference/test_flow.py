import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pmdecide.inference.flow.conditional import Family
from pmdecide.inference.flow.fitting import Draws, fit_to_draws
from pmdecide.inference.flow.linear import fit_stretch
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.flow.regression import fit_conditional
from pmdecide.inference.flow.shape import KNOTS, Shape
from pmdecide.inference.flow.structure import structure_at
from pmdecide.model.density import Density
from pmdecide.model.space import Space
from tests.models.densities import Hierarchy, MixedLogGammas, Walk

TARGETS = {
    "dense": MixedLogGammas(14),
    "chain": MixedLogGammas(5),
    "funnel": Hierarchy(6, 0.5),
    "walk": Walk(20),
}


def fit_proposal(target, points, rng):
    draws = Draws(points, *target.value_and_gradient(points))
    return fit_to_draws(draws, structure_at(target, points, rng))


@pytest.fixture(scope="module", params=TARGETS)
def fitted(request):
    target, rng = TARGETS[request.param], np.random.default_rng(0)
    return target, fit_proposal(target, target.draw(rng, 2000), rng)


def test_the_density_is_the_normal_one_over_the_jacobian_of_the_map(fitted):
    _, proposal = fitted
    normal = np.random.default_rng(1).normal(size=proposal.size)
    step = 1e-6 * np.eye(proposal.size)
    jacobian = (
        proposal.from_normal(normal + step)[0] - proposal.from_normal(normal - step)[0]
    ) / 2e-6
    expected = stats.norm.logpdf(normal).sum() - np.linalg.slogdet(jacobian)[1]
    assert proposal.from_normal(normal[None])[1][0] == pytest.approx(expected, abs=1e-5)


def test_the_map_inverts_in_the_tails_too(fitted):
    _, proposal = fitted
    normals = 1.7 * np.random.default_rng(1).normal(size=(300, proposal.size))
    points, log_density = proposal.from_normal(normals)
    np.testing.assert_allclose(proposal.to_normal(points)[0], normals, atol=1e-5)
    np.testing.assert_allclose(proposal.log_density(points), log_density, atol=1e-5)


def test_the_gradient_of_the_mismatch_matches_differences(fitted):
    target, proposal = fitted
    normals, step = np.random.default_rng(1).normal(size=(2, proposal.size, 20))
    up, down = (proposal.mismatch(target, normals + h * step)[1] for h in (1e-6, -1e-6))
    slope = (proposal.mismatch(target, normals)[2] * step).sum(axis=0)
    np.testing.assert_allclose(slope, (up - down) / 2e-6, rtol=1e-4, atol=1e-5)


def test_the_proposal_beats_the_best_normal(fitted):
    target, proposal = fitted
    points = target.draw(np.random.default_rng(1), 4000)
    normal = stats.multivariate_normal(points.mean(axis=0), np.cov(points.T))
    divergences = [
        np.minimum(target.log_density(points) - target.log_integral - log_q, 8).mean()
        for log_q in (proposal.log_density(points), normal.logpdf(points))
    ]
    assert divergences[0] < divergences[1] / 2


def test_a_funnel_is_followed_below_the_lowest_draw():
    target, rng = Hierarchy(6, 0.5), np.random.default_rng(0)
    proposal = fit_proposal(target, target.draw(rng, 2000, above=-1.5), rng)
    points = target.draw(rng, 4000)
    unseen = points[(points[:, 0] < -2) & (points[:, 0] > -3)]
    ratio = target.log_density(unseen) - target.log_integral - proposal.log_density(unseen)
    assert np.abs(np.median(ratio)) < 0.5


def test_draws_and_gradients_give_a_normal_exactly():
    rng = np.random.default_rng(0)
    root, mean = rng.normal(size=(5, 5)), rng.normal(size=(5, 1))
    normals = rng.normal(size=(5, 12))
    layer = fit_stretch(np.arange(5), mean + root @ normals, -np.linalg.solve(root.T, normals))
    covariance = (layer.directions * layer.factors**2) @ layer.directions.T
    np.testing.assert_allclose(covariance, root @ root.T, atol=1e-6)
    np.testing.assert_allclose(layer.shift, mean, atol=1e-6)


def test_a_shape_has_the_quantiles_of_its_score():
    score = 2 - np.exp(np.minimum(KNOTS, 6))
    normals = np.linspace(-3, 3, 7)[None]
    expected = stats.loggamma(2).ppf(stats.norm.cdf(normals))
    np.testing.assert_allclose(
        Shape.from_score(score[None]).forward(normals)[0], expected, atol=0.06
    )


def test_latent_values_are_modelled_given_their_hyperparameter():
    target, rng = Hierarchy(600, 1.0), np.random.default_rng(0)
    first = structure_at(target, target.draw(rng, 100), rng).families[0]
    assert (first.children.tolist(), first.shared.tolist()) == (list(range(1, 601)), [0])


def test_a_hyperparameter_with_few_neighbours_does_not_hide_a_crossed_effect():
    with pm.Model() as model:
        item = pm.Normal("item", 0, pm.HalfNormal("spread"), shape=15)
        eta = (pm.Normal("person", shape=(60, 1)) - item) * pm.LogNormal("slope", shape=15)
        pm.Bernoulli("y", logit_p=eta, observed=np.eye(60, 15))
    target, rng = Density(Space(model)), np.random.default_rng(0)
    structure = structure_at(target, rng.normal(size=(20, 91)), rng)
    assert {target.names[b] for b in target.blocks[structure.families[0].children]} == {"person"}


def test_the_tails_of_thousands_of_skewed_values_do_not_spoil_the_overlap():
    shape, rng = 30.0, np.random.default_rng(0)
    logs = np.log(rng.gamma(shape, size=(2000, 700)))
    state, gradient = (logs - logs.mean()) / logs.std(), (shape - np.exp(logs)) * logs.std()
    family = Family(np.arange(2000), np.empty(0, int), np.empty((0, 2000), int))
    layer = fit_conditional(family, state[:, :400], gradient[:, :400])
    proposal = Proposal(2000, (layer,), "conditional")
    log_density = (shape * logs - np.exp(logs)).sum(axis=0)
    assert np.var(log_density[400:] - proposal.log_density(state[:, 400:].T)) < 0.03
