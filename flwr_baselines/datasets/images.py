"""Image files, decoded into one array as a person would see them."""

import math
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from flwr_baselines.datasets.dataset import Format, Images
from flwr_baselines.errors import InputError
from flwr_baselines.system.resources import free_memory

MAX_SIDE = 4096

_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_TURNED = (5, 6, 7, 8)


Shape = tuple[int, int, int]


def common_shape(paths: Sequence[Path], wanted: Format) -> Shape:
    """Unless told otherwise: the most frequent size, and grey only if every image is."""
    sizes: Counter[tuple[int, int]] = Counter()
    grey = True
    for path in paths:
        with _opened(path) as image:
            exif = image.getexif() if "exif" in image.info else Image.Exif()
            turned = exif.get(ExifTags.Base.Orientation) in _TURNED
            sizes[image.size if turned else (image.height, image.width)] += 1
            grey &= image.mode in _GREY_MODES
    height, width = wanted.size or sizes.most_common(1)[0][0]
    return height, width, wanted.channels or (1 if grey else 3)


def decode_all(paths: Sequence[Path], shape: Shape, file: Path | None) -> Images:
    return _collect((_decode(path, shape) for path in paths), len(paths), shape, file)


def reshape_all(images: Images, shape: Shape, file: Path | None) -> Images:
    """Decoded images in another size, or grey ones in colour."""

    def reshaped(pixels: Images) -> Images:
        planes = [_resized(Image.fromarray(plane), shape) for plane in pixels.transpose(2, 0, 1)]
        return np.stack(planes * (shape[2] // len(planes)), axis=2)

    return _collect(map(reshaped, images), len(images), shape, file)


def _collect(images: Iterator[Images], count: int, shape: Shape, file: Path | None) -> Images:
    """Straight into `file`, if given, so that the set need not fit in memory."""
    needed = count * math.prod(shape)
    free = shutil.disk_usage(file.parent).free if file else free_memory()
    if needed > free or max(shape) > MAX_SIDE:
        raise InputError(
            f"{count:,} images of {shape[0]}×{shape[1]} take {needed / 1e9:,.1f} GB; "
            f"{free / 1e9:,.1f} GB is free, and the longest side allowed is {MAX_SIDE:,}. "
            "Set data.size to shrink them"
        )
    if file is None or not count:
        return np.fromiter(images, np.dtype((np.uint8, shape)), count)
    with file.open("wb") as stream:
        header = {"descr": "|u1", "fortran_order": False, "shape": (count, *shape)}
        np.lib.format.write_array_header_1_0(stream, header)
        for image in images:
            stream.write(image.data)
    mapped: Images = np.load(file, mmap_mode="r")
    return mapped


def _resized(image: Image.Image, shape: Shape) -> Images:
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def _decode(path: Path, shape: Shape) -> Images:
    with _opened(path) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I;16") or image.mode == "I":
            # Pillow's own conversion clips at 255, which turns a 16-bit scan white.
            levels = np.rint(np.asarray(image) / 257)
            image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
        elif image.mode == "F":
            raise ValueError("its pixels are floats of unknown range; save it with 8 or 16 bits")
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return _resized(image.convert("L" if shape[2] == 1 else "RGB"), shape).reshape(shape)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} cannot be read as an image ({error}); mend or remove it"
        ) from None
