"""Builds a config's partition: drawn from the seed, taken from the data's sites, or from a file."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clients.protocol import generator
from flwr_baselines import registry
from flwr_baselines.assembly.building import flower_partitioner as flower_partitioner
from flwr_baselines.assembly.building.unseen import choose_unseen, keys_for_rule, set_aside
from flwr_baselines.config import plugins
from flwr_baselines.config.schema import PartitionConfig
from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.common.dataset import TEST, TRAIN, VAL, Dataset, Labels
from flwr_baselines.errors import KeyProblem
from partitions import Partition, Share, corrupt_labels, split
from partitions.partition import Rule, cut_share, deal_by_class, server_set
from partitions.sizes import Indices

_log = logging.getLogger(__name__)


def server_per_class(
    config: PartitionConfig, dataset: Dataset, groups: Labels, needs_server_set: bool
) -> int:
    if config.server_per_class != "auto":
        return config.server_per_class
    counts = np.unique(groups[dataset.uses == TRAIN], return_counts=True)[1]
    return min(500, int(counts.min()) // 10) if needs_server_set else 0


def count_sites(dataset: Dataset) -> int:
    if "owner" not in dataset.arrays:
        raise KeyProblem(
            "partition.kind",
            "natural needs data that has sites: <site>/ folders, "
            "an npz with owner_train, or a table with data.owner",
        )
    return int(dataset.arrays["owner"].max()) + 1


def draw_partition(
    config: PartitionConfig, dataset: Dataset, labels: Labels, seed: int, per_class: int
) -> Partition:
    """Splits the dataset among the clients.

    `labels` are the examples' classes, or the groups that the task uses in place of classes.
    """
    rng = generator(seed, "partition")
    train, supplied = (np.flatnonzero(dataset.uses == use) for use in (TRAIN, VAL))
    chosen = choose_unseen(config, dataset, config.clients, seed)
    if config.kind == registry.BY_SITE:
        owners = np.asarray(dataset.arrays["owner"])
        train = train[~np.isin(owners[train], chosen)]
        with plugins.blamed_on("partition"):
            server = train[server_set(labels[train], per_class, rng)]
        rest = np.setdiff1d(np.arange(len(labels)), server)
        ends = np.bincount(owners[rest], minlength=config.clients).cumsum()
        sites = dict(enumerate(np.split(rest[np.argsort(owners[rest], kind="stable")], ends[:-1])))
        unseen, lots = {number: sites.pop(number) for number in chosen}, dataset.arrays.get("lot")
        each = enumerate(sites.values())
        shares = [site_share(config, dataset.uses, seed, *site, lots) for site in each]
        return Partition(shares, server, unseen)

    with plugins.blamed_on("partition"):
        drawn = split(
            labels[train],
            _rule(config, dataset, train, per_class),
            config.clients,
            rng,
            holdout=0 if len(supplied) else config.holdout,
            test=config.test,
            server_per_class=per_class,
            keep=config.keep,
        )
    shares = [Share(train[s.train], train[s.holdout], train[s.test]) for s in drawn.clients]
    if len(supplied):
        dealt = deal_by_class(labels, supplied, [share.train for share in shares], rng)
        shares = [replace(share, holdout=own) for share, own in zip(shares, dealt, strict=True)]
    return set_aside(Partition(shares, train[drawn.server]), chosen)


def _rule(config: PartitionConfig, dataset: Dataset, train: Indices, per_class: int) -> Rule:
    target = plugins.resolve(registry.PARTITIONS.get(config.kind, config.kind), "partition.kind")
    if flower_partitioner.is_partitioner(target):
        columns = {name: column.at(train) for name, column in dataset.columns.items()}
        if "owner" in dataset.arrays:
            columns.setdefault("owner", Column.of(dataset.arrays["owner"][train]))
        # With a server set, a rule is told only the classes of the rows that are left.
        return flower_partitioner.as_rule(
            target, keys_for_rule(config), config.alpha, {} if per_class else columns
        )
    keys = {"alpha", "shards_per_client", "quantity_beta", "min_samples", "cap_sizes"}
    offered = config.model_dump(include=keys)
    return plugins.with_keys(
        target, plugins.arguments(target, "partition", keys_for_rule(config), offered)
    )


def site_share(
    config: PartitionConfig,
    uses: Labels,
    seed: int,
    client_id: int,
    rows: Indices,
    lots: NDArray[np.float64] | None = None,
) -> Share:
    """Splits one site's rows into its training, hold-out and test shares.

    A site's own val/ and test/ data replace the random shares. The split does not depend on any
    other site.
    """
    train, val, test = (rows[uses[rows] == use] for use in (TRAIN, VAL, TEST))
    shares = 0 if len(val) else config.holdout, 0 if len(test) else config.test, config.keep
    if lots is None:
        cut = cut_share(train, generator(seed, "own data", client_id=client_id), *shares)
    else:
        cut = _cut_by_lot(train, lots[train], *shares)
    return Share(cut.train, val if len(val) else cut.holdout, test if len(test) else cut.test)


def _cut_by_lot(
    rows: Indices, lots: NDArray[np.float64], holdout: float, test: float, keep: float
) -> Share:
    places = np.digitize(lots, keep * np.array([1 - holdout - test, 1 - test, 1]))
    if len(rows) and not (places == 0).any():  # Every client trains on something.
        places[lots.argmin()] = 0
    return Share(rows[places == 0], rows[places == 1], rows[places == 2])


def read_partition(path: Path) -> Partition:
    try:
        return Partition.from_json(path.read_bytes())
    except OSError as error:
        raise KeyProblem("partition.file", f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise KeyProblem("partition.file", f"{path} is not a partition: {error}") from None


def tell_of_unused(
    config: PartitionConfig, dataset: Dataset, partition: Partition, source: str
) -> None:
    """Logs how many examples the partition leaves unused.

    For a benchmark a remainder is expected. For a user's own examples, it is a warning.
    """
    unused = np.ones(len(dataset.labels), bool)
    unused[np.concatenate([partition.server, *partition.unseen.values()])] = False
    for share in partition.clients:
        unused[np.concatenate([share.train, share.holdout, share.test])] = False
    tested = dataset.uses == TEST
    for rows in partition.unseen.values():
        tested[rows] = False
    if tested.sum() == len(dataset.arrays["y_test"]):
        unused &= ~tested  # These examples are used, as the test set.
    if unused.any() and (config.keep == 1 or config.file):
        benchmark = registry.DATASETS.get(source) and source not in registry.NEED_A_ROOT
        _log.log(
            logging.INFO if benchmark and not config.file else logging.WARNING,
            "The partition leaves %s of %s examples unused, such as number %d.",
            *(f"{unused.sum():,}", f"{len(unused):,}", unused.argmax()),
        )


def noisy_labels(
    config: PartitionConfig, dataset: Dataset, partition: Partition, seed: int, sizes: Sequence[int]
) -> tuple[Labels, list[int]]:
    """Returns the training labels with label noise, and the ids of the noisy clients.

    With `sizes`, placeholder examples consume the random draws of the clients at other sites.
    """
    labels, count = dataset.labels, len(dataset.labels)
    if sizes:
        labels, spare = np.pad(labels, (0, max(sizes))), count + np.arange(max(sizes))
        each = zip(partition.clients, sizes, strict=True)
        shares = [s if len(s.train) else replace(s, train=spare[:size]) for s, size in each]
        partition = replace(partition, clients=shares)
    rng, classes = generator(seed, "label noise"), len(dataset.classes)
    noise = {"share": config.noisy_clients, "rate": config.noise_rate}
    with plugins.blamed_on("partition.noisy_clients"):
        corrupted, noisy = corrupt_labels(labels, partition, rng, classes=classes, **noise)
    return corrupted[:count], noisy
