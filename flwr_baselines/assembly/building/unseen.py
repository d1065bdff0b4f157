"""Implements `partition.unseen`: picks the clients that never train, and sets their data aside."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clients.protocol import generator
from flwr_baselines import registry
from flwr_baselines.assembly.building.data import DataSource, load_dataset, normalised
from flwr_baselines.config import fields, plugins
from flwr_baselines.config.schema import PartitionConfig
from flwr_baselines.datasets.common.dataset import TEST, Dataset, Uncounted
from flwr_baselines.errors import KeyProblem, suggest
from partitions import Partition
from partitions.sizes import Indices

_KEY = "partition.unseen"


def stated_unseen(config: PartitionConfig) -> float | list[str] | None:
    """Returns `partition.unseen`, or None if the user's own rule takes an argument `unseen`."""
    if config.unseen is None or not config.names_own_code:
        return config.unseen
    if "unseen" in plugins.parameters_of(plugins.resolve(config.kind, "partition.kind"))[0]:
        return None
    with plugins.blamed_on(_KEY):
        return fields.share_or_sites(config.unseen)


def keys_for_rule(config: PartitionConfig) -> dict[str, Any]:
    keys = dict(config.further)
    if stated_unseen(config):
        del keys["unseen"]
    return keys


def site_names(config: PartitionConfig, dataset: Dataset) -> list[str]:
    """Returns the sites' names, indexed by client number before unseen clients are set aside.

    The list is empty unless each owner in the data is one client.
    """
    is_by_site = config.kind == registry.BY_SITE and config.file is None
    return dataset.owner_names if is_by_site else []


def choose_unseen(config: PartitionConfig, dataset: Dataset, clients: int, seed: int) -> list[int]:
    """Returns the sorted numbers of the unseen clients among all `clients`."""
    if not (stated := stated_unseen(config)):
        return []
    if isinstance(stated, float):
        count = max(round(stated * clients), 1)
        chosen = set(generator(seed, "unseen").permutation(clients)[:count].tolist())
    else:
        names = site_names(config, dataset) or [str(number) for number in range(clients)]
        chosen = {_number_of(name, names) for name in stated}
    if len(chosen) == clients:
        raise KeyProblem(_KEY, f"takes all {clients} clients, and leaves none to train")
    return sorted(chosen)


def _number_of(name: str, names: list[str]) -> int:
    if name in names:
        return names.index(name)
    alike = [number for number, own in enumerate(names) if own.casefold() == name.casefold()]
    if len(alike) != 1:
        raise KeyProblem(_KEY, f"there is no client {name}; {suggest(name, names[:30])}")
    return alike[0]


def set_aside(partition: Partition, chosen: Sequence[int]) -> Partition:
    """Makes the `chosen` clients unseen. A partition that has unseen clients stays as it is."""
    if partition.unseen or not chosen:
        return partition
    shares = dict(enumerate(partition.clients))
    taken = {number: shares.pop(number) for number in chosen}
    unseen = {k: np.concatenate([own.train, own.holdout, own.test]) for k, own in taken.items()}
    return Partition(list(shares.values()), partition.server, unseen)


def without_unseen(
    source: DataSource, config: PartitionConfig, dataset: Dataset, partition: Partition
) -> Dataset:
    """Returns the dataset with its encoding, normalisation and test set free of unseen clients."""
    with plugins.blamed_on("partition" if config.file is None else "partition.file"):
        partition.check(len(dataset.labels))
    rows = np.concatenate(list(partition.unseen.values()))
    if dataset.encoding is not None:
        if site_names(config, dataset):
            dataset = load_dataset(source, Uncounted(owners=tuple(partition.unseen)))
        # With token targets, a client holds windows of the text rather than rows.
        elif dataset.targets != "token":
            dataset = load_dataset(source, Uncounted(rows=tuple(rows.tolist())))
    if not dataset.is_inherited:
        dataset = normalised(dataset.normalised_without(rows), source)
    return _without_test_rows(dataset, rows[dataset.uses[rows] == TEST])


def _without_test_rows(dataset: Dataset, rows: Indices) -> Dataset:
    """Removes the copies of `rows` from a test set that joins the sites' test shares."""
    if not len(rows):
        return dataset
    arrays = dataset.arrays

    def content(split: str, row: int) -> bytes:
        return bytes(arrays[f"x_{split}"][row].tobytes() + arrays[f"y_{split}"][row].tobytes())

    copies = Counter(content("train", row) for row in rows)
    kept = np.ones(len(arrays["y_test"]), bool)
    for row in range(len(kept)):
        if copies[own := content("test", row)]:
            copies[own] -= 1
            kept[row] = False
    tested = {name: arrays[name][kept] for name in ("x_test", "y_test")}
    return replace(dataset, arrays={**arrays, **tested}, home=None)
