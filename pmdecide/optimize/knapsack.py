"""The multiple-choice knapsack: each unit takes one option, and together they keep to some bounds.

At the right Lagrange multipliers (prices), all but a few units have a clear best option. So HiGHS
is given only a core of the closest calls (Balas and Zemel), and the prices bound what the others
could add. A cost or a bound on the risk of the total is met by Kelley's cutting planes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from pmdecide.optimize.allocation import BISECTIONS, allocate, at
from pmdecide.optimize.programmes import NODES, Programme
from pmdecide.target import Array

CORE = 100
"""Options in a first core. It grows fourfold for as long as it holds no solution."""

LARGEST_CORE = 600
"""Up to this many, all options that could improve on a solution are tried, which proves it."""


SWEEPS = 4
"""Over several prices, which then only need to be near enough to choose a core."""

MOST_CUTS, MOST_WHOLE_CUTS, CUT_NODES = 60, 12, 100
"""Cuts for mixed options are cheap. Each for whole ones takes this many nodes."""

CLOSE = 1e-3
"""In standard deviations of a total. Its Monte Carlo error is some 30 times as large."""

SWITCHES = 48
"""Options whose pairs are tried on the risks themselves, after the cutting planes."""


@dataclass(frozen=True, eq=False)
class Assigned:
    """`shares` is shaped (unit, option). No assignment costs less than `bound`."""

    shares: Array
    prices: Array
    bound: float
    is_proved: bool = True

    @property
    def choice(self) -> np.ndarray:
        return self.shares.argmax(axis=1)


@dataclass(frozen=True, eq=False)
class Knapsack:
    """`costs` is shaped (unit, option), and is infinite for an option that is ruled out.

    Attributes
    ----------
    uses, bounds
        Shaped (row, unit, option) and (row,). Each row's total is at most its bound.
    soft
        How many of the last rows may be broken, at the cost of the largest excess among them.
    """

    costs: Array
    uses: Array
    bounds: Array
    soft: int = 0

    def net(self, prices: Array) -> Array:
        return self.costs + np.tensordot(prices, self.uses, 1)

    def bisected(self, prices: Array, steps: int = BISECTIONS) -> Array:
        """Each price in turn, at the least for which the units keep to its bound."""
        prices, hard = prices.copy(), len(prices) - self.soft
        for row in list(range(hard)) * (SWEEPS if hard > 1 else 1):
            prices[row] = 0.0
            order = np.argsort(np.where(np.isfinite(self.costs), self.uses[row], np.inf))
            uses, net = (
                np.take_along_axis(x, order, 1) for x in (self.uses[row], self.net(prices))
            )
            prices[row] = allocate(uses, net, self.bounds[row], False, steps).price
        return prices

    def relaxed(self, prices: Array | None = None) -> Assigned | None:
        """Where a unit may mix its options. `prices` are those of a problem much like it."""
        prices = self.bisected(np.zeros(len(self.bounds)) if prices is None else prices)
        base, size = self.net(prices).argmin(axis=1), CORE
        if not np.isfinite(at(self.costs, base)).all():
            return None
        if not prices.any() and (self._used(base) <= self.bounds).all():
            return Assigned(self._shares(base), prices, float(at(self.costs, base).sum()))
        core = self._core(prices, base, size)
        while True:
            found = self._on_core(base, core, whole=False)
            if found is not None:
                prices, least = found.prices, self._least(found.prices)
                best = self.net(prices).argmin(axis=1)
                is_new = ~at(core, best) & (best != base)
                if not is_new.any() or found.bound - least <= 1e-13 * abs(least):
                    return replace(found, bound=least)
                # Of the units that would now rather switch, those that gain the most join.
                gains = np.where(is_new, self._reduced(prices)[np.arange(len(base)), base], -1)
                keen = np.argsort(-gains)[: min(size, is_new.sum())]
                core[keen, best[keen]], size = True, 2 * size
            elif size >= self.costs.size:
                return None
            else:
                core |= self._core(prices, base, size := 4 * size)

    def solved(self, relaxed: Assigned, nodes: int = NODES) -> Assigned | None:
        """With one option for each unit. It keeps the prices of the relaxation."""
        base, prices, size = relaxed.choice, relaxed.prices, CORE
        if relaxed.shares.max(axis=1).min() == 1 and (self._used(base) <= self.bounds).all():
            return relaxed
        reduced = self._reduced(prices)
        while True:
            core = self._core(prices, base, size) | (relaxed.shares > 0) & ~self._shares(base, bool)
            if (found := self._on_core(base, core, True, nodes)) is None:
                if size >= self.costs.size:
                    return None
                size *= 4
                continue
            # An option outside the core adds its reduced cost to the bound of the relaxation.
            outside = relaxed.bound + np.where(core | self._shares(base, bool), np.inf, reduced)
            needed = int(core.sum() + (outside < found.bound).sum())
            if found.is_proved and core.sum() < needed <= LARGEST_CORE and needed > size:
                size = needed
                continue
            bound = max(min(found.bound, outside.min()), relaxed.bound)
            return Assigned(found.shares, prices, bound, found.is_proved and needed == core.sum())

    def _used(self, choice: np.ndarray) -> Array:
        return self.uses[:, np.arange(len(choice)), choice].sum(axis=1)

    def _shares(self, choice: np.ndarray, kind: type = float) -> np.ndarray:
        return (np.arange(self.costs.shape[1]) == choice[:, None]).astype(kind)

    def _least(self, prices: Array) -> float:
        """The Lagrangian bound, which holds for any prices."""
        return float(self.net(prices).min(axis=1).sum() - prices @ self.bounds)

    def _reduced(self, prices: Array) -> Array:
        net = self.net(prices)
        return net - net.min(axis=1, keepdims=True)

    def _core(self, prices: Array, base: np.ndarray, size: int) -> np.ndarray:
        reduced = np.where(self._shares(base, bool), np.inf, self._reduced(prices))
        core = np.zeros(reduced.size, bool)
        core[reduced.ravel().argpartition(min(size, reduced.size - 1))[:size]] = True
        return core.reshape(reduced.shape) & np.isfinite(reduced)

    def _on_core(
        self, base: np.ndarray, core: np.ndarray, whole: bool, nodes: int = NODES
    ) -> Assigned | None:
        """Each variable switches a unit from its `base` to an option. The last is the excess."""
        unit, option = np.nonzero(core)
        rises = self.costs[unit, option] - self.costs[unit, base[unit]]
        uses = self.uses[:, unit, option] - self.uses[:, unit, base[unit]]
        is_soft = np.arange(len(uses)) >= len(uses) - self.soft
        scale = np.abs(rises).max(initial=0) or 1.0
        owners, rows = np.unique(unit, return_inverse=True)
        once = sparse.csr_array(
            (np.ones(len(unit)), (rows, np.arange(len(unit)))), (len(owners), len(unit) + 1)
        )[np.bincount(rows, minlength=len(owners)) > 1]
        found = Programme(
            np.r_[rises, scale],
            sparse.vstack([sparse.csr_array(np.c_[uses, -scale * is_soft]), once]),
            np.r_[self.bounds - self._used(base), np.ones(once.shape[0])],
            np.zeros(len(unit) + 1),
            np.r_[np.ones(len(unit)), np.inf],
            np.r_[np.full(len(unit), whole), False],
        ).solved(nodes)
        if found is None:
            return None
        shares = self._shares(base)
        shares[unit, option] = found.point[:-1]
        np.subtract.at(shares, (unit, base[unit]), found.point[:-1])
        bound = found.bound + at(self.costs, base).sum()
        return Assigned(shares.clip(0, 1), found.prices[: len(uses)], bound, found.is_proved)


@dataclass(frozen=True, eq=False)
class Risk:
    """A measure of the total's spread over scenarios. `table` is shaped (scenario, unit, option).

    Attributes
    ----------
    measure, pull
        From totals shaped (scenario, count) to the measures, and to their slopes in each total.
    """

    table: Array
    measure: Callable[[Array], Array]
    pull: Callable[[Array], Array]
    is_convex: bool

    def totals(self, shares: Array) -> Array:
        return (self.table.reshape(len(self.table), -1) @ shares.ravel())[:, None]

    def tangent(self, shares: Array) -> Array:
        """A table whose total is the measure at `shares`, and follows it near there."""
        totals = self.totals(shares)
        pulls = self.pull(totals)[:, 0]
        table = np.tensordot(pulls[pulls > 0], self.table[pulls > 0], 1)
        return table + (self.measure(totals)[0] - pulls @ totals[:, 0]) / len(table)


def assign(
    functions: Sequence[Array | Risk], bounds: Array, allowed: np.ndarray
) -> Assigned | None:
    """The whole assignment of least cost, which is the first function. The others have bounds."""
    if any(isinstance(function, Risk) for function in functions):
        return _by_cuts(functions, bounds, allowed) if allowed.any(axis=1).all() else None
    tables = np.array(functions)
    knapsack = Knapsack(np.where(allowed, tables[0], np.inf), tables[1:], bounds)
    relaxed = knapsack.relaxed()
    return None if relaxed is None else knapsack.solved(relaxed)


def _by_cuts(
    functions: Sequence[Array | Risk], bounds: Array, allowed: np.ndarray
) -> Assigned | None:
    """First for mixed options, which is cheap and finds most of the cuts, then for whole ones."""
    shares = allowed / allowed.sum(axis=1, keepdims=True)
    tables = [f.tangent(shares) if isinstance(f, Risk) else f for f in functions]
    risks = {owner: f for owner, f in enumerate(functions) if isinstance(f, Risk)}
    close = np.full(len(functions), np.inf)
    close[list(risks)] = [CLOSE * (risk.totals(shares).std() or 1.0) for risk in risks.values()]
    hard, soft = list(enumerate(tables))[1:], [tables[0]]
    prices, best, least = np.zeros(len(hard)), (np.inf, np.inf, shares.argmax(axis=1)), -np.inf
    each, net = np.zeros(len(bounds)), np.where(allowed, tables[0], np.inf)
    for is_whole, turns in [(False, MOST_CUTS), (True, MOST_WHOLE_CUTS)]:
        for _ in range(turns):
            uses = [table for _, table in hard] + [table - soft[0] for table in soft[1:]]
            limits = np.r_[[bounds[owner - 1] for owner, _ in hard], np.zeros(len(soft) - 1)]
            costs = np.where(allowed, soft[0], np.inf)
            knapsack = Knapsack(costs, np.reshape(uses, (-1, *costs.shape)), limits, len(soft) - 1)
            found = knapsack.relaxed(prices)
            found = knapsack.solved(found, CUT_NODES) if found and is_whole else found
            if found is None:
                break
            prices, shares, least = found.prices, found.shares, max(least, found.bound)
            net, values = knapsack.net(prices), values_at(functions, shares)
            owners = np.array([owner - 1 for owner, _ in hard], int)
            each = np.bincount(owners, prices[: len(hard)], len(bounds))
            excess = values - np.r_[max((table * shares).sum() for table in soft), bounds]
            if is_whole:
                standing = (excess[1:].clip(min=0) / close[1:]).sum(), values[0], found.choice
                best = min(best, standing, key=lambda own: own[:2])
            # Whole options must keep to the bounds themselves.
            is_cut = (excess > close) | is_whole & (excess > 1e-6 * close)
            if not is_cut.any():
                break
            for owner in np.flatnonzero(is_cut).tolist():
                table = risks[owner].tangent(shares)
                prices = np.insert(prices, len(hard) if owner else len(prices), 0.0)
                hard, soft = ([*hard, (owner, table)], soft) if owner else (hard, [*soft, table])
    choice = switched(functions, bounds, net, best[2] if best[1] < np.inf else shares.argmax(1))
    if choice is None:
        return None
    shares = (np.arange(allowed.shape[1]) == choice[:, None]) * 1.0
    if not all(risk.is_convex for risk in risks.values()):
        return Assigned(shares, each, -np.inf, False)
    value = values_at(functions, shares)[0]
    return Assigned(shares, each, least, value - least <= 1e-9 * abs(value))


def values_at(functions: Sequence[Array | Risk], shares: Array) -> Array:
    return np.array(
        [
            f.measure(f.totals(shares))[0] if isinstance(f, Risk) else (f * shares).sum()
            for f in functions
        ]
    )


def switched(
    functions: Sequence[Array | Risk], bounds: Array, net: Array, choice: np.ndarray
) -> np.ndarray | None:
    """The best switch of one or two units, for as long as one mends a bound or lowers the cost."""
    tables = [f.table if isinstance(f, Risk) else f[None] for f in functions]
    sizes = np.array([np.ptp(table[0], axis=1).max() or 1.0 for table in tables[1:]])
    choice, units = choice.copy(), np.arange(len(choice))
    for _ in range(SWITCHES):
        rises = net - at(net, choice)[:, None]
        rises[units, choice] = np.inf
        count = min(SWITCHES, np.isfinite(rises).sum())
        cheapest = rises.ravel().argpartition(count)[:count]
        unit, option = np.unravel_index(cheapest, net.shape)
        unit, option = np.r_[0, unit], np.r_[choice[0], option]  # The first changes nothing.
        first, second = np.triu_indices(len(unit))
        is_pair = (unit[first] != unit[second]) | (first == 0)
        first, second, values = first[is_pair], second[is_pair], []
        for function, table in zip(functions, tables, strict=True):
            moves = table[:, unit, option] - table[:, unit, choice[unit]]
            totals = (
                table[:, units, choice].sum(axis=1)[:, None] + moves[:, first] + moves[:, second]
            )
            values.append(function.measure(totals) if isinstance(function, Risk) else totals[0])
        excess = ((np.reshape(values[1:], (-1, len(first))).T - bounds).clip(min=0) / sizes).sum(1)
        if not (best := np.lexsort([values[0], excess])[0]):
            break
        for move in (first[best], second[best]):
            choice[unit[move]] = option[move]
    return None if excess[best] else choice
