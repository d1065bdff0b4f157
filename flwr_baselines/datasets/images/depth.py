"""Handles images of more than 8 bits per value.

Scanners and cameras often store 10 or 12 bits, or signed values, in a 16-bit file.
"""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from flwr_baselines.datasets.common.dataset import Depth

_LEVELS = [2**bits for bits in range(8, 33, 2)]
_WIDENED = 257  # An 8-bit image that was saved with 16 has each byte twice.


def is_deep(image: Image.Image) -> bool:
    colour = re.fullmatch("RGBA?;16[BLN]", _stored_as(image))
    return image.mode == "I" or image.mode.startswith("I;16") or bool(colour)


def loses_bits(image: Image.Image) -> bool:
    return bool(re.search(";16[BLN]", _stored_as(image))) and not is_deep(image)


def deep_values(path: Path) -> NDArray[np.int64]:
    """Returns an image's values at full bit depth, turned upright, as H×W×C."""
    with Image.open(path) as image:
        values = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image), np.int64))
    if values.shape[2] == 1:
        return values
    # For colour images, Pillow keeps only the upper bytes. Given the opposite byte order, it
    # returns the lower bytes.
    with Image.open(path) as image:
        kind = _stored_as(image)
        big = kind[-1] == "B" or (kind[-1] == "N" and sys.byteorder == "big")
        other: Any = kind[:-1] + ("L" if big else "B")
        tiles: Any = image.tile
        image.tile = [
            tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:]))
            for tile in tiles
        ]
        return 256 * values + np.asarray(ImageOps.exif_transpose(image))


def depth_of(values: NDArray[np.int64]) -> Depth | None:
    """Returns the smallest bit depth that holds the values, or None for an all-black image."""
    colours = values[..., :3]
    least, most = int(colours.min()), int(colours.max())
    if least >= 0 and most < 2**16 and not (colours % _WIDENED).any():
        return Depth(0, 2**16 - 1, whole=True) if most else None
    low = -next(levels for levels in _LEVELS if levels >= -least) if least < 0 else 0
    high = next(levels for levels in _LEVELS if levels > most) - 1
    return Depth(low, high, whole=(low, high) == (0, 255))


def to_pixels(values: NDArray[np.int64], depth: Depth) -> NDArray[Any]:
    pixels = (values[..., :3] - depth.low) * 255 / (depth.high - depth.low)
    if values.shape[2] == 4:
        pixels += (255 - pixels) * (1 - values[..., 3:] / (2**16 - 1))
    return (np.rint(pixels) if depth.whole else pixels).astype(depth.dtype)


def _stored_as(image: Any) -> str:
    """Returns Pillow's name for the pixel layout in the file. Loading the image erases it."""
    args = image.tile[0].args if image.tile else ""
    return str(args[0] if isinstance(args, tuple) and args else args)
