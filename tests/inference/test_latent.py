"""The layer of latent values: against dense linear algebra, and in models with exact evidence."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import special, stats

from pmdecide.inference.bridge import Pair
from pmdecide.inference.budget import Budget
from pmdecide.inference.flow.averaged import Averaged
from pmdecide.inference.flow.cholesky import ArrowFactors
from pmdecide.inference.flow.coordinates import PartialCorrelations, Sinh, cholesky_factors
from pmdecide.inference.flow.fitting import Draws, fit_to_draws
from pmdecide.inference.flow.latent import STEP
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.flow.structure import structure_at
from pmdecide.inference.hmc import ContinuedChains
from pmdecide.inference.integral import log_integral
from pmdecide.inference.sampler import sample
from pmdecide.inference.warm_start import WarmStart
from tests.harness import assert_calibrated, assert_near
from tests.models.densities import Known
from tests.models.quadrature import linear_gaussian
from tests.models.quadrature import log_integral as by_quadrature


class Mixed(Known):
    """Two log scales with exponential priors, then an intercept and the effects that they scale."""

    def __init__(self, first, second, *, centred=True, counts=False):
        rng, self.centred, self.counts = np.random.default_rng(0), centred, counts
        self.design = np.hstack([np.ones((len(first), 1)), first, second])
        self.blocks = np.repeat(range(5), [1, 1, 1, first.shape[1], second.shape[1]])
        mean = self.design @ rng.normal(0, 0.15, self.design.shape[1])
        self.y = rng.poisson(np.exp(mean + 1)) if counts else rng.normal(mean)

    def scales(self, logs):
        return np.exp(np.hstack([0 * logs[:, :1], logs]))[:, self.blocks[2:] - 2]

    @property
    def log_integral(self):
        def collapsed(*logs):
            logs = np.column_stack(logs)
            fit = linear_gaussian(self.y, self.design, self.scales(logs) ** 2, np.ones(len(logs)))
            return fit + (logs - np.exp(logs)).sum(axis=1)

        constant = sum(self.design.shape) * np.log(2 * np.pi) / 2
        return by_quadrature(collapsed, [-1.5, -1.5], 61) + constant

    def value_and_gradient(self, points):
        logs, values, scales = points[:, :2], points[:, 2:], self.scales(points[:, :2])
        effects, units = (values, values / scales) if self.centred else (values * scales, values)
        mean = effects @ self.design.T
        fit = self.y * mean - np.exp(mean) if self.counts else -((self.y - mean) ** 2) / 2
        by_effect = (self.y - (np.exp(mean) if self.counts else mean)) @ self.design
        value = fit.sum(axis=1) + (logs - np.exp(logs)).sum(axis=1) - (units**2).sum(axis=1) / 2
        if self.centred:
            value -= np.log(scales).sum(axis=1)
            by_value, by_log = by_effect - units / scales, units**2 - 1
        else:
            by_value, by_log = by_effect * scales - units, by_effect * effects
        by_logs = by_log @ (self.blocks[2:, None] == [3, 4]) + 1 - np.exp(logs)
        return value, np.hstack([by_logs, by_value])

    def rough(self, rng, count=1000):
        """Points near the posterior, of which none is in the neck of either funnel."""
        logs, points = rng.normal(-1.2, 0.3, (count, 2)), []
        y, weight = (np.log(self.y + 0.5), 3.0) if self.counts else (self.y, 1.0)
        for scales in self.scales(logs):
            covariance = np.linalg.inv(weight * self.design.T @ self.design + np.diag(scales**-2))
            noise = np.linalg.cholesky(covariance) @ rng.normal(size=len(scales))
            effects = weight * covariance @ self.design.T @ y + noise
            points.append(effects if self.centred else effects / scales)
        return np.hstack([logs, points])


def crossed(rows, columns, **options):
    first, second = np.divmod(np.arange(rows * columns), columns)
    return Mixed(np.eye(rows)[first], np.eye(columns)[second], **options)


TARGETS = {
    "centred": crossed(8, 5),
    "many colours": crossed(14, 12, centred=False),
    "summed walk": Mixed(np.tri(45), np.eye(3)[np.arange(45) % 3], centred=False),
    "counts": crossed(12, 10, centred=False, counts=True),
}


@cache
def layer_of(name):
    target, rng = TARGETS[name], np.random.default_rng(0)
    points = target.rough(rng, 500)
    return structure_at(target, points, rng).with_latent(target, points, rng).latent


def alone(layer):
    layers = (layer.rotation, layer) if layer.rotation else (layer,)
    return Proposal(len(layer.hyper) + len(layer.latent), layers, "")


@pytest.mark.parametrize(
    ("width", "groups", "border"), [(2, 3, 4), (3, 2, 0), (0, 0, 5), (1, 6, 1)]
)
def test_the_factors_and_their_derivative_equal_the_dense_ones(width, groups, border):
    rng, inside = np.random.default_rng(0), width * groups
    group = np.r_[np.tile(np.arange(groups), width), np.full(border, -1)]
    colour = np.r_[np.repeat(np.arange(width), groups), width + np.arange(border)]
    is_entry = (group[:, None] == group) | (group < 0) | (group[:, None] < 0)
    noise, change = rng.normal(size=(2, inside + border, inside + border)) * is_entry
    precision, change = noise + noise.T + 9 * np.eye(len(group)), change + change.T
    gradient, normals, slope = rng.normal(size=(3, 1, len(group)))

    def columns(matrix):
        return ((np.arange(width + border)[:, None] == colour) @ matrix)[None]

    def dense(matrix):
        root = np.linalg.cholesky(matrix)
        point = np.linalg.solve(matrix, slope[0]) + np.linalg.solve(root.T, normals[0])
        return gradient[0] @ point - np.log(root.diagonal()).sum()

    factors = ArrowFactors.of(columns(precision), width, groups)
    step = factors.spread(factors.pulled(slope))
    found = gradient @ (step + factors.spread(normals)).T - factors.log_determinant
    assert found.item() == pytest.approx(dense(precision))
    np.testing.assert_allclose(factors.whitened(factors.spread(normals)), normals)
    derivative = factors.derivative(factors.pulled(gradient), step, normals)
    expected = (dense(precision + 1e-6 * change) - dense(precision - 1e-6 * change)) / 2e-6
    assert (derivative * columns(change)).sum() == pytest.approx(expected, rel=1e-5)


def test_a_precision_that_is_not_positive_definite_still_gives_an_invertible_map():
    rng = np.random.default_rng(0)
    factors = ArrowFactors.of(rng.normal(size=(20, 5, 11)), 2, 4)
    normals = rng.normal(size=(20, 11))
    np.testing.assert_allclose(factors.whitened(factors.spread(normals)), normals, atol=1e-6)


def test_each_model_gets_the_cheapest_form_that_serves():
    # Where the data are not normal, a scalar such as the intercept counts as a hyperparameter.
    assert [sorted(layer_of(name).hyper) for name in TARGETS] == [[0, 1]] * 3 + [[0, 1, 2]]
    assert [layer_of(name).is_exact for name in TARGETS] == [True, True, True, False]
    assert layer_of("many colours").basis
    assert layer_of("summed walk").rotation


@pytest.mark.parametrize("name", ["centred", "many colours", "summed walk"])
def test_normal_latent_values_are_exact_far_beyond_the_draws(name):
    target, layer, rng = TARGETS[name], layer_of(name), np.random.default_rng(1)
    for logs in ([-7, -1], [-1, -7], [1.5, 0.5]):
        normals = rng.normal(size=(20, len(target.blocks)))
        normals[:, :2] = logs
        points, log_q = alone(layer).from_normal(normals)
        assert np.std(target.log_density(points) - log_q) < 1e-3


@pytest.mark.parametrize(("name", "steps"), [*((name, 1) for name in TARGETS), ("counts", 2)])
def test_the_layer_inverts_and_its_gradient_matches_differences(name, steps):
    layer = replace(layer_of(name), newton_steps=steps, settled=np.inf)
    target, proposal = TARGETS[name], alone(layer)
    normals, way = np.random.default_rng(1).normal(size=(2, proposal.size, 10))
    normals[:2] = normals[:2] / 2 - 1.2
    points, _, gradient = proposal.mismatch(target, normals)
    np.testing.assert_allclose(proposal.to_normal(points.T)[0], normals.T, atol=1e-7)
    up, down = (proposal.mismatch(target, normals + h * way)[1] for h in (1e-4, -1e-4))
    # The layer's own differences are one-sided.
    np.testing.assert_allclose((gradient * way).sum(0), (up - down) / 2e-4, rtol=STEP, atol=0.03)


@pytest.mark.parametrize("steps", [1, 2])
def test_only_points_at_which_the_guess_is_far_out_take_further_steps(steps):
    target, layer = TARGETS["counts"], replace(layer_of("counts"), newton_steps=steps, basis=None)
    normals, way = np.random.default_rng(1).normal(size=(2, len(target.blocks), 40))
    normals[:3] = [[-1.2], [-1.2], [1.0]]
    normals[2, 20:] = -1.5
    *earlier, _ = layer.expansions(normals[layer.hyper])
    np.testing.assert_array_equal(earlier[steps - 1].rows, np.arange(20, 40))
    points, log_ratio, gradient = alone(layer).mismatch(target, normals)
    hasty = alone(replace(layer, settled=np.inf)).mismatch(target, normals)[1]
    np.testing.assert_allclose(log_ratio[:20], hasty[:20])
    assert log_ratio[20:].var() < 1 < hasty[20:].var()
    np.testing.assert_allclose(alone(layer).to_normal(points.T)[0], normals.T, atol=1e-7)
    up, down = (alone(layer).mismatch(target, normals + h * way)[1] for h in (1e-4, -1e-4))
    np.testing.assert_allclose((gradient * way).sum(0), (up - down) / 2e-4, rtol=STEP, atol=0.03)


def from_rough_draws(target, seed):
    rng = np.random.default_rng(seed)
    draws = target.rough(rng).reshape(4, 250, -1)
    return log_integral(target, draws, rng=rng, doubt="they diverged", spare_work=1e7)


@pytest.mark.parametrize("name", ["centred", "summed walk"])
def test_draws_that_never_entered_the_necks_give_the_right_integral(name):
    found = from_rough_draws(TARGETS[name], 0)
    assert_near(found.log_value, found.mcse, TARGETS[name].log_integral, cap=0.01)
    assert found.evaluations < 20_000


@pytest.mark.slow
def test_errors_in_a_centred_crossed_funnel_are_calibrated():
    target = TARGETS["centred"]
    found = [from_rough_draws(target, seed) for seed in range(40)]
    assert_calibrated([f.log_value for f in found], [f.mcse for f in found], target.log_integral)


class Separated(Known):
    """A logistic regression with complete separation, under Cauchy priors."""

    blocks, x = np.arange(2), np.array([-2, -1.5, -1, -0.5, -0.2, 0.3, 0.6, 1, 1.4, 2.0])

    def value_and_gradient(self, points):
        design = np.sign(self.x) * np.stack([np.ones(10), self.x])
        value = special.log_expit(points @ design).sum(axis=1) - np.log(6.25 + points**2).sum(1)
        return value, special.expit(-points @ design) @ design.T - 2 * points / (6.25 + points**2)


def test_separation_under_cauchy_priors_is_answered_from_draws_that_stop_short():
    target, rng, angles = Separated(), np.random.default_rng(0), np.linspace(-16, 16, 641)
    grid = np.stack(np.meshgrid(angles, angles), axis=-1).reshape(-1, 2)
    log_mass = target.log_density(np.sinh(grid)) + np.log(0.05 * np.cosh(grid)).sum(axis=1)
    chances = special.softmax(np.where(grid[:, 1] < 7, log_mass, -np.inf))
    draws = np.sinh(rng.choice(grid, 4000, p=chances) + rng.uniform(-0.025, 0.025, (4000, 2)))
    found = log_integral(target, draws.reshape(4, 1000, 2), rng=rng, doubt="they diverged")
    assert_near(found.log_value, found.mcse, special.logsumexp(log_mass), cap=0.01)


class HalfSeparated(Known):
    """3 of 8 succeed in one group and all 8 in the other, which leaves a long and narrow ridge."""

    blocks, design = np.arange(2), np.array([[1, 1], [-0.5, 0.5]])

    def value_and_gradient(self, points):
        odds, successes, squares = points @ self.design, np.array([3, 8]), [100, 6.25] + points**2
        fit = successes * special.log_expit(odds) + (8 - successes) * special.log_expit(-odds)
        slopes = (successes - 8 * special.expit(odds)) @ self.design.T - 2 * points / squares
        return fit.sum(axis=1) - np.log(squares).sum(axis=1), slopes


def test_a_ridge_is_followed_past_the_last_draw():
    target, rng, angles = HalfSeparated(), np.random.default_rng(0), np.linspace(-8, 8, 401)
    grid, shear = np.stack(np.meshgrid(angles, angles), axis=-1).reshape(-1, 2), [[1, 0], [0.5, 1]]
    log_mass = target.log_density(np.sinh(grid) @ shear) + np.log(0.04 * np.cosh(grid)).sum(axis=1)
    chances = special.softmax(np.where(grid[:, 1] < 4, log_mass, -np.inf))
    draws = np.sinh(rng.choice(grid, 4000, p=chances) + rng.uniform(-0.02, 0.02, (4000, 2))) @ shear
    found = log_integral(target, draws.reshape(4, 1000, 2), rng=rng)
    assert_near(found.log_value, found.mcse, special.logsumexp(log_mass), cap=0.01)


class Counts(Known):
    """log tau, then centred log rates that each have one count. tau is standard exponential."""

    y = np.array([0, 1, 1, 2, 0, 3, 1, 1, 0, 2, 4, 1, 0, 1])
    blocks = np.r_[0, np.ones(len(y), int)]

    def value_and_gradient(self, points):
        log_tau, effects = points[:, :1], points[:, 1:]
        units = effects / np.exp(log_tau)
        value = (self.y * effects - np.exp(effects) - units**2 / 2 - log_tau).sum(axis=1)
        by_tau = (units**2 - 1).sum(axis=1, keepdims=True) + 1 - np.exp(log_tau)
        by_effect = self.y - np.exp(effects) - units / np.exp(log_tau)
        return value + (log_tau - np.exp(log_tau))[:, 0], np.hstack([by_tau, by_effect])

    @property
    def log_integral(self):
        logs, units = np.linspace(-14, 3, 171), np.linspace(-7, 7, 281)
        effects = np.exp(logs)[:, None, None] * units
        each = self.y[:, None] * effects - np.exp(effects) - units**2 / 2 + np.log(0.05)
        marginal = special.logsumexp(each, axis=2).sum(axis=1) + logs - np.exp(logs)
        return special.logsumexp(marginal) + np.log(0.1)

    def rough(self, rng):
        logs = rng.normal(-1.2, 0.5, (1000, 1))
        variance = 1 / (1 + np.exp(-2 * logs))
        return np.hstack([logs, rng.normal(variance * (self.y - 1), np.sqrt(variance))])


class MixedCounts(Counts):
    """Along axes on which all log rates interact, as under a constraint that they sum to zero."""

    work = 6000
    axes = stats.ortho_group.rvs(len(Counts.y), random_state=0)

    @np.errstate(all="ignore")
    def value_and_gradient(self, points):
        effects = points[:, 1:] @ self.axes
        value, gradient = super().value_and_gradient(np.hstack([points[:, :1], effects]))
        return value, np.hstack([gradient[:, :1], gradient[:, 1:] @ self.axes.T])

    def rough(self, rng):
        points = super().rough(rng)
        return np.hstack([points[:, :1], points[:, 1:] @ self.axes.T])


@pytest.mark.parametrize("target", [Counts(), MixedCounts()])
def test_the_neck_of_a_centred_hierarchy_of_counts_is_not_lost(target):
    found = [from_rough_draws(target, seed) for seed in range(4)]
    value, mcse = np.mean([(each.log_value, each.mcse / 2) for each in found], axis=0)
    assert_near(value, mcse, target.log_integral, cap=0.005)


class WalkOfCounts(Known):
    """The log of a standard exponential step size, then a centred random walk of log rates."""

    # A longer walk would be dissected, and would need no other axes.
    y = np.random.default_rng(0).poisson(np.exp(1 + np.sin(np.arange(40) / 9) / 3))
    blocks = np.r_[0, np.ones(len(y), int)]
    differences = np.diff(np.eye(len(y)), axis=0)

    @np.errstate(all="ignore")
    def value_and_gradient(self, points):
        log_step, walk = points[:, :1], points[:, 1:]
        units = np.diff(walk) / np.exp(log_step)
        prior = log_step - np.exp(log_step) - walk[:, :1] ** 2 / 2
        fit = (self.y * walk - np.exp(walk)).sum(axis=1) - (units**2 / 2 + log_step).sum(axis=1)
        by_step = (units**2 - 1).sum(axis=1, keepdims=True) + 1 - np.exp(log_step)
        by_walk = self.y - np.exp(walk) - units / np.exp(log_step) @ self.differences
        by_walk[:, 0] -= walk[:, 0]
        return fit + prior[:, 0], np.hstack([by_step, by_walk])

    def log_marginal_in_neck(self, log_step):
        """The walk is then level, so only its start is left to integrate."""
        level = np.arange(-2, 4, 0.01)
        fit = self.y.sum() * level - len(self.y) * np.exp(level) - level**2 / 2
        steps = (len(self.y) - 1) * np.log(2 * np.pi) / 2
        return special.logsumexp(fit) + np.log(0.01) + steps + log_step - np.exp(log_step)

    def rough(self, rng):
        logs, points = rng.normal(-2.5, 0.4, (1000, 1)), []
        for (log_step,) in logs:
            precision = self.differences.T @ self.differences / np.exp(2 * log_step)
            covariance = np.linalg.inv(precision + np.diag(self.y + 0.5))
            noise = np.linalg.cholesky(covariance) @ rng.normal(size=len(self.y))
            points.append(covariance @ special.xlogy(self.y, self.y) + noise)
        return np.hstack([logs, points])


def test_the_axes_of_a_centred_walk_of_counts_hold_in_its_neck():
    target, rng = WalkOfCounts(), np.random.default_rng(0)
    points = target.rough(rng)
    layer = structure_at(target, points, rng).with_latent(target, points, rng).latent
    assert layer.rotation
    normals = rng.normal(size=(200, len(target.blocks)))
    normals[:, 0] = -8
    points, log_q = alone(layer).from_normal(normals)
    ratios = np.exp(target.log_density(points) - log_q - target.log_marginal_in_neck(-8))
    ratios *= stats.norm.pdf(-8)
    assert_near(ratios.mean(), stats.sem(ratios), 1, cap=0.02)


class TurnedCounts(Counts):
    """Non-centred, and along axes on which all log rates interact. The integral is the same."""

    y = np.tile([0, 1, 0, 5, 0, 9, 2, 0, 0], 2)
    blocks = np.r_[0, np.ones(len(y), int)]
    axes = stats.ortho_group.rvs(len(y), random_state=0)

    @np.errstate(all="ignore")
    def value_and_gradient(self, points):
        log_tau, units = points[:, :1], points[:, 1:] @ self.axes
        effects = np.exp(log_tau) * units
        value, gradient = super().value_and_gradient(np.hstack([log_tau, effects]))
        by_tau = gradient[:, 0] + (gradient[:, 1:] * effects).sum(axis=1) + len(self.y)
        by_unit = np.exp(log_tau) * gradient[:, 1:] @ self.axes.T
        return value + len(self.y) * log_tau[:, 0], np.column_stack([by_tau, by_unit])


@cache
def costly_fit():
    target, rng = TurnedCounts(), np.random.default_rng(0)
    draws = sample(target, np.zeros((1, len(target.blocks))), rng).points
    points = np.vstack(draws[:2])
    structure = structure_at(target, points, rng).with_latent(target, points, rng)
    assert structure.is_costly
    return target, fit_to_draws(Draws.at(target, points), structure), draws[2:]


def test_several_tries_have_the_density_that_they_state():
    target, flow, _ = costly_fit()
    points, log_q = Averaged(flow).draw(np.random.default_rng(1), 4000)
    np.testing.assert_allclose(Averaged(flow).log_density(points[:200]), log_q[:200], atol=1e-6)
    # The ratios average to the integral whichever try is kept, so the choice is tested apart: any
    # other normalised density must average to 1. This one is the flow's, with less spread.
    normals, log_flow = flow.to_normal(points)
    shrunk = stats.norm(0, 0.95).logpdf(normals) - stats.norm.logpdf(normals)
    others = np.exp(log_flow + shrunk.sum(axis=1) - log_q)
    for ratios in (others, np.exp(target.log_density(points) - log_q - target.log_integral)):
        assert_near(ratios.mean(), stats.sem(ratios), 1, cap=0.05)


def test_several_tries_narrow_the_error_of_a_bridge():
    target, flow, draws = costly_fit()
    plain, averaged = (
        Pair.of(target, proposal, draws).with_proposal_draws(2000, np.random.default_rng(1))
        for proposal in (flow, Averaged(flow))
    )
    assert averaged.solved.mcse < plain.solved.mcse / 1.5
    assert_near(averaged.solved.log_value, averaged.solved.mcse, target.log_integral, cap=0.005)
    continued = ContinuedChains()
    further = continued(averaged, 2000, Budget(0.01), np.random.default_rng(2))
    assert continued.chains.coasts
    assert further.at_posterior.size == 4000
    assert_near(further.solved.log_value, further.solved.mcse, target.log_integral, cap=0.005)


@pytest.mark.calibration
def test_errors_with_a_costly_layer_are_calibrated():
    target, _, draws = costly_fit()
    start = WarmStart(draws[0])
    found = [log_integral(target, None, start, rng=np.random.default_rng(i)) for i in range(12)]
    assert_calibrated([f.log_value for f in found], [f.mcse for f in found], target.log_integral)


@pytest.mark.parametrize("layer", [PartialCorrelations.of(np.arange(6), 3), Sinh(2, 0.5, 2.0)])
def test_a_change_of_coordinates_has_the_right_volume_inverse_and_gradient(layer):
    proposal, target, rng = Proposal(6, (layer,), ""), Separated(), np.random.default_rng(0)
    target.value_and_gradient = lambda points: (np.sin(points).sum(axis=1), np.cos(points))
    normal, step = rng.normal(size=6), 1e-6 * np.eye(6)
    up, down = (proposal.mismatch(target, (normal + h).T) for h in (step, -step))
    point, log_q = proposal.from_normal(normal[None])
    log_volume = np.linalg.slogdet((up[0] - down[0]) / 2e-6)[1]
    assert log_q[0] == pytest.approx(stats.norm.logpdf(normal).sum() - log_volume)
    np.testing.assert_allclose(proposal.to_normal(point)[0][0], normal)
    assert proposal.log_density(point) == pytest.approx(log_q)
    gradient = proposal.mismatch(target, normal[:, None])[2][:, 0]
    np.testing.assert_allclose(gradient, (up[1] - down[1]) / 2e-6, atol=1e-6)


def test_a_cholesky_factor_is_told_from_another_vector_of_its_length():
    state = np.random.default_rng(0).normal(size=(6, 500))
    PartialCorrelations.of(np.arange(3), 2).forward(state)
    found = cholesky_factors(state, None, np.arange(6), np.repeat([0, 1], 3))
    assert [own.tolist() for own, _ in found] == [[0, 1, 2]]


def test_gradients_reveal_a_cholesky_factor_of_a_strong_correlation():
    """The first vector has an LKJ prior, and data on each entry. The second is normal."""
    rng, layer = np.random.default_rng(0), PartialCorrelations.of(np.arange(3), 2)

    def log_likelihood(points):
        return -(((points[1] + 0.07) / 0.025) ** 2 + (np.exp(points[2]) / 0.05) ** 2) / 2

    def log_density(points):
        log_prior = 4 * (points[2] - np.log(np.hypot(points[1], np.exp(points[2]))))
        normal = stats.norm.logpdf(points[[0, 3, 4, 5]]).sum(axis=0)
        return normal + log_prior + log_likelihood(points)

    prior = rng.normal(size=(6, 100_000))
    prior[1] = np.arctanh(2 * rng.beta(2, 2, 100_000) - 1)
    prior[2] = np.log(rng.uniform(0, 0.25, 100_000))
    layer.forward(prior)
    state = prior[:, rng.choice(100_000, 2000, p=special.softmax(log_likelihood(prior)))]
    steps = 1e-9 * np.eye(6)[..., None]
    gradient = np.array([log_density(state + h) - log_density(state - h) for h in steps]) / 2e-9
    rows, blocks = np.arange(6), np.repeat([0, 1], 3)
    assert not cholesky_factors(state, None, rows, blocks)
    assert [own.tolist() for own, _ in cholesky_factors(state, gradient, rows, blocks)] == [
        [0, 1, 2]
    ]
