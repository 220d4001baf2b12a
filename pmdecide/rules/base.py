"""Rules whose randomisation is known, so that a risk can be summed over it exactly."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.display.content import Check
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Values
from pmdecide.results import RandomSeed, resolve_seed
from pmdecide.rules.rows import Rows, read_data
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
    """A rule built from a model, which works on plain rows of its observed variables."""

    def __init__(self, simulator: Simulator, action_coords: Mapping[Any, Any]) -> None:
        self._observed, self._labels = simulator.observed, simulator.labels
        self._action_coords = action_coords

    @abstractmethod
    def choose(self, data: Values) -> tuple[Any, Any]:
        """Probabilities shaped (choices, rows), and actions shaped (choices, rows, ...)."""

    def choices(self, data: Any, rng: np.random.Generator | None = None) -> Choices:
        rows = self._read(data)
        return [
            (rows.label(chance), rows.label(action, self._action_coords))
            for chance, action in zip(*self.choose(rows.values), strict=True)
        ]

    def _read(self, data: Any) -> Rows:
        return read_data(data, self._observed, self._labels)


def choices_of(rule: AnyRule, data: xr.Dataset, rng: np.random.Generator | None) -> Choices:
    """Call any rule. One that asks for a generator gets it."""
    if isinstance(rule, Rule):
        return rule.choices(data, rng)
    # A copy, so that a rule that assigns to the data can't change what the next rule sees.
    data = data.copy()
    try:
        parameters = inspect.signature(rule).parameters
    except (TypeError, ValueError):
        return [(1.0, rule(data))]
    if "rng" in parameters:
        return [(1.0, rule(data, rng=rng))]
    positional = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    wants_two = sum(p.default is p.empty for p in positional) == 2
    return [(1.0, rule(data, rng) if wants_two else rule(data))]


def checks_of(rules: Mapping[Any, AnyRule]) -> tuple[Check, ...]:
    return tuple(
        Check(f"{name}: {check.name}", check.passed, check.detail)
        for name, rule in rules.items()
        if isinstance(rule, Rule)
        for check in rule.checks
    )
