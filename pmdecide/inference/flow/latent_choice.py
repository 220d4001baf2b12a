"""Whether a target gets a layer of latent values, and in which form.

The choices are made in turn, on a few draws: which variables are latent, along which axes, how
their mode is found, and whether a reduced basis stands in for their precision. The cheapest form
that fits is kept, if it is worth its work.
"""

from dataclasses import dataclass, replace

import numpy as np

from pmdecide.batches import MEMORY_ELEMENTS
from pmdecide.inference.block_arrow import BlockArrow
from pmdecide.inference.budget import GRADIENT_COST
from pmdecide.inference.colouring import find_pattern
from pmdecide.inference.flow.coordinates import cholesky_factors
from pmdecide.inference.flow.latent import (
    EXACT,
    Guess,
    LatentNormal,
    ReducedBasis,
    expansion_work,
    value_work,
)
from pmdecide.inference.flow.linear import Rotation, robust_location_and_scale
from pmdecide.inference.targets import Pinned, Wrapper
from pmdecide.streams import fixed_stream
from pmdecide.target import SPARE_WORK, Array, Indices, Mask, Target, work_of

# Those of a quadratic are exact at any length, and deep in a neck rounding swamps a short one. So
# theirs is in marginal standard deviations.
QUADRATIC_STEP = 0.03
# Later layers model each hyperparameter given those before it, which gets dear and noisy.
MAX_HYPERPARAMETERS = 26
# The draws that the guess at the mode is fitted to, and those on which choices are tried.
FITTED_DRAWS, PILOT_DRAWS = 500, 24
# The latent values that are drawn for each pilot, to see how their log ratios vary.
INNER_DRAWS = 12
# Variances of log p - log q given the hyperparameters: above the first another proposal may do
# better (at 2.5, one model's overlap was halved), and the second is beyond later layers' help.
FAIR, HOPELESS = 1.0, 8.0
# Up to this variance, several tries at the latent values do more than a second Newton step would.
AVERAGED_AWAY = 3.0
# After a longer step than this, the curvature at the guess is not that at the mode. A few points
# in a hundred then step again. A lower limit costs more and fits no better.
SETTLED = 0.3
# The most work for one point: about 40 microseconds, and so many evaluations of the density for
# each coordinate beyond a few. The more there are, the less a flow alone can do.
CHEAP, COST_PER_COORDINATE, EASY_SIZE = 40_000, 3, 4
# A density is quadratic in some variables if it departs from that by less than this, in nats.
QUADRATIC = 1e-3
# With less than this in all variables, a linear map leaves about 0.01 of variance, at no cost.
NEARLY_NORMAL = 0.008
# A variable this long is latent in any case. Where the density is not quadratic, a shorter vector
# is latent if it makes the departure no more than so many times larger.
LONG, LATENT_GROWTH = 9, 1.5
# The departure is a median over this many draws, as the work allows. With the fewest, its noise
# alone reaches that growth about one time in ten.
BENDING_DRAWS = 48, 192
# Fewer latent values than this need the layer only in a funnel.
FEWEST_LATENT = 6
# The range of the latent values' mean log scale that marks a funnel: a factor of 2.
FUNNEL_RANGE = 0.7
# Without the layer a neck's mass may be lost unseen, so there it is worth this many times the work,
# which is enough for latent values that all interact. In a neck its misfit falls by the second.
NECK_WORTH, NECK_GAIN = 2, 4
# From this many values that all interact, their eigenvectors are tried as axes.
FEWEST_ROTATED = 40
# A neck holds mass well past the last draw: this many times that draw's distance from the median.
# With half of it, a walk of counts still lost 0.2% of its mass.
NECK_DEPTH = 4
# What a reduced basis may add to the variance of log p - log q, as a share of what is there anyway.
# Later layers remove most of that, but not the basis's part, so it grows on towards the second.
BASIS_SHARE, FINE_SHARE = 0.3, 0.01
# The first try. They double from here, so a small start wastes little.
FEWEST_SNAPSHOTS = 16


@np.errstate(all="ignore")
def fit_latent(
    target: Target, points: Array, rank: Indices, rng: np.random.Generator, *, is_rough: bool
) -> LatentNormal | None:
    """None if the target has no latent values that are near enough to normal, at a fair price.

    `rank` orders the coordinates from those most like hyperparameters to those least so.
    `is_rough` says that the points are not draws of the target, and so may not show its necks.
    """
    most = CHEAP + COST_PER_COORDINATE * max(len(rank) - EASY_SIZE, 0) * value_work(target)
    if len(np.unique(target.blocks)) < 2 or most < 3 * GRADIENT_COST * value_work(target):
        return None
    points = points[rng.permutation(len(points))[:FITTED_DRAWS]]
    hyper, is_quadratic = _hyperparameters(target, points, rank)
    latent = np.setdiff1d(np.arange(len(rank)), hyper)
    # A lone value that is not normal lies along a ridge, which a conditional layer follows better.
    is_lone, is_few = len(latent) == 1, len(latent) < FEWEST_LATENT
    if not len(hyper) or (is_lone and not is_quadratic):
        return None
    scale = _conditional_scale(target, points, latent)
    pattern = find_pattern(Pinned(target, points[0], latent), points[0, latent], scale)
    if pattern is None:
        return None
    layer = _begun(target, points, hyper, pattern)
    if is_quadratic:
        spread = robust_location_and_scale(points[:, latent].T)[1][:, 0] / layer.scale
        layer = replace(layer, difference=QUADRATIC_STEP * float(np.median(spread)))
    # Conditional layers serve a few values, or one of any shape for each group, at far less cost.
    # But they only extrapolate into the neck of a funnel, where this one becomes exact.
    is_single = pattern.members.shape[1] == 1 and len(pattern.border) < LONG
    is_easy = (is_single and not is_quadratic and not is_rough) or is_few
    if is_easy and _neck(layer, points[:, hyper].T) is None:
        return None
    turned = _along_eigenvectors(layer, points, rng)
    if turned and turned.misfit < FAIR:
        return _settling(turned)
    if expansion_work(target, pattern, 2, 0) > most:
        return None
    layer = _refined(layer, points[:, hyper].T, rng)
    # The fewer the values, the better conditional layers fit them, and the more this one must.
    if not layer.misfit < (EXACT if is_lone else FAIR if is_few else HOPELESS):
        return None
    layer = _reduced(layer, points[:, hyper].T, rng)
    if layer.work > most and _is_centred(layer, points[:, hyper].T, rng):
        most *= NECK_WORTH
    return _settling(layer) if layer.work <= most else None


def _settling(layer: LatentNormal) -> LatentNormal:
    """With further steps where the guess is far out. For normal values, one step is exact."""
    return layer if layer.is_exact else replace(layer, settled=SETTLED)


def _conditional_scale(target: Target, points: Array, latent: Indices) -> Array:
    gradients = target.value_and_gradient(points[: 4 * PILOT_DRAWS])[1][:, latent]
    return 1 / robust_location_and_scale(np.nan_to_num(gradients).T)[1][:, 0]


def _begun(target: Target, points: Array, hyper: Indices, pattern: BlockArrow) -> LatentNormal:
    """With a guess that is a regression of the draws."""
    latent, values = np.setdiff1d(np.arange(points.shape[1]), hyper), points[:, hyper].T
    scale = _conditional_scale(target, points, latent)
    layer = LatentNormal(target, hyper, latent, pattern, scale, Guess.fitted(values, values.T, 1))
    return replace(layer, guess=Guess.fitted(values, layer.packed(points[:, latent] / scale), 0.1))


def _neck(layer: LatentNormal, hyper: Array) -> Array | None:
    """Of the hyperparameters' extreme draws, the one at which the latent values are narrowest.

    None if their scale varies too little among those to make a funnel.
    """
    extremes = hyper[:, np.union1d(hyper.argmin(axis=1), hyper.argmax(axis=1))]
    narrowness = layer.expansions(extremes)[-1].factors.log_determinant / len(layer.latent)
    return extremes[:, [narrowness.argmax()]] if np.ptp(narrowness) > FUNNEL_RANGE else None


def _is_centred(layer: LatentNormal, hyper: Array, rng: np.random.Generator) -> bool:
    """Whether a funnel is narrowest where a normal prior prevails."""
    if layer.is_exact or (neck := _neck(layer, hyper)) is None:
        return False
    return bool(NECK_GAIN * _misfits(layer, neck, rng)[0] < layer.misfit)


def _along_eigenvectors(
    layer: LatentNormal, points: Array, rng: np.random.Generator
) -> LatentNormal | None:
    """A layer that takes the longest variable as independent along the axes of its precision.

    That is so where one scale multiplies it, as in a summed random walk or a ridge regression.
    """
    blocks, border = np.asarray(layer.target.blocks)[layer.latent], layer.pattern.border
    is_own = blocks == np.bincount(blocks).argmax()
    if layer.pattern.members.size or not FEWEST_ROTATED <= is_own.sum() > 0.8 * len(border):
        return None
    hyper = points[:, layer.hyper].T
    turned = _turned(layer, points, is_own, hyper[:, : PILOT_DRAWS // 6], rng)
    if turned.is_exact or not turned.misfit < FAIR or (neck := _neck(turned, hyper)) is None:
        return turned
    # In a centred funnel's neck the prior prevails, and only its own axes keep the values apart.
    depths = neck + NECK_DEPTH * (neck - np.median(hyper, axis=1, keepdims=True))

    def reaches_neck(each: LatentNormal) -> bool:
        return bool(each.misfit < FAIR and _misfits(each, depths, fixed_stream())[0] < FAIR)

    if reaches_neck(turned):
        return turned
    deeper = _turned(layer, points, is_own, depths, fixed_stream())
    return deeper if reaches_neck(deeper) else turned


@dataclass(frozen=True)
class _Rotated(Wrapper):
    """`whole`, with some of its coordinates along other axes."""

    rotation: Rotation

    @property
    def work(self) -> int:
        return work_of(self.whole) + self.rotation.axes.size // 16

    def log_density(self, points: Array) -> Array:
        self.rotation.forward(state := points.T.copy())
        return self.whole.log_density(state.T)

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        self.rotation.forward(state := points.T.copy())
        value, gradient = self.whole.value_and_gradient(state.T)
        self.rotation.inverse(gradient := gradient.T.copy())
        return value, gradient.T


def _turned(
    layer: LatentNormal, points: Array, is_own: Mask, at: Array, rng: np.random.Generator
) -> LatentNormal:
    """Along the axes of some values' mean precision `at` these hyperparameters."""
    precision = layer.products(at, layer.guess(at), layer.probes)[2].mean(axis=0)
    precision = (precision / np.outer(layer.scale, layer.scale))[np.ix_(is_own, is_own)]
    rotation = Rotation(layer.latent[is_own], np.linalg.eigh(precision + precision.T)[1])
    rotation.inverse(state := points.T.copy())
    pattern = BlockArrow(len(is_own), np.flatnonzero(is_own)[:, None], np.flatnonzero(~is_own))
    turned = _begun(_Rotated(layer.target, rotation), state.T, layer.hyper, pattern)
    return _refined(replace(turned, rotation=rotation), points[:, layer.hyper].T, rng)


def _hyperparameters(target: Target, points: Array, rank: Indices) -> tuple[Indices, bool]:
    """Their coordinates, and whether the log density is quadratic in the others.

    Variables become latent in turn, the most like that first, unless the density then bends more.
    The measure is the error of the trapezoid rule, which is none for a quadratic, along moves
    between the draws' residuals from their regression on the hyperparameters.
    """
    blocks, order = np.asarray(target.blocks), np.argsort(rank)
    pilots = points[: int(np.clip(SPARE_WORK / 100 / value_work(target), *BENDING_DRAWS))]
    values, gradients = target.value_and_gradient(pilots)
    centred = points - points.mean(axis=0)

    def bend(is_latent: Mask) -> float:
        moves = centred[: len(pilots)] * is_latent
        if 0 < (~is_latent).sum() < len(points) // 4:
            others = centred[:, ~is_latent] / (centred[:, ~is_latent].std(axis=0) + 1e-300)
            moves -= others[: len(pilots)] @ np.linalg.pinv(others) @ centred * is_latent
        moves = (np.roll(moves, 1, axis=0) - moves) / 2
        end_values, end_gradients = target.value_and_gradient(pilots + moves)
        error = end_values - values - ((gradients + end_gradients) * moves).sum(axis=1) / 2
        return float(np.median(np.nan_to_num(np.abs(error), nan=np.inf)))

    if bend(np.ones(len(blocks), bool)) < NEARLY_NORMAL:
        return order[:0], True
    first, *others = (blocks == block for block in dict.fromkeys(blocks[order[::-1]].tolist()))
    factors = [own[0] for own, _ in cholesky_factors(points.T, None, order, blocks)]
    is_latent, so_far = first, bend(first)
    for own in others:
        is_rough, size = so_far > QUADRATIC, own.sum()
        if own[factors].any() or (is_rough and size == 1):
            continue
        with_it = bend(is_latent | own)
        limit = LATENT_GROWTH * so_far if is_rough else QUADRATIC
        if with_it <= limit or size >= LONG:
            is_latent, so_far = is_latent | own, with_it
    for own in others:
        if (~is_latent).sum() > MAX_HYPERPARAMETERS and not own[factors].any():
            is_latent, so_far = is_latent | own, np.inf
    return order[~is_latent[order]], so_far <= QUADRATIC


def _tried(layer: LatentNormal, hyper: Array, rng: np.random.Generator) -> LatentNormal:
    """With its `misfit`: the variance of log p - log q given a typical value of `hyper`."""
    misfits = _misfits(layer, hyper[:, : min(PILOT_DRAWS, _affordable(layer))], rng)
    return replace(layer, misfit=float(np.median(misfits)))


@np.errstate(all="ignore")
def fragile_ends(layer: LatentNormal, points: Array) -> Mask:
    """Shaped (2, size): whether the layer fails below and above these draws of each coordinate."""
    hyper, ends = points[:, layer.hyper].T, np.zeros((2, points.shape[1]), bool)
    for end, sign in zip(ends, (-1, 1), strict=True):
        beyond = hyper[:, (sign * hyper).argmax(axis=1)] + sign * np.diag(hyper.std(axis=1))
        end[layer.hyper] = _misfits(layer, beyond, fixed_stream()) > HOPELESS + 3 * layer.misfit
    return ends


def _misfits(layer: LatentNormal, pilots: Array, rng: np.random.Generator) -> Array:
    last, draws = layer.expansions(pilots)[-1], INNER_DRAWS
    normals = layer.packed(rng.standard_normal((draws, pilots.shape[1], len(layer.latent))))
    latent = np.stack([last.mode + last.factors.spread(each) for each in normals], axis=1)
    log_ratio = layer.target.log_density(layer.points(pilots, latent)).reshape(-1, draws)
    variances = np.var(log_ratio + (normals**2).sum(axis=2).T / 2, axis=1, ddof=1)
    return np.where(variances >= 0, variances, np.inf)


def _affordable(layer: LatentNormal, needed: int = 0) -> int:
    """How many expansions one stage of the fit may make: as many as it needs, if they fit."""
    most = min(max(SPARE_WORK / 4 / layer.work, needed), MEMORY_ELEMENTS / max(layer.width, 1))
    return int(max(most, PILOT_DRAWS / 3))


def _refined(layer: LatentNormal, hyper: Array, rng: np.random.Generator) -> LatentNormal:
    """With its `misfit`, a guess fitted to modes, and a second Newton step if that repays it."""
    layer = _tried(layer, hyper, rng)
    if not EXACT < layer.misfit < np.inf:
        return layer
    needed = 8 * (len(hyper) + 1)
    twice, few = replace(layer, newton_steps=2), hyper[:, : _affordable(layer, needed)]
    if few.shape[1] >= needed and layer.misfit < 10 * HOPELESS:
        last = twice.expansions(few)[-1]
        # Where Newton's method has not settled, the first guess stands.
        modes = np.where(last.squared_step[:, None] < 1, last.mode, layer.guess(few))
        refitted = _tried(replace(layer, guess=Guess.fitted(few, modes, 0.003)), hyper, rng)
        layer = min(layer, refitted, key=lambda each: each.misfit)
    if layer.is_costly and layer.misfit < AVERAGED_AWAY:
        return layer
    twice = _tried(replace(layer, newton_steps=2), hyper, rng)
    return twice if twice.misfit < layer.misfit / 2 else layer


def _reduced(layer: LatentNormal, hyper: Array, rng: np.random.Generator) -> LatentNormal:
    """With a reduced basis, from snapshots that double until it is accurate, if that saves work."""
    # A rough layer's basis may fail at one draw in ten, which a few pilots would not show.
    tried = min(2 * PILOT_DRAWS, _affordable(layer)) if layer.is_costly else PILOT_DRAWS // 3
    pilots, hyper = np.split(hyper, [tried], axis=1)
    size, count, best = len(layer.latent), FEWEST_SNAPSHOTS, layer
    # One that is not exact may fail in the tails, so it must save more.
    saving, snapshots, centres = 1.5 if layer.is_exact else 5, np.empty(0), np.empty(0)
    while count <= min(hyper.shape[1], 4 * _affordable(layer)):
        width = 1 + 2 * count // size
        work = layer.newton_steps * expansion_work(layer.target, layer.pattern, width, count // 2)
        if saving * work > layer.work:
            break
        new = hyper[:, len(centres) : count]
        new_centres = (
            layer.expansions(new)[-1].centre if layer.newton_steps > 1 else layer.guess(new)
        )
        columns = layer.products(new, new_centres, layer.probes)[2]
        snapshots = np.vstack([snapshots, columns]) if len(centres) else columns
        centres = np.vstack([centres, new_centres]) if len(centres) else new_centres
        basis = _basis(layer, hyper[:, :count], centres, snapshots, width, rng)
        reduced = replace(layer, basis=basis)
        error = _disagreement(layer, reduced, pilots, rng)
        if error < BASIS_SHARE * layer.misfit + 1e-3 * EXACT:
            best = reduced if reduced.work < layer.work else best
            if layer.is_exact or error < FINE_SHARE * layer.misfit:
                break
        count *= 2
    return best


def _basis(
    layer: LatentNormal,
    hyper: Array,
    centres: Array,
    snapshots: Array,
    width: int,
    rng: np.random.Generator,
) -> ReducedBasis:
    """A regression of the snapshots on their products, whitened so that all errors count alike."""
    typical = layer.factored(snapshots.mean(axis=0, keepdims=True).repeat(width, axis=0))
    probes = typical.spread(layer.packed(rng.standard_normal((width, len(layer.latent)))))
    probes /= np.abs(probes).max(axis=1, keepdims=True)
    products = layer.products(hyper, centres, probes)[2]
    whitened = np.array([typical.pulled(each).ravel() for each in products])
    lengths = np.linalg.norm(whitened, axis=1, keepdims=True) + 1e-300
    left, values, right = np.linalg.svd(whitened / lengths, full_matrices=False)
    kept = values > values[0] * (1e-8 if layer.is_exact else 1e-3)
    reading = np.array([typical.spread(each.reshape(width, -1)).ravel() for each in right[kept]])
    matrices = (left[:, kept] / lengths / values[kept]).T @ snapshots.reshape(len(snapshots), -1)
    return ReducedBasis(probes, reading.T, matrices)


def _disagreement(
    exact: LatentNormal, reduced: LatentNormal, hyper: Array, rng: np.random.Generator
) -> float:
    """The mean square of the log ratio of two layers' densities."""
    one, other = (layer.expansions(hyper)[-1] for layer in (exact, reduced))
    normals = exact.packed(rng.standard_normal((hyper.shape[1], len(exact.latent))))
    moved = other.factors.whitened(one.mode + one.factors.spread(normals) - other.mode)
    log_ratio = (moved**2 - normals**2).sum(axis=1) / 2
    log_ratio += one.factors.log_determinant - other.factors.log_determinant
    return float(np.nan_to_num(np.mean(log_ratio**2), nan=np.inf))
