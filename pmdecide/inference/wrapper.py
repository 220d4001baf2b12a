"""The base of a target that changes another's density, and keeps its coordinates' labels."""

from collections.abc import Sequence
from dataclasses import dataclass

from pmdecide.numerics.target import Indices, Target, work_of


@dataclass(frozen=True)
class Wrapper:
    whole: Target

    @property
    def blocks(self) -> Indices:
        return self.whole.blocks

    @property
    def names(self) -> Sequence[str]:
        return self.whole.names

    @property
    def work(self) -> int:
        return work_of(self.whole)
