"""One design's results as statistics: those that are simulated, and the one that really came."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.decisions.information.studies import (
    MOST_CATEGORIES,
    Likelihood,
    Studies,
    is_text,
    result_of,
)
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.draws import SAMPLE_DIMS
from pmdecide.errors import ConvergenceError, InputError
from pmdecide.stats.summary_statistics import Reduction, Summary, summarise
from pmdecide.target import Array
from pmdecide.wording import listed

ROWS_PER_INPUT = 15
"""With fewer draws than this for each input, a regression would fit too much of their noise."""

MOST_MISSED = 0.1
"""The share of a study's information that its summary may leave out, and the error then count."""

BEYOND_RANGE = 0.5
"""A result this share of the simulated range beyond it, about 7 normal sds out, is a mistake."""

ROUNDED = 0.2
"""Of that allowance: the least that the mean of a result's values has."""

WALL = 20
"""Simulations that would have passed an end if it were no limit. A Poisson gives half as many."""


def too_many(what: str, inputs: int, draws: int) -> ConvergenceError:
    return ConvergenceError(
        f"{what} has {inputs:,} values, too many to regress on with {draws:,} draws. "
        "Give a function that summarises them, or use more draws."
    )


@dataclass(frozen=True)
class Span:
    """What one array of a result was in the simulations, and the `limits` that it can't pass.

    Its mean can't pass `mean_limits`, which shows other units where the elements differ widely.
    """

    shape: tuple[int, ...]
    least: float
    most: float
    is_whole: bool
    limits: tuple[float, float]
    mean_limits: tuple[float, float]

    @classmethod
    def of(cls, values: Array, design: Any) -> "Span":
        """Zero, a share of 1 and the study's size may be limits if no simulation passed them."""
        least, most = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
        is_whole = bool((values % 1 == 0).all())
        reach = max(BEYOND_RANGE * (most - least), is_whole, 1e-8 * abs(most))
        lower, upper = least - reach, most + reach
        if 0 <= least < most and is_whole:
            lower, upper = max(lower, 0), min([upper, *(x for x in _numbers(design) if x >= most)])
        elif 0 <= least < most:
            lower = max(lower, 0) if _stops_at(-values, 0) else lower
            upper = min(upper, 1) if _stops_at(values, 1) else upper
        limits = least if _is_wall(-values) else lower, most if _is_wall(values) else upper
        means = values.reshape(len(values), -1).mean(axis=1) if values.size else np.zeros(1)
        # Shares have a constant mean, which a result that was rounded misses.
        reach = max(BEYOND_RANGE * np.ptp(means), is_whole, ROUNDED * reach)
        mean_limits = float(means.min() - reach), float(means.max() + reach)
        return cls(values.shape[1:], least, most, is_whole, limits, mean_limits)

    def checked(self, given: Any, what: str) -> Array:
        try:
            values = np.asarray(given, float)
        except (TypeError, ValueError):
            raise InputError(f"{what} must be numbers, not {given!r}.") from None
        if np.squeeze(values).shape != tuple(length for length in self.shape if length != 1):
            raise InputError(
                f"{what} has shape {values.shape}, but the experiment gives {self.shape} for each "
                "draw. Pass what it would return for one draw, at the size that was planned."
            )
        lower, upper = self.limits
        rounding = 1e-9 * (upper - lower)
        is_odd = ~((values >= lower - rounding) & (values <= upper + rounding))
        if self.is_whole and 0 <= self.least < self.most:  # Counts.
            is_odd |= ~np.isclose(values, values.round())
        remedy = (
            "Pass what it simulates: in the same units, and no total of several studies or "
            "batches. If that is so, the model does not describe the study: fit it again."
        )
        if is_odd.any():
            kind = "whole numbers" if self.is_whole else "numbers"
            raise InputError(
                f"{what} holds {values[is_odd].flat[0]:g}, but the experiment gave {kind} from "
                f"{self.least:.4g} to {self.most:.4g}. {remedy}"
            )
        if values.size and not self.mean_limits[0] <= values.mean() <= self.mean_limits[1]:
            raise InputError(
                f"{what} has a mean of {values.mean():.4g}, which is far beyond any that the "
                f"experiment gave. {remedy}"
            )
        return values.reshape(1, *self.shape)


def _numbers(design: Any) -> list[float]:
    if isinstance(design, Mapping | pd.Series):
        design = list(dict(design).values())
    return [float(x) for x in (design if np.iterable(design) else [design]) if isinstance(x, Real)]


def _stops_at(values: Array, limit: float) -> bool:
    """Whether they reach the limit, or would pass it if this tail were as long as the other."""
    mirrored = 2 * np.median(values) - values
    return bool(values.max() == limit or (values.max() < limit and (mirrored > limit).sum() > WALL))


def _is_wall(values: Array) -> bool:
    """Whether so many have the largest value that, at the rate they thin out, more were due."""
    is_top = values == values.max(initial=-np.inf)
    if is_top.all():
        return False
    below = values == values.max(where=~is_top, initial=-np.inf)
    return bool(is_top.sum() * min(is_top.sum() / below.sum(), 1) > WALL)


@dataclass(frozen=True, eq=False)
class Reading:
    """The reduction that was chosen on simulated studies, for use on others of the same design.

    Attributes
    ----------
    example, labels
        What the experiment returned for a few draws, and the labels of the draws' dimensions.
    categories
        The number that stands for each text.
    """

    reduction: Reduction
    likelihood: Likelihood | None
    spans: tuple[Span, ...]
    example: Any
    labels: Mapping[Any, pd.Index]
    categories: Mapping[str, int]

    @property
    def anchors(self) -> int:
        """How many times each value's likelihood is evaluated."""
        return 0 if self.likelihood is None else len(self.likelihood.statistics.anchors)

    def groups(self, parts: list[Array], only: Collection[str] | None = None) -> dict[str, Array]:
        """Statistics by their kind, with a row for each study."""
        sufficient = None if self.likelihood is None else self.likelihood(parts)
        return self.reduction(parts, sufficient, only)

    def each_study(self, table: pd.DataFrame | xr.DataArray) -> list[Any]:
        """The results of several studies, along the first axis that one result does not have."""
        if isinstance(table, pd.DataFrame):
            is_turned = self._has_axis(table.index) and not self._has_axis(table.columns)
            return [row for _, row in (table.T if is_turned else table).iterrows()]
        dims = sorted(table.dims, key=lambda dim: self._has_axis(table.get_index(dim)))
        return list(table.transpose(*dims))

    def _has_axis(self, axis: pd.Index) -> bool:
        if isinstance(self.example, Mapping) and set(axis) == set(self.example):
            return True
        known = {**self.labels, **getattr(self.example, "indexes", {})}
        return any(len(axis) in span.shape for span in self.spans) and any(
            axis.name == dim or (set(axis) == set(own) and not _only_counts(axis, known))
            for dim, own in known.items()
        )

    @property
    def pair(self) -> tuple[Any, ...]:
        """The names of a result's two values, if the experiment gives them."""
        names: Any = self.example if isinstance(self.example, Mapping) else ()
        if isinstance(self.example, xr.DataArray):
            indexes = self.example.indexes.items()
            names = [x for dim, own in indexes if dim not in SAMPLE_DIMS for x in own]
        return tuple(names) if len(names) == 2 else ()

    def parts(self, result: Any, what: str) -> list[Array]:
        """A real result, as if it were the only study that was simulated."""
        pieces = self._matched(result, self.example, what)
        return [span.checked(x, name) for span, (x, name) in zip(self.spans, pieces, strict=True)]

    def _matched(self, given: Any, example: Any, what: str) -> list[tuple[Any, str]]:
        if isinstance(example, Mapping):
            given = dict(given.items()) if isinstance(given, pd.Series | pd.DataFrame) else given
            if len(example) == 1 and not (isinstance(given, Mapping) and set(example) <= {*given}):
                given = dict.fromkeys(example, given)
            if not isinstance(given, Mapping) or not set(example) <= set(given):
                raise InputError(f"{what} must be a dict with {listed(example)}, as simulated.")
            pairs = [(given[key], own, f"{what} ({key})") for key, own in example.items()]
        elif isinstance(example, list | tuple):
            is_sequence = isinstance(given, list | tuple | np.ndarray) and np.iterable(given)
            if len(example) == 1 and not (is_sequence and len(given) == 1):
                given, is_sequence = [given], True
            if not is_sequence or len(given) != len(example):
                raise InputError(f"{what} must be a tuple of {len(example)} parts, as simulated.")
            pairs = [(x, own, what) for x, own in zip(given, example, strict=True)]
        else:
            given = self._ordered(given, example, what)
            return [(self._numbered(given, what) if is_text(example) else given, what)]
        return [piece for pair in pairs for piece in self._matched(*pair)]

    def _numbered(self, given: Any, what: str) -> Array:
        texts = np.ravel(given).tolist()
        if unknown := [text for text in texts if text not in self.categories]:
            raise InputError(
                f"{what} holds {unknown[0]!r}, but the experiment gave only "
                f"{listed(self.categories, MOST_CATEGORIES)}. Pass one of those."
            )
        return np.reshape([self.categories[text] for text in texts], np.shape(given))

    def _ordered(self, given: Any, example: Any, what: str) -> Any:
        """Labelled values in the order of the experiment's own."""
        if isinstance(example, xr.DataArray):
            known = {d: example.get_index(d) for d in example.dims if d not in SAMPLE_DIMS}
        else:  # NumPy's generators drop the labels, but keep the order of the draws'.
            known = dict(self.labels)
        if isinstance(given, Mapping):
            given = pd.Series(given.values(), pd.Index(list(given)))
        if isinstance(given, pd.Series | pd.DataFrame):
            given = _labelled(given, known)
        if not isinstance(given, xr.DataArray):
            return given
        given = given.squeeze([dim for dim in SAMPLE_DIMS if given.sizes.get(dim) == 1], drop=True)
        # Observations may bear any numbers or dates, but arms must bear those of the draws.
        named = [len(own) for dim, own in known.items() if dim in self.labels]
        for dim in [dim for dim in given.indexes if dim not in known]:
            own = set(given.get_index(dim))
            same = [d for d, labels in known.items() if set(labels) == own and d not in given.dims]
            if same:
                given = given.rename({dim: same[0]})
            elif len(own) > 1 and (given.get_index(dim).dtype.kind == "O" or len(own) in named):
                raise InputError(
                    f"{what} has the labels {listed(given.get_index(dim))}, which match no "
                    "dimension of the experiment's result. Use its labels, or pass a list."
                )
        given = Layout({d: known[d] for d in given.dims if d in known}).ordered(given, what)
        if isinstance(example, xr.DataArray) and set(given.dims) == set(known):
            return given.transpose(*known)
        if not isinstance(example, xr.DataArray) and given.shape != np.shape(example)[2:]:
            return given.T if given.shape[::-1] == np.shape(example)[2:] else given
        return given


def _only_counts(axis: pd.Index, known: Mapping[Any, pd.Index]) -> bool:
    """Whether it is pandas' default index, and not some known labels in another order."""
    is_default = isinstance(axis, pd.RangeIndex) and axis.equals(pd.RangeIndex(len(axis)))
    return is_default and all(axis.equals(own) or set(axis) != set(own) for own in known.values())


def _labelled(table: pd.Series | pd.DataFrame, known: Mapping[Any, pd.Index]) -> xr.DataArray:
    dims = [axis.name or f"axis {i}" for i, axis in enumerate(table.axes)]
    pairs = zip(dims, table.axes, strict=True)
    coords = {dim: list(axis) for dim, axis in pairs if not _only_counts(axis, known)}
    return xr.DataArray(table.to_numpy(), coords, dims)


def read_studies(
    studies: Studies, draws: xr.Dataset, regrets: Array, design: Any
) -> tuple[Reading, Summary]:
    """Choose the statistics. `regrets` belong to the first draws."""
    count = draws.sizes["chain"] * draws.sizes["draw"]
    summary = summarise(studies.parts, studies.sufficient, regrets, count // ROWS_PER_INPUT)
    if summary.missed > MOST_MISSED:
        raise too_many(result_of(design), sum(p.values[0].size for p in studies.parts), count)
    spans = tuple(Span.of(part.values, design) for part in studies.parts)
    labels = {dim: index for dim, index in draws.indexes.items() if dim not in SAMPLE_DIMS}
    reading = Reading(
        summary.reduction, studies.likelihood, spans, studies.example, labels, studies.categories
    )
    return reading, summary


def pulled_in(statistics: Array, least: Array, most: Array) -> Array:
    """A row beyond all that were simulated moves straight towards their middle, to their edge.

    Splines say nothing out there, and clipping each column alone could change which arm leads.
    """
    middle, half = (least + most) / 2, (most - least) / 2
    offsets = (statistics - middle) * (half > 0)
    excess = np.abs(offsets) / np.where(half > 0, half, 1.0)
    return middle + offsets / excess.max(axis=1, keepdims=True, initial=1.0)
