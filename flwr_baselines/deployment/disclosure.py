"""Decides what a site reveals about its data in the handshake, and what it withholds."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_baselines.datasets.common.columns import Summary
from flwr_baselines.datasets.common.dataset import TRAIN, Dataset
from flwr_baselines.datasets.common.encoding import Profile, are_classes
from flwr_baselines.deployment.handshake import Description
from flwr_baselines.deployment.policy import Refusal
from partitions.sizes import Indices

# Whole numbers from 0 to this are taken for classes, however rarely they repeat.
_SMALL_NUMBER = 20
_FEWEST_TO_TELL, _MANY_CATEGORIES = 8, 20


def described(dataset: Dataset, own: Dataset, min_count: int) -> Description:
    """Describes a site's data, leaving out whatever would reveal individual rows.

    Args:
        dataset: The site's data, in the form that the server has asked about.
        own: The same in its own form, whose encoding has every category that occurs.
        min_count: The fewest rows that a name or a statistic must rest on.

    Raises:
        Refusal: If a column identifies its rows.
    """
    whole = Description.of(dataset)
    sizes = [size for size in whole.sizes if size[2] >= min_count]
    whole = whole.model_copy(update={"sizes": sizes or [(*whole.size, min_count)]})
    if (profile := dataset.profile) is None:
        return whole
    counts = _category_counts(own)
    features = {
        name: _common_part(summary, counts.get(name), min_count)
        for name, summary in profile.features.items()
    }
    targets = {
        name: _common_part(summary, None, min_count) for name, summary in profile.targets.items()
    }
    classes = whole.classes
    if _has_numbers_to_keep(profile, len(dataset.labels)):
        targets = {n: Summary(each.spreads, withheld=True) for n, each in targets.items()}
        classes = list(targets)
    alphabet = _common_characters(own, min_count) if min_count > 1 else profile.alphabet
    profile = replace(profile, features=features, targets=targets, alphabet=alphabet)
    return whole.model_copy(update={"profile": profile, "classes": classes})


def require_enough_rows(own: Dataset, training: Indices, min_count: int) -> None:
    """Refuses to train if the site, or any of its classes, has fewer than `min_count` rows.

    These cannot simply be withheld: training reveals the number of rows and the classes' names.
    """
    if min_count == 1:
        return
    reason = f"this site's policy has min_count {min_count}, and "
    if len(training) < min_count:
        raise Refusal(reason + "it has fewer training rows")
    if own.targets not in ("class", "labels", "mask") or (
        own.profile and _has_numbers_to_keep(own.profile, len(own.labels))
    ):
        return
    counts = _rows_with_each_class(own, np.asarray(own.labels)[training])
    # Target columns of 0 and 1 are named in the config, so their names are no secret.
    is_named = own.profile is not None and list(own.profile.targets) == own.classes
    for name, count in zip(own.classes, counts, strict=True):
        if count < min_count and not is_named and not (own.targets == "mask" and name == "0"):
            detail = f"The class {name} has {count}; remove it, or state it in data.encoding"
            raise Refusal(reason + "one of its classes has fewer training rows", detail)


def _rows_with_each_class(dataset: Dataset, labels: NDArray[Any]) -> list[int]:
    if dataset.targets == "labels":
        return [int(count) for count in labels.sum(axis=0)]
    present = np.concatenate([*map(np.unique, labels)]) if labels.ndim > 1 else labels
    return [int(count) for count in np.bincount(present, minlength=len(dataset.classes))]


def _category_counts(own: Dataset) -> dict[str, dict[str, int]]:
    """Counts the training rows by column and category. Refuses a column that identifies rows."""
    if own.encoding is None or not own.encoding.categories:
        return {}
    marked = np.asarray(own.arrays["x_train"])[own.uses == TRAIN, len(own.encoding.numbers) :]
    totals = iter(np.count_nonzero(marked, axis=0).tolist())
    counts = {
        column: {name: next(totals) for name in names}
        for column, names in own.encoding.categories.items()
    }
    for column, each in counts.items():
        values, rows = len(each), sum(each.values())
        is_unique = values >= _FEWEST_TO_TELL and values > 0.9 * rows
        if is_unique or values > max(rows / 2, _MANY_CATEGORIES):
            raise Refusal(
                f"the column {column} has another value in most rows, as names and ids do, and "
                "its values would be sent to the server and the other sites; remove the column, "
                "or name it in data.ignore"
            )
    return counts


def _common_part(summary: Summary, counts: dict[str, int] | None, min_count: int) -> Summary:
    spreads = [spread for spread in summary.spreads if spread[0] >= min_count]
    if counts is None:
        return replace(summary, spreads=spreads)
    names = [[name for name in own if counts[name] >= min_count] for own in summary.names]
    return replace(summary, spreads=spreads, names=names)


def _common_characters(own: Dataset, min_count: int) -> str:
    if own.encoding is None or not (alphabet := own.encoding.alphabet):
        return ""
    texts = np.asarray(own.arrays["x_train"])[own.uses == TRAIN]
    present = np.concatenate([*map(np.unique, texts)])
    # The ids of characters start at 2.
    counts = np.bincount(present[present >= 0], minlength=len(alphabet) + 2)[2:]
    return "".join(char for char, count in zip(alphabet, counts, strict=True) if count >= min_count)


def _has_numbers_to_keep(profile: Profile, rows: int) -> bool:
    """Whether the target has whole numbers that do not look like classes at this site.

    Such values must be withheld. Under `task: auto` they would otherwise be listed, in case they
    turn out to be classes once the sites are pooled.
    """
    for summary in profile.targets.values() if profile.wanted is None else ():
        if summary.all_names and not summary.has_text:
            numbers = sorted(map(int, summary.all_names))
            are_small = numbers[0] >= -1 and numbers[-1] <= _SMALL_NUMBER
            if not (are_small or (are_classes(numbers) and 2 * len(numbers) <= rows)):
                return True
    return False
