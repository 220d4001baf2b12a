"""Draws of the latent values that allow for the hyperparameters being estimated.

The hyperparameters are drawn in proportion to the marginal likelihood, on a `Measure`.
"""

from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np
from scipy.special import gammaincinv, ndtri
from scipy.stats import qmc

from pmdecide.empirical.marginal.joint import listed
from pmdecide.empirical.marginal.measure import Measure, Together
from pmdecide.empirical.marginal.moved import Batchwise, Moved
from pmdecide.empirical.marginal.peak import off_boundary
from pmdecide.empirical.marginal.profile import Profile
from pmdecide.empirical.marginal.solution import Solution
from pmdecide.empirical.marginal.surface import Integrated
from pmdecide.errors import ConvergenceError
from pmdecide.inference.sampler import sample
from pmdecide.inference.weights import log_mean
from pmdecide.numerics.target import Array

PILOT = 16
# The mean number of latent draws at each value of the hyperparameters, and the fewest of those.
SHARE = 14
FEWEST_VALUES = 200
MOST_GROWTH = 16
LEAST_EFFICIENCY = 0.2
WIDER = 0.15


def with_uncertainty(
    solution: Solution, profiles: Mapping[int, Profile], count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """`count` rows of hyperparameters and of latent values, in the order of a chain."""
    surface, peak = solution.surface.hasty(), solution.peak
    measure = Measure(surface.joint, peak, profiles)
    if isinstance(surface, Moved):
        surface = Batchwise(surface, solution.draws[..., 0].size, rng)
    if found := _by_importance(surface, measure, count, rng):
        return found
    latent = np.concatenate(solution.draws)
    spread = np.where(surface.joint.logarithmic, 0.05, 0.05 * measure.scale)
    hypers = off_boundary(solution.surface, peak) + spread * rng.standard_normal(
        (len(latent), len(spread))
    )
    try:
        points = sample(
            Together(surface.joint, measure), np.hstack([hypers, latent]), rng, draws=count
        )
    except ConvergenceError as error:
        raise ConvergenceError(
            f"The data say too little about {listed(surface.joint)} for their uncertainty to be "
            f"drawn. Leave the weakest out of var_names, so that its prior applies. {error}"
        ) from None
    hypers, latent = np.split(np.concatenate(points.points), [len(spread)], axis=1)
    return hypers, latent


def _by_importance(
    surface: Integrated, measure: Measure, count: int, rng: np.random.Generator
) -> tuple[Array, Array] | None:
    """Importance sampling, in which each hyperparameter value gets latent draws by its weight.

    While too few values hold most of the draws, every other draw is dropped and more values are
    tried. None if that does not even them out.
    """
    proposals, values = _proposals(measure, rng), max(count / SHARE, FEWEST_VALUES)
    pilot = [_log_weight(surface, *proposal) for proposal in islice(proposals, PILOT)]
    if not pilot:
        return None
    level = log_mean(np.array(pilot)) - np.log(count / values)
    hypers, sources = np.empty((count, len(measure.scale))), np.empty(count, np.intp)
    latent = np.empty((count, len(surface.joint.start)))
    done, owed = 0, rng.random()
    for i, (hyper, log_proposal) in enumerate(islice(proposals, int(MOST_GROWTH * values))):
        owed += min(np.nan_to_num(np.exp(_log_weight(surface, hyper, log_proposal) - level)), count)
        while size := min(int(owed), count - done):
            rows = slice(done, done + size)
            hypers[rows], latent[rows], sources[rows] = hyper, surface.draw(hyper, size, rng), i
            done, owed = done + size, owed - size
            if done < count:
                break
            if count**2 / (np.bincount(sources) ** 2).sum() > LEAST_EFFICIENCY * values:
                return hypers, latent
            done, owed, level = count // 2, owed / 2, level + np.log(2)
            for kept in (hypers, latent, sources):
                kept[:done] = kept[1::2]
    return None


def _log_weight(surface: Integrated, hyper: Array, log_proposal: float) -> float:
    return float(np.fmax(surface.value(hyper) - log_proposal, -np.inf))


def _proposals(measure: Measure, rng: np.random.Generator) -> Iterator[tuple[Array, float]]:
    """Quasi-random points of a Student t in the scores, with their log densities."""
    size = len(measure.scale)
    freedom, sequence = max(6, size), qmc.Sobol(size + 1, rng=rng)
    for _ in range(200):
        uniform = np.clip(sequence.random(256), 1e-12, 1 - 1e-12)
        stretch = np.sqrt(freedom / 2 / gammaincinv(freedom / 2, uniform[:, -1:]))
        for point in ndtri(uniform[:, :-1]) * stretch:
            if (
                hyper := measure.hyper((1 + WIDER / np.sqrt(size)) * measure.root @ point)
            ) is not None:
                yield hyper, -(freedom + size) / 2 * np.log1p(point @ point / freedom)
