"""Augmentation and normalisation of whole batches of N×C×H×W images, channels-last."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from clients.batch import Inputs, for_each
from clients.vector import send


class Crop:
    """An augmentation that pads each image, then crops it back to its size at a random place.

    Call it as `crop(images, rng)`, with images of shape (N, C, H, W) and a NumPy generator.

    Args:
        padding: The number of pixels that are added on each side.
        reflect: Whether to pad with a reflection of the image. Otherwise the padding is black.

    Raises:
        ValueError: If `padding` is negative.
    """

    reflect = False
    """Whether the padding is a reflection of the image instead of black."""
    per_example = True
    """Whether each image is changed independently, so that DP-SGD may augment many at once."""

    def __init__(
        self, padding: Annotated[int, Field(ge=0, le=1000)] = 4, reflect: bool = False
    ) -> None:
        if padding < 0:
            raise ValueError(f"padding cannot be negative, but is {padding}")
        self.padding, self.reflect = padding, reflect

    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        return _cropped(images, _corners(self.padding, len(images), rng), self)

    def with_masks(
        self, images: Tensor, masks: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Augment images, and move each image's mask in the same way.

        A mask is padded as its image is, with 0 or with a reflection.

        Args:
            images: The images, of shape (N, C, H, W).
            masks: Their masks, of shape (N, H, W) or (N, channels, H, W).
            rng: The source of the random draws.

        Returns:
            The new images and masks, in the same shapes.
        """
        return _cut_alike(images, masks, self, rng)


class CropFlip(Crop):
    """An augmentation that applies `Crop`, then mirrors each image with probability one half.

    It takes the same arguments as `Crop`. The mirroring swaps left and right.
    """

    per_example = True

    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        return _flipped(super().__call__(images, rng), _mirrored(len(images), rng))

    def with_masks(
        self, images: Tensor, masks: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        return _cut_alike(images, masks, self, rng)


def _cut_alike(
    images: Tensor, masks: Tensor, crop: Crop, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    cuts = draw_cuts(crop, len(images), rng)
    planes = masks.reshape(len(masks), -1, *masks.shape[-2:])
    moved = crop_as_drawn(planes, cuts, crop).reshape(masks.shape).contiguous()
    return crop_as_drawn(images, cuts, crop), moved


def draw_cuts(crop: Crop, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Make `crop`'s random draws for `count` images. Each row is: top, left, whether to mirror."""
    top, left = _corners(crop.padding, count, rng)
    mirrored = _mirrored(count, rng) if isinstance(crop, CropFlip) else np.zeros(count, bool)
    return np.stack([top, left, mirrored], axis=1)


def crop_as_drawn(images: Tensor, cuts: NDArray[np.int64], crop: Crop) -> Tensor:
    """Apply the draws from `draw_cuts`, which gives the same images as calling `crop`."""
    cropped = _cropped(images, cuts[:, :2].T, crop)
    return _flipped(cropped, cuts[:, 2]) if isinstance(crop, CropFlip) else cropped


def cut_as_drawn(images: Tensor, cuts: Tensor, crop: Crop) -> Tensor:
    """`crop_as_drawn` for a CUDA graph: its operations do not depend on the values drawn."""
    count, channels, height, width = images.shape
    padded = _padded_rows(images, crop).unflatten(2, (-1, channels))
    each, down, across = (torch.arange(n, device=images.device) for n in (count, height, width))
    top, left, mirrored = cuts.split(1, dim=1)
    rows, columns = top + down, left + torch.where(mirrored > 0, width - 1 - across, across)
    return padded[each[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def _cropped(images: Tensor, corners: NDArray[np.int64], crop: Crop) -> Tensor:
    count, channels, height, width = images.shape
    # With a row's pixels and channels as one axis, a crop copies whole runs of bytes.
    padded = _padded_rows(images, crop)
    top, left = corners[..., None]
    lines = np.arange(count)[:, None] * padded.shape[1] + top + np.arange(height)
    starts = lines * padded.shape[2] + left * channels
    cut = _select(padded.flatten().unfold(0, width * channels, 1), starts.ravel())
    return cut.reshape(count, height, width, channels).permute(0, 3, 1, 2)


def _flipped(images: Tensor, mirrored: NDArray[Any]) -> Tensor:
    pixels, chosen = images.permute(0, 2, 3, 1), np.flatnonzero(mirrored)
    both = torch.cat([pixels, _select(pixels, chosen).flip(2)])
    order = np.arange(len(images))
    order[chosen] = np.arange(len(images), len(both))
    return _select(both, order).permute(0, 3, 1, 2)


def _padded_rows(images: Tensor, crop: Crop) -> Tensor:
    pad, across = crop.padding, crop.padding * images.shape[1]
    if crop.reflect and images.is_cpu and pad < min(images.shape[2:]):
        return _reflected_rows(images.permute(0, 2, 3, 1), pad)
    if crop.reflect:
        return functional.pad(images, [pad] * 4, "reflect").permute(0, 2, 3, 1).flatten(2)
    return functional.pad(images.permute(0, 2, 3, 1).flatten(2), (across, across, pad, pad))


def _reflected_rows(pixels: Tensor, pad: int) -> Tensor:
    """Reflection padding by block copies. On a CPU, torch's own copies one pixel at a time."""
    left, right = pixels[:, :, 1 : pad + 1].flip(2), pixels[:, :, -pad - 1 : -1].flip(2)
    rows = torch.cat([part.flatten(2) for part in (left, pixels, right)], dim=2)
    above, below = rows[:, 1 : pad + 1].flip(1), rows[:, -pad - 1 : -1].flip(1)
    return torch.cat([above, rows, below], dim=1)


def _corners(padding: int, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    return rng.integers(2 * padding + 1, size=(2, count))


def _mirrored(count: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    return rng.random(count) < 0.5


def _select(tensor: Tensor, rows: NDArray[np.int64]) -> Tensor:
    """Select rows by copying blocks of memory. Indexing and `index_copy_` go byte by byte."""
    return tensor.index_select(0, send(torch.from_numpy(rows), tensor.device))


class Normalise:
    """A preparation that turns images of bytes into normalised floating-point images.

    Called on images x of shape (N, C, H, W), it computes for each channel::

        (x/255 − mean) / std

    Other inputs are not normalised. Their floating-point tensors are only cast to `dtype`.

    Args:
        mean: The mean of each channel, on a scale from 0 to 1.
        std: The standard deviation of each channel, on the same scale.
        dtype: The dtype of the result. The default is torch's default dtype.
        channels_last: Whether the result has the channels-last memory format.
    """

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        dtype: torch.dtype | None = None,
        channels_last: bool = True,
    ) -> None:
        wide = torch.float64 if dtype is torch.float64 else None
        self._scale = torch.tensor([1 / (255 * s) for s in std], dtype=wide)
        self._shift = torch.tensor([-m / s for m, s in zip(mean, std, strict=True)], dtype=wide)
        self._dtype, self._channels_last = dtype or self._scale.dtype, channels_last

    def __call__(self, images: Inputs) -> Inputs:
        if not isinstance(images, Tensor) or images.ndim != 4:
            return for_each(images, lambda t: t.to(self._dtype) if t.is_floating_point() else t)
        count, channels, height, width = images.shape
        if self._scale.device != images.device:
            self._scale, self._shift = self._scale.to(images.device), self._shift.to(images.device)
        # Broadcasting along a whole row vectorises; along three channels it does not.
        rows = images.permute(0, 2, 3, 1).reshape(count, height, width * channels)
        rows = rows.to(self._scale.dtype, copy=True)
        rows.mul_(self._scale.repeat(width)).add_(self._shift.repeat(width))
        maps = rows.view(count, height, width, channels).permute(0, 3, 1, 2).to(self._dtype)
        # With one channel, `contiguous` would keep the channels-last strides, and a convolution
        # chooses its memory format by the strides.
        return maps if self._channels_last else maps.clone(memory_format=torch.contiguous_format)
