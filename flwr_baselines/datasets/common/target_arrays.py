"""Handles targets that are a whole array for each example: masks, or any other numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_baselines.datasets.common.columns import Summary
from flwr_baselines.datasets.common.encoding import (
    IMAGE_SIDES,
    Encoding,
    mask_class_name,
    mask_value,
)

_FEW_GREYS = 20


@dataclass(frozen=True)
class TargetArrays:
    array: NDArray[Any]
    """The first axis is the examples. A mask has each pixel's value as it was stored."""
    are_masks: bool
    shape: tuple[int, ...]
    """The shape of one target. It ends in `IMAGE_SIDES` if there is a value for each pixel."""

    @classmethod
    def masks(cls, array: NDArray[Any], image_size: tuple[int, ...] | None) -> "TargetArrays":
        """Takes masks as N×H×W whole numbers, which may also have a channel axis of length 1."""
        if image_size is None:
            raise ValueError("masks need images as their inputs")
        if array.ndim == 4 and 1 in (array.shape[1], array.shape[3]):
            array = array[:, 0] if array.shape[1] == 1 else array[..., 0]
        if array.shape[1:] != image_size:
            found, wanted = ("×".join(map(str, s)) or "1" for s in (array.shape[1:], image_size))
            raise ValueError(f"each target is {found}, but a mask must be {wanted} as its image is")
        if not are_whole(array):
            raise ValueError(
                "a mask must hold a whole number from 0 for each pixel; resize masks by nearest "
                "neighbour, or write a Task of your own for other targets"
            )
        return cls(array.astype(np.min_scalar_type(int(array.max()))), True, IMAGE_SIDES)

    @classmethod
    def numbers(cls, array: NDArray[Any], image_size: tuple[int, ...] | None) -> "TargetArrays":
        """Takes numeric targets unscaled, moving channels before height and width as in a batch."""
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise ValueError("each target must hold finite numbers")
        if array.ndim == 4 and array.shape[1:3] == image_size != array.shape[2:]:
            array = array.transpose(0, 3, 1, 2)
        if array.dtype.kind == "f":
            array = array.astype(np.float32)
        else:
            array = array.astype(np.uint8 if array.dtype in (np.uint8, np.bool_) else np.int64)
        is_map = array.shape[-2:] == image_size
        return cls(array, False, (*array.shape[1:-2], *IMAGE_SIDES) if is_map else array.shape[1:])

    def facts(self) -> dict[str, Any]:
        """Returns the fields of a `Profile` that describe these targets."""
        form = {"target_shape": self.shape}
        if not self.are_masks:
            own = {"targets": {"y": Summary(continuous=True)}, "wanted": "number"}
            return form | own | {"target_dtype": self.array.dtype.name}
        values = {int(value) for mask in self.array for value in np.unique(mask)}
        summary = Summary(names=[[*map(mask_class_name, sorted(values))]])
        return form | {"targets": {"mask": summary}, "wanted": "mask", "target_dtype": "uint8"}

    def encoded(self, encoding: Encoding) -> NDArray[Any]:
        """Returns the targets for training. In a mask, each value becomes its class's index."""
        if not self.are_masks:
            return self.array
        values = np.array([*map(mask_value, encoding.outputs)])
        indices = np.empty(self.array.shape, np.uint8)
        for target, mask in zip(indices, self.array, strict=True):
            target[:] = places = np.searchsorted(values, mask).clip(max=len(values) - 1)
            if len(strange := mask[values[places] != mask]):
                name = mask_class_name(int(strange[0]))
                raise ValueError(f"a mask has the value {name}, which is not among the classes")
        return indices

    def doubts(self, encoding: Encoding) -> list[str]:
        """Returns warnings about mask values that are more likely mistakes than classes."""
        names = encoding.outputs if self.are_masks else []
        if names == ["0", "1", "255"]:
            return [
                "The masks have the values 0, 1 and 255, which count as three classes. If 1 and "
                "255 mean the same, save all masks alike."
            ]
        if "255" in names and len(names) > _FEW_GREYS:
            return [
                f"The masks have {len(names)} values up to 255, and each counts as a class. If "
                "they come from smoothed edges, threshold the masks."
            ]
        return []


def are_whole(array: NDArray[Any]) -> bool:
    """Whether the array holds only non-negative whole numbers."""
    if array.dtype.kind not in "biuf" or array.min() < 0:
        return False
    return array.dtype.kind != "f" or bool(np.isfinite(array).all() and not (array % 1).any())


def resized_by_nearest(maps: NDArray[Any], size: tuple[int, ...]) -> NDArray[Any]:
    """Resizes the last two axes. Each new pixel takes the value of the old one under its centre."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for new, old in zip(size, maps.shape[-2:], strict=True)
    )
    return np.ascontiguousarray(maps[..., rows[:, None], columns])
