"""Random decision problems, and what must hold of any answer. Nothing here uses the solvers."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import xarray as xr
from scipy import special

import pmdecide as dec
from pmdecide.stats.mcse import mean_error
from tests.decisions.common import autoregressive, dataset

TOP = 12
"""Actions lie between zero and this."""

SHAPES = {
    "squared": lambda x, a: (x - a) ** 2,
    "saturating": lambda x, a: a / 3 - 4 * x * np.tanh(a / 5),
    "risk-averse": lambda x, a: 9 * np.exp(-a * (x - 2) / 40) + a / 5,
    "newsvendor": lambda x, a: 3 * np.maximum(x - a, 0) + np.maximum(a - x, 0),
    "S-shaped": lambda x, a: a / 2 - 3 * x * a**3 / (a**3 + 64),
    "set-up cost": lambda x, a: abs(x - a) + 2.5 * (a > 0),
    "linear": lambda x, a: a * (4.5 - x),
}
KINDS = {
    "list": 2,
    "list for each unit": 2,
    "number": 3,
    "number for each unit": 2,
    "shared total": 6,
    "vector": 1,
    "ready-made": 1,
}
CLEARLY = 4.5
"""Errors by which an action is clearly worse. Ties go up to about 3, on errors of their own."""


@dataclass
class Case:
    kind: str
    shape: str
    x: np.ndarray  # Shaped (chain, draw, unit).
    slowness: float
    scale: float
    whole: bool
    limit: dict
    coupling: float
    weights: np.ndarray | None
    level: float
    baseline: np.ndarray | None = None
    items: np.ndarray | None = None
    is_utility: bool = False

    @property
    def size(self):
        return self.x.shape[2]

    @property
    def is_joint(self):
        return self.kind in ("vector", "shared total")

    def terms(self, actions):
        """What each draw adds to the criterion, shaped (action, unit, draw)."""
        x, a = self.x.reshape(-1, self.size).T, np.asarray(actions, float)[..., None]
        losses = self.scale * SHAPES[self.shape](x, a)
        if self.kind == "vector":
            crowding = self.scale * self.coupling * a.sum(axis=1, keepdims=True) ** 2
            losses = losses.sum(axis=1, keepdims=True) + crowding
        if not self.level:
            return losses
        weights = np.broadcast_to(self.shares, losses.shape)
        cut = np.quantile(losses, self.level, -1, method="inverted_cdf", weights=weights)[..., None]
        return cut + np.maximum(losses - cut, 0) / (1 - self.level)

    @property
    def shares(self):
        weights = np.ones(self.x[..., 0].size) if self.weights is None else self.weights.ravel()
        return weights / weights.sum()

    def scores(self, actions):
        return self.terms(actions) @ self.shares

    def sureness(self, actions, reference):
        """The paired z-score by which each action is worse, for each unit that stands alone."""
        gaps = self.terms(actions) - self.terms([reference])
        gaps = gaps.sum(axis=1, keepdims=True) if self.is_joint else gaps
        mean = gaps @ self.shares
        error = np.sqrt(self.slowness * (gaps - mean[..., None]) ** 2 @ self.shares**2)
        # The draws may look more autocorrelated than they are, and only they are there to go by.
        terms = (gaps - mean[..., None]) * self.shares * len(self.shares)
        seen = mean_error(np.moveaxis(terms, -1, 0).reshape(*self.x.shape[:2], *mean.shape))
        return mean / (np.maximum(error, seen) + 1e-7 * self.scale)

    def allows(self, actions):
        sums = np.sum(actions, axis=-1)
        inside = ((actions >= 0) & (actions <= TOP)).all(axis=-1)
        if "total" in self.limit:
            return inside & (abs(sums - self.limit["total"]) <= 1e-9)
        return inside & (sums <= self.limit.get("max_total", np.inf) + 1e-9)

    @cached_property
    def brute_force(self):
        """The best action on a grid."""
        if self.items is not None:
            line = self.items
        else:
            cuts = 1 if self.whole else 2 if self.kind == "vector" and self.size > 2 else 4
            line = np.linspace(0, TOP, TOP * cuts * (1 if self.is_joint or self.whole else 10) + 1)
        if self.kind == "vector":
            grid = np.array(list(product(line, repeat=self.size)))
            grid = grid[self.allows(grid)]
            return grid[np.vstack([self.scores(g) for g in np.array_split(grid, 9)]).argmin()]
        table = self.scores(np.outer(line, np.ones(self.size)))
        if not self.limit:
            return line[table.argmin(axis=0)]
        plans = {0.0: (0.0, ())}  # By what they spend.
        for costs in table.T:
            earlier, plans = plans, {}
            for (spent, (cost, plan)), (a, own) in product(
                earlier.items(), zip(line, costs, strict=True)
            ):
                plans[spent + a] = min(plans.get(spent + a, (np.inf,)), (cost + own, (*plan, a)))
        return np.array(min(p for p in plans.values() if self.allows(np.array(p[1])))[1])

    def labelled(self, action):
        if self.kind in ("list", "number"):
            return action.item()
        return xr.DataArray(action, {"unit": range(self.size)})

    def decide(self):
        coords, sign = {"unit": range(self.size)}, -1 if self.is_utility else 1
        draws = dataset(coords, x=self.x)

        def function(d, a):
            losses = SHAPES[self.shape](d["x"], a)
            if self.kind == "vector":
                losses = losses.sum("unit", skipna=False) + self.coupling * a.sum("unit") ** 2
            return sign * self.scale * losses

        options = {
            "weights": self.weights,
            "baseline": None if self.baseline is None else self.labelled(self.baseline),
            "criterion": dec.cvar(self.level) if self.level else None,
        }
        if self.kind == "ready-made":
            loss = dec.losses.squared("x", weight=self.scale)
            if self.shape == "newsvendor":
                loss = dec.losses.pinball("x", 0.75, weight=4 * self.scale)
            return dec.decide(draws, loss, **options)
        if self.kind in ("list", "number"):
            draws, coords = draws.squeeze("unit", drop=True), None
        elif self.kind != "vector":
            options["per"] = "unit"
        actions = self.items
        if actions is None:
            box = dec.Integer if self.whole else dec.Continuous
            actions = box(0, TOP, coords=coords, **self.limit)
        options["utility" if self.is_utility else "loss"] = function
        return dec.decide(draws, actions=actions, **options)


def random_case(seed):
    rng = np.random.default_rng(seed)
    kind = str(rng.choice(list(KINDS), p=np.array(list(KINDS.values())) / sum(KINDS.values())))
    is_ready_made = kind == "ready-made"
    size = 1 if kind in ("list", "number") else rng.integers(2, 4 if kind == "vector" else 6)
    chains, rho = rng.choice([1, 2, 4]), rng.choice([0, 0, 0.5])
    noise = autoregressive(rng, (chains, 600 // chains, size), rho)
    x = rng.uniform(1, 8, size) + rng.uniform(0.3, 1.5, size) * noise
    limit = {}
    if kind == "shared total" or (kind == "vector" and rng.random() < 0.6):
        limit = {str(rng.choice(["total", "max_total"])): int(rng.integers(1, 7 * size))}
    case = Case(
        kind=kind,
        shape=str(rng.choice(["squared", "newsvendor"] if is_ready_made else list(SHAPES))),
        x=x,
        slowness=(1 + rho) / (1 - rho),
        scale=10.0 ** rng.integers(-6, 7),
        whole=not is_ready_made and rng.random() < 0.35,
        limit=limit,
        coupling=rng.uniform(0, 0.03),
        weights=special.expit(noise[..., 0]) if rng.random() < 0.25 else None,
        level=0.0 if is_ready_made else rng.choice([0, 0, 0, 0.8]),
        is_utility=not is_ready_made and rng.random() < 0.5,
    )
    if kind.startswith("list"):
        case.items = np.unique(
            rng.uniform(0, TOP, rng.choice([2, 5, 40])).round(rng.choice([0, 2]))
        )
    if rng.random() < 0.5:
        case.baseline = _baseline(case, rng)
    return case


def _baseline(case, rng):
    """Anything from the best action to one far from it."""
    if case.items is not None:
        return np.where(rng.random() < 0.5, case.brute_force, rng.choice(case.items, case.size))
    best = case.brute_force
    for reach in 10 ** rng.uniform(-2, 1) * 0.9 ** np.arange(50):
        step = reach * rng.normal(size=case.size)
        step = step.round() if case.whole else step
        if "total" in case.limit:
            step[0] -= step.sum()
        if case.allows(best + step):
            return best + step
    return best


def faults(case):
    """The invariants that the answer breaks. A refusal is left to raise."""
    found, best = case.decide(), case.brute_force
    action, mcse = np.ravel(found.action).astype(float), np.ravel(found.mcse)
    value, own = np.ravel(found.expected_loss), case.scores([action])[0]
    rounding = 1e-9 * case.scale
    again = found.evaluate(found.action)
    kept = np.zeros(1, bool) if case.baseline is None else action == case.baseline
    kept = kept.all(keepdims=True) if case.is_joint else kept
    excess = own - case.scores([best])[0]
    excess = excess.sum(keepdims=True) if case.is_joint else excess
    allowance = 3 * found.solved.solution.is_corrected  # In errors, for selection bias.
    if case.is_joint and kept.any():  # The baseline need only tie with the very best action.
        best = min(best, found.solved.solution.point, key=lambda x: case.scores([x]).sum())
    holds = {
        "feasible": case.kind == "ready-made" or case.allows(action),
        "best": (kept | (excess <= 1e-5 * case.scale)).all(),
        "kept only if as good": (case.sureness([action], best) <= CLEARLY).all(),
        "value": (abs(value - own) <= rounding + allowance * mcse).all(),
        "total": np.isclose(
            found.total.value * (1 - 2 * case.is_utility), value.sum(), 0, rounding
        ),
        "evaluate": np.allclose(np.ravel(again.expected_loss), value, 0, rounding),
        "no regret": not np.any(again.regret),
        "no dust": not (
            (action > 0) & (action < 1e-7) | (action < TOP) & (action > TOP - 1e-7)
        ).any(),
    }
    if case.baseline is not None:
        gain = (case.scores([case.baseline])[0] - own).sum()
        least = max(gain - allowance * np.sqrt(case.size) * found.gain.mcse, 0)
        holds["gain"] = least - rounding <= found.gain.value <= gain + rounding
    if found.as_good is not None:
        ends = found.as_good.transpose("bound", ...).values.reshape(2, -1)
        holds["within as_good"] = ((ends[0] <= action) & (action <= ends[1])).all()
        holds["as_good"] = kept.any() or all(_ends_are_as_good(case, action, ends))
    return [name for name, is_true in holds.items() if not is_true]


def _ends_are_as_good(case, action, ends):
    """Each end must belong to some feasible action that is not clearly worse."""
    if not case.is_joint:
        yield (case.sureness(ends, action) <= CLEARLY).all()
        return
    for unit, end in product(range(case.size), ends):
        if end[unit] == action[unit]:
            continue
        move = np.where(np.arange(case.size) == unit, end - action, 0)
        trials = [action + move, *(action + move - move.sum() * np.eye(case.size))]
        if case.kind == "vector":
            trials += list(np.where(move != 0, end, list(product(*np.linspace(*ends, 9).T))))
        trials = np.clip(trials, 0, TOP)
        trials = np.vstack(
            [trials, *(_refilled(case, trials, other) for other in range(case.size))]
        )
        trials = trials.round() if case.whole else trials
        trials = trials[case.allows(trials) & np.isclose(trials[:, unit], end[unit], 0, 1e-12)]
        yield len(trials) and case.sureness(trials, action).min() <= CLEARLY


def _refilled(case, actions, unit):
    """The actions, with one unit changed so that all of any total is spent."""
    spent = actions.sum(axis=1, keepdims=True)
    left = next(iter(case.limit.values()), spent) - spent
    return (actions + left * (np.arange(case.size) == unit)).clip(0, TOP)
