"""Coordinate-wise robust averages (Yin et al. 2018). Every client counts equally.

Float buffers are treated as the weights are. Otherwise one bad client could spoil the model through
its buffers.
"""

from abc import abstractmethod
from collections.abc import Iterable
from fractions import Fraction
from typing import Annotated

import torch
from pydantic import Field

from clients.protocol import Tensors, Update
from strategies.parts import Weighting


class _MiddleMean(Weighting):
    streams = False
    only_reads_updates = True
    """Whether this class never changes an update's tensors in place. It is not inherited."""

    @abstractmethod
    def _cut(self, count: int) -> int:
        """How many of `count` values to drop at each end."""

    def average(self, updates: Iterable[Update], current: Tensors) -> Tensors:
        held = list(updates)
        cut = self._cut(len(held))
        average = {}
        for name in current:
            values = torch.stack([update.tensors[name] for update in held])
            ordered = (torch.view_as_real(values) if values.is_complex() else values).sort(dim=0)
            middle = ordered.values[cut : len(held) - cut].mean(dim=0, dtype=torch.float64)
            average[name] = torch.view_as_complex(middle) if values.is_complex() else middle
        return average


class Median(_MiddleMean, name="median"):
    """A robust average that takes the clients' median in each coordinate (Yin et al. 2018).

    With an even number of clients, it takes the mean of the middle two values.
    """

    def _cut(self, count: int) -> int:
        return (count - 1) // 2


class TrimmedMean(_MiddleMean, name="trimmed_mean"):
    """A robust mean that drops the extreme values in each coordinate (Yin et al. 2018).

    Of n clients' values, it drops the ⌊trim·n⌋ lowest and as many highest, and averages the rest.

    Args:
        trim: The fraction of the values that is dropped at each end.

    Raises:
        ValueError: If `trim` is below 0, or is 0.5 or more.
    """

    def __init__(self, trim: Annotated[float, Field(ge=0, lt=0.5)] = 0.2) -> None:
        if not 0 <= trim < 0.5:
            raise ValueError(f"trim must be at least 0 and under 0.5, not {trim}")
        self.trim = trim

    def _cut(self, count: int) -> int:
        return int(count * Fraction(str(self.trim)))
