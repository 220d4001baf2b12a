"""A study of one size, before it is run: its model, its true values and the data that they give."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmdecide.arguments import (
    as_coords,
    as_names,
    check_arguments,
)
from pmdecide.batches import batch_counts, fitting
from pmdecide.decisions.inputs.predict import Predict
from pmdecide.errors import InputError, LimitError, ModelError
from pmdecide.hypotheses.conditions import Condition
from pmdecide.hypotheses.family import ModelFamily, Settings, as_points
from pmdecide.hypotheses.hypothesis import Hypothesis, hypotheses_of
from pmdecide.hypotheses.regions.encompassing import Region
from pmdecide.inference.hmc import CHAINS_RETURNED
from pmdecide.model.derived.fixing import fix
from pmdecide.model.derived.observations import RESIZING, Planned
from pmdecide.model.resolve import given_or_context
from pmdecide.model.simulation.simulate import Simulator
from pmdecide.model.variables import Values, take, with_rows
from pmdecide.rules.factors import Factors
from pmdecide.rules.grid import count_of, read_grid
from pmdecide.streams import fixed_stream

TRIAL_DRAWS = 256
"""Of the true values: they show which hypothesis holds, and are where fits start."""
MAX_TRUTHS = 1000
"""Rows of the grid, each of which has its trial draws."""
MAX_ROWS, ROW_BYTES = 250_000, 4000
"""The values in one data set, and the memory that each takes while its model is audited."""
JITTER, JITTER_SHARE = 0.3, 1e-3
"""In unconstrained space, since values that `at` fixes have no spread to start from.

A large value gets that share of itself, as rounding would swallow steps within less.
"""
MAX_REJECTIONS = 10_000
"""For each draw of a region's prior."""
ROUNDINGS = 32
"""In units of the last place, what a few dozen sums may leave."""
SHIFTS = (1.0, 2.0)
"""The range of the moves that show whether an improper variable's true value matters."""


@dataclass(frozen=True)
class Plan:
    """What the user asked, whatever the size. `model` may be a function of the size."""

    null: Any
    alternative: Any
    experiment: Predict
    at: Mapping[str, Any]
    model: Any
    settings: Settings
    max_rows: int = MAX_ROWS

    def model_for(self, size: float) -> Any:
        if not callable(self.model):
            return given_or_context(self.model)
        check_arguments(self.model, "function that builds the model", "size")
        return given_or_context(self.model(size))

    def planned(self, size: float) -> Planned:
        asked = self.experiment
        names = as_names("var_names", asked.var_names)
        return Planned.of(self.model_for(size), names, *self._design(size))

    def rows(self, size: float) -> int:
        """A first idea of how many values a data set has, with no model built."""
        data, coords = self._design(size)
        columns = [data[name] for name in data] if hasattr(data, "keys") else []
        return max([1, *map(len, coords.values()), *(len(x) for x in columns if np.ndim(x))])

    def check_rows(self, size: float, rows: int) -> None:
        if rows > self.max_rows:
            raise LimitError(
                f"At a size of {size:,} a data set has {rows:,} values, which take about "
                f"{rows * ROW_BYTES / 1e9:,.1f} GB. That is past max_rows={self.max_rows:,}. "
                "Observe their count or their mean, with the size as pm.Data, or raise max_rows."
            )

    def _design(self, size: float) -> tuple[Any, Mapping[str, Any]]:
        given = self.experiment.data, self.experiment.coords or {}
        data, coords = (own(size) if callable(own) else own for own in given)
        return data, as_coords(coords)

    def supposed(self, model: Any) -> dict[str, Any]:
        """`at`, and an atom of H1 on free variables unless `at` names a variable that is tested."""
        atoms = [own for own in (self.null, self.alternative) if isinstance(own, Mapping)]
        tested = {_variable(key) for atom in atoms for key in atom}
        if not isinstance(self.alternative, Mapping) or tested.intersection(
            map(_variable, self.at)
        ):
            return dict(self.at)
        free = {rv.name for rv in model.free_RVs}
        return {**self.at, **{k: x for k, x in self.alternative.items() if _variable(k) in free}}


def _variable(key: Any) -> str:
    return str(key).partition("[")[0]


class PlannedStudy:
    """Variables that `at` leaves out are drawn from their prior, or held if that is `improper`.

    Attributes
    ----------
    grid
        The true values, a row for each combination.
    truths
        For each of those, the hypothesis that holds: "H0", "H1" or "neither".
    held
        The value of each improper variable that `at` leaves out.
    unstated
        Those of them that reach the data, and not only a Deterministic that `at` fixes.
    """

    def __init__(self, plan: Plan, size: float, improper: Collection[str]) -> None:
        self.size, self._plan, self._planned = size, plan, plan.planned(size)
        supposed = plan.supposed(model := self._planned.model)
        holders = self._planned.holders.values()
        plan.check_rows(size, sum(model[name].get_value().size for name in holders))
        by_label = {
            key: value
            for key, value in supposed.items()
            if isinstance(value, Mapping) or (key not in model.named_vars and "[" in str(key))
        }
        whole = {key: value for key, value in supposed.items() if key not in by_label}
        if data := [v.name for v in model.data_vars if v.name in supposed]:
            raise InputError(f"{data[0]!r} is pm.Data. Set it in the experiment's data=, not at=.")
        model = fix(model, by_label, plan.settings.potentials).model if by_label else model
        held = [rv.name for rv in model.free_RVs if rv.name in improper and rv.name not in whole]
        self._simulator = simulator = _simulator(model, [*whole, *held], plan.settings.backend)
        self.grid, self.width = read_grid(whole, simulator, MAX_TRUTHS), simulator.width
        self.at = plan.at
        self.held = {name: simulator.examples[name][None] for name in held}
        self.unstated = [name for name in held if name in simulator.upstream(simulator.observed)]
        simulator.check_transforms(self.grid.values | self.held)
        rng, count = fixed_stream(), min(TRIAL_DRAWS, fitting(self.width))
        trials = [self._parameters(i, count, rng, self.held) for i in range(len(self.grid))]
        self._planned.hold(take(self._observations(take(trials[0], [0]), 1, rng), 0))
        self._rounding = {name: _rounding([each[name] for each in trials]) for name in trials[0]}
        self.hypotheses = self._hypotheses(trials, rng)
        self.truths = [self._truth(trial) for trial in trials]
        self.factors = Factors(self.hypotheses, list(holders))

    @property
    def key(self) -> int | str:
        """The size, as the key of a stream of random numbers."""
        return self.size if isinstance(self.size, int) else repr(self.size)

    def moved(self, names: Collection[str]) -> dict[str, Any]:
        """`held`, with other values for these."""
        space = self._simulator.space
        values = space.constrain(space.start + fixed_stream().uniform(*SHIFTS, space.start.shape))
        return self.held | {name: values[name] for name in names}

    def simulate(
        self, point: int, count: int, rng: np.random.Generator, held: Values | None = None
    ) -> dict[str, Any]:
        """Data sets under one row of the grid, by the names of their holders."""
        held, region = held or self.held, self.hypotheses[1].region
        if self.truths[point] != "H1" or not isinstance(region, Region):
            return self._observations(self._parameters(point, count, rng, held), count, rng)
        kept, found = [], 0
        batch = min(max(4 * count, MAX_REJECTIONS), fitting(self._simulator.width))
        for size in batch_counts(MAX_REJECTIONS * count, batch):
            values = self._parameters(point, size, rng, held)
            kept.append(take(values, inside := self._holds(1, values)))
            if (found := found + inside.sum()) >= count:
                values = {name: np.concatenate([k[name] for k in kept])[:count] for name in values}
                return self._observations(values, count, rng)
        raise _undrawable(region.name)

    def check_possible(self, pilot: Values) -> None:
        """Data that a hypothesis rules out refute it, unless it rules out its own data too."""
        for i in self.factors.ruled_out(pilot):
            audited, holders = self.hypotheses[i].member.audited, self._planned.holders
            given = audited.constrain(audited.start)
            with suppress(ModelError):
                simulator = Simulator(audited.model, given, self._plan.settings.backend)
                drawn = simulator.draw(given, 1, fixed_stream(), holders)
                data = {holders[name]: np.asarray(x, float) for name, x in drawn.items()}
                if i not in self.factors.ruled_out(data):
                    continue
            raise ModelError(
                f"With {self.hypotheses[i].name} a distribution has an invalid parameter, so no "
                "data are possible. Test a value under which data could be observed."
            )

    def _parameters(
        self, point: int, count: int, rng: np.random.Generator, held: Values
    ) -> dict[str, Any]:
        given = {**self.grid.take([point]), **held}
        drawn = self._simulator.draw(given, count, rng, self._simulator.parameters)
        return with_rows(drawn, count)

    def _observations(self, values: Values, count: int, rng: np.random.Generator) -> dict[str, Any]:
        simulator, holders = self._simulator, self._planned.holders
        known = {n: simulator.examples[n][None] for n in simulator.observed if n not in holders}
        drawn = simulator.draw({**values, **known}, count, rng, holders)
        return {holders[name]: np.asarray(x, float) for name, x in drawn.items()}

    def _hypotheses(
        self, trials: list[dict[str, Any]], rng: np.random.Generator
    ) -> list[Hypothesis]:
        plan, settings = self._plan, self._plan.settings
        full = settings.audit(self._planned.model)
        values = {
            name: np.resize(np.stack([trial[name] for trial in trials], 1), (TRIAL_DRAWS, *x.shape))
            if name in trials[0]
            else x[None]
            for name, x in full.space.constrained_start.items()
        }
        points = as_points(full, values)
        spread = np.maximum(JITTER, JITTER_SHARE * abs(np.median(points, axis=0)))
        points = points + spread * rng.normal(size=(TRIAL_DRAWS, full.layout.size))
        chains = points.reshape(CHAINS_RETURNED, TRIAL_DRAWS // CHAINS_RETURNED, full.layout.size)
        return hypotheses_of(ModelFamily(full, chains, settings), plan.null, plan.alternative, rng)

    def _holds(self, i: int, values: Values) -> Any:
        """In which draws of the true values a hypothesis is true."""
        own, count = self.hypotheses[i], count_of(values)
        parts = [
            (abs(values[name] - value.data) <= self._rounding[name]) | np.ma.getmaskarray(value)
            for name, value in own.member.atom.items()
        ]
        if condition := own.region:
            self._simulator.require(condition.reads)
            read = {name: values[name] for name in condition.reads}
            answers = self._answers(condition, read)
            if isinstance(condition, Region):
                parts.append(answers != condition.is_complement)
            else:
                rng = fixed_stream()
                rounded = {n: rng.normal(x, self._rounding[n]) for n, x in read.items()}
                slack = abs(self._answers(condition, rounded) - answers).max(axis=0)
                parts.append(abs(answers - condition.value) <= slack)
        return np.all([np.ones(count, bool), *(x.reshape(count, -1).all(1) for x in parts)], axis=0)

    def _answers(self, condition: Condition, read: Values) -> Any:
        draws = self._simulator.labels.dataset(read, {"chain": 1, "draw": count_of(read)})
        return condition.answers(condition.function, draws)

    def _truth(self, trial: Values) -> str:
        """Where `at` leaves it open, only the draws in which H1 holds are used."""
        null, other = (self._holds(i, trial) for i in range(2))
        own, is_unconstrained = self.hypotheses[1], isinstance(self._plan.null, str)
        tested = [*own.member.atom, *(own.region.reads if own.region else ())]
        is_open = isinstance(own.region, Region) and self._simulator.sources(tested)
        if self.at and null.all() and not (is_unconstrained and (other.any() or is_open)):
            return "H0"
        if other.all() and self._is_beyond_prior(trial):
            return "neither"
        if other.all() or is_open:
            return "H1"
        if self._simulator.sources(tested):
            raise _undrawable(own.name)
        return "neither"

    def _is_beyond_prior(self, trial: Values) -> bool:
        """Whether a tested variable has a true value that H1's prior for it rules out."""
        space, tested = self.hypotheses[1].family.full.space, set[str]()
        for own in self.hypotheses:
            tested.update(own.member.atom, own.region.reads if own.region else ())
        tested = tested.intersection(space.constrained_start) - {*self.hypotheses[1].member.atom}
        if not (names := sorted(tested)):
            return False
        values = {n: trial.get(n, x[None]) for n, x in space.constrained_start.items()}
        points = space.unconstrain(values)
        terms = space.function([space.log_terms[name] for name in names])(points)
        parts, is_beyond = space.layout.split(points), np.zeros(len(points), bool)
        for name, term in zip(names, terms, strict=True):
            part, term = (np.reshape(x, (len(x), -1)) for x in (parts[name], term))
            # A transform takes a value on the boundary to infinity, and one beyond it to NaN.
            is_beyond |= np.isnan(part).any(axis=1)
            is_beyond |= np.isfinite(part).all(axis=1) & np.isneginf(term).any(axis=1)
        return bool(is_beyond.all())


def _rounding(values: list[Any]) -> Any:
    """Of each element of the true values: a grid from `np.arange` misses its zero by this much."""
    dtype = values[0].dtype
    precision = np.finfo(dtype).eps if dtype.kind == "f" else 0.0
    return ROUNDINGS * precision * abs(np.concatenate(values).astype(float)).max(axis=0)


def _simulator(model: Any, fixed: Collection[str], backend: str | None) -> Simulator:
    try:
        return Simulator(model, fixed, backend)
    except ModelError as error:
        if not isinstance(error.__cause__, ValueError | IndexError):
            raise
        cause = str(error.__cause__).partition("\n")[0].rstrip(".")
        raise ModelError(f"The model can't be run at this size: {cause}. {RESIZING}") from error


def _undrawable(name: str) -> InputError:
    return InputError(
        f"H1 is {name}, which holds in fewer than 1 of {MAX_REJECTIONS:,} draws of the prior, so "
        "its true values can't be drawn. Give them in at=."
    )
