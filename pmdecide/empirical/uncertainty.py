"""Draws of the latent values that allow for the hyperparameters being estimated.

The hyperparameters are drawn in proportion to the marginal likelihood, by sampling importance
resampling, or by Hamiltonian Monte Carlo if the weights degenerate. The measure is flat for a
location, and for a scale or a probability it is flat in the signed root of the profile deviance.
That is the same however the scale is written, and is proper even where the likelihood levels off.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
from scipy.special import gammaincinv, ndtri
from scipy.stats import qmc

from pmdecide.empirical.barrier import chart_of
from pmdecide.empirical.bfgs import Optimum
from pmdecide.empirical.joint import Joint
from pmdecide.empirical.likelihood import Evaluation, Integral
from pmdecide.empirical.profiles import Profile
from pmdecide.empirical.solution import Solution
from pmdecide.errors import ConvergenceError
from pmdecide.inference.sampler import DRAWS, sample
from pmdecide.stats.weights import effective_draws, log_mean
from pmdecide.target import Array, Indices

# Each value of the hyperparameters costs an integral, so it gets this many latent draws on average.
DRAWS_PER_HYPER = 14
# The values of the hyperparameters that set the level of the weights, and the fewest that are used.
PILOT_HYPERS, FEWEST_HYPERS = 16, 200
# More are tried, up to this multiple, until their ESS is this share of the number that was planned.
MAX_GROWTH, MIN_ESS_SHARE = 16, 0.4
# The proposal is wider than the Wald approximation by this share, spread over the coordinates.
# In a narrow one, a single far value takes more draws than the tail of an interval holds.
WIDER = 1.2
# For chains, the measure's density is averaged over this many points of a profile's curve.
SMOOTHED = 4
# With its two gradients and its flow, a point of the chains costs about this many evaluations.
CHAINS_COST = 20
# Chains that mix take fewer points than this, so it is allowed however large the model is.
FEWEST_FOR_CHAINS = 300_000


class Measure:
    """The hyperparameters as a function of scores, in which the measure is flat.

    There is a score for each coordinate of the chart in which the boundaries lie along axes.
    """

    def __init__(self, joint: Joint, optimum: Optimum, profiles: Mapping[int, Profile]) -> None:
        self._chart = chart = chart_of(joint, optimum)
        self._inverse, self._centre = np.linalg.inv(chart), chart @ optimum.hyper
        self._ways = {j: (chart @ way).round(12) for j, way in optimum.limits.items()}
        basis = chart @ optimum.basis
        basis[list(self._ways)] = 0
        self.scale = np.linalg.norm(basis, axis=1)
        self._followers = [
            (j, k, profiles[j].positions, profiles[j].hypers @ chart[k] - self._centre[k])
            for j, way in self._ways.items()
            for k in np.flatnonzero(way)
            if k != j
        ]
        dragged, self._curves = {k for _, k, *_ in self._followers}, {}
        for j, profile in profiles.items():
            if j in self._ways or (joint.logarithmic[j] and j not in {*dragged, *optimum.idle}):
                positions, roots = profile.curve
                roots = np.maximum.accumulate(roots) + 1e-9 * np.arange(len(roots))
                self._curves[j] = roots, positions
        unit = basis / np.where(self.scale > 0, self.scale, 1)[:, None]
        self.root = np.hstack([unit, np.eye(len(unit))[:, list(self._ways)]])

    def hyper(self, scores: Array) -> Array | None:
        """None for scores beyond those that the profiles reach."""
        place = self._centre + self.scale * scores
        for j, (roots, positions) in self._curves.items():
            score = -np.sign(self._ways[j][j]) * abs(scores[j]) if j in self._ways else scores[j]
            if not roots[0] <= score <= roots[-1]:
                return None
            place[j] = np.interp(score, roots, positions)
        for leader, follower, positions, shifts in self._followers:
            place[follower] += np.interp(place[leader], positions, shifts)
        return self._inverse @ place

    def log_density(self, hypers: Array) -> tuple[Array, Array]:
        """The measure's log density in the hyperparameters, smoothed, and its gradient."""
        total, gradient = np.zeros(len(hypers)), np.zeros_like(hypers)
        places = hypers @ self._chart.T
        for j, (roots, positions) in self._curves.items():
            knots = np.append(positions[:-1:SMOOTHED], positions[-1])
            middles = (knots[1:] + knots[:-1]) / 2
            levels = np.log(np.diff(np.interp(knots, positions, roots)) / np.diff(knots))
            # Beyond the profile it falls steeply.
            middles = np.r_[
                knots[0] - 1e3 * np.ptp(knots),
                knots[0],
                middles,
                knots[-1],
                knots[-1] + 1e3 * np.ptp(knots),
            ]
            levels = np.r_[levels[0] - 2e4, levels[0], levels, levels[-1], levels[-1] - 2e4]
            total += np.interp(places[:, j], middles, levels)
            cell = np.clip(np.searchsorted(middles, places[:, j]) - 1, 0, len(middles) - 2)
            gradient[:, j] = (np.diff(levels) / np.diff(middles))[cell]
        return total, gradient @ self._chart


def with_uncertainty(
    solution: Solution,
    profiles: Mapping[int, Profile],
    count: int,
    rng: np.random.Generator,
    max_evaluations: float,
) -> tuple[Array, Array]:
    """`count` rows of hyperparameters and of latent values, in the order of a chain."""
    joint = solution.likelihood.joint
    measure = Measure(joint, solution.optimum, profiles)
    if found := _by_importance(solution.likelihood, solution.inside, measure, count, rng):
        return found
    latent = np.concatenate(solution.draw(count, rng))
    spread = np.where(joint.logarithmic, 0.05, 0.05 * measure.scale)
    hypers = solution.inside.hyper + spread * rng.standard_normal((len(latent), len(spread)))
    target, start = _JointPosterior(joint, measure), np.hstack([hypers, latent])
    most = max(max_evaluations / CHAINS_COST, FEWEST_FOR_CHAINS) * max(count / DRAWS, 1)
    try:
        points = sample(target, start, rng, draws=count, max_evaluations=most)
    except ConvergenceError as error:
        raise ConvergenceError(
            f"The data say too little about {joint.listed()} for their uncertainty to be "
            f"drawn. Leave the weakest out of var_names, so that its prior applies. {error}"
        ) from None
    hypers, latent = np.split(np.concatenate(points.points), [len(spread)], axis=1)
    return hypers, latent


def _by_importance(
    likelihood: Integral, near: Evaluation, measure: Measure, count: int, rng: np.random.Generator
) -> tuple[Array, Array] | None:
    """Importance sampling, in which each hyperparameter value gets latent draws by its weight.

    While too few values hold most of the draws, every other draw is dropped and more values are
    tried. None as soon as the weights show that this will not even them out.
    """

    def weighted() -> Iterator[tuple[Integral, Evaluation, float]]:
        for hyper, log_proposal in _proposals(measure, rng):
            cheap = likelihood.for_one_point(rng)
            if np.isnan((here := cheap.at(hyper, near)).value):
                # A loose fit fails on very skewed groups, and that is no reason for a weight of 0.
                cheap, here = likelihood, likelihood.at(hyper, near)
            yield cheap, here, float(np.fmax(here.value - log_proposal, -np.inf))

    proposals, values = weighted(), max(count / DRAWS_PER_HYPER, FEWEST_HYPERS)
    pilot = [log_weight for *_, log_weight in islice(proposals, PILOT_HYPERS)]
    if not pilot:
        return None
    level = log_mean(np.array(pilot)) - np.log(count / values)
    hypers, sources = np.empty((count, len(measure.scale))), np.empty(count, np.intp)
    latent = np.empty((count, len(likelihood.joint.start)))
    done, owed, log_weights = 0, rng.random(), np.empty(int(MAX_GROWTH * values))
    for i, (cheap, here, log_weight) in enumerate(islice(proposals, len(log_weights))):
        log_weights[i] = log_weight
        if i > values and _efficiency(log_weights[: i + 1]) * MAX_GROWTH < MIN_ESS_SHARE:
            break
        owed += min(np.nan_to_num(np.exp(log_weight - level)), count)
        while size := min(int(owed), count - done):
            rows = slice(done, done + size)
            hypers[rows], latent[rows], sources[rows] = here.hyper, cheap.draw(here, size, rng), i
            done, owed = done + size, owed - size
            if done < count:
                break
            if count**2 / (np.bincount(sources) ** 2).sum() > MIN_ESS_SHARE * values:
                return hypers, latent
            done, owed, level = count // 2, owed / 2, level + np.log(2)
            for kept in (hypers, latent, sources):
                kept[:done] = kept[1::2]
    return None


def _efficiency(log_weights: Array) -> float:
    return effective_draws(np.exp(log_weights - log_weights.max())) / len(log_weights)


def _proposals(measure: Measure, rng: np.random.Generator) -> Iterator[tuple[Array, float]]:
    """Quasi-random points of a Student t in the scores, with their log densities."""
    size = measure.root.shape[1]
    freedom, sequence = max(6, size), qmc.Sobol(size + 1, rng=rng)
    for _ in range(200):
        uniform = np.clip(sequence.random(256), 1e-12, 1 - 1e-12)
        stretch = np.sqrt(freedom / 2 / gammaincinv(freedom / 2, uniform[:, -1:]))
        for point in ndtri(uniform[:, :-1]) * stretch:
            scores = (1 + WIDER / np.sqrt(size)) * measure.root @ point
            if (hyper := measure.hyper(scores)) is not None:
                yield hyper, -(freedom + size) / 2 * np.log1p(point @ point / freedom)


class _JointPosterior:
    """The `Target` of hyperparameters and latent values, for when importance sampling fails."""

    def __init__(self, joint: Joint, measure: Measure) -> None:
        self._joint, self._measure, self._count = joint, measure, len(measure.scale)
        self.names: Sequence[str] = [*joint.names, *joint.labels]
        self.blocks: Indices = np.append(len(joint.names) + np.arange(self._count), joint.blocks)

    def log_density(self, points: Array) -> Array:
        hypers, latent = np.split(points, [self._count], axis=1)
        return self._joint.log_density(hypers, latent) + self._measure.log_density(hypers)[0]

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        hypers, latent = np.split(points, [self._count], axis=1)
        value, gradient = self._joint.value_and_gradient(hypers, latent)
        more, slopes = self._measure.log_density(hypers)
        return value + more, np.hstack([self._joint.slopes(hypers, latent) + slopes, gradient])
