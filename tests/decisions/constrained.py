"""Problems with constraints on what happens: random ones with brute force, and known optima."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

import numpy as np
import xarray as xr
from scipy import optimize, special, stats

import pmdecide as dec
from tests.decisions.common import autoregressive, dataset
from tests.decisions.random_problems import SHAPES

TOP = 6
KINDS = ["list", "number", "list for each unit", "number for each unit", "sum", "vector"]


@dataclass
class Case:
    """Each constraint is named for its quantity, which `levels` works out without xarray."""

    kind: str
    shape: str
    x: np.ndarray  # Shaped (chain, draw, unit).
    whole: bool
    scale: float
    weights: np.ndarray | None
    criterion: tuple[str, float] | None
    bounds: dict = field(default_factory=dict)

    @property
    def size(self):
        return self.x.shape[2]

    @property
    def shares(self):
        weights = np.ones(self.x[..., 0].size) if self.weights is None else self.weights.ravel()
        return weights / weights.sum()

    @cached_property
    def grid(self):
        cuts = 1 if self.whole else {1: 50, 2: 5, 3: 2}[self.size]
        return np.array(list(product(np.linspace(0, TOP, TOP * cuts + 1), repeat=self.size)))

    def scores(self, actions):
        x, a = self.x.reshape(-1, self.size), actions[:, None]
        totals = SHAPES[self.shape](x, a).sum(axis=2)
        totals = self.scale * (totals + (self.kind == "vector") * np.sqrt(1 + (a**2).sum(axis=2)))
        if self.criterion is None:
            return totals @ self.shares
        name, level = self.criterion
        weights = np.broadcast_to(self.shares, totals.shape)
        cut = np.quantile(totals, level, 1, method="inverted_cdf", weights=weights)
        tail = np.maximum(totals - cut[:, None], 0) @ self.shares / (1 - level)
        return cut + tail * (name == "cvar")

    def levels(self, name, actions):
        x, a = self.x.reshape(-1, self.size), actions[:, None]
        if name == "shortage":
            return (self.shares @ (x > a + 2)).max(axis=1)
        values = {"spend": x * a, "count": a + 0 * x, "overrun": x * a}[name].sum(axis=2)
        return (values > 12 * self.size if name == "overrun" else values) @ self.shares

    def allows(self, actions):
        rooms = [bound * (1 + 1e-9) - self.levels(k, actions) for k, bound in self.bounds.items()]
        return (np.array(rooms) >= 0).all(axis=0)

    def decide(self):
        coords, is_one = {"unit": range(self.size)}, self.kind in ("list", "number")
        per = "unit" if self.kind.endswith("unit") else None
        draws = dataset(coords, x=self.x)
        draws = draws.squeeze("unit", drop=True) if is_one else draws

        def summed(values):
            return values if is_one else values.sum("unit")

        def kept(values):
            return values if per else summed(values)

        def loss(d, a):
            crowding = np.sqrt(1 + summed(a**2)) if self.kind == "vector" else 0
            return self.scale * (kept(SHAPES[self.shape](d["x"], a)) + crowding)

        forms = {
            "shortage": (dec.chance, lambda d, a: d["x"] > a + 2),
            "spend": (dec.expected, lambda d, a: kept(d["x"] * a)),
            "count": (dec.expected, lambda d, a: kept(a)),
            "overrun": (dec.chance, lambda d, a: summed(d["x"] * a) > 12 * self.size),
        }
        limits = {k: forms[k][0](forms[k][1], at_most=bound) for k, bound in self.bounds.items()}
        box = dec.Integer if self.whole else dec.Continuous
        actions = box(0, TOP, coords=None if is_one else coords)
        name, level = self.criterion or (None, 0)
        return dec.decide(
            draws,
            loss,
            list(range(TOP + 1)) if self.kind.startswith("list") else actions,
            per=per,
            subject_to=limits,
            weights=self.weights,
            criterion=name and getattr(dec, name)(level, total=True),
        )


def random_case(seed):
    rng = np.random.default_rng([seed, 19])
    kind = KINDS[seed % len(KINDS)]
    size = 1 if kind in ("list", "number") else int(rng.integers(2, 4))
    noise = autoregressive(rng, (2, 200, size), rng.choice([0, 0.5]))
    case = Case(
        kind=kind,
        shape=str(rng.choice(list(SHAPES))),
        x=rng.uniform(2, 5, size) + rng.uniform(0.3, 1, size) * noise,
        whole=kind.startswith("list") or rng.random() < 0.5,
        scale=10.0 ** rng.integers(-6, 7),
        weights=special.expit(noise[..., 0]) if rng.random() < 0.25 else None,
        criterion=[None, None, None, ("cvar", 0.8), ("quantile", 0.8)][rng.integers(5)],
    )
    bounds = {
        "shortage": rng.uniform(0.05, 0.5),
        "spend": rng.uniform(3, 14) * size,
        "count": rng.uniform(1, 4) * size,
        "overrun": rng.uniform(0.05, 0.5),
    }
    names = rng.choice(list(bounds), rng.integers(1, 3), replace=False)
    case.bounds = {str(name): bounds[name] for name in names}
    return case


def faults(case):
    """What is wrong with the answer, or with the refusal."""
    allowed = case.grid[case.allows(case.grid)]
    try:
        found = case.decide()
    except dec.ActionError as refusal:
        is_named = any(name in str(refusal) for name in case.bounds)
        return ["refused"] if len(allowed) or not is_named else []
    action = np.ravel(found.action).astype(float)[None]
    own, least = case.scores(action)[0], case.scores(allowed).min(initial=np.inf)
    # A smoothed quantile has its optimum within the error of the rough one's.
    is_rough = "overrun" in case.bounds or (case.criterion or ("",))[0] == "quantile"
    is_rough = (is_rough or "shortage" in case.bounds) and found.optimum == "local"
    allowance = 1e-5 * case.scale + is_rough * (not case.whole) * found.total.mcse
    listed = found.constraints["level"].groupby(lambda name: name.split()[0]).max()
    holds = {
        "feasible": case.allows(action)[0],
        "best": own <= least + allowance,
        "value": abs(found.total.value - own) <= 1e-9 * case.scale + 3 * found.total.mcse,
        "levels": all(np.isclose(listed[k], case.levels(k, action)[0]) for k in case.bounds),
        "prices": (found.constraints["shadow_price"] >= 0).all(),
        "bound": found.bound is None or found.bound <= least + 1e-6 * case.scale,
    }
    return [name for name, is_true in holds.items() if not is_true]


MEANS, SDS, COSTS = np.array([40.0, 50, 60]), np.array([5.0, 10, 15]), np.array([1.0, 2, 3])
UNITS = {"unit": list("abc")}
COST = xr.DataArray(COSTS, UNITS)


@dataclass
class Known:
    """`truth(bound)` is the best action and its value, for normal draws with these moments."""

    options: Callable
    truth: Callable
    bound: float
    size: int = 3

    def misses(self, seed):
        """In errors: of the value, the action's components, the level and the shadow price."""
        noise = autoregressive(np.random.default_rng(seed), (4, 500, 3), 0.5)
        draws = dataset(UNITS, x=MEANS + SDS * noise)
        draws = draws.isel(unit=0, drop=True) if self.size == 1 else draws
        found = dec.decide(draws, **self.options(self.bound))
        action, value = self.truth(self.bound)
        step = 1e-4 * self.bound
        price = abs(self.truth(self.bound + step)[1] - self.truth(self.bound - step)[1]) / 2 / step
        ours = found.constraints.loc[found.constraints["level"].notna()]
        return (
            abs(found.total.value - value) / found.total.mcse,
            np.abs(np.ravel(found.action) - action) / np.ravel(found.action_mcse).clip(1e-9),
            abs(ours["shadow_price"].sum() - price) / max(np.linalg.norm(ours["mcse"]), 1e-6),
        )

    def coverage(self, runs):
        each = [[np.mean(miss <= 2) for miss in self.misses(seed)] for seed in range(runs)]
        return np.mean(each, axis=0)


def _service(size):
    def options(bound):
        limit = dec.chance(lambda d, a: d["x"] > a, at_most=bound)
        per = "unit" if size > 1 else None
        box = dec.Continuous(0, 200)
        return {
            "loss": lambda d, a: a + 0 * d["x"],
            "actions": box,
            "per": per,
            "subject_to": limit,
        }

    def truth(bound):
        action = (MEANS + SDS * stats.norm.isf(bound))[:size]
        return action, action.sum()

    return Known(options, truth, 0.05, size)


def _budget():
    def options(bound):
        return {
            "loss": lambda d, a: (d["x"] - a) ** 2,
            "actions": dec.Continuous(0, 200),
            "per": "unit",
            "subject_to": dec.expected(lambda d, a: COST * a * d["x"], at_most=bound),
        }

    def truth(bound):
        use = COSTS * MEANS
        action = MEANS - use * (use @ MEANS - bound) / (use @ use)
        return action, (SDS**2 + (MEANS - action) ** 2).sum()

    return Known(options, truth, 12_000)


def _portfolio(floor):
    def options(bound):
        return {
            "utility": lambda d, a: (d["x"] * a).sum("unit", skipna=False),
            "actions": dec.Continuous(0, 1, coords=UNITS, total=1),
            "subject_to": dec.chance(lambda d, a: xr.dot(d["x"], a) < floor, at_most=bound),
        }

    def truth(bound):
        def room(a):
            return MEANS @ a + stats.norm.ppf(bound) * np.linalg.norm(SDS * a) - floor

        limits = [{"type": "ineq", "fun": room}, {"type": "eq", "fun": lambda a: a.sum() - 1}]
        found = optimize.minimize(
            lambda a: -MEANS @ a, np.ones(3) / 3, bounds=[(0, 1)] * 3, constraints=limits, tol=1e-13
        )
        return found.x, -found.fun

    return Known(options, truth, 0.05)


KNOWN = {
    "A service level": _service(1),
    "A service level for each unit": _service(3),
    "An uncertain budget over units": _budget(),
    "A portfolio with a chance of loss": _portfolio(38),
    "The same beside a corner": _portfolio(36),
    "The same just on the corner": _portfolio(35),
}


def offers(count, draws=250, seed=0):
    """Customers who may each be sent one of two vouchers, and what a plan earns and costs."""
    rng, names = np.random.default_rng(seed), ["none", "5 off", "10 off"]
    base, lift = rng.normal(-2, 0.5, (count, 1)), rng.gamma(2, 0.2, (count, 1)) * [0, 1, 1.6]
    noise = 0.1 * rng.normal(size=(4, draws, 1, 3)) + 0.2 * rng.normal(size=(4, draws, count, 1))
    sample = dataset(
        {"customer": range(count), "offer": names}, buys=special.expit(base + lift + noise)
    )
    voucher = xr.DataArray([0, 5, 10], {"offer": names})

    def margin(d, a):
        return d["buys"].sel(offer=a) * (40 - voucher.sel(offer=a))

    def cost(d, a):
        return d["buys"].sel(offer=a) * voucher.sel(offer=a)

    return sample, {"utility": margin, "actions": names, "per": "customer"}, cost


def projects(count, chosen, seed):
    """The decision among projects with synergies, their mean values and the synergies."""
    rng, names = np.random.default_rng(seed), {"project": range(count)}
    values = rng.normal(rng.uniform(1, 10, count), 3, (4, 250, count))
    pairs = np.triu(rng.normal(0, 3, (count, count)) * (rng.random((count, count)) < 0.3), 1)
    synergy = xr.DataArray(pairs, {**names, "other": range(count)})

    def worth(d, a):
        together = xr.dot(synergy, a, a.rename(project="other"), dim=["project", "other"])
        return xr.dot(d["value"], a, dim="project") + together

    actions = dec.Integer(0, 1, coords=names, total=chosen)
    return (
        (dataset(names, value=values), {"utility": worth, "actions": actions}),
        values.mean((0, 1)),
        pairs,
    )


def assets(count, draws=1000, seed=0):
    """Returns with three heavy-tailed factors."""
    rng, names = np.random.default_rng(seed), {"asset": range(count)}
    common = rng.standard_t(5, (4, draws, 3)) @ rng.normal(0.3, 1, (3, count))
    returns = rng.uniform(0, 0.1, count) + 0.05 * common + 0.1 * rng.normal(size=common.shape)
    options = {
        "utility": lambda d, a: (d["r"] * a).sum("asset"),
        "actions": dec.Continuous(0, 1, coords=names, total=1),
    }
    return dataset(names, r=returns), options


def least_cvar(returns, level, floor=-1.0):
    """Rockafellar and Uryasev's programme in full: its optimum, and the price of the floor."""
    from scipy import sparse

    flat = returns.reshape(-1, returns.shape[-1])
    count, size = flat.shape
    rows = sparse.hstack([-flat, -np.ones((count, 1)), -sparse.eye_array(count)])
    found = optimize.linprog(
        np.r_[np.zeros(size), 1, np.full(count, 1 / (count * (1 - level)))],
        sparse.vstack([rows, np.r_[-flat.mean(axis=0), np.zeros(count + 1)][None]]),
        np.r_[np.zeros(count), -floor],
        [np.r_[np.ones(size), np.zeros(count + 1)]],
        [1],
        [(0, 1)] * size + [(None, None)] + [(0, None)] * count,
    )
    return found.fun, -found.ineqlin.marginals[-1]
