"""Problems with known answers, to see how often two errors cover the truth over fresh draws."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xarray as xr
from scipy import optimize, special

import pmdecide as dec
from tests.decisions.common import autoregressive, dataset

MEANS, SDS = np.array([400.0, 500, 650]), np.array([60.0, 100, 140])
UNITS = {"unit": list("abc")}
NODES = special.ndtri((np.arange(20_000) + 0.5) / 20_000)[:, None]


def squared(x, a):
    return (x - a) ** 2


def newsvendor(x, a):
    return 3 * np.maximum(x - a, 0) + np.maximum(a - x, 0)


def s_shaped(x, a):
    return -x * a**3 / (a**3 + 300**3)


@dataclass
class Kind:
    """`actions` is a list, an action set, or None for a ready-made newsvendor loss."""

    loss: Callable
    actions: object
    size: int = 3
    is_summed: bool = False
    runs: int = 400

    def expected(self, action):
        x = MEANS[: self.size] + SDS[: self.size] * NODES / NODES.std()
        return self.loss(x, np.asarray(action, float)).mean(axis=0).sum()

    def best(self):
        total = getattr(self.actions, "total", None)
        start = MEANS[: self.size] * (total / MEANS.sum() if total else 1)
        limits = [optimize.LinearConstraint(np.ones(3), total, total)] if total else []
        options = {"method": "SLSQP", "jac": "3-point", "constraints": limits, "tol": 1e-13}
        return optimize.minimize(self.expected, start, **options).x

    def decide(self, seed, baseline):
        noise = autoregressive(np.random.default_rng(seed), (4, 250, 3), 0.5)
        draws = dataset(UNITS, x=MEANS + SDS * noise)
        if self.actions is None:
            return dec.decide(draws, dec.losses.pinball("x", 0.75, weight=4), baseline=baseline)
        if self.size == 1:
            draws = draws.isel(unit=0, drop=True)

        def loss(d, a):
            losses = self.loss(d["x"], a)
            return losses.sum("unit", skipna=False) if self.is_summed else losses

        per = None if self.is_summed or self.size == 1 else "unit"
        return dec.decide(draws, loss, self.actions, per=per, baseline=baseline)

    def coverage(self, runs):
        """Of the value and the gain of the action that is returned, and of the best action."""
        best, hits = self.best(), []
        baseline = 200 if self.size == 1 else xr.DataArray([200, 200, 900], UNITS)
        for seed in range(runs):
            found = self.decide(seed, baseline)
            value = self.expected(found.action)
            misses = [
                abs(found.total.value - value) / found.total.mcse,
                abs(found.gain.value - self.expected(baseline) + value) / found.gain.mcse,
            ]
            on_action = np.nan
            if found.action_mcse is not None:
                on_action = np.mean(np.ravel(abs(found.action - best) <= 2 * found.action_mcse))
            hits.append([*(miss <= 2 for miss in misses), on_action])
        return np.mean(hits, axis=0)


GRID = list(range(200, 901, 5))
KINDS = {
    "A list of 141, with ties": Kind(newsvendor, GRID, 1),
    "A list for each unit": Kind(newsvendor, GRID),
    "One number, smooth": Kind(squared, dec.Continuous(0, None), 1),
    "One number, kinked": Kind(newsvendor, dec.Continuous(0, 1000), 1),
    "One whole number": Kind(squared, dec.Integer(0, 1000), 1),
    "A number for each unit": Kind(newsvendor, dec.Continuous(0, 1000), runs=200),
    "A shared total, kinked": Kind(newsvendor, dec.Continuous(0, None, total=1300), runs=200),
    "A shared total, S-shaped": Kind(s_shaped, dec.Continuous(0, None, total=1300), runs=200),
    "A shared total of whole numbers": Kind(squared, dec.Integer(0, 999, total=1300), runs=200),
    "A vector": Kind(
        squared, dec.Continuous(0, 1000, coords=UNITS, total=1300), is_summed=True, runs=200
    ),
    "A ready-made loss": Kind(newsvendor, None),
}
