"""Builds a dataset from arrays named x_train, y_train and so on, in any of their usual forms."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_baselines.datasets.arrays.array_records import as_records
from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.account import LEFT_OUT, Account, FileEntry, LeftOut
from flwr_baselines.datasets.common.dataset import TEST, TRAIN, USES, VAL, Dataset, Format
from flwr_baselines.datasets.common.names import class_name, in_class_order, split_of, unify
from flwr_baselines.datasets.common.unlabelled import Unlabelled, unlabelled_rows
from flwr_baselines.datasets.images.pixel_arrays import to_pixels
from flwr_baselines.datasets.records import to_dataset

Arrays = dict[str, NDArray[Any]]

_MOST_CLASSES = 100_000
_KINDS = {
    **dict.fromkeys(("x", "image", "images", "imgs", "data", "inputs"), "x"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "y"),
    **dict.fromkeys(("owner", "owners"), "owner"),
}


def from_arrays(
    given: Mapping[str, Any],
    names: Sequence[str] | None = None,
    as_given: bool = False,
    one_site: bool = False,
    form: Format | None = None,
    unlabelled: Unlabelled = None,
) -> Dataset:
    """Builds a `Dataset` from named arrays.

    The classes are the distinct training labels in order, so labels may count from 1 or be text. If
    `names` is given, even an empty list, a numeric label is instead the index of a model output, as
    in PyTorch.

    With `one_site`, the data is one site's among several, so it may evaluate on a class that only
    other sites train on.
    """
    meant = _meanings(list(given))
    named = {ours: np.asarray(given[theirs]) for ours, theirs in meant.items()}
    for absent, present in (("test", "train"), ("train", "test")):
        halves = {f"{v}_{absent}": named.get(f"{v}_{present}") for v in "xy"}
        if not halves.keys() & named.keys():
            named |= {n: half[:0] for n, half in halves.items() if half is not None and half.ndim}
    splits = ["train", "test", *(["val"] if named.keys() & {"x_val", "y_val"} else [])]
    if missing := [f"{v}_{s}" for s in splits for v in "xy" if f"{v}_{s}" not in named]:
        raise ValueError(f"it lacks {', '.join(missing)}; it holds {', '.join(given) or 'nothing'}")
    form, account, notes = form or Format(), Account(), list[str]()
    account.files = _entries(given, meant, splits)
    if form.targets in (None, "class"):
        named = _labelled_only(named, splits, unlabelled, account, notes)
        splits = [split for split in splits if split != "val" or named["y_val"].size]
    leading = "train" if named["x_train"].size else "test"
    if not named[f"x_{leading}"].size:
        raise ValueError("x_train is empty")
    x = {f"x_{split}": named[f"x_{split}"] for split in splits}
    in_rows = named[f"x_{leading}"].ndim == 2 and not as_given
    if as_given:
        x = {name: _as_given(name, inputs) for name, inputs in x.items()}
    elif not in_rows:
        x = dict(zip(x, to_pixels(x), strict=True))
    for split, (name, inputs) in zip(splits, x.items(), strict=True):
        if inputs.shape[1:] != x["x_train"].shape[1:]:
            raise ValueError(
                f"{name} has shape {named[name].shape}, x_train {named['x_train'].shape}"
            )
        if len(inputs) != (count := len(np.atleast_1d(named[f"y_{split}"]))):
            raise ValueError(f"{name} has {len(inputs):,} images, but y_{split} {count:,} labels")
        first = named[f"y_{leading}"]
        if first.ndim > 2 and count and named[f"y_{split}"].shape[1:] != first.shape[1:]:
            shapes = f"{named[f'y_{split}'].shape}, y_{leading} {first.shape}"
            raise ValueError(f"y_{split} has shape {shapes}")
    kind = form.encoding.targets if form.encoding else form.targets
    if (
        in_rows
        or form.encoding
        or not (kind == "class" or (kind is None and _are_classes(named[f"y_{leading}"])))
    ):
        y = [named[f"y_{split}"] for split in splits]
        if kind in (None, "class") and _are_classes(named[f"y_{leading}"]):
            y = [_labels(f"y_{split}", own) for split, own in zip(splits, y, strict=True)]
        owners = _owners(named, splits)
        dataset = to_dataset(as_records(splits, [*x.values()], y, owners, kind, as_given), form)
    else:
        dataset = _with_classes(x, named, splits if one_site else [leading], names, as_given)
    if unused := [entry.path for entry in account.files if entry.role == LEFT_OUT]:
        notes.append(
            f"Not used, because they are no split's images, labels or owners: {', '.join(unused)}."
        )
    sites = np.unique(_labels("owner_train", named.get("owner_train", np.empty(0))))
    notes = [*dataset.notes, *notes]
    return replace(dataset, notes=notes, account=account, owner_names=list(map(str, sites)))


def _entries(
    given: Mapping[str, Any], meant: Mapping[str, str], splits: list[str]
) -> list[FileEntry]:
    """Returns an entry for each array. A split's rows are counted only in its inputs' entry."""
    kinds = ("x", "y", "owner") if "owner_train" in meant else ("x", "y")
    read = {meant.get(f"{kind}_{split}"): (kind, split) for kind in kinds for split in splits}
    entries = []
    for name, array in given.items():
        if name in read:
            kind, split = read[name]
            entries.append(FileEntry(name, split, len(np.atleast_1d(array)) if kind == "x" else 0))
        else:
            entries.append(FileEntry(name, LEFT_OUT, reason="it is no part of a split"))
    return entries


def _labelled_only(
    named: Arrays, splits: list[str], stated: Unlabelled, account: Account, notes: list[str]
) -> Arrays:
    labels = [named[f"y_{split}"] for split in splits]
    sizes = [len(np.atleast_1d(named[f"x_{split}"])) for split in splits]
    if [own.size for own in labels] != sizes or any(own.dtype.kind not in "iuf" for own in labels):
        return named
    training = np.arange(sum(sizes)) < sizes[0]
    every = np.concatenate([own.ravel() for own in labels])
    rows = unlabelled_rows(every, training, stated, account, notes)
    if not rows.any():
        return named
    cause = f"the label {-1 if stated is None else stated}"
    account.left_out.append(LeftOut(int(rows.sum()), cause))
    notes.append(f"{rows.sum():,} rows are left out for {cause}.")
    named = dict(named)
    for split, own in zip(splits, np.split(rows, np.cumsum(sizes)[:-1]), strict=True):
        for name in named.keys() & {f"{kind}_{split}" for kind in ("x", "y", "owner")}:
            named[name] = named[name][~own] if len(named[name]) == len(own) else named[name]
    return named


def _are_classes(labels: NDArray[Any]) -> bool:
    try:
        _labels("", labels)
    except ValueError:
        # Non-numeric labels are left for the class reader to refuse, with the cause.
        return labels.dtype.kind not in "biuf"
    return True


def _with_classes(
    inputs: Arrays, named: Arrays, leading: list[str], names: Sequence[str] | None, as_given: bool
) -> Dataset:
    splits = [name.removeprefix("x_") for name in inputs]
    labels, notes = _spelt_alike({s: _labels(f"y_{s}", named[f"y_{s}"]) for s in splits}, named)
    classes, arrays = _classes(labels, leading, names), dict(inputs)
    position = {label: index for index, label in enumerate(classes)}
    for split, own in labels.items():
        if unknown := set(own) - position.keys():
            raise ValueError(f"y_{split} has the label {min(unknown)!r}, which y_train never has")
        arrays[f"y_{split}"] = np.array([position[label] for label in own], np.int64)
    known = names if names and len(names) == len(classes) else map(str, classes)
    return replace(Dataset.of(_pooled(arrays, named), list(known), as_given), notes=notes)


def _meanings(given: list[str]) -> dict[str, str]:
    """Maps each of our names, such as x_train, to the given name that stands for it."""
    ours = [f"{kind}_{split}" for kind in ("x", "y", "owner") for split in USES]
    meant = {name.lower(): name for name in given if name.lower() in ours}
    others = {} if rules.are_first() else _usual_names(given, _KINDS)
    if not any(name.startswith("y_") for name in others | meant) and not rules.are_first():
        others |= _usual_names(given, {"mask": "y", "masks": "y"})
    # Images without labels, such as a competition's test set, do not make a split.
    both = [s for s in USES if {f"x_{s}", f"y_{s}"} <= others.keys() | meant.keys()]
    return {name: own for name, own in others.items() if name.split("_")[1] in both} | meant


def _usual_names(given: list[str], kinds: Mapping[str, str]) -> dict[str, str]:
    """Finds names such as train_images, and returns them keyed by our name for each."""
    found: dict[str, str] = {}
    for name in given:
        words = re.split("[-_ ]", name.lower(), maxsplit=1)
        for kind, split in ((words[0], words[-1]), (words[-1], words[0])):
            if kind in kinds and split_of(split):
                found.setdefault(f"{kinds[kind]}_{split_of(split)}", name)
    return found


def _spelt_alike(labels: Arrays, named: Arrays) -> tuple[dict[str, list[Any]], list[str]]:
    listed = {split: own.tolist() for split, own in labels.items()}
    if any(own.size and own.dtype.kind != "U" for own in labels.values()):
        return listed, []
    spelt: dict[Any, set[str]] = {}
    for split, own in listed.items():
        owners = named.get(f"owner_{split}", np.zeros(len(own))).ravel().tolist()
        for owner, label in zip(owners, own, strict=False):
            spelt.setdefault(owner, set()).add(class_name(label))
    meaning, notes = unify([*spelt.values()])
    tidied = {split: list(map(class_name, own)) for split, own in listed.items()}
    return {split: [meaning.get(n, n) for n in own] for split, own in tidied.items()}, notes


def _classes(
    labels: dict[str, list[Any]], leading: list[str], names: Sequence[str] | None
) -> list[Any]:
    classes = sorted({label for split in leading for label in labels[split]})
    if isinstance(classes[0], str):
        return classes if rules.are_first() else in_class_order(classes)
    if names is None or classes[0] < 0:
        return classes
    top = max(max(own, default=0) for own in labels.values())
    return list(range(max(top + 1, len(names)))) if top < _MOST_CLASSES else classes


def _as_given(name: str, inputs: NDArray[Any]) -> NDArray[Any]:
    for entry in [inputs[key] for key in inputs.dtype.names or ()] or [inputs]:
        if entry.dtype.kind not in "biuf" or not np.isfinite(entry).all():
            raise ValueError(f"{name} must hold finite numbers")
    return np.ascontiguousarray(inputs.transpose(0, 2, 3, 1) if inputs.ndim == 4 else inputs)


def _pooled(arrays: Arrays, named: Arrays) -> Arrays:
    """Adds a supplied hold-out, and test images that have owners, to what the clients hold."""
    owned = "owner_train" in named
    splits = {"train": TRAIN}
    if "x_val" in arrays:
        splits["val"] = VAL
    if owned and "owner_test" in named:
        splits["test"] = TEST
    pooled = {name: arrays[name] for name in ("x_train", "y_train", "x_test", "y_test")}
    if len(splits) > 1:
        pooled |= {f"{v}_train": np.concatenate([arrays[f"{v}_{s}"] for s in splits]) for v in "xy"}
        sizes = [len(arrays[f"y_{split}"]) for split in splits]
        pooled["use"] = np.repeat(np.array([*splits.values()], np.int8), sizes)
    if owners := _owners(named, list(splits)):
        pooled["owner"] = np.concatenate(list(owners.values())).astype(np.int64)
    return pooled


def _owners(named: Arrays, splits: list[str]) -> Arrays:
    """Returns each example's owner, numbered from 0, for each split that has owners."""
    if "owner_train" not in named:
        return {}
    sites, owners = np.unique(_labels("owner_train", named["owner_train"])), {}
    for split in (s for s in splits if s != "test" or "owner_test" in named):
        name = f"owner_{split}"
        own = _labels(name, named.get(name, np.empty(0)))
        if len(own) != len(named[f"y_{split}"]) or {*own.tolist()} - {*sites.tolist()}:
            raise ValueError(f"{name} must give each of x_{split} an owner from owner_train")
        owners[split] = np.searchsorted(sites, own)
    return owners


def _labels(name: str, labels: NDArray[Any]) -> NDArray[Any]:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise ValueError(f"{name} has shape {labels.shape}; expected one label per image")
    if labels.dtype.kind in "SU":
        return (
            labels
            if labels.dtype.kind == "U"
            else np.char.decode(labels, "utf-8", "backslashreplace")
        )
    if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all() or (labels % 1).any():
        raise ValueError(f"{name} must hold whole numbers or class names")
    return labels.astype(np.int64)
