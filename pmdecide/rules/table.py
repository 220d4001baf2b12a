"""The risks of several rules on a grid, with their joint errors, and how they are drawn."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from pmdecide.caching import cached_property
from pmdecide.display.charts import Chart, Curve, Curves, Intervals, Mark, Series
from pmdecide.display.content import Estimate
from pmdecide.errors import InputError
from pmdecide.numerics.target import Array
from pmdecide.rules.rows import Rows
from pmdecide.wording import listed

PRIOR = "Least favourable prior"
FEW_RULES = 6


@dataclass(frozen=True)
class RiskTable:
    """`value` is shaped (rules, points), and the covariance of its errors (points, rules, rules).

    Errors at different points are independent. `method` says in words how the risks were found.
    """

    names: tuple[Any, ...]
    grid: Rows
    value: Array
    covariance: Array
    method: str

    @cached_property
    def mcse(self) -> Array:
        return np.sqrt(np.einsum("gii->ig", self.covariance).clip(0))

    def index(self, name: Any) -> int:
        if name not in self.names:
            raise InputError(f"There is no rule {name!r}. The rules are {list(self.names)}.")
        return self.names.index(name)

    def contrast(self, weights: Array) -> tuple[Array, Array]:
        """A weighted sum of the rules' risks at each point, and its error."""
        return weights @ self.value, np.sqrt((weights @ self.covariance @ weights).clip(0))

    def pairs(self, index: int) -> tuple[Array, Array]:
        """Each rule's risk less that of one rule, and the error, shaped (rules, points)."""
        variance = self.mcse**2 + self.mcse[index] ** 2 - 2 * self.covariance[:, index].T
        return self.value - self.value[index], np.sqrt(variance.clip(0))

    def difference(self, rule: Any, baseline: Any) -> xr.Dataset:
        value, error = (part[self.index(rule)] for part in self.pairs(self.index(baseline)))
        return xr.Dataset({"value": self.grid.label(value), "mcse": self.grid.label(error)})

    def worst(self) -> list[Estimate]:
        """Each rule's largest risk on the grid."""
        return [largest(*curve) for curve in zip(self.value, self.mcse, strict=True)]

    def worst_at(self, index: int) -> str:
        risks = self.value[index]
        is_flat = np.ptp(risks) <= 1e-9 * abs(risks).max()
        return "every point" if is_flat else self.grid.describe(int(risks.argmax()))

    def leaders(self) -> list[Any]:
        """The rule whose worst risk is least, then any within two errors of it."""
        worst = self.worst()
        values, errors = np.array([(estimate.value, estimate.mcse) for estimate in worst]).T
        first = int(values.argmin())
        errors = (
            self.pairs(first)[1][:, 0] if len(self.grid) == 1 else np.hypot(errors, errors[first])
        )
        tied = values - values[first] <= 2 * errors + 1e-9 * abs(values[first])
        return [self.names[i] for i in np.argsort(values, kind="stable") if tied[i]]

    def label(self, array: Array) -> xr.DataArray:
        return self.grid.label(array.T, {"rule": list(self.names)}).transpose("rule", ...)

    def chart(
        self,
        title: str,
        *,
        dashed: Collection[Any] = (),
        first: Collection[Any] = (),
        prior: Array | None = None,
        level: Mark | None = None,
        quantity: str = "Risk",
    ) -> Chart:
        """Curves along the grid's longest dimension, at the worst of any others.

        Only a few curves get a colour, so many are ranked: those in `first`, then by worst risk.
        """
        frame, ranked = self.grid.frame, np.arange(len(self.names))
        if len(ranked) > FEW_RULES:
            late = np.array([name not in first for name in self.names], float)
            ranked = np.lexsort([self.value.max(axis=1), late])
        marks, mcse = [level] if level else [], self.mcse
        if len(self.grid) == 1:
            names = [str(self.names[index]) for index in ranked]
            value, band = self.value[ranked, 0], 2 * mcse[ranked, 0]
            series = [Series(quantity, value, value - band, value + band)]
            return Intervals(names, series, quantity, title, marks, in_units=True)
        along = int(np.argmax(frame.shape))
        x, x_label = _axis(frame, frame.dims[along])
        order = np.argsort(x, kind="stable")
        cells = np.moveaxis(np.arange(len(self.grid)).reshape(frame.shape), along, 0)
        cells = cells.reshape(len(x), -1)[order]
        curves = []
        for index in ranked:
            name, risks, errors = self.names[index], self.value[index], mcse[index]
            worst = cells[np.arange(len(x)), risks[cells].argmax(axis=1)]
            y, band = risks[worst], 2 * errors[worst]
            low, high = (y - band, y + band) if band.any() else (None, None)
            style: Any = "dashed" if name in dashed else "line"
            curves.append(Curve(str(name), x[order], y, low, high, style))
        if prior is not None:
            mass = prior[cells].sum(axis=1)
            mass = np.where(mass > 1e-4 * mass.max(), mass, 0.0)
            curves.insert(1, Curve(PRIOR, x[order], mass, style="mass"))
        others = [str(dim) for dim, n in frame.sizes.items() if dim != frame.dims[along] and n > 1]
        y_label = f"{quantity} at the worst {', '.join(others)}" if others else quantity
        return Curves(curves, x_label, y_label, title, y_marks=marks, in_units=True)


def largest(values: Array, errors: Array) -> Estimate:
    """The largest of noisy values is too high, more so with many near it. Its error says so."""
    top = values.argmax()
    rivals = np.sum(values >= values[top] - 3 * np.hypot(errors, errors[top]))
    bias = special.ndtri((rivals - 0.375) / (rivals + 0.25))
    return Estimate(float(values[top]), float(errors[top] * np.hypot(1, bias)), in_units=True)


def _axis(frame: xr.DataArray, dim: Any) -> tuple[Any, str]:
    along = [name for name, coord in frame.coords.items() if coord.dims == (dim,)]
    for name in sorted(along, key=lambda name: name != dim):
        if frame[name].dtype.kind in "fiu":
            return frame[name].values, str(name)
    return np.arange(frame.sizes[dim]), f"{dim} (grid point)"


def mixture_words(weights: Mapping[Any, float]) -> str:
    ranked = sorted((name for name in weights if weights[name]), key=lambda name: -weights[name])
    if len(ranked) == 1:
        return repr(ranked[0])
    parts = [f"{100 * weights[name]:.3g}% {name!r}" for name in ranked]
    return f"a mixture of {listed(parts, 4, str)}"


def prior_words(prior: Array, grid: Rows) -> str:
    """Its few points, or else that it is spread."""
    ranked = np.argsort(-prior.round(6), kind="stable")
    count = int(np.searchsorted(np.cumsum(prior[ranked]), 0.995)) + 1
    if count > 3:
        return f"spread over {count} grid points"
    return "; ".join(f"{100 * prior[i]:.0f}% at {grid.describe(i)}" for i in sorted(ranked[:count]))
