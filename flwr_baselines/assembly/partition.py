"""The partition of a config, drawn from the seed or read from a file."""

from pathlib import Path

import numpy as np

from clients.protocol import generator
from flwr_baselines import plugins, registry
from flwr_baselines.config.schema import PartitionConfig
from flwr_baselines.datasets.dataset import Dataset, Labels
from flwr_baselines.errors import KeyProblem
from partitions import Partition, Share, corrupt_labels, split
from partitions.partition import cut_share


def server_per_class(config: PartitionConfig, labels: Labels, needs_server_set: bool) -> int:
    if config.server_per_class != "auto":
        return config.server_per_class
    return min(500, int(np.bincount(labels).min()) // 10) if needs_server_set else 0


def draw_partition(config: PartitionConfig, labels: Labels, seed: int, per_class: int) -> Partition:
    target = plugins.resolve(registry.PARTITIONS.get(config.kind, config.kind), "partition.kind")
    offered = config.model_dump(
        include={"alpha", "shards_per_client", "quantity_beta", "min_samples"}
    )
    keywords = plugins.arguments(target, "partition", config.further, offered)
    with plugins.blamed_on("partition"):
        return split(
            np.asarray(labels),
            plugins.with_keys(target, keywords),
            config.clients,
            generator(seed, "partition"),
            holdout=config.holdout,
            server_per_class=per_class,
            keep=config.keep,
        )


def read_partition(path: Path) -> Partition:
    try:
        return Partition.from_json(path.read_bytes())
    except OSError as error:
        raise KeyProblem("partition.file", f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise KeyProblem("partition.file", f"{path} is not a partition: {error}") from None


def noisy_labels(
    config: PartitionConfig, dataset: Dataset, partition: Partition, seed: int
) -> tuple[Labels, list[int]]:
    """The labels that the clients train on, and the ids of those whose labels are wrong."""
    with plugins.blamed_on("partition.noisy_clients"):
        return corrupt_labels(
            dataset.labels,
            partition,
            generator(seed, "label noise"),
            classes=len(dataset.classes),
            share=config.noisy_clients,
            rate=config.noise_rate,
        )


def lone_share(config: PartitionConfig, examples: int, seed: int, client_id: int) -> Share:
    """The split of a site's own examples. It does not depend on any other site."""
    rng = generator(seed, "own data", client_id=client_id)
    return cut_share(np.arange(examples), rng, config.holdout, config.keep)
