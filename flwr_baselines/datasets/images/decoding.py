"""Decodes image files into one array, as a person would see the images."""

import math
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.dataset import Depth, Format, Images
from flwr_baselines.datasets.images.depth import (
    deep_values,
    depth_of,
    is_deep,
    loses_bits,
    to_pixels,
)
from flwr_baselines.errors import InputError
from flwr_baselines.host.resources import free_memory

MAX_SIDE = 4096

_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_TURNED = (5, 6, 7, 8)

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Survey:
    shape: Shape
    depth: Depth | None
    sizes: list[list[int]]
    notes: list[str]


def survey(training: Sequence[Path], everything: Sequence[Path], wanted: Format) -> Survey:
    """Scans the images to choose the size, channels and bit depth to decode them to.

    Unless `wanted` says otherwise, the size is the most common size in training, and the images are
    grey only if every image is grey.
    """
    sizes, depth, grey = {}, wanted.depth, True
    partly_read: dict[str, list[Path]] = {"first frame": [], "upper 8 bits": []}
    for path in training if rules.are_first() else dict.fromkeys(everything):
        with opened_image(path) as image:
            if is_deep(image) and not rules.are_first():
                depth = Depth.joint([depth, depth_of(deep_values(path))])
            partly_read["upper 8 bits"] += [path] * loses_bits(image)
            # An MPO's extra frame is only a preview.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                partly_read["first frame"].append(path)
            sizes[path] = size_as_shown(image)
            grey &= image.mode in _GREY_MODES
    counts = Counter(sizes[path] for path in training)
    height, width = wanted.size or counts.most_common(1)[0][0]
    notes = [
        f"Of {len(paths):,} images, such as {paths[0]}, only the {part} can be read."
        for part, paths in partly_read.items()
        if paths
    ]
    if not wanted.size and (odd := [p for p, size in sizes.items() if size != (height, width)]):
        notes.append(
            f"{len(odd):,} images, such as {odd[0]}, are resized to the commonest size, "
            f"{height}×{width}. data.size chooses another."
        )
    shape = height, width, wanted.channels or (1 if grey else 3)
    return Survey(shape, depth, [[*size, count] for size, count in counts.items()], notes)


def size_as_shown(image: Image.Image) -> tuple[int, int]:
    """Returns the image's height and width after the rotation that its EXIF data asks for."""
    exif = image.getexif() if "exif" in image.info else Image.Exif()
    turned = exif.get(ExifTags.Base.Orientation) in _TURNED
    return image.size if turned else (image.height, image.width)


def decode_all(paths: Sequence[Path], found: Survey, file: Path | None) -> Images:
    shape, depth = found.shape, found.depth or Depth()
    decoded = (decode_image(path, shape, depth) for path in paths)
    return _collect(decoded, len(paths), shape, depth.dtype, file)


def reshape_all(images: Images, shape: Shape, dtype: Any, file: Path | None) -> Images:
    """Resizes decoded images, and expands grey images to colour if `shape` asks for that."""
    return _collect((_reshaped(image, shape) for image in images), len(images), shape, dtype, file)


def _reshaped(pixels: Images, shape: Shape) -> Images:
    planes = [_resized(Image.fromarray(plane), shape) for plane in pixels.transpose(2, 0, 1)]
    return np.stack(planes * (shape[2] // len(planes)), axis=2)


def _collect(
    images: Iterator[Images], count: int, shape: Shape, dtype: Any, file: Path | None
) -> Images:
    """Stacks images into one array, directly in `file` if given, so they need not fit in memory."""
    needed = count * math.prod(shape) * np.dtype(dtype).itemsize
    free = shutil.disk_usage(file.parent).free if file else free_memory()
    if needed > free or max(shape) > MAX_SIDE:
        raise InputError(
            f"{count:,} images of {shape[0]}×{shape[1]} take {needed / 1e9:,.1f} GB; "
            f"{free / 1e9:,.1f} GB is free, and the longest side allowed is {MAX_SIDE:,}. "
            "Set data.size to shrink them"
        )
    if file is None or not count:
        return np.fromiter(images, np.dtype((dtype, shape)), count)
    with file.open("wb") as stream:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (count, *shape)}
        np.lib.format.write_array_header_1_0(stream, header)
        for image in images:
            stream.write(np.ascontiguousarray(image, dtype).data)
    mapped: Images = np.load(file, mmap_mode="r")
    return mapped


def _resized(image: Image.Image, shape: Shape) -> Images:
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def decode_image(path: Path, shape: Shape, depth: Depth) -> Images:
    with opened_image(path) as opened:
        if is_deep(opened) and not rules.are_first():
            return _reshaped(to_pixels(deep_values(path), depth), shape)
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I;16") or image.mode == "I":
            levels = np.rint(np.asarray(image) / 257)
            image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
        elif image.mode == "F":
            raise ValueError("its pixels are floats of unknown range; save it with 8 or 16 bits")
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return _resized(image.convert("L" if shape[2] == 1 else "RGB"), shape).reshape(shape)


@contextmanager
def opened_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} cannot be read as an image ({error}); mend or remove it"
        ) from None
