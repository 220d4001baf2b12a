"""A list of batched NumPy calls, and the running of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pmdecide.model.graph.kernels import Kernel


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
