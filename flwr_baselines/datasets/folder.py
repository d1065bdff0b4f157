"""A user's images, as train/<class>/* and test/<class>/*."""

import logging
import os
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from flwr_baselines.datasets.cache import cached
from flwr_baselines.datasets.dataset import Dataset, Format, in_class_order
from flwr_baselines.datasets.images import common_shape, decode_all
from flwr_baselines.errors import InputError, suggest

_log = logging.getLogger(__name__)

_SPLITS = ("train", "test")
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"}

# The images of one split, each with the name of its class.
Listing = list[tuple[Path, str]]


def folder(root: str, form: Format | None = None) -> Dataset:
    base = Path(root)
    if not base.is_dir():
        raise InputError(f"data.root: there is no folder {base}")
    splits = _list_splits(base)
    files = [path for listing in splits.values() for path, _ in listing]
    if not files:
        raise InputError(f"data.root: {base} has no images under train/<class>/")
    wanted = form or Format()
    return cached("folder", [str(base), wanted], files, lambda e: _decode(splits, wanted, e))


def _list_splits(root: Path) -> dict[str, Listing]:
    """A folder with neither train/ nor test/ is a training set."""
    inside = {entry.name.lower(): Path(entry.path) for entry in _entries(root) if entry.is_dir()}
    if not inside.keys() & _SPLITS:
        inside = {"train": root}
    return {split: _list_classes(inside[split]) if split in inside else [] for split in _SPLITS}


def _list_classes(parent: Path) -> Listing:
    endings = {end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    listing, others = [], []
    for entry in _entries(parent):
        for path in _files(entry):
            if path.suffix.lower() not in endings:
                others.append(path)
            elif not entry.is_dir():
                raise InputError(f"{path} has no class; move it into {parent.name}/<class>/")
            else:
                # macOS stores accents apart from their letters.
                listing.append((path, unicodedata.normalize("NFC", entry.name)))
    if others:
        _log.warning("Skipped %d files that are not images, such as %s.", len(others), others[0])
    return listing


def _entries(parent: Path) -> list[os.DirEntry[str]]:
    with os.scandir(parent) as entries:
        wanted = [
            e for e in entries if not e.name.startswith(".") and e.name.lower() not in _LITTER
        ]
    return sorted(wanted, key=lambda entry: unicodedata.normalize("NFC", entry.name))


def _files(entry: os.DirEntry[str]) -> list[Path]:
    if entry.is_dir():
        return [path for inner in _entries(Path(entry.path)) for path in _files(inner)]
    if not entry.is_file():
        raise InputError(f"{entry.path} is a link to nothing; mend or remove it")
    return [Path(entry.path)]


def _decode(splits: dict[str, Listing], form: Format, entry: Path | None) -> Dataset:
    leading = splits["train"] or splits["test"]
    classes = in_class_order(name for _, name in leading)
    labels = {name: label for label, name in enumerate(classes)}
    for split, listing in splits.items():
        if stray := next((item for item in listing if item[1] not in labels), None):
            raise InputError(
                f"{stray[0].parent}: the class {stray[1]} is in {split}/ but not in train/; "
                + suggest(stray[1], classes)
            )
    _log.info("Decoding %s images, once.", f"{sum(map(len, splits.values())):,}")
    shape = common_shape([path for path, _ in leading], form)
    arrays: dict[str, Any] = {}
    for split, listing in splits.items():
        file = entry and entry / f"x_{split}.npy"
        arrays[f"x_{split}"] = decode_all([path for path, _ in listing], shape, file)
        arrays[f"y_{split}"] = np.array([labels[name] for _, name in listing], np.int64)
    return Dataset.of(arrays, classes)
