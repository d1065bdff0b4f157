"""Reads a user's images from <split>/<class>/* or <site>/<split>/<class>/*, and Tiny-ImageNet."""

import logging
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.cache import cached
from flwr_baselines.datasets.common.dataset import TRAIN, Dataset, Format
from flwr_baselines.datasets.common.names import in_class_order, unify
from flwr_baselines.datasets.images.decoding import decode_all, survey
from flwr_baselines.datasets.images.listing import Item, Listing
from flwr_baselines.errors import InputError, suggest

_log = logging.getLogger(__name__)


def folder(
    root: str, form: Format | None = None, by_site: bool = False, one_site: bool = False
) -> Dataset:
    """Reads a folder of images.

    With `one_site`, the folder is one site's among several, so it may evaluate on a class that only
    other sites train on.
    """
    base, listing = _existing(root), Listing()
    if (base / "wnids.txt").is_file():
        return tiny_imagenet(root, form)
    listing.add_root(base, by_site)
    if not listing.pool and not listing.test:
        raise InputError(f"data.root: {base} has no images under train/<class>/")
    return _load(base, listing, form or Format(), one_site)


def tiny_imagenet(root: str, form: Format | None = None) -> Dataset:
    """Reads Tiny-ImageNet. Its test images have no labels, so val/ is the test set, as is usual."""
    base, listing = _existing(root), Listing()
    base = inner if (inner := base / "tiny-imagenet-200").is_dir() else base
    try:
        lines = (base / "val" / "val_annotations.txt").read_text("utf-8-sig").splitlines()
        rows = [cells[:2] for line in lines if (cells := re.findall(r'[^\s,;"]+', line))]
        listing.test = [Item(base / "val" / "images" / file, label) for file, label in rows]
        listing.pool = listing.classes(base / "train", TRAIN, 0)
        listing.unused = sorted({*base.glob("val/images/[!.]*")} - {i.path for i in listing.test})
        return _load(base, listing, form or Format(), one_site=False)
    except InputError:
        raise
    except (FileNotFoundError, ValueError) as error:
        raise InputError(
            f"data.root: {base} is not the unpacked tiny-imagenet-200: {error}"
        ) from None


def _existing(root: str) -> Path:
    if not Path(root).is_dir():
        raise InputError(f"data.root: there is no folder {root}")
    return Path(root)


def _load(root: Path, listing: Listing, form: Format, one_site: bool) -> Dataset:
    files = [item.path for item in (*listing.pool, *listing.test)]
    if (annotations := root / "val" / "val_annotations.txt").is_file():
        files.append(annotations)
    identity = [str(root), form, listing.by_site, one_site, rules.in_force()]
    dataset = cached("folder", identity, files, partial(_decode, listing, form, one_site))
    return replace(dataset, notes=[*listing.notes, *dataset.notes], account=listing.account(root))


def _decode(listing: Listing, form: Format, one_site: bool, entry: Path | None) -> Dataset:
    pool, test = listing.pool, listing.test
    everything, spelt = [*pool, *test], defaultdict(set)
    for item in everything:
        spelt[item.owner].add(item.label)
    meaning, notes = unify([*spelt.values()])
    leading = [item for item in pool if item.use == TRAIN] or test
    classes = in_class_order(meaning[item.label] for item in (everything if one_site else leading))
    labels = {name: label for label, name in enumerate(classes)}
    if stray := next((item for item in everything if meaning[item.label] not in labels), None):
        raise InputError(
            f"{stray.path.parent}: the class {stray.label} has no training images; "
            + suggest(stray.label, classes)
        )
    _log.info("Decoding %s images, once.", f"{len(everything):,}")
    found = survey([item.path for item in leading], [item.path for item in everything], form)
    arrays: dict[str, Any] = {}
    for split, items in (("train", pool), ("test", test)):
        file = entry and entry / f"x_{split}.npy"
        arrays[f"x_{split}"] = decode_all([item.path for item in items], found, file)
        arrays[f"y_{split}"] = np.array([labels[meaning[item.label]] for item in items], np.int64)
    if any(item.use != TRAIN for item in pool):
        arrays["use"] = np.array([item.use for item in pool], np.int8)
    if listing.by_site:
        arrays["owner"] = np.array([item.owner for item in pool], np.int64)
    facts: Any = {"sizes": found.sizes, "depth": found.depth, "notes": notes + found.notes}
    return replace(Dataset.of(arrays, classes), **facts, owner_names=listing.site_names)
