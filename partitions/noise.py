"""Clients with wrong labels, to show what a filter or a robust average buys."""

import numpy as np

from partitions.partition import Partition
from partitions.sizes import Indices, exact


def corrupt_labels(
    labels: Indices,
    partition: Partition,
    rng: np.random.Generator,
    *,
    classes: int,
    share: float,
    rate: float = 1.0,
) -> tuple[Indices, list[int]]:
    """A copy of `labels` with noise in ⌊share·N⌋ clients, and the ids of those clients.

    In each, `rate` of the training labels become another class, drawn uniformly. Hold-outs
    stay clean, so that validation still measures the true task.
    """
    clients = len(partition.clients)
    count = int(clients * exact(share))
    if share > 0 and count == 0:
        raise ValueError(f"a share of {share} of {clients} clients is less than one client")
    noisy = sorted(rng.choice(clients, count, replace=False).tolist())
    corrupted = np.array(labels)
    for client in noisy:
        own = partition.clients[client].train
        hit = rng.choice(own, int(len(own) * exact(rate)), replace=False)
        corrupted[hit] = (labels[hit] + rng.integers(1, classes, len(hit))) % classes
    return corrupted, noisy
