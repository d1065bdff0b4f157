"""Where the tensors of a narrow network lie in those of the global one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from clients.protocol import Tensors

Choice = Callable[[int, int], Tensor]
"""A function that picks a narrow network's channels, given the full and the narrow count."""
Index = tuple[Tensor, ...]


@dataclass(frozen=True)
class _Axis:
    channels: int
    kept: int
    block: int = 1
    """The entries for each channel: more than one where a convolution's maps are flattened."""


class Slices:
    """The position of each tensor of a narrow network within the global network's tensor.

    Any axis that is shorter in the narrow network is taken to hold the channels of one layer.
    """

    def __init__(self, whole: Tensors, narrow: Tensors) -> None:
        if list(whole) != list(narrow):
            odd = min(whole.keys() ^ narrow.keys(), default="the order of its tensors")
            raise ValueError(f"a narrow network must have the same layers, but differs in {odd}")
        self._axes: dict[str, list[_Axis]] = {}
        maps: _Axis | None = None
        for name, tensor in narrow.items():
            sizes = list(zip(whole[name].shape, tensor.shape, strict=False))
            if whole[name].ndim != tensor.ndim or any(full < own for full, own in sizes):
                raise ValueError(f"the narrow network's {name} is no part of the global one's")
            axes = [_Axis(*pair) for pair in sizes]
            if tensor.ndim == 2 and maps is not None:
                block = axes[1].channels // maps.channels
                if sizes[1] == (block * maps.channels, block * maps.kept):
                    axes[1] = _Axis(maps.channels, maps.kept, block)
            if tensor.ndim > 1:
                maps = axes[0] if tensor.ndim > 2 else None
            while axes and axes[-1].channels == axes[-1].kept:
                axes.pop()
            self._axes[name] = axes

    def indices(self, choose: Choice, device: torch.device) -> dict[str, Index]:
        """By name, the index that takes the narrow tensor out of the global one."""

        def positions(axis: _Axis) -> Tensor:
            is_whole = axis.kept == axis.channels
            channels = torch.arange(axis.kept) if is_whole else choose(axis.channels, axis.kept)
            return (channels[:, None] * axis.block + torch.arange(axis.block)).flatten().to(device)

        return {
            name: tuple(
                positions(axis).view(-1, *[1] * (len(axes) - 1 - place))
                for place, axis in enumerate(axes)
            )
            for name, axes in self._axes.items()
        }
