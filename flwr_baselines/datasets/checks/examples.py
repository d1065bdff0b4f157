"""Checks that a dataset's test examples and classes make sense beside its training examples."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_baselines.datasets.common.dataset import TRAIN, Dataset
from flwr_baselines.datasets.common.encoding import labels_in

_FEWEST_ROWS = 20
# Honest data has a few repeats too.
_SHARE_REPEATED = 0.05
_BYTES_SAMPLED = 256
_ROWS_AT_ONCE = 2**14


def checked(dataset: Dataset, task_is_stated: bool, one_site: bool) -> Dataset:
    """Returns the dataset with warnings added to `notes`, and serious problems in `faults`.

    A new run is refused if there is any fault.
    """
    training = np.flatnonzero(dataset.uses == TRAIN)
    if not len(training):
        return dataset
    notes, faults = _repeats(dataset, training), list[str]()
    if dataset.targets == "class":
        trained = np.bincount(np.asarray(dataset.labels)[training], minlength=len(dataset.classes))
        notes += _combined_labels(dataset.classes)
        if crowded := _own_classes(dataset, trained):
            text, is_surely_wrong = crowded
            (faults if is_surely_wrong and not task_is_stated else notes).append(text)
        # A site may well test on classes that only other sites have.
        elif not one_site and (untrained := _untrained(dataset, trained)):
            text, are_all = untrained
            (faults if are_all else notes).append(text)
    return replace(dataset, notes=[*dataset.notes, *notes], faults=faults)


def _repeats(dataset: Dataset, training: NDArray[np.int64]) -> list[str]:
    x_train, y_train, x_test, y_test = (
        dataset.arrays[name] for name in ("x_train", "y_train", "x_test", "y_test")
    )
    if len(x_test) < _FEWEST_ROWS // 2 or not x_test[:1].nbytes:
        return []
    known = (_fingerprints(x_train) + 3 * _fingerprints(y_train))[training]
    order = np.argsort(known)
    asked = _fingerprints(x_test) + 3 * _fingerprints(y_test)
    places = np.searchsorted(known[order], asked).clip(max=len(known) - 1)
    suspects = np.flatnonzero(known[order][places] == asked)
    twins = training[order][places[suspects]]
    count = sum(
        x_test[a].tobytes() == x_train[b].tobytes() for a, b in zip(suspects, twins, strict=True)
    )
    if count <= max(_SHARE_REPEATED * len(x_test), 1):
        return []
    return [
        f"{count:,} of the {len(x_test):,} test examples are also training examples, so the test "
        "scores may be too high."
    ]


def _fingerprints(array: NDArray[Any]) -> NDArray[np.uint64]:
    """Hashes each example to a number. For a large example, only a sample of its bytes is used."""
    width = array[:1].nbytes
    rng = np.random.default_rng(0)
    sampled = np.sort(rng.permutation(width)[:_BYTES_SAMPLED])
    factors = rng.integers(2**63, size=len(sampled), dtype=np.uint64)
    found = []
    for start in range(0, len(array), _ROWS_AT_ONCE):
        block = np.ascontiguousarray(array[start : start + _ROWS_AT_ONCE])
        found.append(block.view(np.uint8).reshape(len(block), width)[:, sampled] @ factors)
    return np.concatenate(found)


def _own_classes(dataset: Dataset, trained: NDArray[np.int64]) -> tuple[str, bool] | None:
    """Detects that nearly every row has its own class.

    Returns a message and whether the classes look like free text, or None if all is well.
    """
    rows, classes = int(trained.sum()), int(np.count_nonzero(trained))
    if rows < _FEWEST_ROWS or np.count_nonzero(trained == 1) <= rows / 2:
        return None
    text = f"Nearly every row has its own class: there are {classes:,} in {rows:,} training rows."
    if all(name.lstrip("-").replace(".", "").isdigit() for name in dataset.classes):
        return f"{text} For numbers, set task to regression.", False
    advice = (
        "To learn a free text, name it in data.text and give no target, which is the task "
        "next_token. For answers to prompts, name it in data.response. For "
        "lists of labels, set task to multilabel."
    )
    return f"{text} {advice}", True


def _untrained(dataset: Dataset, trained: NDArray[np.int64]) -> tuple[str, bool] | None:
    """Detects test rows whose class is in no training row.

    Returns a message and whether that is true of all test rows, or None if there are no such rows.
    """
    tested = np.asarray(dataset.arrays["y_test"])
    if not len(strange := tested[trained[tested] == 0]):
        return None
    odd, usual = dataset.classes[strange[0]], dataset.classes[int(trained.argmax())]
    if len(strange) == len(tested) > 1:
        problem = "No test row has a class that was trained"
        return f"{problem}: the test rows have {odd!r}, and the training rows {usual!r}.", True
    rows = f"{len(strange):,} of the {len(tested):,} test rows"
    return f"{rows} have a class that no training row has, such as {odd!r}.", False


def _combined_labels(classes: list[str]) -> list[str]:
    known = set(classes)
    combined = [name for name in classes if len(own := labels_in(name)) > 1 and {*own} <= known]
    if len(combined) < 2:
        return []
    return [f"Classes such as {combined[0]!r} combine others. For lists, set task to multilabel."]
