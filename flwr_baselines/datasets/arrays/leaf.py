"""Reads LEAF's JSON files (Caldas et al. 2018, arXiv 1812.01097). Each user becomes an owner."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.account import Account, FileEntry, LeftOut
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

User = tuple[str, list[Any], list[Any]]
"""A name, and that user's x and y."""

_SIDE = 28
_TWEET = 4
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
        raise KeyProblem(
            "data.test", "must be a fraction here, not a file; LEAF's test files lie in test/"
        )
    files, wanted = _files(Path(root)), form or Format()

    def decode(entry: Path | None) -> Dataset:
        with blamed_on_source(root):
            records = _records(
                files, one_site, partial(Texts, tokenizer=tokenizer, window=window), wanted
            )
            return to_dataset(with_test(records, test, wanted), wanted)

    identity = [root, wanted, one_site, test, tokenizer, window, rules.in_force()]
    return cached("leaf", identity, [path for path, _ in files], decode)


def _files(root: Path) -> list[tuple[Path, int]]:
    """Finds LEAF's files, each with its split.

    LEAF's scripts leave train/ and test/ in data/, beside the output of the intermediate stages.
    """
    for base in (root, root / "data"):
        splits = {p: USES[s] for p in sorted(base.glob("*/")) if (s := split_of(p.name))}
        for places in (splits, {base / "all_data": TRAIN}, {base: TRAIN}):
            found = [(f, use) for p, use in places.items() for f in sorted(p.glob("[!.]*.json"))]
            if found:
                return sorted(found, key=lambda file: file[1])
    if not root.is_file():
        raise KeyProblem("data.root", f"{root} has none of LEAF's files, such as train/*.json")
    return [(root, TRAIN)]


def _users(path: Path) -> Iterator[User]:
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


class _NoPixels(ValueError):
    """Rows of 784 numbers are not on the scale of pixels, as in FedProx's standardised MNIST."""


def _records(
    files: list[tuple[Path, int]], one_site: bool, texts: Callable[[Any], Texts], form: Format
) -> Records:
    try:
        pieces, targets, users, uses, account = _read(files, as_pixels=True)
    except _NoPixels:
        pieces, targets, users, uses, account = _read(files, as_pixels=False)
    if not pieces:
        raise ValueError("it has no examples")
    if len(shapes := {piece.shape[1:] for piece in pieces}) > 1:
        raise ValueError(
            f"its users' x differ in their shape: {', '.join(map(str, sorted(shapes)))}"
        )
    every, marks = np.concatenate(pieces), np.array(uses, np.int8)
    inputs: Any = Ready(every, True)
    if every.dtype == object:
        inputs = texts(every)
    elif every.ndim == 2:
        inputs = {f"{index:06d}": Column.of(column) for index, column in enumerate(every.T)}
    training = in_class_order(user for user, use in zip(users, uses, strict=True) if use == TRAIN)
    number = {name: index for index, name in enumerate(training)}
    owners = np.array([number.get(user, NOBODY) for user in users], np.int32)
    marks[owners == NOBODY] = TEST
    found = {"y": _labels(targets, form)} if targets else {}
    if one_site:
        return Records(inputs, found, marks, account=account)
    return Records(inputs, found, marks, owners, account=account, owner_names=training)


def _labels(targets: list[Any], form: Format) -> Column:
    """Returns the targets as a column. In all of LEAF's datasets, a whole number is a class."""
    labels = np.array(targets)
    with suppress(ValueError):  # Numbers may be saved as text.
        labels = labels.astype(np.float64) if labels.dtype.kind == "U" else labels
    column = Column.of(labels)
    is_whole = column.is_numeric and not (column.values % 1).any()
    if is_whole and form.targets is None and not rules.are_before_third():
        return column.as_names()
    return column


def _read(
    files: list[tuple[Path, int]], as_pixels: bool
) -> tuple[list[Any], list[Any], list[str], list[int], Account]:
    """Returns each user's inputs, each example's target, user and split, and an `Account`."""
    pieces, targets, users, uses = list[Any](), list[Any](), list[str](), list[int]()
    account, names = Account(), {use: name for name, use in USES.items()}
    for path, use in files:
        found, rows = list(_users(path)), 0
        _require_known_set(path, found)
        is_shakespeare = _are_sliding_windows(found)
        for name, x, y in found:
            rows += len(x)
            if isinstance(x[0], str) and (is_shakespeare or _was_next_character(y)):
                own, y = np.array(_continued(x, y), object), []
                account.left_out += [LeftOut(len(x) - len(own), "joined to the window before")]
            elif isinstance(x[0], str) or not _is_numbers(x[0]):
                own = np.array([*map(_text_in, x)], object)
            elif (own := np.array(x, np.float64)).shape[1:] == (_SIDE**2,) and as_pixels:
                try:
                    (own,) = to_pixels({f"{path}: x": own.reshape(-1, _SIDE, _SIDE)})
                except ValueError as error:
                    raise _NoPixels from error
            elif np.isinf(own).any() or own.ndim != 2:
                raise InputError(
                    f"{path}: the user {name} has an x that is no row of finite numbers"
                )
            pieces.append(own)
            targets += y
            users += [name] * len(own)
            uses += [use] * len(own)
        account.files.append(FileEntry(str(path), names[use], rows))
    return pieces, targets, users, uses, account


def _require_known_set(path: Path, users: list[User]) -> None:
    for _, x, y in users:
        if isinstance(y[0], dict | list):
            raise InputError(
                f"{path} has lists of tokens as its targets, as LEAF's Reddit does, which is not "
                "read; give each user's comments as a table with data.text and data.owner"
            )
        if (
            isinstance(x[0], str)
            and x[0].endswith((".jpg", ".png"))
            and not rules.are_before_third()
        ):
            raise InputError(
                f"{path} names image files, as LEAF's CelebA does, which is not read; list the "
                "images in a table with data.target and data.owner"
            )


def _are_sliding_windows(users: list[User]) -> bool:
    """Whether this is Shakespeare: texts of one length, each with the next character as its y."""
    if not all(isinstance(each[0], str) for _, x, y in users for each in (x, y)):
        return False
    lengths = {len(text) for _, x, _ in users for text in x}
    following = {label for _, _, y in users for label in y}
    are_characters = all(len(str(label)) == 1 for label in following)
    return len(lengths) == 1 and are_characters and not all(map(str.isdigit, following))


def _was_next_character(y: list[Any]) -> bool:
    return rules.are_before_third() and isinstance(y[0], str) and len(y[0]) == 1


def _text_in(row: Any) -> Any:
    """Returns a row's text. A Sent140 row is: id, date, query, user, tweet, and maybe the split."""
    if isinstance(row, str):
        return row
    return row[_TWEET] if len(row) == _TWEET + 2 and not rules.are_before_third() else row[-1]


def _is_numbers(row: list[Any]) -> bool:
    with suppress(ValueError, TypeError):
        return np.array(row, np.float64).size > 0
    return False


def _continued(windows: list[str], nexts: list[str]) -> list[str]:
    """Rebuilds the texts from Shakespeare's windows, which each advance by one character."""
    texts: list[list[str]] = []
    expected = None
    for window, following in zip(windows, nexts, strict=True):
        if window != expected:
            texts.append([window])
        texts[-1].append(following)
        expected = window[1:] + following
    return ["".join(text) for text in texts]
