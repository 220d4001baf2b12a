"""A cheaper graph that is equal to the given one at ordinary points, and says where it is.

Most passes that a likelihood makes over its data serve edge cases: a failed parameter check, a
rate of exactly 0. The shortcut assumes that they do not arise, and moves each point's own scales
and offsets out of the sums.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Sum

from pmdecide.model.graph.elementwise import scalar_name, working_dtype
from pmdecide.model.graph.scaled import Algebra, Scaled
from pmdecide.model.graph.tracing import Example

LARGE = 64
_ARITHMETIC = {
    "Add": Algebra.add,
    "Sub": Algebra.subtract,
    "Neg": Algebra.negate,
    "Mul": Algebra.multiply,
    "TrueDiv": Algebra.divide,
    "Sqr": Algebra.square,
}
_LOGISTIC = ("Softplus", "Sigmoid")
_COSTLY = ("GammaLn", "Psi", "Log", "Log1p", "Exp")


def shortcut(outputs: Sequence[Any], examples: Mapping[Any, Example]) -> list[Any]:
    """The outputs, and then a flag that is true at each point where the assumptions hold."""
    graph = _Shortcut(examples)
    for node in toposort(outputs, blockers=[v for v, seen in examples.items() if seen.is_source]):
        graph.add(node)
    guards = sorted(graph.guards_of(outputs), key=graph.guards.index)
    return [*map(graph.tensor, outputs), reduce(pt.and_, guards, pt.constant(np.True_))]


def _name(variable: Any) -> str:
    op = variable.owner.op if variable.owner else None
    return scalar_name(op) if type(op) is Elemwise else ""


class _Shortcut:
    """What stands for each variable of the old graph, and which guards that rests on."""

    def __init__(self, examples: Mapping[Any, Example]) -> None:
        self._examples, self._algebra = examples, Algebra()
        self._tensors: dict[Any, Any] = {}
        self._scaled: dict[Any, Scaled] = {}
        self._assumed: dict[Any, bool] = {}
        self._needs: dict[Any, frozenset[Any]] = {}
        self._data: dict[Any, Any] = {}
        self.guards: list[Any] = []

    def guards_of(self, variables: Sequence[Any]) -> frozenset[Any]:
        return frozenset().union(*(self._needs.get(v, ()) for v in variables))

    def tensor(self, variable: Any) -> Any:
        if variable not in self._tensors:
            if variable in self._assumed:
                value: Any = np.asarray(self._assumed[variable], variable.type.dtype)
            elif (scaled := self._scaled.get(variable)) is None:
                return variable
            elif scaled.core is not None:
                return self._algebra.tensor(scaled)
            else:
                value = np.float64(x) if isinstance(x := scaled.offset, float) else x
            self._tensors[variable] = pt.alloc(value, *self._examples[variable].shape)
        return self._tensors[variable]

    def _as_scaled(self, variable: Any) -> Scaled:
        if variable in self._scaled:
            return self._scaled[variable]
        example, tensor = self._examples[variable], self.tensor(variable)
        if example.size == 1 and not example.varies:
            return Scaled(offset=float(example.value.item()))
        if working_dtype(variable).kind != "f":
            tensor = self._algebra.apply(pt.cast, tensor, "float64")
        if not example.varies:
            self._data[tensor] = example.value[..., 0]
        return Scaled(offset=tensor) if example.size == 1 else Scaled(tensor)

    def add(self, node: Any) -> None:
        output = node.outputs[0]
        needs = self.guards_of(node.inputs)
        self._needs.update(dict.fromkeys(node.outputs, needs))
        if len(node.outputs) == 1 and output in self._examples and self._simplified(node, output):
            return
        inputs = [self.tensor(variable) for variable in node.inputs]
        if any(new is not old for new, old in zip(inputs, node.inputs, strict=True)):
            copy = node.clone()
            copy.inputs = inputs
            self._tensors.update(zip(node.outputs, copy.outputs, strict=True))

    def _simplified(self, node: Any, output: Any) -> bool:
        example, name = self._examples[output], _name(output)
        is_float = working_dtype(output).kind == "f"
        if type(node.op) is Sum and is_float and not output.type.ndim:
            if (count := self._examples[node.inputs[0]].size) >= LARGE:
                self._tensors[output] = self._algebra.total(self._as_scaled(node.inputs[0]), count)
            return count >= LARGE
        if not name or example.size < LARGE:
            return False
        if not is_float:
            return self._assume(name, output, node.inputs)
        # A core must have the shape of its value, which broadcasting alone may not give it.
        if any(self._examples[v].size not in (1, example.size) for v in node.inputs):
            large = [v for v in node.inputs if self._examples[v].size > 1]
            if name == "Switch" or any(self._as_scaled(v).core is None for v in large):
                return False
        if scaled := self._rewritten(name, node):
            self._scaled[output] = scaled
        return bool(scaled)

    def _assume(self, name: str, output: Any, inputs: Sequence[Any]) -> bool:
        """Settle a condition that always holds, or that hardly ever does."""
        never = [v for v in inputs if self._assumed.get(v) is False]
        bound = self._examples[inputs[-1]]
        is_float = working_dtype(inputs[0]).kind == "f"
        if name in ("AND", "Mul") and never:
            self._assumed[output], self._needs[output] = False, self.guards_of(never[:1])
        elif name == "EQ" and is_float and self._examples[output].uniformly is False:
            self._assumed[output] = False
            met = self._algebra.apply(pt.eq, *map(self.tensor, inputs))
            self._guard(output, self._algebra.apply(pt.any, met), False)
        elif name in ("LE", "GE") and _name(inputs[0]) == "Sigmoid" and not bound.varies:
            if not np.all(bound.value >= 1 if name == "LE" else bound.value <= 0):
                return False
            self._assumed[output] = True
        return output in self._assumed

    def _guard(self, variable: Any, condition: Any, expected: bool) -> None:
        guard = self._algebra.apply(pt.neq if expected else pt.eq, condition, 0.0)
        self.guards.append(self._algebra.apply(pt.all, guard))
        self._needs[variable] |= {self.guards[-1]}

    def _rewritten(self, name: str, node: Any) -> Scaled | None:
        if name == "Switch":
            return self._switched(node.outputs[0], *node.inputs)
        if name not in _ARITHMETIC and name not in (*_LOGISTIC, *_COSTLY):
            return None
        values = [self._as_scaled(variable) for variable in node.inputs]
        if all(value.core is None for value in values):
            return Scaled(offset=self._algebra.apply(node.op, *(v.offset for v in values)))
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](self._algebra, *values)  # type: ignore[operator]
        if name in _LOGISTIC:
            return self._algebra.logistic(name, *values)
        if values[0].core in self._data:
            return self._on_distinct_data(node.op, values[0])
        return Scaled(self._algebra.apply(node.op, *map(self.tensor, node.inputs)))

    def _switched(self, output: Any, condition: Any, *branches: Any) -> Scaled | None:
        example = self._examples[condition]
        holds = self._assumed.get(condition)
        if holds is None and (example.size == 1 or not example.varies):
            holds = example.uniformly
        if holds is None:
            sides = map(self._as_scaled, branches)
            return None if example.varies else self._algebra.choose(condition, *sides)
        taken = branches[0 if holds else 1]
        self._needs[output] = self.guards_of([condition, taken])
        if example.varies and condition not in self._assumed:
            self._guard(output, self.tensor(condition), holds)
        return self._as_scaled(taken)

    def _on_distinct_data(self, op: Any, value: Scaled) -> Scaled | None:
        """Counts take few values, so the log gamma of a count plus a parameter does too."""
        data = self._data[value.core]
        distinct, which = np.unique(data, return_inverse=True)
        if 4 * len(distinct) > data.size:
            return None
        few = pt.constant(distinct.astype(float))
        results = op(self._algebra.tensor(Scaled(few, value.factor, value.scale, value.offset)))
        return Scaled(results.ravel()[which.reshape(data.shape)])
