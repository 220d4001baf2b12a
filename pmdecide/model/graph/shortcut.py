"""A cheaper graph that is equal to the given one at ordinary points, and says where it is.

Most passes that a likelihood makes over its data serve edge cases: a failed parameter check, a
rate of exactly 0. The shortcut assumes that they do not arise, and moves each point's own scales
and offsets out of the sums. Compilers call this speculation with guards.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Sum

from pmdecide.model.graph.arrays import FusedTotal, total_of_log1p, total_of_product
from pmdecide.model.graph.elementwise import scalar_name, working_dtype
from pmdecide.model.graph.program import Example

# A shorter array is left as it is, since the guards of a shortcut cost calls of their own.
LARGE = 64
_LOGISTIC = ("Softplus", "Sigmoid")
_COSTLY = ("GammaLn", "Psi", "Log", "Log1p", "Exp")


@dataclass(frozen=True)
class Scaled:
    """`factor * scale * core + offset`, in which only `core` is large.

    A part that is None is left out. A value with no core is its offset, which may be a float.
    """

    core: Any = None
    factor: float = 1.0
    scale: Any = None
    offset: Any = None


class Algebra:
    """Builds the graphs of `Scaled` values. The same call gives the same tensor, to share work."""

    def __init__(self) -> None:
        self._built: dict[tuple[Any, ...], Any] = {}
        # For the core of a softplus or a sigmoid: which of them it is, and of what.
        self._logistic: dict[Any, tuple[str, Scaled]] = {}

    def apply(self, op: Any, *inputs: Any) -> Any:
        if (op, *inputs) not in self._built:
            self._built[op, *inputs] = op(*(np.float64(x) if _is_number(x) else x for x in inputs))
        return self._built[op, *inputs]

    def _joined(self, op: Any, *inputs: Any) -> Any:
        present = [x for x in inputs if x is not None]
        return reduce(lambda a, b: self.apply(op, a, b), present) if present else None

    def tensor(self, value: Scaled) -> Any:
        if value.core is None:
            return value.offset
        size = None if abs(value.factor) == 1 else abs(value.factor)
        core = self._joined(pt.mul, size, value.scale, value.core)
        if value.factor > 0:
            return self._joined(pt.add, core, value.offset)
        if value.offset is None:
            return self.apply(pt.neg, core)
        return self.apply(pt.sub, value.offset, core)

    def _as_product(self, value: Scaled) -> Scaled:
        if value.core is not None:
            return value if value.offset is None else Scaled(self.tensor(value))
        if _is_number(value.offset) and 0 < abs(value.offset) < np.inf:
            return Scaled(factor=value.offset)
        return Scaled(scale=value.offset)

    def _signed(self, value: Scaled) -> Scaled:
        """As plus or minus one tensor."""
        value = self._as_product(value)
        size = replace(value, factor=abs(value.factor))
        return Scaled(self.tensor(size), float(np.sign(value.factor)))

    def multiply(self, *values: Scaled) -> Scaled:
        parts = [self._as_product(value) for value in values]
        core = self._joined(pt.mul, *(part.core for part in parts))
        scale = self._joined(pt.mul, *(part.scale for part in parts))
        return Scaled(core, prod(part.factor for part in parts), scale)

    def divide(self, above: Scaled, below: Scaled) -> Scaled:
        def ratio(top: Any, bottom: Any) -> Any:
            return top if bottom is None else self.apply(pt.true_div, _or(top, 1.0), bottom)

        above, below = self._as_product(above), self._as_product(below)
        factor = above.factor / below.factor
        return Scaled(ratio(above.core, below.core), factor, ratio(above.scale, below.scale))

    def square(self, value: Scaled) -> Scaled:
        return self.multiply(value, value)

    def negate(self, value: Scaled) -> Scaled:
        if value.core is not None:
            return self.multiply(value, Scaled(offset=-1.0))
        small = value.offset
        return Scaled(offset=-small if _is_number(small) else self.apply(pt.neg, small))

    def subtract(self, first: Scaled, second: Scaled) -> Scaled:
        return self.add(first, self.negate(second))

    def add(self, *values: Scaled) -> Scaled:
        offsets = [v.offset for v in values if not (_is_number(v.offset) and v.offset == 0)]
        large = [replace(v, offset=None) for v in values if v.core is not None]
        if len({(abs(v.factor), v.scale) for v in large}) > 1:
            large = [self._signed(v) for v in large]
        first, *rest = sorted(large, key=lambda v: -v.factor)
        core = first.core
        for v in rest:
            core = self.apply(pt.add if v.factor == first.factor else pt.sub, core, v.core)
        return replace(first, core=core, offset=self._joined(pt.add, *offsets))

    def logistic(self, name: str, value: Scaled) -> Scaled:
        """A "Softplus" or a "Sigmoid". Those of x and of -x share their exponential."""
        value = self._signed(value)
        if name == "Softplus":
            small = self.apply(pt.exp, self.apply(pt.neg, self.apply(pt.abs, value.core)))
            large = self.apply(pt.maximum, self.tensor(value), 0.0)
            core = self.apply(pt.add, large, self.apply(pt.log1p, small))
        else:
            odds_against = self._exp(self.negate(value))
            core = self.apply(pt.true_div, 1.0, self.apply(pt.add, 1.0, odds_against))
        self._logistic[core] = name, value
        return Scaled(core)

    def _exp(self, signed: Scaled) -> Any:
        power = self.apply(pt.exp, signed.core)
        return power if signed.factor > 0 else self.apply(pt.true_div, 1.0, power)

    def choose(self, fixed: Any, first: Scaled, second: Scaled) -> Scaled | None:
        """A switch on data between two forms of one function, as in a Bernoulli likelihood."""
        if first.offset is not None or second.offset is not None or first.scale is not second.scale:
            return None
        core = first.core
        if core is not second.core:
            made = [self._logistic.get(side.core) for side in (first, second)]
            if not (made[0] and made[1]) or made[0][0] != made[1][0]:
                return None
            if not (inner := self.choose(fixed, made[0][1], made[1][1])):
                return None
            core = self.logistic(made[0][0], inner).core
        if first.factor == second.factor:
            return replace(first, core=core)
        factors = self.apply(pt.switch, fixed, first.factor, second.factor)
        return Scaled(self.apply(pt.mul, factors, core), scale=first.scale)

    def total(self, value: Scaled, count: int) -> Any:
        """The sum of all `count` elements, as a scalar."""
        offset = None if value.offset is None else self.apply(pt.mul, float(count), value.offset)
        core = None if value.core is None else self._total_of(value.core)
        small = self.tensor(replace(value, core=core, offset=offset))
        return small.sum() if small.type.ndim else small

    def _total_of(self, core: Any) -> Any:
        op, inputs = (core.owner.op, core.owner.inputs) if core.owner else (None, ())
        name, argument = self._logistic.get(core, ("", Scaled()))
        if name == "Softplus":
            return self.apply(FusedTotal(total_of_log1p), self._exp(argument))
        if op == pt.log1p:
            return self.apply(FusedTotal(total_of_log1p), *inputs)
        if self._built.get((pt.mul, *inputs)) is core:
            return self.apply(FusedTotal(total_of_product), *inputs)
        return self.apply(pt.sum, core)


def _is_number(value: Any) -> bool:
    return isinstance(value, float)


def _or(value: Any, default: float) -> Any:
    return default if value is None else value


_ARITHMETIC = {
    "Add": Algebra.add,
    "Sub": Algebra.subtract,
    "Neg": Algebra.negate,
    "Mul": Algebra.multiply,
    "TrueDiv": Algebra.divide,
    "Sqr": Algebra.square,
}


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
