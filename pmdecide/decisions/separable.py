"""Choose one number, or one for each unit, and say how sure that is."""

import numpy as np
import xarray as xr

from pmdecide.decisions.actions import Box
from pmdecide.decisions.checks import check_chains, check_mixing, check_tails
from pmdecide.decisions.objective import Goal, WorstRegret
from pmdecide.decisions.solution import Price, Solution, bounds_array, scored
from pmdecide.errors import ActionError
from pmdecide.numerics import lines
from pmdecide.numerics.allocation import allocate, at
from pmdecide.numerics.batch_means import average, error, replicates
from pmdecide.numerics.comparison import differences, halves, margin, picked
from pmdecide.numerics.target import Array

GRID_CELLS = 2**23
REPLICATES = 48


def grid_size(goal: Goal) -> int:
    """A fine first grid where points are cheap."""
    part = goal.parts[0]
    affordable = GRID_CELLS // (goal.sample.size * part.width)
    return int(
        np.clip(affordable, 17, 33 if part.is_simulated else 257 if part.caller.batched else 65)
    )


def solve_separable(goal: Goal, box: Box, hints: Array) -> Solution:
    region, effort = box.region, grid_size(goal)
    batches = goal.sample.batches(region.size * (effort + 100))

    def score(points: Array, strict: bool) -> Array:
        return goal.series(points, batches, strict)

    # Simulated losses are rough on a small scale, where there is nothing to find.
    precision = 1e-4 if goal.parts[0].is_simulated else lines.PRECISION
    found = lines.search(score, region, hints, effort, precision)
    points, series = found.lines.points, found.lines.series()
    chosen = found.lines.position(found.point)
    own = picked(series, chosen)
    if len(hopeless := np.flatnonzero(np.isinf(own[0, 0]))) or region.broken(found.point):
        where = box.layout.where(hopeless[0]) if len(hopeless) else ""
        raise ActionError(
            f"No feasible action with a finite loss was found{where}. Widen the bounds or the "
            "total, or use a finite penalty."
        )
    widening, tail_check = check_tails(goal, found.point[None], own[..., None], chosen * 0)
    moves = points - found.point[:, None]
    gaps = differences(series, own)
    paid, earned = _margins(found)
    excess = average(gaps) + np.where(moves > 0, paid, earned) * moves
    errors = error(gaps) * widening
    low, high, is_split = _as_good(points, excess, margin(series, 1) * errors, chosen)
    _check_chains(gaps, found, box, moves)
    if isinstance(goal, WorstRegret):
        # The optimum often lies where two regrets cross, and moves with the noise in both.
        each = goal.each_series(points.T, batches, strict=False)
        costs = np.stack([replicates(candidate, REPLICATES) for candidate in each]).max(axis=0)
    else:
        costs = _noisy(gaps, errors) + np.where(moves, 1e-300, 0)  # Among equals, the chosen wins.
    again = allocate(points, costs, region.total, region.total_is_exact, steps=30)
    spread = np.sqrt(((again.mixed(points) - found.point) ** 2).mean(axis=0))
    spread[spread <= 100 * lines.PRECISION * np.abs(found.point)] = 0
    if isinstance(goal, WorstRegret):
        low, high = (region.clip(found.point + way * 4 * spread) for way in (-1, 1))
    if region.integer:
        low, high = np.ceil(low - 1e-9), np.floor(high + 1e-9)
    optimism = _optimism(found, gaps, share=1.0 if region.integer else 2 / 3)
    is_convex = _is_convex(points, found.lines.costs)
    is_exact = found.is_exact and (found.lines.is_complete or is_convex)
    is_flat = ((np.abs(moves) > 1e-4 * (high - low).max()) & ~gaps.any(axis=(0, 1))).any(axis=1)
    is_flat &= high - low > 1e-5 * np.maximum(np.abs(found.point), 1e-6 * np.ptp(points, axis=1))
    curve = {"loss": found.lines.costs, "regret": average(gaps), "regret_mcse": errors}
    dims = (*box.layout.dims, "point")
    return Solution(
        action=box.one(found.point),
        units=goal.units,
        **scored(own + optimism, widening[:, 0]),
        tied=box.layout.wrap(high > low if region.integer else is_split | is_flat),
        optimum="exact" if is_exact else "local",
        method=_method(found, is_convex),
        checks=[tail_check, check_mixing(own)],
        point=found.point,
        optimism=optimism,
        table=xr.Dataset(
            {
                k: (dims, v.reshape(*box.layout.shape, -1))
                for k, v in {"tried": points, **curve}.items()
            },
            box.layout.coords,
        ),
        action_mcse=box.layout.wrap(spread),
        as_good=bounds_array(box.layout, low, high),
        prices=_prices(found, earned, float(again.price.std())),
    )


def _margins(found: lines.Found) -> tuple[float, float]:
    """What it costs to take a little of the total from other units, and what giving it earns."""
    region, points = found.lines.region, found.lines.points
    if region.total is None:
        return 0.0, 0.0
    step = 0.5 if region.integer else 1e-5 * float(np.abs(found.point).mean())
    totals = np.clip(
        region.total + np.array([-step, step]), points[:, 0].sum(), points[:, -1].sum()
    )
    paid, earned = (allocate(points, found.lines.costs, t, region.total_is_exact) for t in totals)
    return float(paid.price), float(earned.price)


def _noisy(gaps: Array, errors: Array) -> Array:
    """Copies of the mean gaps, with as much noise as their errors say they have."""
    mean = average(gaps)
    with np.errstate(invalid="ignore", divide="ignore"):
        noise = np.nan_to_num(replicates(gaps, REPLICATES) - mean)
        ratio = errors / np.sqrt((noise**2).mean(axis=0))
    scale = np.ma.median(np.ma.masked_invalid(ratio), axis=1).filled(0.0)
    return mean + noise * scale[:, None]


def _optimism(found: lines.Found, gaps: Array, share: float) -> Array:
    """How much worse each half of the draws finds the other half's choice than the chosen point.

    Half the draws choose twice as badly, which `share` takes back where the loss is smooth.
    """
    if (parts := halves(gaps)) is None:
        return np.zeros(gaps.shape[2])
    means = np.stack([average(gaps[:, part]) for part in parts])
    return share * found.lines.allocation(means).mixed(means[::-1]).mean(axis=0)


def _as_good(
    points: Array, excess: Array, allowed: Array, chosen: np.ndarray
) -> tuple[Array, Array, np.ndarray]:
    """The ends of the points that can't be told from the best, and whether a ridge parts them."""
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = np.where(excess <= 0, 0.0, excess / allowed)
    ratio[points == at(points, chosen)[:, None]] = 0
    inside, last = ratio <= 1, points.shape[1] - 1
    first, final = inside.argmax(axis=1), last - inside[:, ::-1].argmax(axis=1)
    ends = []
    for end, beyond in [(first, (first - 1).clip(0)), (final, (final + 1).clip(max=last))]:
        with np.errstate(invalid="ignore", divide="ignore"):
            share = np.nan_to_num(
                (1 - at(ratio, end)) / (at(ratio, beyond) - at(ratio, end)), posinf=0
            )
        ends.append(at(points, end) + share * (at(points, beyond) - at(points, end)))
    width = (ends[1] - ends[0])[:, None]
    between = (points > ends[0][:, None] + width / 10) & (points < ends[1][:, None] - width / 10)
    return ends[0], ends[1], (between & (ratio > 3)).any(axis=1)


def _check_chains(gaps: Array, found: lines.Found, box: Box, moves: Array) -> None:
    """Each chain's own best point is set against the chosen one."""
    parts = gaps if len(gaps) > 1 or gaps.shape[1] < 2 else gaps[0, : gaps.shape[1] // 2 * 2]
    parts = parts.reshape(len(gaps) if parts is gaps else 2, -1, *gaps.shape[2:])
    own = found.lines.allocation(parts.mean(axis=1))
    if found.lines.region.total is not None and own.price.any():
        together = _pooled(gaps, own)
        check_chains(together, lambda _: "another split of the total", moves.size)
        return
    rivals = np.stack([picked(gaps, choice) for choice in own.less], axis=-1)

    def prefers(i: int) -> str:
        unit, chain = divmod(i, len(own.less))
        theirs = found.lines.points[unit, own.less[chain, unit]]
        return f"{theirs:.4g} to {found.point[unit]:.4g}{box.layout.where(unit)}"

    check_chains(rivals, prefers, moves.size)


def _pooled(gaps: Array, own: lines.Allocation) -> Array:
    """Each chain's allocation against the chosen one, less what choosing on noise would gain."""
    sides = [np.stack([picked(gaps, c) for c in side], axis=-1) for side in (own.less, own.more)]
    each = sides[0] + own.share * (sides[1] - sides[0])
    by_chance = 2 * np.sqrt(len(own.less)) * error(each - each.mean(axis=1, keepdims=True))
    return each.sum(axis=2) + by_chance.sum(axis=0) * (1 - 1 / np.sqrt(gaps.shape[2]))


def _is_convex(points: Array, costs: Array) -> bool:
    """Whether no point lies above the chord of its neighbours, beyond rounding."""
    for x, f in zip(points, costs, strict=True):
        x, first = np.unique(x, return_index=True)
        finite = np.flatnonzero(np.isfinite(f[first]))
        x, f = x[finite], f[first][finite]
        chord = f[:-2] + (f[2:] - f[:-2]) * (x[1:-1] - x[:-2]) / (x[2:] - x[:-2])
        above = f[1:-1] - chord > 1e-11 * (np.abs(f[1:-1]) + np.median(np.abs(f)))
        if above.any() or (np.diff(finite) > 1).any():
            return False
    return True


def _method(found: lines.Found, is_convex: bool) -> str:
    if found.lines.is_complete:
        return "Every whole number within the bounds was scored."
    points = f"the {found.lines.points.shape[1]:,} points that were searched"
    return f"The loss is convex over {points}." if is_convex else f"It is the best of {points}."


def _prices(found: lines.Found, earned: float, spread: float) -> list[Price]:
    region = found.lines.region
    if region.total is None:
        return []
    price = (
        earned if region.integer and found.price == found.lines.allocation().price else found.price
    )
    binding = region.total_is_exact or bool(np.isclose(found.point.sum(), region.total, 1e-9, 0))
    price = price if region.total_is_exact else max(price, 0.0) * binding
    return [Price(region.all_constraints[0].name, binding, price, spread * binding)]
