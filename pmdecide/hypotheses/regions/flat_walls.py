"""The integral of a target over a half-space, a slab or a box, by a change of variable.

Signs, intervals and contrasts are of this kind. The log of the distance from the wall is then a
coordinate in which the region is the whole space, and the target is smooth. That is faster and more
precise than sampling against the wall, as `truncated` does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import expit, log_expit

from pmdecide.errors import ConvergenceError
from pmdecide.hypotheses.family import STARTS
from pmdecide.hypotheses.regions.search import ENOUGH, MAX_DIRECTIONS, Inside
from pmdecide.inference.flow.latent_choice import LONG
from pmdecide.inference.flow.proposal import PullBack
from pmdecide.inference.flow.structure import structure_at
from pmdecide.inference.integral import Integral, log_integral
from pmdecide.inference.targets import Wrapper
from pmdecide.inference.warm_start import WarmStart
from pmdecide.stats.regression import clear_slopes
from pmdecide.target import Array, Indices, Mask, Target

# Each round of a search for a wall cuts its bracket into this many parts.
PARTS, ROUNDS = 32, 10
# A wall is sought at these distances, in standard deviations.
REACHES = 2.0 ** np.arange(-40, 24)
# The guess that it is flat is tested on clouds this many times as wide as the draws.
TEST_WIDTHS = (1, 3, 10, 100)
# A heavy tail or a funnel goes deeper into a region than a normal would, by one of these factors.
# So many draws tell them apart.
STRETCHES, TRIED_DRAWS = (1.0, 3.0, 9.0, 27.0), 100
# Deep in a funnel's neck, coordinates are tied together this many times as tightly as in the draws.
DEEP = 1e3


@dataclass(frozen=True)
class _Unwalled(Wrapper):
    """`whole`, where ``points @ normal`` lies from `low` to `low + span`, which may be infinite.

    The `pivot` coordinate is the log, or the log odds, of the depth. `normal` is 1 or -1 there.
    It is also the `Layer` that takes a proposal in these coordinates to those of `whole`.
    The `tied` coordinates count as one variable with the pivot, which makes them hyperparameters.
    """

    normal: Array
    pivot: int
    low: float
    span: float
    tied: Indices = field(default_factory=lambda: np.empty(0, np.intp))

    @property
    def blocks(self) -> Indices:
        """The pivot is a variable of its own, so that the rest of a normal vector stays normal."""
        blocks = np.array(self.whole.blocks)
        blocks[np.append(self.tied, self.pivot)] = len(self.whole.names)
        return blocks

    @property
    def names(self) -> list[str]:
        return [*self.whole.names, self.whole.names[self.whole.blocks[self.pivot]]]

    def depth(self, points: Array) -> Array:
        return points @ self.normal - self.low

    def holds(self, points: Array) -> Mask:
        depth = self.depth(points)
        return (depth > 0) & (depth < self.span)

    def states(self, points: Array) -> Array:
        states, depth = np.array(points), self.depth(points)
        states[:, self.pivot] = np.log(depth) - np.log1p(-depth / self.span)
        if np.isfinite(self.span):
            states[:, self.pivot] -= np.log(self.span)
        return states

    def placed(self, states: Array) -> tuple[Array, Array, Array]:
        """The points, the log of the depth's slope in the pivot, and the slope of that."""
        points, own = np.array(states), states[..., self.pivot].copy()
        depth, volume, tilt = np.exp(own), own, np.ones_like(own)
        if np.isfinite(self.span):
            depth, tilt = self.span * expit(own), 1 - 2 * expit(own)
            volume = np.log(self.span) + log_expit(own) + log_expit(-own)
        points[..., self.pivot] = 0
        points[..., self.pivot] = (depth - self.depth(points)) * self.normal[self.pivot]
        return points, volume, tilt

    def log_density(self, points: Array) -> Array:
        with np.errstate(all="ignore"):
            placed, volume, _ = self.placed(points)
            return self.whole.log_density(placed) + volume

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        state = np.array(points.T)
        volume, pull_back = self.forward(state)
        value, gradient = self.whole.value_and_gradient(state.T)
        gradient = np.array(gradient)
        pull_back(gradient.T)
        return value + volume, gradient

    def forward(self, state: Array) -> tuple[Array, PullBack]:
        placed, volume, tilt = self.placed(state.T)
        state[:] = placed.T

        def pull_back(gradient: Array) -> None:
            inwards = gradient[self.pivot] * self.normal[self.pivot]
            gradient -= self.normal[:, None] * inwards
            gradient[self.pivot] = inwards * np.exp(volume) + tilt

        return volume, pull_back

    def inverse(self, state: Array) -> Array:
        state[:] = self.states(state.T).T
        return self.placed(state.T)[1]


def flat_walled_integral(
    target: Target,
    inside: Inside,
    found: Array,
    walls: Indices,
    draws: Array,
    rng: np.random.Generator,
    *,
    target_mcse: float,
    max_evaluations: int,
) -> Integral | None:
    """From points `found` inside and `draws` of the whole. None for a region of another kind."""
    draws = draws[:: -(-len(draws) // STARTS)]
    with np.errstate(all="ignore"):
        for slabs in _guesses(target, inside, found, walls, draws, rng):
            if (start := _tested_start(slabs, inside, found, draws, rng)) is not None:
                break
        else:
            return None
        start = start[inside(start) & np.isfinite(target.log_density(start))]
        witnesses = found[:: -(-len(found) // STARTS)]
        start, smooth, layers = start if len(start) >= ENOUGH else witnesses, target, []
        in_neck = _stiffness(target, start) > DEEP * _stiffness(target, draws)
        centres = np.setdiff1d(_centres(target.blocks, in_neck), [slab.pivot for slab in slabs])
        for slab in slabs:
            start, witnesses = slab.states(start), slab.states(witnesses)
            layers.append(smooth := replace(slab, whole=smooth, tied=centres))
        try:
            integral = log_integral(
                smooth,
                warm_start=WarmStart(start, witnesses=witnesses),
                rng=rng,
                target_mcse=target_mcse,
                max_evaluations=max_evaluations,
                # Chains with no Laplace layer take minutes there, and miss mass without a sign.
                resample=not in_neck.any(),
            )
        except ConvergenceError as error:
            if not in_neck.any():
                raise
            raise ConvergenceError(
                "It lies so deep in a funnel's neck that rounding swamps the density. Non-centre "
                "the model, or test an atom at 0."
            ) from error
        points = integral.points
        for slab in slabs:
            points = slab.placed(points)[0]
        flat = points.reshape(-1, points.shape[2])
        tried = flat, *(_mirrored(slab, flat) for slab in slabs)
        is_right = all(_agrees(slabs, inside, each) for each in tried)
    proposal = replace(integral.proposal, layers=(*layers, *integral.proposal.layers))
    return replace(integral, points=points, proposal=proposal) if is_right else None


def _tested_start(
    slabs: Sequence[_Unwalled], inside: Inside, found: Array, draws: Array, rng: np.random.Generator
) -> Array | None:
    """The draws, moved into each slab that few are in. None if the slabs are not the region."""
    if not _agrees(slabs, inside, np.vstack([found, draws])):
        return None
    start = draws
    for slab in slabs:
        start = start if slab.holds(start).mean() > 0.5 else _started(slab, start, rng)
    clouds = (start + width * (draws - rng.permutation(draws)) for width in TEST_WIDTHS)
    return start if all(_agrees(slabs, inside, cloud) for cloud in clouds) else None


def _stiffness(target: Target, points: Array) -> Array:
    """By coordinate, about the ratio of its spread to that given all the others."""
    return np.median(np.abs(target.value_and_gradient(points)[1]), axis=0) * points.std(axis=0)


def _centres(blocks: Indices, in_neck: Mask) -> Indices:
    """The few coordinates in a neck that its longest variable shrinks towards.

    As latent values beside that, they would have a precision that is lost in rounding.
    """
    longest = np.bincount(blocks[in_neck], minlength=1).argmax()
    centres = np.flatnonzero(in_neck & (blocks != longest))
    return centres if len(centres) + 1 < LONG else centres[:0]


def _agrees(slabs: Sequence[_Unwalled], inside: Inside, points: Array) -> bool:
    return bool((inside(points) == np.all([slab.holds(points) for slab in slabs], axis=0)).all())


def _mirrored(smooth: _Unwalled, points: Array) -> Array:
    """As far outside the first wall as they are inside it."""
    mirrored = np.array(points)
    mirrored[:, smooth.pivot] -= 2 * smooth.depth(points) * smooth.normal[smooth.pivot]
    return mirrored


def _guesses(
    target: Target,
    inside: Inside,
    found: Array,
    walls: Indices,
    draws: Array,
    rng: np.random.Generator,
) -> Iterator[list[_Unwalled]]:
    """The region as one slab in any direction, and then as a box: a slab along each axis."""
    outside, spread = draws[~inside(draws)], draws.std(axis=0)
    if len(walls) > MAX_DIRECTIONS or not len(outside):
        return
    base, normal = found[0], np.zeros(len(spread))
    normal[walls] = 1.0
    if len(walls) > 1:
        ends = outside[0] + 0.01 * spread * rng.standard_normal((2 * len(walls), len(spread)))
        patch = (_crossings(inside, base, ends) / spread)[:, walls]
        normal[walls] = np.linalg.svd(patch - patch.mean(axis=0))[2][-1] / spread[walls]
    for normals in ([normal], walls[:, None] == np.arange(len(spread))):
        slabs = [_slab(target, inside, base, 1.0 * each, outside, spread) for each in normals]
        if met := [slab for slab in slabs if slab]:
            yield met


def _slab(
    target: Target, inside: Inside, base: Array, normal: Array, outside: Array, spread: Array
) -> _Unwalled | None:
    """The walls that a line through `base` meets, on the guess that they are flat."""
    pivot = int(np.abs(normal * spread).argmax())
    # Depth grows away from the bulk of the draws.
    normal = normal * np.sign((base - np.median(outside, axis=0)) @ normal) / abs(normal[pivot])
    step = normal * spread**2 / np.linalg.norm(normal * spread)
    edges = []
    for sign in (-1, 1):
        line = base + sign * REACHES[:, None] * step
        beyond = line[~inside(line)][:1]
        edge = _crossings(inside, base, beyond)[0] @ normal if len(beyond) else sign * np.inf
        edges.append(edge)
    low, high = edges
    if np.isinf(low):
        normal, low, high = -normal, -high, -low
    return _Unwalled(target, normal, pivot, low, high - low) if -np.inf < low < high else None


def _crossings(inside: Inside, base: Array, ends: Array) -> Array:
    """Where the lines from `base` to each of `ends` first leave the region."""
    reached, ways = np.zeros((len(ends), 1, 1)), (ends - base)[:, None]
    for round_ in range(1, ROUNDS + 1):
        shares = reached + np.arange(1, PARTS)[:, None] / PARTS**round_
        verdicts = inside((base + shares * ways).reshape(-1, len(base))).reshape(len(ends), -1)
        reached += verdicts.cumprod(axis=1).sum(axis=1)[:, None, None] / PARTS**round_
    return base + (reached * ways)[:, 0]


def _started(smooth: _Unwalled, draws: Array, rng: np.random.Generator) -> Array:
    """The draws, moved into the region to the depth that fits the target best.

    Where the walls are in hyperparameters, latent values follow them, as down a funnel.
    """
    whole, chances = smooth.whole, rng.random(len(draws))
    layer = structure_at(whole, draws, rng).with_latent(whole, draws, rng).latent
    if layer and not np.isin(np.flatnonzero(smooth.normal), layer.hyper).all():
        layer = None
    normals = draws.T.copy()
    if layer:
        layer.inverse(normals)

    depth = smooth.depth(draws)
    slopes = clear_slopes(depth[:, None], draws)
    # About where a normal's draws would be in the region.
    scale = depth.std() / max(1.0, -depth.mean() / depth.std())

    def moved(rows: slice, stretch: float) -> tuple[Array, float]:
        points, log_q = _adjusted(smooth, draws[rows], slopes, chances[rows], stretch * scale)
        if layer:
            state = normals[:, rows].copy()
            state[layer.hyper] = points.T[layer.hyper]
            points, log_q = state.T, log_q - layer.forward(state)[0]
        log_ratio = np.nan_to_num(whole.log_density(points) - log_q, nan=-np.inf)
        return points, float(np.median(log_ratio))

    few = slice(None, None, -(-len(draws) // TRIED_DRAWS))
    return moved(slice(None), max(STRETCHES, key=lambda each: moved(few, each)[1]))[0]


def _adjusted(
    smooth: _Unwalled, draws: Array, slopes: Array, chances: Array, scale: float
) -> tuple[Array, Array]:
    """The draws, moved along their `slopes` to exponential depths, and the log density of those."""
    mass = -np.expm1(-smooth.span / scale)
    wanted = -scale * np.log1p(-chances * mass)
    moved = draws + (wanted - smooth.depth(draws))[:, None] * slopes
    moved[:, smooth.pivot] += (wanted - smooth.depth(moved)) * smooth.normal[smooth.pivot]
    return moved, -wanted / scale - np.log(scale * mass)
