"""Image files, decoded into one array as a person would see them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from flwr_baselines.datasets.dataset import Images
from flwr_baselines.errors import InputError

_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_TURNED = (5, 6, 7, 8)


@dataclass(frozen=True)
class Format:
    height: int
    width: int
    channels: int


def common_format(paths: Sequence[Path]) -> Format:
    """The most frequent size; grey only if every image is."""
    sizes: Counter[tuple[int, int]] = Counter()
    grey = True
    for path in paths:
        with _opened(path) as image:
            turned = (
                "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in _TURNED
            )
            sizes[image.size if turned else (image.height, image.width)] += 1
            grey &= image.mode in _GREY_MODES
    return Format(*sizes.most_common(1)[0][0], 1 if grey else 3)


def decode_all(paths: Sequence[Path], form: Format, file: Path | None) -> Images:
    """Straight into `file`, if given, so that the set need not fit in memory."""
    shape = (len(paths), form.height, form.width, form.channels)
    if file is None or not paths:
        return np.array([_decode(path, form) for path in paths], np.uint8).reshape(shape)
    with file.open("wb") as stream:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(stream, header)
        for path in paths:
            stream.write(_decode(path, form).data)
    mapped: Images = np.load(file, mmap_mode="r")
    return mapped


def _decode(path: Path, form: Format) -> Images:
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
        image = image.convert("L" if form.channels == 1 else "RGB")
        image = image.resize((form.width, form.height), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(form.height, form.width, form.channels)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} cannot be read as an image ({error}); mend or remove it"
        ) from None
