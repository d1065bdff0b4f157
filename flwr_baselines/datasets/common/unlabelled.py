"""Recognises the label −1, which many files use to mark a row without a label."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.account import Account, Guess
from flwr_baselines.datasets.common.encoding import are_classes

Unlabelled = int | str | None
"""`data.unlabelled`: the marker label, "none" if every label is a class, or None to guess."""


def unlabelled_rows(
    labels: NDArray[Any],
    training: NDArray[np.bool_],
    stated: Unlabelled,
    account: Account,
    notes: list[str],
) -> NDArray[np.bool_]:
    """Returns which rows have no label, recording any guess in `account` and doubt in `notes`."""
    none = np.zeros(len(labels), bool)
    if rules.are_before_third() or labels.dtype.kind not in "if" or stated == "none":
        return none
    marked: NDArray[np.bool_] = labels == (-1 if stated is None else stated)
    if stated is not None or not marked.any():
        return marked
    others = np.unique(labels[~marked])
    if not len(others) or others[0] < 0 or (others % 1).any() or not are_classes(others.tolist()):
        return none
    if others[-1] > 1 or not marked[training].any():
        account.guesses.append(Guess("The label -1 marks a row without one", "data.unlabelled"))
        return marked
    account.guesses.append(Guess("The label -1 is a class", "data.unlabelled"))
    if len(others) == 2:  # −1, 0 and 1 are also negative, neutral and positive.
        notes.append(
            f"{marked.sum():,} rows have the label -1, which counts as a class beside 0 and 1. If "
            "it marks rows without a label, set data.unlabelled to -1; if not, to none."
        )
    return none
