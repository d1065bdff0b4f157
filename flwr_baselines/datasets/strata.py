"""What a partition may skew by: one group for each example, in place of its class."""

import numpy as np

from flwr_baselines.datasets.common.dataset import Dataset, Labels

_BANDS = 10


def strata(dataset: Dataset) -> Labels:
    """The class; the rarest of its labels; or the tenth that its first number lies in."""
    labels = np.asarray(dataset.labels)
    if dataset.targets == "class":
        return labels
    if dataset.targets == "token" or not len(labels):
        return np.zeros(len(labels), np.int64)
    if dataset.targets == "labels":
        by_rarity = np.argsort(labels.sum(axis=0), kind="stable")
        rarest = by_rarity[labels[:, by_rarity].argmax(axis=1)]
        return np.where(labels.any(axis=1), rarest, labels.shape[1])
    edges = np.quantile(labels[:, 0], np.arange(1, _BANDS) / _BANDS)
    return np.searchsorted(edges, labels[:, 0]).astype(np.int64)


def strata_names(dataset: Dataset) -> list[str]:
    bands = [f"{dataset.classes[0]}, tenth {k + 1}" for k in range(_BANDS) if dataset.classes]
    named = {"class": dataset.classes, "labels": [*dataset.classes, "(none)"], "token": ["text"]}
    return named.get(dataset.targets, bands)
