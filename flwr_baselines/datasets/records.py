"""Turns rows of inputs and targets (`Records`), from any source, into a `Dataset`."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.protocol import generator
from flwr_baselines.datasets.checks.columns import doubts_about_columns
from flwr_baselines.datasets.common.account import Account, Guess
from flwr_baselines.datasets.common.columns import Column, Summary, names_of, spreads_of
from flwr_baselines.datasets.common.dataset import (
    SKEW,
    TEST,
    TRAIN,
    Dataset,
    Format,
    Uncounted,
    vocabulary_of,
)
from flwr_baselines.datasets.common.encoding import (
    ITEM,
    MOST_CATEGORIES,
    Encoding,
    Profile,
    too_many_categories,
)
from flwr_baselines.datasets.common.lots import FOR_HOLDOUT, FOR_TEST, Lots, lots_of
from flwr_baselines.datasets.common.names import unify
from flwr_baselines.datasets.common.target_arrays import TargetArrays
from flwr_baselines.datasets.common.targets import encode_targets, summarise_targets
from flwr_baselines.datasets.text.chats import TokenisedChats
from flwr_baselines.datasets.text.tokens import Texts
from flwr_baselines.errors import InputError
from flwr_baselines.host.resources import free_memory
from partitions.sizes import exact

NOBODY = -1
TEST_SHARE = 0.2
_TEXTS_SHOWN = 3


@dataclass(frozen=True)
class Ready:
    """Inputs that need no encoding: decoded images, or whatever a model takes as it is."""

    array: NDArray[Any]
    are_pixels: bool
    facts: Mapping[str, Any] = field(default_factory=dict)
    """The `sizes` and `depth` of image files."""


@dataclass(frozen=True)
class Records:
    inputs: Mapping[str, Column] | Texts | TokenisedChats | Ready
    targets: Mapping[str, Column] | TargetArrays | NDArray[np.int64]
    """Target columns, an array for each row, or the next tokens of ready-made inputs."""
    uses: NDArray[np.int8]
    owners: NDArray[Any] | None = None
    """Each row's owner, numbered from 0. A test row's owner may be `NOBODY`."""
    notes: list[str] = field(default_factory=list)
    columns: Mapping[str, Column] = field(default_factory=dict)
    """Columns under their original names, for a partitioner to split by."""
    account: Account = field(default_factory=Account)
    owner_names: list[str] = field(default_factory=list)

    @property
    def groups(self) -> NDArray[Any]:
        return np.zeros(len(self.uses), np.int8) if self.owners is None else self.owners + 1


def with_test(records: Records, test: float | str | None, form: Format) -> Records:
    """Marks a share of the rows as test rows, unless the data has its own test rows."""
    if (records.uses == TEST).any():
        if isinstance(test, float) and test:
            records.notes.append("No share is drawn for data.test: the data has its own test rows.")
        return records
    share = TEST_SHARE if test is None else 0 if isinstance(test, str) else test
    if test is None:
        guess = Guess(f"{TEST_SHARE:.0%} of each owner's rows are drawn to test on", "data.test")
        records.account.guesses.append(guess)
    if share and form.splits_by_lot:
        is_drawn = (records.uses == TRAIN) & (_lots(records)[:, FOR_TEST] < share)
        return replace(records, uses=np.where(is_drawn, TEST, records.uses).astype(np.int8))
    return with_test_drawn(records, share) if share else records


def _lots(records: Records) -> Lots:
    """Draws each row's lots from its raw cells, since the encoding depends on the other rows."""
    inputs, targets = records.inputs, records.targets
    columns = [
        part[name].cells().tolist()
        for part in (inputs, targets)
        if isinstance(part, Mapping)
        for name in sorted(part)
    ]
    if isinstance(inputs, Texts):
        columns.append(inputs.texts.tolist())
    elif isinstance(inputs, TokenisedChats):
        columns.append([zlib.crc32(row[row >= 0].tobytes()) for row in inputs.inputs])
    elif isinstance(inputs, Ready):
        columns.append([zlib.crc32(row.tobytes()) for row in inputs.array])
    rows = (ascii(cells).encode() for cells in zip(*columns, strict=True))
    return lots_of(rows, records.groups.tolist())


@contextmanager
def blamed_on_source(source: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None


def with_test_drawn(records: Records, share: float) -> Records:
    """Marks a share of each owner's rows as test rows.

    The draw depends only on the owner's number of rows, so a deployed site draws the same rows.
    """
    uses, groups = records.uses.copy(), records.groups
    rows = np.flatnonzero(uses == TRAIN)
    rows = rows[np.argsort(groups[rows], kind="stable")]
    for own in np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1):
        count = int(len(own) * exact(share))
        uses[own[generator(0, "test", len(own)).permutation(len(own))[:count]]] = TEST
    return replace(records, uses=uses, owners=None if share == 1 else records.owners)


def to_dataset(records: Records, form: Format) -> Dataset:
    """Encodes the records with `form.encoding`, or else with an encoding learnt from them."""
    if form.targets is None and _has_label_lists(records):
        form = replace(form, targets="labels")
    profile = _profile(records, form)
    encoding = form.encoding or Encoding.of([profile])
    if encoding.shape == (0,) and (records.uses == TRAIN).any():
        raise ValueError("it has no column with values to learn from")
    notes = [*records.notes, *_doubts(profile, encoding, records)]
    if isinstance(records.inputs, Mapping) and isinstance(records.targets, Mapping):
        training, has_classes = records.uses == TRAIN, encoding.targets == "class"
        notes += doubts_about_columns(records.inputs, records.targets, training, has_classes)
    account = replace(records.account, rows_used=len(records.uses))
    inputs, uses, owners, columns = records.inputs, records.uses, records.owners, records.columns
    if isinstance(inputs, Texts) and encoding.targets == "token":
        keys = records.groups.astype(np.int64) * (TEST + 1) + uses
        if SKEW in columns:  # A window has the text of one group only.
            keys = keys * len(columns[SKEW].values) + columns[SKEW].codes
        order = np.argsort(keys, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
        windows, labels, counts = inputs.in_windows(groups, encoding)
        firsts = np.repeat([group[0] for group in groups], counts)
        inputs, uses = Ready(windows, False), uses[firsts]
        owners = None if owners is None else owners[firsts]
        columns = {name: column.at(firsts) for name, column in columns.items()}
    elif isinstance(inputs, TokenisedChats):
        labels, inputs = inputs.labels, Ready(inputs.inputs, False)
    elif isinstance(records.targets, TargetArrays):
        labels = records.targets.encoded(encoding)
        notes += records.targets.doubts(encoding)
    else:
        given = records.targets
        labels = given if isinstance(given, np.ndarray) else encode_targets(given, encoding)
    if isinstance(inputs, Texts):
        tokens, cut = inputs.each_alone(encoding)
        if cut:
            notes.append(f"{cut:,} texts are cut to {tokens.shape[1]}; data.window takes more.")
        inputs = Ready(tokens, False)

    held = uses != TEST if owners is None else owners != NOBODY
    arrays: dict[str, NDArray[Any]] = {}
    for split, rows in (("train", held), ("test", uses == TEST)):
        x = (
            _taken(inputs.array, rows)
            if isinstance(inputs, Ready)
            else as_matrix(inputs, rows, encoding)
        )
        arrays |= {f"x_{split}": x, f"y_{split}": _taken(labels, rows)}
    if uses[held].any():
        arrays["use"] = uses[held]
    if owners is not None:
        arrays["owner"] = owners[held].astype(np.int64)
    # With token targets, an example is not a row.
    if form.splits_by_lot and encoding.targets != "token":
        arrays["lot"] = _lots(records)[held, FOR_HOLDOUT]
    texts = records.inputs
    if isinstance(
        texts := texts.tokenizer.texts if isinstance(texts, TokenisedChats) else texts, Texts
    ):
        notes += texts.doubts([arrays["x_train"], arrays["x_test"]])
        first = arrays["x_train"][np.flatnonzero(uses[held] == TRAIN)[:_TEXTS_SHOWN]]
        account.first_texts = [texts.shown(tokens, encoding) for tokens in first]
        account.guesses = [*account.guesses, *texts.guesses(arrays["x_train"].shape[1])]
    dataset = Dataset.of(arrays, encoding.outputs, as_given=encoding.inputs != "pixels")
    return replace(
        dataset,
        **(inputs.facts if isinstance(inputs, Ready) else {}),
        profile=profile,
        encoding=encoding,
        notes=notes,
        account=account,
        owner_names=records.owner_names,
        columns={name: Column(c.values, _taken(c.codes, held)) for name, c in columns.items()},
    )


def _has_label_lists(records: Records) -> bool:
    columns = records.targets.values() if isinstance(records.targets, Mapping) else ()
    names = (name for column in columns if not column.is_numeric for name in column.values)
    return any(name.startswith(ITEM) for name in names)


def _taken(array: NDArray[Any], rows: NDArray[np.bool_]) -> NDArray[Any]:
    """Selects rows. Consecutive rows are not copied, so a memory-mapped file stays mapped."""
    first, count = int(rows.argmax()), int(rows.sum())
    return array[first : first + count] if rows[first : first + count].all() else array[rows]


def _counted(records: Records, uncounted: Uncounted | None) -> NDArray[np.bool_]:
    """The rows that the encoding is learnt from."""
    counted: NDArray[np.bool_] = records.uses == TRAIN
    if uncounted is not None:
        owners = records.owners
        held = np.flatnonzero(records.uses != TEST if owners is None else owners != NOBODY)
        counted[held[list(uncounted.rows)]] = False
        if owners is not None:
            counted &= ~np.isin(owners, uncounted.owners)
    return counted


def _profile(records: Records, form: Format) -> Profile:
    inputs, training, groups = records.inputs, _counted(records, form.uncounted), records.groups
    if isinstance(inputs, TokenisedChats):
        return inputs.profile()
    if isinstance(records.targets, np.ndarray):
        assert isinstance(inputs, Ready)
        vocabulary = max(vocabulary_of(inputs.array), vocabulary_of(records.targets))
        form_of: Any = {"shape": inputs.array.shape[1:], "dtype": inputs.array.dtype.name}
        return Profile("given", vocabulary=vocabulary, wanted="token", **form_of)
    if not (records.targets or isinstance(inputs, Texts)):
        raise ValueError("it has no target, and no text to learn from itself")
    if isinstance(records.targets, TargetArrays):
        facts = records.targets.facts()
    else:
        targets = summarise_targets(records.targets, form.targets, training, groups)
        facts = {"targets": targets, "wanted": form.targets}
    if isinstance(inputs, Texts):
        return inputs.profile(training, **facts)
    if not isinstance(inputs, Ready):
        each = {n: _summary(n, c.at(training), groups[training]) for n, c in sorted(inputs.items())}
        return Profile("columns", each, **facts)
    if inputs.are_pixels:
        return Profile("pixels", **facts)
    dtype, vocabulary = inputs.array.dtype, vocabulary_of(inputs.array)
    shape = inputs.array.shape[1:]
    return Profile("given", vocabulary=vocabulary, shape=shape, dtype=dtype.name, **facts)


def _summary(name: str, column: Column, owners: NDArray[Any]) -> Summary:
    if column.is_numeric:
        return Summary(spreads_of(column, owners))
    if (count := len(column.present())) > MOST_CATEGORIES:
        raise ValueError(too_many_categories(name, count))
    return Summary(names=names_of(column, np.zeros_like(owners)), has_text=bool(count))


def _doubts(profile: Profile, encoding: Encoding, records: Records) -> list[str]:
    notes, rows = [], int((records.uses == TRAIN).sum())
    for name, own in profile.features.items():
        if len(own.all_names) > max(rows / 2, 20):
            notes.append(f"The column {name} has another value in most rows; data.ignore drops it.")
    if encoding.targets == "class":
        notes += unify(next(iter(profile.targets.values())).names)[1]
    return notes


def as_matrix(
    columns: Mapping[str, Column], rows: NDArray[np.bool_], encoding: Encoding
) -> NDArray[np.float32]:
    """Encodes the rows as a matrix of standardised numbers and one-hot categories.

    A missing number becomes the mean, which is 0. A missing or unknown category is all zeros.
    """
    count, (width,) = int(rows.sum()), encoding.shape
    if (needed := 4 * count * width) > free_memory() / 2:
        raise ValueError(
            f"{count:,} rows of {width:,} inputs take {needed / 1e9:,.1f} GB, over half of the "
            "free memory; name columns with many categories in data.ignore"
        )
    matrix, start = np.zeros((count, width), np.float32), len(encoding.numbers)
    for index, (name, (mean, deviation)) in enumerate(encoding.numbers.items()):
        if not (column := columns[name]).is_numeric:
            raise ValueError(f"the column {name} has text here, and numbers at the other sites")
        scaled = np.nan_to_num((column.values - mean) / deviation).astype(np.float32)
        matrix[:, index] = scaled[column.codes[rows]]
    for name, known in encoding.categories.items():
        place, column = {each: start + k for k, each in enumerate(known)}, columns[name].as_names()
        marked = np.array([place.get(value, -1) for value in column.values])[column.codes[rows]]
        matrix[np.flatnonzero(marked >= 0), marked[marked >= 0]] = 1
        start += len(known)
    return matrix
