"""Where each of a model's tensors lies in a flat vector."""

import math
from collections.abc import Set
from functools import lru_cache
from itertools import groupby
from typing import Any

from torch import Tensor

Shapes = tuple[tuple[str, tuple[int, ...]], ...]

# In elements. Libraries choose their kernels by alignment, up to 256 bytes.
_ALIGNMENT = 128


class Packing:
    """The position of each named tensor in a flat vector. Each tensor is contiguous.

    `packing_of` returns the same object for equal shapes, so packings can be compared with `is`.
    """

    def __init__(self, shapes: Shapes) -> None:
        self.shapes, self.size = shapes, 0
        self.slots: dict[str, tuple[tuple[int, ...], list[int], int]] = {}
        for name, shape in shapes:
            strides = [math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape))]
            self.slots[name] = shape, strides, self.size
            self.size += _ALIGNMENT * max(math.ceil(math.prod(shape) / _ALIGNMENT), 1)
        self.values = sum(math.prod(shape) for _, shape in shapes)
        """The size without the gaps between the tensors."""
        self._positions = {name: position for position, name in enumerate(self.slots)}

    def __reduce__(self) -> Any:
        return packing_of, (self.shapes,)

    def range_of(self, inner: "Packing") -> slice | None:
        """Return the slice that holds `inner`'s tensors, if they are adjacent here and in order."""
        first = inner.shapes[0][0]
        position = self._positions.get(first, len(self.shapes))
        if self.shapes[position : position + len(inner.shapes)] != inner.shapes:
            return None
        return slice(start := self.slots[first][2], start + inner.size)

    def runs_of(self, names: Set[str]) -> list["Packing"]:
        """Group the named tensors that are in this packing into runs of adjacent tensors."""
        if self.slots.keys() <= names:
            return [self]
        runs = groupby(self.shapes, lambda entry: entry[0] in names)
        return [packing_of(tuple(run)) for wanted, run in runs if wanted]

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        start = flat.storage_offset()
        return {
            name: flat.as_strided(shape, strides, start + offset)
            for name, (shape, strides, offset) in self.slots.items()
        }


@lru_cache(maxsize=256)
def packing_of(shapes: Shapes) -> Packing:
    return Packing(shapes)
