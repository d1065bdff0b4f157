"""Decodes mask files to a value for each pixel. Unlike in an image, values are never blended."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from flwr_baselines.datasets.common.encoding import COLOURS
from flwr_baselines.datasets.common.target_arrays import are_whole, resized_by_nearest
from flwr_baselines.datasets.images.decoding import opened_image, size_as_shown
from flwr_baselines.errors import InputError
from flwr_baselines.host.resources import free_memory

# Masks are in memory three times (read, stacked and encoded), at a byte for each pixel.
_COPIES = 3


def decode_masks(
    masks: Sequence[Any], images: Sequence[Any], size: tuple[int, int]
) -> NDArray[Any]:
    """Decodes mask files to N×H×W. Each mask must have the same size as its image."""
    if (needed := _COPIES * len(masks) * size[0] * size[1]) > free_memory():
        raise InputError(
            f"{len(masks):,} masks of {size[0]}×{size[1]} need {needed / 1e9:,.1f} GB, more than "
            "the free memory. Set data.size to shrink them"
        )
    pairs = zip(masks, images, strict=True)
    return np.stack([resized_by_nearest(_decode(mask, image), size) for mask, image in pairs])


def _decode(mask: Any, image: Any) -> NDArray[Any]:
    with opened_image(image) as opened:
        wanted = size_as_shown(opened)
    with opened_image(mask) as opened:
        is_lossy = opened.format in ("JPEG", "MPO")
        values = mask_values(ImageOps.exif_transpose(opened))
    if is_lossy:
        raise InputError(f"the mask {mask} is a JPEG, which blurs its classes; save it as a PNG")
    if values.shape != wanted:
        found, needed = ("×".join(map(str, size)) for size in (values.shape, wanted))
        raise InputError(f"the mask {mask} is {found}, but its image {image} is {needed}")
    return values


def mask_values(mask: Image.Image) -> NDArray[Any]:
    """Returns each pixel's grey level, its index in a colour palette, or a code for its colour.

    A black and white mask therefore has the values 0 and 255, in whichever mode it was saved.
    Transparent pixels are the background.
    """
    if mask.mode.startswith(("I", "F")) or (mask.mode == "P" and not _has_grey_palette(mask)):
        values = np.asarray(mask)
        if not are_whole(values) or values.max() >= COLOURS:
            raise ValueError("a mask must hold a whole number from 0 for each pixel")
    else:
        red, green, blue, alpha = np.asarray(mask.convert("RGBA"), np.int32).transpose(2, 0, 1)
        colours = COLOURS + (red << 16) + (green << 8) + blue
        values = np.where((red == green) & (green == blue), red, colours) * (alpha > 0)
    narrowest: NDArray[Any] = values.astype(np.min_scalar_type(int(values.max())))
    return narrowest


def _has_grey_palette(mask: Image.Image) -> bool:
    """Whether the palette holds only greys, so that the grey levels count and not the indices.

    Programs save a grey image with a palette to make it smaller, with the levels in any order.
    """
    palette = np.reshape(mask.getpalette() or [], (-1, 3))
    used = np.unique(np.asarray(mask))
    are_grey = bool((palette == palette[:, :1]).all())
    return are_grey and used[-1] < len(palette) and len(set(palette[used, 0])) == len(used)
