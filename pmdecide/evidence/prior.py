"""The prior that the sampler saw, with its transforms and Potentials: its mass, and draws from it.

Weighted ancestral draws give both, by importance and rejection sampling. Where their ESS is too
low, MCMC and bridge sampling take over.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from pmdecide.batches import batch_counts, fitting
from pmdecide.errors import ConvergenceError, ModelError
from pmdecide.inference.budget import COSTLY_AIM
from pmdecide.inference.hmc import CHAINS_RETURNED
from pmdecide.inference.integral import log_integral
from pmdecide.inference.sampler import DRAWS, sample
from pmdecide.inference.targets import Pinned
from pmdecide.model.audit.audited import Audited
from pmdecide.stats.weights import effective_draws, log_mean
from pmdecide.target import Array
from pmdecide.wording import listed

# At the least efficiency, this many weighted draws give the log mass to 0.005.
MAX_DRAWS = 4_000_000
# Weighted draws whose ESS is below this share of their number give way to MCMC.
LEAST_EFFICIENCY = 0.01
# An estimate of exactly 1 only says that any missing mass is rarer than this.
LEAST_DRAWS = 20_000


@dataclass(frozen=True)
class Mass:
    """The log of the part of the prior's mass that has no closed form, with its error."""

    log_value: float = 0.0
    mcse: float = 0.0


def log_prior_mass(
    audited: Audited, rng: np.random.Generator, target_mcse: float = 0.005, at: Array | None = None
) -> Mass:
    """What to subtract from a log integral of `audited.target`.

    `at` is a point that gives the values of the pinned coordinates.
    """
    names = audited.findings.weighted
    if not names:
        return Mass()
    point = audited.start[0] if at is None else at
    efficiency = _efficiency(audited, names, point, rng)
    if efficiency >= LEAST_EFFICIENCY:
        wanted = (1 / efficiency - 1) / (COSTLY_AIM * target_mcse) ** 2
        count = int(np.clip(wanted, LEAST_DRAWS, MAX_DRAWS))
        batches = [_forward(audited, names, point, n, rng)[1] for n in _batches(audited, count)]
        log_weights = np.concatenate(batches)
        error = np.std(count * softmax(log_weights)) / np.sqrt(count)
        return Mass(log_mean(log_weights), float(error))
    target, draws = _sampled(audited, names, point, DRAWS, rng)
    try:
        integral = log_integral(target, draws, rng=rng, target_mcse=target_mcse)
    except ConvergenceError as error:
        raise _unreachable(names, error) from None
    return Mass(integral.log_value, integral.mcse)


def prior_points(
    audited: Audited,
    rng: np.random.Generator,
    draws: int = DRAWS,
    at: Array | None = None,
    *,
    only: Iterable[str] | None = None,
) -> Array:
    """Draws shaped (chain, draw, size), with transforms and prior Potentials in force.

    Pinned coordinates, and variables with an improper prior, are held at `at`. So are those
    that the prior of the free variables in `only` does not involve.
    """
    findings = audited.findings
    if findings.improper and at is None:
        raise ModelError(
            f"The prior of {findings.improper[0]!r} is improper, so it has no draws and gives no "
            "prior probabilities. Give it a proper prior."
        )
    point = audited.start[0] if at is None else at
    count = CHAINS_RETURNED * -(-draws // CHAINS_RETURNED)
    held = {*audited.pinned, *findings.improper}
    names = [rv.name for rv in audited.space.model.free_RVs if rv.name not in held]
    if only is not None:
        involved = findings.above(only)
        if involved.intersection(findings.weighted):
            involved.update(findings.weighted)
        names = [name for name in names if name in involved]
    awkward = [n for n in names if n in findings.cut or not audited.ancestral.can_draw(n)]
    above = findings.above([*(name for name in findings.weighted if name in names), *awkward])
    first = [name for name in names if name in above]
    points = _weighted_points(audited, first, point, count, rng)
    rest = [name for name in names if name not in above]
    points = audited.from_space(audited.ancestral.draw(rest, points, count, rng)[0])
    return points.reshape(CHAINS_RETURNED, count // CHAINS_RETURNED, audited.layout.size)


def _weighted_points(
    audited: Audited, names: Sequence[str], point: Array, count: int, rng: np.random.Generator
) -> Array:
    """Points of the whole space, by rejection where that is quick and by MCMC otherwise."""
    if not names:
        return audited.in_space(point[None])
    if _efficiency(audited, names, point, rng) >= LEAST_EFFICIENCY:
        kept, margins, ceiling = np.empty((0, audited.space.layout.size)), np.empty(0), -np.inf
        for size in _batches(audited, max(MAX_DRAWS, 200 * count)):
            points, log_weights = _forward(audited, names, point, size, rng)
            # A higher weight raises the ceiling, and the draws so far face the new one too.
            ceiling = max(ceiling, log_weights.max())
            margins = np.concatenate([margins, log_weights + rng.exponential(size=size)])
            kept, margins = (
                np.concatenate([kept, points])[margins > ceiling],
                margins[margins > ceiling],
            )
            if len(kept) >= count:
                return kept[:count]
    target, draws = _sampled(audited, names, point, count, rng)
    return audited.in_space(target.filled(draws).reshape(count, -1), rng, prior=True)


def _batches(audited: Audited, count: int) -> list[int]:
    return batch_counts(count, min(LEAST_DRAWS, fitting(audited.space.layout.size)))


def _forward(
    audited: Audited, names: Sequence[str], point: Array, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    return audited.ancestral.draw(names, audited.in_space(point[None]), count, rng)


def _efficiency(
    audited: Audited, names: Sequence[str], point: Array, rng: np.random.Generator
) -> float:
    """The effective share of weighted forward draws, or 0 if there can be none."""
    if not all(map(audited.ancestral.can_draw, names)):
        return 0.0
    try:
        batches = [_forward(audited, names, point, n, rng)[1] for n in _batches(audited, DRAWS)]
    except (ValueError, NotImplementedError):
        # NumPy's samplers raise on an invalid parameter, where the density is only zero.
        return 0.0
    log_weights = np.concatenate(batches)
    if not np.isfinite(log_weights.max()):
        return 0.0
    return effective_draws(np.exp(log_weights - log_weights.max())) / DRAWS


def _sampled(
    audited: Audited, names: Sequence[str], point: Array, count: int, rng: np.random.Generator
) -> tuple[Pinned, Array]:
    whole = audited.prior_of([*names, *audited.findings.potentials])
    target = Pinned(whole, point, audited.columns(names))
    try:
        return target, sample(target, point[None, target.free], rng, draws=count).points
    except ConvergenceError as error:
        raise _unreachable(names, error) from None


def _unreachable(names: Sequence[str], error: Exception) -> ConvergenceError:
    return ConvergenceError(
        f"The prior of {listed(names)} is not normalised, and its mass could not be "
        "estimated. State the restriction in the distribution, for example with pm.Truncated or "
        f"pm.ZeroSumNormal. Sampling the prior gave: {error}"
    )
