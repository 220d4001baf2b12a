"""Arithmetic on large arrays that puts off whatever can be done on one number for each point."""

from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pmdecide.model.graph.sums import FusedTotal, total_of_log1p, total_of_product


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
