"""The rules that decide which examples each client gets.

No rule gives an example to two clients, and no rule repeats its draw until the result is
acceptable.
"""

import heapq
import math

import numpy as np
from numpy.typing import NDArray

from partitions.sizes import Indices, apportion, client_sizes, require_floor


def iid(
    labels: Indices,
    clients: int,
    rng: np.random.Generator,
    *,
    quantity_beta: float | None = None,
    min_samples: int = 10,
) -> list[Indices]:
    """Shuffle the examples and deal them out, so that all clients have the same distribution.

    Args:
        labels: The label of each example. Only their number matters here.
        clients: The number of clients.
        rng: The source of all random draws.
        quantity_beta: The concentration β of quantity skew. If it is given, each client gets
            `min_samples` examples, and the rest are shared in proportions drawn from Dir(β). If it
            is None, all clients get the same number, and any remainder is not used.
        min_samples: The fewest examples that a client gets under quantity skew.

    Returns:
        For each client, the indices of its examples in `labels`.

    Raises:
        ValueError: If there are no clients, or too few examples for them.
    """
    sizes = client_sizes(len(labels), clients, rng, quantity_beta, min_samples)
    return _deal(rng.permutation(len(labels)), sizes)


def dirichlet(
    labels: Indices,
    clients: int,
    rng: np.random.Generator,
    *,
    alpha: float = 0.1,
    quantity_beta: float | None = None,
    min_samples: int = 10,
) -> list[Indices]:
    """Give each client its own mix of classes, drawn from a Dirichlet distribution.

    Each client draws class shares q ~ Dir(α·1), and then draws its examples by those shares,
    without replacement. If a class runs out, the client takes more from the classes that are left.

    This follows Hsu et al. 2019, arXiv 1909.06335. They write Dir(α·p), so with C classes their α
    is C times this one.

    Args:
        labels: The class of each example.
        clients: The number of clients.
        rng: The source of all random draws.
        alpha: The concentration α. The smaller it is, the fewer classes dominate a client's data.
        quantity_beta: The concentration of quantity skew, as for `iid`. If it is None, all clients
            get the same number of examples.
        min_samples: The fewest examples that a client gets under quantity skew.

    Returns:
        For each client, the indices of its examples in `labels`.

    Raises:
        ValueError: If there are no clients, or too few examples for them.
    """
    sizes = client_sizes(len(labels), clients, rng, quantity_beta, min_samples)
    pools = _shuffled_classes(labels, rng)
    left = np.array([len(pool) for pool in pools])
    counts = np.empty((clients, len(pools)), np.int64)
    for client, shares in enumerate(rng.dirichlet(np.full(len(pools), alpha), clients)):
        counts[client] = _draw_counts(sizes[client], shares, left, rng)
        left -= counts[client]
    return _hand_out(pools, counts)


def dirichlet_per_class(
    labels: Indices,
    clients: int,
    rng: np.random.Generator,
    *,
    alpha: float = 0.1,
    min_samples: int = 10,
    cap_sizes: bool = False,
) -> list[Indices]:
    """Split each class over the clients, in proportions drawn from a Dirichlet distribution.

    Each class has its own proportions p ~ Dir(α·1), so the clients differ in size as well as in
    their classes. This follows Yurochkin et al. 2019.

    Args:
        labels: The class of each example.
        clients: The number of clients.
        rng: The source of all random draws.
        alpha: The concentration α. The smaller it is, the fewer clients hold most of a class.
        min_samples: The fewest examples that a client gets. A client with fewer is topped up from
            the largest clients.
        cap_sizes: Whether a client that has reached the mean size gets no further class, as in
            NIID-Bench.

    Returns:
        For each client, the indices of its examples in `labels`.

    Raises:
        ValueError: If there are no clients, or too few examples to give each `min_samples`.
    """
    require_floor(len(labels), clients, min_samples)
    pools = _shuffled_classes(labels, rng)
    counts, sizes = [], np.zeros(clients, np.int64)
    for pool in pools:
        shares = rng.dirichlet(np.full(clients, alpha))
        if cap_sizes:
            has_room = sizes * clients < len(labels)
            shares = shares * has_room if shares[has_room].any() else has_room.astype(float)
        counts.append(apportion(len(pool), shares))
        sizes += counts[-1]
    held = [rng.permutation(own) for own in _hand_out(pools, np.stack(counts, axis=1))]
    return _top_up(held, labels, min_samples)


def shards(
    labels: Indices,
    clients: int,
    rng: np.random.Generator,
    *,
    shards_per_client: int = 2,
    quantity_beta: float | None = None,
    min_samples: int = 10,
) -> list[Indices]:
    """Sort the examples by label, cut them into equal shards, and deal the shards at random.

    With few shards per client, each client sees only a few classes. This follows McMahan et al.
    2017, arXiv 1602.05629.

    Args:
        labels: The class of each example.
        clients: The number of clients.
        rng: The source of all random draws.
        shards_per_client: How many shards each client gets. Under quantity skew it is the mean.
        quantity_beta: The concentration β of quantity skew. If it is given, the clients' numbers of
            shards vary by Dir(β), and shards may differ in size by one example, so that all
            examples are used. If it is None, examples that do not fill a shard are not used.
        min_samples: The fewest examples that a client gets under quantity skew.

    Returns:
        For each client, the indices of its examples in `labels`.

    Raises:
        ValueError: If there are no shards or more shards than examples, or if quantity skew cannot
            give every client `min_samples`.
    """
    count = clients * shards_per_client
    if not 0 < count <= len(labels):
        raise ValueError(
            f"{clients:,} clients of {shards_per_client} shards need {count:,} examples, "
            f"but there are {len(labels):,}; use fewer clients or shards"
        )
    shard_size = len(labels) // count
    floor = math.ceil(min_samples / shard_size)
    used = rng.permutation(len(labels))
    if quantity_beta is None:
        used = used[: count * shard_size]
    elif floor > shards_per_client:
        raise ValueError(
            f"min_samples {min_samples:,} takes {floor} shards of {shard_size:,} examples, but "
            f"there are {shards_per_client} per client; use fewer clients or a lower min_samples"
        )
    pieces = np.array_split(used[np.argsort(labels[used], kind="stable")], count)
    hands = _deal(rng.permutation(count), client_sizes(count, clients, rng, quantity_beta, floor))
    return [np.concatenate([pieces[piece] for piece in hand]) for hand in hands]


def _deal(items: Indices, sizes: Indices) -> list[Indices]:
    return np.split(items, np.cumsum(sizes))[:-1]


def _shuffled_classes(labels: Indices, rng: np.random.Generator) -> list[Indices]:
    return [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]


def _draw_counts(
    size: int, shares: NDArray[np.float64], left: Indices, rng: np.random.Generator
) -> Indices:
    counts = np.zeros_like(left)
    # A pass that falls short has emptied a class, so there is at most one pass per class.
    while missing := size - counts.sum():
        room = left - counts
        mass = shares * (room > 0)
        if not mass.any():
            mass = room.astype(np.float64)
        counts += np.minimum(rng.multinomial(missing, mass / mass.sum()), room)
    return counts


def _hand_out(pools: list[Indices], counts: Indices) -> list[Indices]:
    """Give client k the next `counts[k, c]` examples of each class c."""
    examples = np.concatenate([p[:n] for p, n in zip(pools, counts.sum(axis=0), strict=True)])
    owners = np.repeat(np.tile(np.arange(len(counts)), len(pools)), counts.T.ravel())
    return _deal(examples[np.argsort(owners, kind="stable")], counts.sum(axis=1))


def _top_up(held: list[Indices], labels: Indices, floor: int) -> list[Indices]:
    """Bring every client up to `floor` examples, taking them from the largest clients.

    A donor gives from its commonest class, so that the receiver is as skewed as other clients.
    """
    donors = [(-len(own), client) for client, own in enumerate(held) if len(own) > floor]
    heapq.heapify(donors)
    arranged = set()
    for client in range(len(held)):
        while (missing := floor - len(held[client])) > 0:
            _, donor = heapq.heappop(donors)
            if donor not in arranged:
                own = labels[held[donor]]
                held[donor] = held[donor][np.lexsort((own, np.bincount(own)[own]))]
                arranged.add(donor)
            stays = max(len(held[donor]) - missing, floor)
            held[client] = np.concatenate([held[client], held[donor][stays:]])
            held[donor] = held[donor][:stays]
            if stays > floor:
                heapq.heappush(donors, (-stays, donor))
    return held
