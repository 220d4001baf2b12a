"""How named arrays sit side by side in one flat vector."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from pmdecide.caching import cached_property


@dataclass(frozen=True)
class Layout:
    """The shape of each array for one point, in the order in which they are joined."""

    shapes: Mapping[str, tuple[int, ...]]

    @cached_property
    def slices(self) -> dict[str, slice]:
        ends = list(accumulate(map(prod, self.shapes.values())))
        return dict(zip(self.shapes, map(slice, [0, *ends], ends), strict=False))

    @property
    def size(self) -> int:
        return sum(map(prod, self.shapes.values()))

    @property
    def blocks(self) -> Any:
        """For each coordinate, the position of the array that it belongs to."""
        return np.repeat(np.arange(len(self.shapes)), list(map(prod, self.shapes.values())))

    def name_of(self, coordinate: int) -> str:
        return list(self.shapes)[self.blocks[coordinate]]

    def split(self, points: Any) -> dict[str, Any]:
        """From (points, size) to (points, *shape) for each name."""
        return {
            name: points[:, part].reshape(len(points), *self.shapes[name])
            for name, part in self.slices.items()
        }

    def join(self, arrays: Mapping[str, Any]) -> Any:
        """The inverse of `split`. An array with one point is shared; extra names are ignored."""
        count = max((len(array) for array in arrays.values()), default=1)
        points = np.empty((count, self.size), order="F")
        for name, part in self.slices.items():
            points[:, part] = arrays[name].reshape(len(arrays[name]), part.stop - part.start)
        return points
