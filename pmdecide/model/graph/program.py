"""A graph traced into a list of batched NumPy calls, with constants folded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise

from pmdecide.model.graph.arrays import with_batch
from pmdecide.model.graph.elementwise import scalar_name, working_dtype
from pmdecide.model.graph.kernels import Kernel, PointByPoint, Site, builder_of
from pmdecide.model.graph.loops import scan
from pmdecide.model.graph.reference import Tolerance, is_array, stored_value
from pmdecide.model.graph.rewriting import body_of
from pmdecide.model.graph.work import work_of_call, work_of_kernel


class Step(NamedTuple):
    """A call, with the slots that it reads, writes and is the last to read.

    `width` and `work` are its largest result and its cost, for one point.
    """

    kernel: Kernel
    reads: list[int]
    writes: list[int]
    last_uses: list[int]
    width: int
    work: int


@dataclass(frozen=True)
class Program:
    """`memory` has a slot for each value, which is filled already if the value does not vary.

    It `measures_shapes` if some step runs only to confirm a shape that could depend on a value.
    """

    steps: list[Step]
    inputs: list[int]
    outputs: list[int]
    memory: list[Any]
    widest_input: int
    measures_shapes: bool

    @property
    def widest(self) -> int:
        """The number of elements, for one point, in the largest array that varies."""
        return max([self.widest_input, *(step.width for step in self.steps)])

    @property
    def work(self) -> int:
        return sum(step.work for step in self.steps)

    def __call__(self, *values: Any) -> list[Any]:
        memory = list(self.memory)
        for index, value in zip(self.inputs, values, strict=True):
            memory[index] = value
        for kernel, reads, writes, last_uses, _, _ in self.steps:
            result = kernel(*[memory[index] for index in reads])
            if len(writes) == 1:
                memory[writes[0]] = result
            else:
                for index, value in zip(writes, result, strict=True):
                    memory[index] = value
            for index in last_uses:
                memory[index] = None
        return [memory[index] for index in self.outputs]

    def given(self, shared: Sequence[Any]) -> "Program":
        """With the steps done that read only these inputs. The others are None."""
        pending = {index for index, x in zip(self.inputs, shared, strict=True) if x is None}
        early, late = [], []
        for step in self.steps:
            if pending.isdisjoint(step.reads):
                early.append(step)
            else:
                late.append(step)
                pending.update(step.writes)
        kept = {*self.outputs, *(index for step in late for index in step.reads)} - pending
        early = [step._replace(last_uses=[*{*step.last_uses} - kept]) for step in early]
        slots = list(range(len(self.memory)))
        return replace(self, steps=late, memory=replace(self, steps=early, outputs=slots)(*shared))


@dataclass(frozen=True)
class Example:
    """What the run on the examples showed of an array.

    Attributes
    ----------
    value
        The array itself, if it does not vary.
    uniformly
        For a condition, whether it was true everywhere or nowhere. Otherwise None.
    is_source
        Whether it is an input or does not vary.
    """

    shape: tuple[int, ...]
    value: Any
    uniformly: bool | None
    is_source: bool

    @classmethod
    def of(cls, value: Any, varies: bool, is_input: bool) -> "Example":
        uniform = value.dtype.kind != "f" and (value.all() or not value.any())
        truth = bool(value.all()) if uniform else None
        return cls(value.shape[:-1], None if varies else value, truth, is_input or not varies)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def varies(self) -> bool:
        return self.value is None


def trace(
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    examples: Sequence[Any],
    batched: Sequence[bool],
    tolerance: Tolerance,
    seen: dict[Any, Example] | None = None,
) -> Program:
    """One run on the examples fixes every shape, and computes all that does not vary.

    `seen` is filled with what the run showed of each array.
    """
    known = dict(zip(inputs, examples, strict=True))
    varying = {variable for variable, varies in zip(inputs, batched, strict=True) if varies}
    nodes = list(toposort(outputs, blockers=inputs))
    last_reader = {v: node for node in nodes for v in node.inputs}
    calls, unsure, measured = [], set[Any](), set[Any]()
    for node in nodes:
        values = [known[v] if v in known else _stored_value(v) for v in node.inputs]
        known.update(zip(node.inputs, values, strict=True))
        unused = _unused_inputs(node)
        flags = [v in varying and i not in unused for i, v in enumerate(node.inputs)]
        kernel = _kernel(Site(node, values, flags, tolerance))
        results = kernel(*values)
        results = results if len(node.outputs) > 1 else [results]
        known.update(zip(node.outputs, results, strict=True))
        measured.update(v for i, v in enumerate(node.inputs) if i in unused and v in unsure)
        if any(flags):
            varying.update(node.outputs)
            if _may_change_shape(node, flags) or unsure.intersection(node.inputs):
                unsure.update(v for v in node.outputs if None in getattr(v.type, "shape", ()))
            work_of = work_of_call if isinstance(kernel, PointByPoint) else work_of_kernel
            work = work_of(node.op, [*values, *results])
            calls.append((kernel, list(zip(node.inputs, flags, strict=True)), node.outputs, work))
        if seen is not None:
            for v in filter(is_array, (*node.inputs, *node.outputs)):
                seen[v] = seen.get(v) or Example.of(known[v], v in varying, v in inputs)
        for v in node.inputs:
            if last_reader[v] is node and v in varying:
                known[v] = _placeholder(known[v])
    known.update({v: _stored_value(v) for v in outputs if v not in known})
    return _linked(inputs, outputs, calls, known, varying, measured)


def _linked(
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    calls: list[Any],
    known: dict[Any, Any],
    varying: set[Any],
    measured: set[Any],
) -> Program:
    """Number the values, drop calls that nothing needs, and free each value after its use."""
    slots: dict[tuple[Any, bool], int] = {}

    def slot(variable: Any, varies: bool) -> int:
        return slots.setdefault((variable, varies), len(slots))

    results, steps = [slot(variable, variable in varying) for variable in outputs], []
    for kernel, reads, writes, work in reversed(calls):
        # A shape that was read at the example is right only while the step that made it agrees.
        if any((v, True) in slots or v in measured for v in writes):
            last_uses = [slot(*read) for read in reads if read not in slots]
            written = [slot(variable, True) for variable in writes]
            width = max(known[variable].size for variable in writes)
            steps.append(Step(kernel, [slot(*r) for r in reads], written, last_uses, width, work))
    given = [slot(variable, True) for variable in inputs]
    memory = [None if varies else known[variable] for variable, varies in slots]
    widest = max((known[variable].size for variable in inputs if variable in varying), default=1)
    return Program(steps[::-1], given, results, memory, widest, bool(measured))


def _placeholder(value: Any) -> Any:
    """An array of the same shape that takes no memory, for steps that read the shape alone."""
    return np.broadcast_to(np.zeros((), value.dtype), value.shape)


def _stored_value(variable: Any) -> Any:
    value = stored_value(variable)
    return np.asarray(value, working_dtype(variable))[..., None] if is_array(variable) else value


def _unused_inputs(node: Any) -> set[int]:
    """Inputs whose values, as opposed to their shapes, the result does not depend on."""
    return {0} if scalar_name(node.op) in ("Shape", "Shape_i", "Second") else set()


def _may_change_shape(node: Any, varies: Sequence[bool]) -> bool:
    """A length can come from a whole number or a mask, or be made up by an unknown operation."""
    pairs = zip(node.inputs, varies, strict=True)
    counts = any(flag and working_dtype(v).kind != "f" for v, flag in pairs)
    op = getattr(node.op, "core_op", node.op)
    return not isinstance(op, Elemwise) and (counts or not builder_of(op))


def _kernel(site: Site) -> Kernel:
    op, kernel = site.op, None
    if type(op) is Scan and any(site.batched):
        return scan(site, trace)
    if type(op) is Blockwise:
        return _blockwise(site)
    if isinstance(op, OpFromGraph) and type(op).perform is OpFromGraph.perform:
        inner = trace(*body_of(op), site.examples, site.batched, site.tolerance)
        return lambda *values: _unpacked(_broadcast_batch(inner(*values), site, values))
    if builder := builder_of(op):
        kernel = builder(site)
    return kernel or PointByPoint(site)


def _unpacked(results: Sequence[Any]) -> Any:
    return results if len(results) > 1 else results[0]


def _batch_of(site: Site, values: Sequence[Any]) -> int:
    return max((v.shape[-1] for v, b in zip(values, site.batched, strict=True) if b), default=1)


def _broadcast_batch(results: Sequence[Any], site: Site, values: Sequence[Any]) -> list[Any]:
    if (batch := _batch_of(site, values)) == 1:
        return list(results)
    return [with_batch(result, batch) for result in results]


def _blockwise(site: Site) -> Kernel:
    """Fold the operation's own batch dimensions into ours, and use its core's kernel."""
    depth = site.op.batch_ndim(site.node)
    outer = np.broadcast_shapes(*(example.shape[:depth] for example in site.examples))
    varies = [
        batched or any(length != 1 for length in example.shape[:depth])
        for example, batched in zip(site.examples, site.batched, strict=True)
    ]
    firsts = [example[(0,) * depth] for example in site.examples]
    core_inputs = [
        pt.tensor(dtype=variable.type.dtype, shape=variable.type.shape[depth:])
        for variable in site.node.inputs
    ]
    core = _kernel(Site(site.op.core_op.make_node(*core_inputs), firsts, varies, site.tolerance))

    def fold(value: Any, batch: int) -> Any:
        shape = value.shape[depth:-1]
        value = np.broadcast_to(value, (*outer, *shape, batch))
        moved = np.moveaxis(value, range(depth), range(len(shape), len(shape) + depth))
        return moved.reshape(*shape, int(np.prod(outer)) * batch)

    def unfold(value: Any, batch: int) -> Any:
        ndim = value.ndim - 1
        value = value.reshape(*value.shape[:-1], *outer, batch)
        return np.moveaxis(value, range(ndim, ndim + depth), range(depth))

    def run(*values: Any) -> Any:
        batch = _batch_of(site, values)
        pairs = zip(values, varies, strict=True)
        results = core(*[fold(v, batch) if vary else v[(0,) * depth] for v, vary in pairs])
        results = results if len(site.node.outputs) > 1 else [results]
        return _unpacked([unfold(result, batch) for result in results])

    return run
