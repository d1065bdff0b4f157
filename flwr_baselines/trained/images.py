"""Decoding new image files in the same way as the run's training images."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from flwr_baselines.datasets.common.dataset import Depth
from flwr_baselines.datasets.common.preprocessing import Preprocessing
from flwr_baselines.datasets.images.decoding import decode_image, opened_image, size_as_shown
from flwr_baselines.datasets.images.depth import deep_values, depth_of, is_deep
from flwr_baselines.datasets.images.manifest import Packed
from flwr_baselines.errors import InputError


def as_image_file(given: str | Path | Image.Image, number: int) -> Any:
    """Return a path, or pack a PIL image as a file in memory so that both are decoded alike."""
    if not isinstance(given, Image.Image):
        return Path(given).expanduser()
    given.save(buffer := io.BytesIO(), "TIFF", exif=given.getexif())
    return Packed(buffer.getvalue(), f"image {number}")


def decoded(
    files: Sequence[Any], preprocessing: Preprocessing
) -> tuple[NDArray[Any], list[tuple[int, int]]]:
    """Return the images' pixels as N×H×W×C, and each image's original height and width."""
    if preprocessing.channels not in (1, 3):
        raise InputError(f"this model takes {preprocessing.channels} channels; give it an array")
    shape, trained = (*preprocessing.size, preprocessing.channels), preprocessing.depth or Depth()
    pixels, sizes = np.empty((len(files), *shape), trained.dtype), []
    for place, file in zip(pixels, files, strict=True):
        with opened_image(file) as image:
            sizes.append(size_as_shown(image))
            own = depth_of(deep_values(file)) if is_deep(image) else None
        place[:] = decode_image(file, shape, _depth_for(file, own, trained))
    return pixels, sizes


def _depth_for(file: Any, own: Depth | None, trained: Depth) -> Depth:
    if own is None or trained.low <= own.low <= own.high <= trained.high:
        return trained
    if own.whole and trained.whole:  # 8-bit values that were saved in a 16-bit file.
        return own
    raise InputError(
        f"{file} has values on a scale from {own.low:,} to {own.high:,}, and the model's images "
        f"had {trained.low:,} to {trained.high:,}; bring it to that scale"
    )
