"""Rules whose randomisation is known, so that a risk can be summed over it exactly."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import xarray as xr

from pmdecide.display.content import Check
from pmdecide.draws import Guarded
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Labels, Values, take
from pmdecide.results import RandomSeed, resolve_seed
from pmdecide.rules.designs import Designs
from pmdecide.rules.rows import Rows, describe, read_data
from pmdecide.streams import stream

AnyRule = Callable[..., Any]
Choices = list[tuple[Any, Any]]
"""Pairs of a probability and an action, each a constant or one for each data set."""


class Rule(ABC):
    """A function from observed data to actions, which can list what it chooses among.

    Attributes
    ----------
    checks
        The diagnostics of any approximation in the rule. A risk carries them forward.
    """

    checks: tuple[Check, ...] = ()

    @abstractmethod
    def choices(self, data: Any, rng: np.random.Generator | None = None) -> Choices:
        """Each action that the rule may take on the data, after its probability."""

    def checks_at(self, designs: Values) -> tuple[Check, ...]:
        """The checks of the rule as it acts at these rows of values of `pm.Data`."""
        return self.checks

    def __call__(self, data: Any, rng: RandomSeed = None) -> xr.DataArray:
        """The action for each data set. `rng` seeds the draw if the rule is randomised."""
        if not isinstance(rng, np.random.Generator):
            rng = stream(resolve_seed(rng), "rule")
        chances, actions = zip(*self.choices(data, rng), strict=True)
        chances = xr.broadcast(*map(xr.DataArray, chances))
        coin = chances[0].copy(data=rng.random(chances[0].shape))
        taken, passed = xr.DataArray(actions[0]), chances[0]
        for chance, action in zip(chances[1:], actions[1:], strict=True):
            taken = xr.where((coin >= passed) & (chance > 0), action, taken)
            passed = passed + chance
        return taken


class ModelRule(Rule):
    """A rule built from a model, which works on plain rows of its observed variables.

    Where the data come with other values of the model's `pm.Data`, it is built again for those.
    """

    designs: Designs

    def __init__(self, simulator: Simulator, action_coords: Mapping[Any, Any]) -> None:
        self._observed, self._labels = simulator.observed, simulator.labels
        self._action_coords = action_coords

    @abstractmethod
    def choose(self, data: Values) -> tuple[Any, Any]:
        """Probabilities shaped (choices, rows), and actions shaped (choices, rows, ...)."""

    def choices(self, data: Any, rng: np.random.Generator | None = None) -> Choices:
        rows = self._read(data)
        found = [(where, *rule.choose(own)) for where, rule, own in self._by_design(rows)]
        places, chances, actions = zip(*found, strict=True)
        choices = []
        for i in range(max(map(len, chances))):
            # A design with fewer choices repeats one, with no chance.
            chance = in_order(places, [c[i % len(c)] * (i < len(c)) for c in chances])
            action = in_order(places, [a[i % len(a)] for a in actions])
            choices.append((rows.label(chance), rows.label(action, self._action_coords)))
        return choices

    def checks_at(self, designs: Values) -> tuple[Check, ...]:
        """Those that fail at any design, or else those of the first."""
        if not (
            followed := {name: x for name, x in designs.items() if name in self.designs.values}
        ):
            return self.checks
        each = [
            [replace(c, name=f"{c.name} at {describe(design)}") for c in rule.checks]
            if rule
            else self.checks
            for _, design, rule in self.designs.each(followed)
        ]
        return tuple(check for checks in each for check in checks if not check.passed) or (
            *each[0],
        )

    def _read(self, data: Any) -> Rows:
        ours, theirs = self._labels, self.designs.labels
        labels = Labels({**theirs.dims, **ours.dims}, {**theirs.coords, **ours.coords})
        given = [name for name in self.designs.values if name in data]
        return read_data(data, [*self._observed, *given], labels)

    def _by_design(self, rows: Rows) -> Iterator[tuple[Any, Self, Values]]:
        """The rows of each design, with its rule and their observations."""
        data = {name: rows.values[name] for name in self._observed}
        if not (designs := {name: x for name, x in rows.values.items() if name not in data}):
            yield slice(None), self, data
            return
        for where, _, rule in self.designs.each(designs):
            yield where, rule or self, take(data, where)


def in_order(places: Sequence[Any], parts: Sequence[Any]) -> Any:
    """The parts of an array, put back in the rows that they came from."""
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts)[np.argsort(np.concatenate(places))]


def choices_of(rule: AnyRule, data: xr.Dataset, rng: np.random.Generator | None) -> Choices:
    """Call any rule. One that asks for a generator gets it."""
    if isinstance(rule, Rule):
        return rule.choices(data, rng)
    return [(1.0, lent(lambda own: _call(rule, own, rng), data))]


def lent(function: Callable[[xr.Dataset], Any], data: xr.Dataset) -> Any:
    """Call a user's function of the data, with the design guarded as the observations are."""
    design = [name for name in data.coords if name not in data.xindexes]
    return Guarded(lambda own: function(own.set_coords(design)))(data.reset_coords(design))


def _call(rule: AnyRule, data: xr.Dataset, rng: np.random.Generator | None) -> Any:
    try:
        parameters = inspect.signature(rule).parameters
    except (TypeError, ValueError):
        return rule(data)
    if "rng" in parameters:
        return rule(data, rng=rng)
    positional = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    wants_two = sum(p.default is p.empty for p in positional) == 2
    return rule(data, rng) if wants_two else rule(data)


def checks_of(rules: Mapping[Any, AnyRule], designs: Values) -> tuple[Check, ...]:
    return tuple(
        Check(f"{name}: {check.name}", check.passed, check.detail)
        for name, rule in rules.items()
        if isinstance(rule, Rule)
        for check in rule.checks_at(designs)
    )
