"""LEAF's JSON files (Caldas et al. 2018, arXiv 1812.01097), in which each user is an owner."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from flwr_baselines.datasets.common.cache import cached
from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.common.dataset import TEST, TRAIN, USES, Dataset, Format
from flwr_baselines.datasets.common.names import in_class_order, split_of
from flwr_baselines.datasets.images.pixel_arrays import to_pixels
from flwr_baselines.datasets.records import (
    NOBODY,
    Ready,
    Records,
    blamed_on_source,
    to_dataset,
    with_test,
)
from flwr_baselines.datasets.text.tokens import CHARACTERS, Texts
from flwr_baselines.errors import InputError, KeyProblem
from flwr_baselines.host.resources import free_memory

_SIDE = 28
# Python's lists of floats take about this many times the room of their JSON.
_ROOM_NEEDED = 10


def leaf(
    root: str,
    form: Format | None = None,
    one_site: bool = False,
    test: float | str | None = None,
    tokenizer: str = CHARACTERS,
    window: int | None = None,
) -> Dataset:
    if isinstance(test, str):
        raise KeyProblem("data.test", "is a share here; LEAF's test files lie in test/")
    files, wanted = _files(Path(root)), form or Format()

    def decode(entry: Path | None) -> Dataset:
        with blamed_on_source(root):
            records = _records(files, one_site, tokenizer, window)
            return to_dataset(with_test(records, test), wanted)

    identity = [root, wanted, one_site, test, tokenizer, window]
    return cached("leaf", identity, [path for path, _ in files], decode)


def _files(root: Path) -> list[tuple[Path, int]]:
    """LEAF's scripts leave train/ and test/ in data/, beside the stages that led to them."""
    for base in (root, root / "data"):
        splits = {p: USES[s] for p in sorted(base.glob("*/")) if (s := split_of(p.name))}
        for places in (splits, {base / "all_data": TRAIN}, {base: TRAIN}):
            found = [(f, use) for p, use in places.items() for f in sorted(p.glob("[!.]*.json"))]
            if found:
                return sorted(found, key=lambda file: file[1])
    if not root.is_file():
        raise KeyProblem("data.root", f"{root} has none of LEAF's files, such as train/*.json")
    return [(root, TRAIN)]


def _users(path: Path) -> Iterator[tuple[str, list[Any], list[Any]]]:
    if _ROOM_NEEDED * (size := path.stat().st_size) > free_memory():
        raise InputError(f"{path} has {size / 1e9:,.1f} GB, over a tenth of the free memory")
    try:
        users = json.loads(path.read_bytes())["user_data"]
        each = [(str(name), list(own["x"]), list(own["y"])) for name, own in users.items()]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not one of LEAF's files ({cause})") from None
    for name, x, y in sorted(each, key=lambda user: user[0]):
        if len(x) != len(y):
            raise InputError(f"{path}: the user {name} has {len(x):,} x, but {len(y):,} y")
        if x:
            yield name, x, y


def _records(
    files: list[tuple[Path, int]], one_site: bool, tokenizer: str, window: int | None
) -> Records:
    pieces, targets, users, uses = list[Any](), list[Any](), list[str](), list[int]()
    for path, use in files:
        for name, x, y in _users(path):
            if isinstance(x[0], str) and isinstance(y[0], str) and len(y[0]) == 1:
                own, y = np.array(_continued(x, y), object), []
            elif isinstance(x[0], str) or not _is_numbers(x[0]):  # Sent140's text comes last.
                own = np.array([row if isinstance(row, str) else row[-1] for row in x], object)
            elif (own := np.array(x, np.float64)).shape[1:] == (_SIDE**2,):
                (own,) = to_pixels({f"{path}: x": own.reshape(-1, _SIDE, _SIDE)})
            elif np.isinf(own).any():
                raise InputError(f"{path}: the user {name} has an x that is infinite")
            pieces.append(own)
            targets += y
            users += [name] * len(own)
            uses += [use] * len(own)
    if not pieces:
        raise ValueError("it has no examples")
    every, marks = np.concatenate(pieces), np.array(uses, np.int8)
    inputs: Any = Ready(every, True)
    if every.dtype == object:
        inputs = Texts(every, tokenizer, window)
    elif every.ndim == 2:
        inputs = {f"{index:06d}": Column.of(column) for index, column in enumerate(every.T)}
    training = in_class_order(user for user, use in zip(users, uses, strict=True) if use == TRAIN)
    number = {name: index for index, name in enumerate(training)}
    owners = np.array([number.get(user, NOBODY) for user in users], np.int32)
    marks[owners == NOBODY] = TEST
    labels = np.array(targets)
    with suppress(ValueError):  # Numbers may be saved as text.
        labels = labels.astype(np.float64) if labels.dtype.kind == "U" else labels
    found = {"y": Column.of(labels)} if targets else {}
    return Records(inputs, found, marks, None if one_site else owners)


def _is_numbers(row: list[Any]) -> bool:
    with suppress(ValueError):
        return np.array(row, np.float64).size > 0
    return False


def _continued(windows: list[str], nexts: list[str]) -> list[str]:
    """Shakespeare comes as windows that move on by one character. These are the texts again."""
    texts: list[list[str]] = []
    expected = None
    for window, following in zip(windows, nexts, strict=True):
        if window != expected:
            texts.append([window])
        texts[-1].append(following)
        expected = window[1:] + following
    return ["".join(text) for text in texts]
