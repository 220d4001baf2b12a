"""A sensitivity curve: fits over a grid of `pm.Data`, and where along it the conclusion flips.

Each point is reweighted from one of the nearest fits. Where that misses the precision, the model is
refitted, and the new fit serves its own neighbours in turn. A flip is located by bisection.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.batches import map_jobs, serial_blas
from pmdecide.display.content import Check
from pmdecide.errors import InputError, LimitError, PmdecideError
from pmdecide.hypotheses.display import describe_setting
from pmdecide.hypotheses.factor import Hypothesis, fit_hypotheses
from pmdecide.hypotheses.family import (
    Fit,
    Member,
    Neighbour,
    Setting,
    Settings,
    SharedDensity,
    check_improper_cancel,
)
from pmdecide.hypotheses.regions import MAX_DISAGREEMENT, RegionFit, renormalised
from pmdecide.hypotheses.reweighting import Reweighted, Reweighter
from pmdecide.inference.budget import Budget
from pmdecide.model.audit.audited import Audited
from pmdecide.model.derived import fix
from pmdecide.model.elements import read_values
from pmdecide.model.variables import Labels, parents
from pmdecide.target import Advance, Array

# One new fit is expected to reach about this many neighbouring settings.
REACH = 5
# Weights with up to this error still show a sampler where to start, and check what it finds.
ROUGH = 0.1
# The first few flips are bisected, to about 1% of the gap between two settings.
MAX_BISECTED, HALVINGS = 4, 7
FLIP_COLUMNS = ["name", "at", "lower", "upper", "before", "after", "given"]

Job = tuple[Setting, dict[int, Neighbour], np.random.Generator]
"""The hypotheses to refit at a setting, by position, and where each starts."""


@dataclass(frozen=True)
class Grid:
    """Every combination of the values. `current` is what the model holds now.

    An axis is labelled by its values if each is one number, and otherwise by their positions.
    """

    current: Setting
    values: dict[str, list[Array]]
    integers: frozenset[str]

    @classmethod
    def read(cls, full: Audited, given: Any, max_points: int) -> "Grid":
        if not isinstance(given, Mapping) or not given:
            raise InputError(
                f"values is {given!r}. Pass a dict from the name of a pm.Data to the values to "
                "try, such as {'width': np.geomspace(0.1, 100, 20)}."
            )
        current = {name: _held_by(full, name) for name in given}
        for name, own in given.items():
            is_list = hasattr(own, "__len__") and getattr(own, "ndim", 1) > 0
            if isinstance(own, str | Mapping) or not is_list or not len(own):
                raise InputError(f"The values for {name!r} are {own!r}. Pass a list or an array.")
        if (count := prod(map(len, given.values()))) > max_points:
            raise LimitError(
                f"The values make {count:,} combinations, and max_points is {max_points:,}. Try "
                "fewer values, or raise max_points."
            )
        labels = Labels.of(full.model, current)
        values = {name: [_read(name, x, labels) for x in given[name]] for name in given}
        integers = (name for name in given if not full.model[name].type.dtype.startswith("float"))
        return cls(current, values, frozenset(integers))

    @property
    def settings(self) -> list[Setting]:
        return [
            dict(zip(self.values, each, strict=True)) for each in product(*self.values.values())
        ]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.values.values()))

    def is_numeric(self, name: str) -> bool:
        return all(np.ptp(value) == 0 for value in self.values[name])

    def is_whole(self, name: str) -> bool:
        """Whether the model holds it as integers, and no value needs more."""
        return name in self.integers and not any((x % 1).any() for x in self.values[name])

    def axis(self, name: str) -> Any:
        values = self.values[name]
        return (
            np.array([x.flat[0] for x in values])
            if self.is_numeric(name)
            else np.arange(len(values))
        )

    def is_logarithmic(self, name: str) -> bool:
        axis = self.axis(name)
        return bool(self.is_numeric(name) and axis.min() > 0 and axis.max() >= 10 * axis.min())

    def distance(self, one: Setting, other: Setting) -> float:
        """In units of each axis's range."""
        total = 0.0
        for name, values in self.values.items():
            everything = np.array([one[name], other[name], *values])
            everything = np.log(everything) if everything.min() > 0 else everything
            total += np.abs(everything[0] - everything[1]).max() / (np.ptp(everything[2:]) or 1.0)
        return total

    def stacked(self, rows: list[xr.Dataset]) -> xr.Dataset:
        """One Dataset for each setting, as one Dataset over the grid."""
        for name in reversed(self.values):
            index = pd.Index(self.axis(name), name=name)
            groups = [rows[start : start + len(index)] for start in range(0, len(rows), len(index))]
            rows = [xr.concat(group, index, join="exact") for group in groups]
        return rows[0]


def _held_by(full: Audited, name: Any) -> Array:
    model, data = full.model, full.space.data
    names = [variable.name for variable in model.data_vars]
    if name not in names:
        raise InputError(
            f"The model has no pm.Data {name!r}; it has {names}. Write the prior's parameter as "
            f"pm.Data({name!r}, value) and sample again."
        )
    observations = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    if any(model[name] is x or parents(x, [model[name]]) for x in observations):
        raise InputError(
            f"{name!r} holds the observed data. Vary a parameter of the prior instead."
        )
    if name not in data:
        raise InputError(
            f"No prior or likelihood of the model reads {name!r}, so the posterior can't depend on "
            "it. Name a pm.Data that a prior uses."
        )
    return np.array(data[name], dtype=float)


def _read(name: str, value: Any, labels: Labels) -> Array:
    array = read_values({name: value}, labels)[name]
    if np.ma.is_masked(array) or not np.isfinite(array.data).all():
        raise InputError(
            f"A value for {name!r} is {value!r}. Give a finite number for each element."
        )
    return np.array(array.data)


class Study:
    """The fits so far of one or two hypotheses, from which other settings are reached.

    `tolerance` is the error that reweighting may add to a log evidence.
    """

    def __init__(
        self, hypotheses: Sequence[Hypothesis], fits: Sequence[Fit], grid: Grid, tolerance: float
    ) -> None:
        self._grid, self._tolerance = grid, tolerance
        self._settings = hypotheses[0].family.settings
        self._reweighters = _reweighters(hypotheses, grid)
        self._hypotheses = [
            replace(own, family=replace(own.family, shared=SharedDensity(reweighter.audited)))
            if reweighter
            else own
            for own, reweighter in zip(hypotheses, self._reweighters, strict=True)
        ]
        self._anchors: list[list[tuple[Setting, Fit]]] = [[] for _ in fits]
        # For each hypothesis and anchor, the settings at which a search found no further mode.
        self._searched: dict[tuple[int, int], list[Setting]] = {}
        for i, fit in enumerate(fits):
            self._add_anchor(i, grid.current, fit)
        self.refits = 0

    def fits(
        self,
        settings: Sequence[Setting],
        rng: np.random.Generator,
        advance: Advance,
        executor: Executor | None,
    ) -> Iterator[tuple[int, list[Fit], str]]:
        """Each setting's position, fits and method. Refits go in waves that no executor changes."""
        # For each setting that waits and each hypothesis, what has been tried from each anchor.
        waiting: dict[int, list[dict[int, Reweighted]]] = {
            position: [{} for _ in self._hypotheses] for position in range(len(settings))
        }
        while waiting:
            best = {}
            # The furthest go first, since a search there serves all on the way.
            for position in sorted(waiting, key=lambda at: -self._remoteness(settings[at])):
                tried = waiting[position]
                advance("reweighting", 1 - len(waiting) / len(settings))
                moved = [self._best(i, settings[position], own, rng) for i, own in enumerate(tried)]
                if all(each.error <= self._tolerance for each in moved):
                    del waiting[position]
                    yield position, self._renormalised(moved, rng), "reweighted"
                else:
                    best[position] = moved
            chosen = _spaced(list(waiting), REACH if all(self._reweighters) else 1)
            seeds = zip(chosen, rng.spawn(len(chosen)), strict=True)
            jobs = [self._job(settings[position], best[position], seed) for position, seed in seeds]
            refitted = map_jobs(partial(_refit, self._hypotheses), jobs, executor)
            for position, new in zip(chosen, refitted, strict=True):
                del waiting[position]
                advance("refitting", 1 - len(waiting) / len(settings))
                self.refits += 1
                moved = best[position]
                kept = {i: fit for i, fit in new.items() if _improves_on(moved[i], fit)}
                for i, fit in kept.items():
                    self._add_anchor(i, settings[position], fit)
                fits = [kept.get(i, each.fit) for i, each in enumerate(moved)]
                yield position, fits, "refitted" if kept else "reweighted"

    def _add_anchor(self, i: int, setting: Setting, fit: Fit) -> None:
        if isinstance(fit, RegionFit) and (reweighter := self._reweighters[i]):
            # It is then asked about points that have the data beside them.
            fit = replace(fit, region=fit.region.on(reweighter.audited))
        self._anchors[i].append((setting, fit))

    def _nearest(self, i: int, setting: Setting) -> list[int]:
        distances = [self._grid.distance(setting, old) for old, _ in self._anchors[i]]
        return np.argsort(distances, kind="stable")[:2].tolist()

    def _remoteness(self, setting: Setting) -> float:
        anchors = (old for own in self._anchors for old, _ in own)
        return min(self._grid.distance(setting, old) for old in anchors)

    def _missed_share(
        self, i: int, anchor: int, setting: Setting, rng: np.random.Generator
    ) -> float:
        """A mode that has no mass at two settings is taken to have none between them."""
        (old, fit), reweighter = self._anchors[i][anchor], self._reweighters[i]
        searched = self._searched.setdefault((i, anchor), [old])
        if not reweighter or any(_is_between(setting, old, far) for far in searched):
            return 0.0
        budget = Budget(self._tolerance, self._settings.max_evaluations)
        if not (share := reweighter.missed_share(fit, setting, budget, rng)):
            searched.append(setting)
        return share

    def _best(
        self, i: int, setting: Setting, tried: dict[int, Reweighted], rng: np.random.Generator
    ) -> Reweighted:
        """From the nearest fit that reaches the setting, or else the one that comes closest."""
        reweighter, found = self._reweighters[i], []
        for anchor in self._nearest(i, setting):
            old, fit = self._anchors[i][anchor]
            if reweighter is None:
                return Reweighted(fit, np.inf)
            if anchor not in tried:
                moved, error = reweighter.reweighted(fit, old, setting, rng)
                missed = (error <= self._tolerance) and self._missed_share(i, anchor, setting, rng)
                moved = replace(moved, mcse=float(np.hypot(moved.mcse, missed)))
                tried[anchor] = Reweighted(moved, float(np.hypot(error, missed)))
            found.append(tried[anchor])
            if found[-1].error <= self._tolerance:
                break
        return min(found, key=lambda moved: moved.error)

    def _renormalised(self, moved: list[Reweighted], rng: np.random.Generator) -> list[Fit]:
        fits = [each.fit for each in moved]
        if cut := {i: fit for i, fit in enumerate(fits) if isinstance(fit, RegionFit)}:
            scaled = renormalised(list(cut.values()), self._settings, rng)
            for i, fit in zip(cut, scaled, strict=True):
                fits[i] = fit
        return fits

    def _job(self, setting: Setting, moved: list[Reweighted], rng: np.random.Generator) -> Job:
        """A fit that was reached is kept, but a region needs a new fit of the whole model."""
        near = {
            i: self._neighbour(i, setting, moved, rng)
            for i, own in enumerate(self._hypotheses)
            if own.region or not moved[i].error <= self._tolerance
        }
        return setting, near, rng

    def _neighbour(
        self, i: int, setting: Setting, moved: list[Reweighted], rng: np.random.Generator
    ) -> Neighbour:
        """The nearest draws, with any peak that the new prior raises."""
        first = [anchors[0][1] for anchors in self._anchors]
        shares = {j: fit.log_posterior for j, fit in enumerate(first) if isinstance(fit, RegionFit)}
        if i in shares:
            # The whole of the written model is fitted, and the larger region is more like it.
            i = max(shares, key=shares.__getitem__)
        nearest = self._anchors[i][self._nearest(i, setting)[0]][1]
        if not moved[i].error < ROUGH or nearest.largest_mode is not None:
            return nearest.neighbour(rng)
        fit = moved[i].fit.resampled(rng)
        return Neighbour.of(fit.audited, fit.points, rng, nearest.proposal)


def _is_between(setting: Setting, one: Setting, other: Setting) -> bool:
    return all(((x - one[name]) * (other[name] - x) >= 0).all() for name, x in setting.items())


def _reweighters(hypotheses: Sequence[Hypothesis], grid: Grid) -> list[Reweighter | None]:
    regions = [own.region for own in hypotheses if own.region]
    # Weights sum over all values of discrete variables, and a region of them holds only some.
    if any(region.is_random for region in regions):
        return [None] * len(hypotheses)
    settings = hypotheses[0].family.settings
    if len(regions) == 2:
        return [_reweighter(hypotheses[0].member, grid, settings)] * 2
    return [_reweighter(own.member, grid, settings) for own in hypotheses]


def _reweighter(member: Member, grid: Grid, settings: Settings) -> Reweighter | None:
    """None for data that hold only whole numbers, or a model that can't be reweighted."""
    audited, names = member.audited, list(grid.values)
    if any(map(grid.is_whole, names)) or audited.bambi:
        return None
    fractions = {n: x for n in grid.integers for x in grid.values[n] if (x % 1).any()}
    model = fix(audited.model, fractions).model if fractions else audited.model
    pinned = settings.audit(model, potentials=audited.potentials, data_names=names)
    check_improper_cancel([audited, pinned])
    reweighter = Reweighter(pinned, names)
    return reweighter if reweighter.is_possible else None


@serial_blas()
def _refit(hypotheses: Sequence[Hypothesis], job: Job) -> dict[int, Fit]:
    setting, near, rng = job
    chosen = [hypotheses[i] for i in near]
    try:
        fits = fit_hypotheses(chosen, rng, setting=setting, near=list(near.values()))
    except PmdecideError as error:
        raise type(error)(f"At {describe_setting(setting)}: {error}") from None
    return dict(zip(near, fits, strict=True))


def _improves_on(moved: Reweighted, refit: Fit) -> bool:
    """Whether a refit is better than the reweighting that fell short of the precision.

    Either can miss a mode, and is then too low. So where they disagree, the higher one is right.
    """
    gain = refit.log_evidence - moved.fit.log_evidence
    if moved.error >= ROUGH or isinstance(refit, RegionFit) or np.isnan(gain):
        return True
    if abs(gain) > MAX_DISAGREEMENT * np.hypot(refit.mcse, moved.fit.mcse):
        return gain > 0
    return refit.mcse <= moved.fit.mcse


def _spaced(positions: list[int], reach: int) -> list[int]:
    """The middle of every stretch of up to `reach` neighbouring positions."""
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1) if positions else []
    parts = [part for run in runs for part in np.array_split(run, -(-len(run) // reach))]
    return [int(part[len(part) // 2]) for part in parts]


@dataclass(frozen=True)
class Point:
    """The numbers at one setting. `verdict` is None where the action varies continuously."""

    numbers: xr.Dataset
    verdict: str | None
    is_tied: bool
    failed: tuple[Check, ...] = ()


def find_flips(
    grid: Grid, points: list[Point], evaluate: Callable[[Setting], Point]
) -> pd.DataFrame:
    """Along the first axis, for each combination of the others. The first few are bisected.

    Points that are too close to call can't show a flip, but they can lie inside one.
    """
    name, settings = next(iter(grid.values)), grid.settings
    axis, rows = grid.axis(name), list[list[object]]()
    for line in np.arange(len(points)).reshape(len(axis), -1).T:
        clear = [i for i in np.argsort(axis) if not points[line[i]].is_tied]
        for low, high in pairwise(clear):
            before, after = points[line[low]].verdict, points[line[high]].verdict
            if before == after:
                continue
            setting, lower, upper = settings[line[low]], float(axis[low]), float(axis[high])
            at = _middle(lower, upper)
            for _ in range(HALVINGS if grid.is_numeric(name) and len(rows) < MAX_BISECTED else 0):
                if grid.is_whole(name):
                    at = float(np.round(at))
                if not lower < at < upper:
                    break
                point = evaluate(setting | {name: np.full(setting[name].shape, at)})
                if point.is_tied:
                    break
                lower, upper = (at, upper) if point.verdict == before else (lower, at)
                at = _middle(lower, upper)
            others = describe_setting({n: x for n, x in setting.items() if n != name})
            rows.append([name, at, lower, upper, before, after, others])
    return pd.DataFrame(rows, columns=FLIP_COLUMNS)


def _middle(lower: float, upper: float) -> float:
    return float(np.sqrt(lower * upper)) if lower > 0 else (lower + upper) / 2
