"""Label noise on some clients, for testing what a filter or a robust average gains."""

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
    """Give some clients wrong training labels.

    Each corrupted label becomes another class, drawn uniformly. Hold-outs stay clean, so that
    validation still measures the true task.

    Args:
        labels: The class of each example in the training set. This array is not changed.
        partition: Which examples each client has.
        rng: The source of all random draws.
        classes: The number of classes.
        share: The fraction of clients that get noise. Of N clients, ⌊share·N⌋ are drawn.
        rate: The fraction of each such client's training labels that are changed.

    Returns:
        A copy of `labels` with the noise, and the sorted ids of the noisy clients.

    Raises:
        ValueError: If `share` is above 0, but amounts to less than one client.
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
