"""A rule that is built from a model is built again for each value of its `pm.Data`."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np

from pmdecide.errors import InputError, LimitError, PmdecideError
from pmdecide.model.resolve import given_or_context, is_bambi
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Labels, Values, take
from pmdecide.rules.rows import describe
from pmdecide.rules.sample_space import layout_of

MAX_DESIGNS = 1000
"""Each takes up to a few seconds, and its rule stays in memory."""


class Designs:
    """The rules for other designs, from a copy of the model as it was when the first was built.

    Parameters
    ----------
    fixed
        The rows of the rule's own grid. A `pm.Data` that differs among them is unknown to the rule.
    build
        Makes the rule from a model that holds a design, and from that design.

    Attributes
    ----------
    values, labels
        Those of each `pm.Data` that the rule follows, as it was built.
    """

    def __init__(
        self, model: Any, simulator: Simulator, fixed: Values, build: Callable[[Any, Values], Any]
    ) -> None:
        stored = (v for v in simulator.model.data_vars if hasattr(v, "get_value"))
        rows = {v.name: fixed[v.name] if v.name in fixed else v.get_value()[None] for v in stored}
        self.values = {name: x[0] for name, x in rows.items() if (x == x[0]).all()}
        self.labels = Labels.of(simulator.model, self.values)
        self._build, self._copy = build, None
        self._rules: dict[Any, Any] = {}
        if self.values and not is_bambi(given_or_context(model)):
            with suppress(pickle.PicklingError, TypeError, ValueError):
                self._copy = cloudpickle.dumps(simulator.model)

    def each(self, designs: Values) -> Iterator[tuple[Any, dict[str, Any], Any]]:
        """The rows that share a design, what it changes, and its rule: None if nothing changes."""
        _, firsts, group = np.unique(layout_of(designs).join(designs), True, True, axis=0)
        if len(firsts) > MAX_DESIGNS:
            raise LimitError(
                f"The rule would be built for {len(firsts):,} values of {list(designs)}, and the "
                f"limit is {MAX_DESIGNS:,}. Use a coarser grid, or split it among several calls."
            )
        for place, first in enumerate(firsts):
            design = take(designs, first).items()
            changed = {name: x for name, x in design if not np.array_equal(x, self.values[name])}
            yield np.flatnonzero(group == place), changed, self._rule(changed) if changed else None

    def _rule(self, design: Values) -> Any:
        key = tuple((name, np.asarray(value, float).tobytes()) for name, value in design.items())
        if key in self._rules:
            return self._rules[key]
        if self._copy is None:
            raise InputError(
                f"The rule was built for other values of {list(design)}, and its model can't be "
                "copied to build it again. Build a rule for each value."
            )
        model = pickle.loads(self._copy)
        for name, value in design.items():
            held = np.asarray(value).astype(model[name].dtype)
            if held.dtype.kind != "f" and (held != value).any():
                raise InputError(f"{name!r} is an integer, and is given values that are not.")
            model[name].set_value(held)
        try:
            return self._rules.setdefault(key, self._build(model, design))
        except PmdecideError as error:
            raise type(error)(f"At {describe(design)}: {error}") from error


def updated(at: Mapping[str, Any], design: Values) -> dict[str, Any]:
    """A rule's own grid, with the design in the place of any value that it gave a `pm.Data`."""
    return {name: design.get(name, value) for name, value in at.items()}
