"""Converts arrays of pixels from any of their usual shapes and scales to N×H×W×C, 0 to 255."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.dataset import Images


def to_pixels(named: Mapping[str, NDArray[Any]]) -> list[Images]:
    """Converts arrays to N×H×W×C from 0 to 255, all of one dtype. The names are for errors."""
    scales = {name: _scale(name, images) for name, images in named.items() if images.size}
    (first, scale), *others = scales.items()
    for name in (name for name, own in others if own != scale):
        raise ValueError(f"one of {first} and {name} runs from 0 to 1, the other to 255")
    each = [_images(name, images, scale) for name, images in named.items()]
    return [images.astype(np.result_type(*each), copy=False) for images in each]


def _scale(name: str, images: NDArray[Any]) -> int:
    """The factor that brings the pixels to 0–255."""
    if images.dtype == np.uint8:
        return 1
    if images.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, not {images.dtype}")
    low, high = float(images.min()), float(images.max())
    if low >= 0 and high <= 1 + 1e-6 and images.dtype.kind in "bf":
        return 255
    # Fractional values whose maximum is only a little above 1 fit neither scale.
    if low >= 0 and high <= 255 and (high > 32 or (images == np.rint(images)).all()):
        return 1
    raise ValueError(
        f"{name} runs from {low:g} to {high:g}; save pixels from 0 to 255 or from 0 to 1, "
        "not normalised"
    )


def _images(name: str, images: NDArray[Any], scale: int) -> Images:
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim != 4:
        raise ValueError(f"{name} has shape {images.shape}; expected N×H×W, N×H×W×C or N×C×H×W")
    else:
        first, last = images.shape[1] <= 4, images.shape[3] <= 4
        if first == last:
            raise ValueError(
                f"{name} has shape {images.shape}, so its channels could be first or last; "
                "expected 1 to 4 channels, and images over 4 pixels wide and high"
            )
        if first:
            images = images.transpose(0, 2, 3, 1)
    if images.dtype == np.uint8:
        return np.ascontiguousarray(images)
    pixels = np.multiply(images, scale, dtype=np.float32, order="C")
    # Bytes that were divided by 255 come back as bytes, to within their type's rounding.
    rounding = (
        max(0.51 * np.finfo(images.dtype).eps.item(), 3e-7) if images.dtype.kind == "f" else 0
    )
    whole = True
    for image in pixels:
        near = (np.abs(image - np.rint(image)) <= rounding * image) | rules.are_first()
        np.rint(image, out=image, where=near)
        whole &= bool(near.all())
    return pixels.astype(np.uint8) if whole else pixels
