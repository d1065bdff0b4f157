"""A whole partition: the server's set, and each client's training and held-out examples."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from partitions.sizes import Indices, apportion, exact

Rule = Callable[[Indices, int, np.random.Generator], Sequence[Indices]]


@dataclass(frozen=True)
class Share:
    """One client's examples, as indices into the training set.

    Attributes:
        train: The examples that the client trains on.
        holdout: The examples that the client holds out for validation.
        test: The client's own test examples. By default there are none.
    """

    train: Indices
    holdout: Indices
    test: Indices = field(default_factory=lambda: np.empty(0, np.int64))


@dataclass(frozen=True)
class Partition:
    """A split of a training set between the clients and the server.

    All examples are given as indices into the training set.

    Attributes:
        clients: The `Share` of each client that trains, by client id.
        server: The examples that are set aside for the server.
        unseen: All examples of each client that never trains. The key is the number that the client
            had when the data was split. The remaining clients are renumbered from 0 in `clients`.
    """

    clients: list[Share]
    server: Indices
    unseen: dict[int, Indices] = field(default_factory=dict)

    @property
    def drawn_numbers(self) -> list[int]:
        """The number that each of the `clients` had before the unseen ones were set aside."""
        return [k for k in range(len(self.clients) + len(self.unseen)) if k not in self.unseen]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle all indices as one array.

        With three arrays for each of 100,000 clients, it takes seconds to reach a worker.
        """
        lists = self._lists()
        return _unpickle, (np.concatenate(lists), [len(own) for own in lists], self.unseen)

    def _lists(self) -> list[Indices]:
        return [*(own for s in self.clients for own in (s.train, s.holdout, s.test)), self.server]

    def to_json(self) -> str:
        """Return the partition as JSON text, which `from_json` can read."""
        clients = [
            {name: own.tolist() for name, own in vars(share).items() if name != "test" or len(own)}
            for share in self.clients
        ]
        whole: dict[str, Any] = {"clients": clients, "server": self.server.tolist()}
        if self.unseen:
            whole["unseen"] = {number: own.tolist() for number, own in self.unseen.items()}
        return json.dumps(whole) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "Partition":
        """Read a partition from JSON.

        This does not test whether the indices fit a dataset. Call `check` for that.

        Args:
            text: What `to_json` writes. It may also be a mapping from each client to its training
                indices, as other tools write it, such as `{"0": [3, 5], "1": [0, 4]}`.

        Returns:
            The partition.

        Raises:
            ValueError: If the text is not JSON in one of these forms.
        """
        saved = json.loads(text)
        try:
            whole = saved if isinstance(saved, dict) and "clients" in saved else {"clients": saved}
            clients = whole["clients"]
            if isinstance(clients, dict):
                numbered = all(name.strip().isdecimal() for name in clients)
                clients = [clients[n] for n in (sorted(clients, key=int) if numbered else clients)]
            shares = [_share(own if isinstance(own, dict) else {"train": own}) for own in clients]
            unseen = {int(k): _indices(own) for k, own in whole.get("unseen", {}).items()}
            return cls(shares, _indices(whole.get("server", [])), unseen)
        except (KeyError, TypeError, AttributeError):
            raise ValueError(
                'expected {"clients": [{"train": [...], "holdout": [...]}, ...], "server": [...]}, '
                'or {"0": [...], "1": [...], ...}'
            ) from None

    def check(self, examples: int) -> None:
        """Check that this is a valid split of a training set.

        Args:
            examples: The number of examples in the training set.

        Raises:
            ValueError: If there are no clients, a client has no training examples, an index is out
                of range or used twice, or the number of an unseen client is out of range.
        """
        if not self.clients:
            raise ValueError("it has no clients")
        for client, share in enumerate(self.clients):
            if len(share.train) == 0:
                raise ValueError(f"client {client} has no training examples")
        if len(self.drawn_numbers) != len(self.clients):
            raise ValueError("an unseen client has a number beyond those of all clients")
        _check_disjoint([*self._lists(), *self.unseen.values()], examples)


def _share(lists: dict[str, Any]) -> Share:
    holdout: Any = next(
        (lists[n] for n in ("holdout", "val", "valid", "validation") if n in lists), []
    )
    return Share(*map(_indices, (lists["train"], holdout, lists.get("test", []))))


def _unpickle(joined: Indices, lengths: list[int], unseen: dict[int, Indices]) -> Partition:
    *lists, server = (joined[a:b] for a, b in pairwise(accumulate(lengths, initial=0)))
    return Partition([*map(Share, lists[0::3], lists[1::3], lists[2::3])], server, unseen)


def split(
    labels: Indices,
    rule: Rule,
    clients: int,
    rng: np.random.Generator,
    *,
    holdout: float = 0.1,
    test: float = 0.0,
    server_per_class: int = 0,
    keep: float = 1.0,
) -> Partition:
    """Split a training set between the server and the clients, by a partition rule.

    The server's examples are set aside first, and `rule` shares out the rest. Then each client's
    examples are shuffled, and cut into training, hold-out and test examples. Every client keeps at
    least one example to train on.

    Args:
        labels: The class of each example in the training set.
        rule: A function `rule(labels, clients, rng)`, such as `iid` or `dirichlet`, that returns
            each client's indices into the labels that it is given.
        clients: The number of clients.
        rng: The source of all random draws.
        holdout: The fraction of a client's kept examples that it holds out for validation.
        test: The fraction of a client's kept examples that become its own test set.
        server_per_class: How many examples of each class the server gets.
        keep: The fraction of its examples that a client keeps. The others are not used.

    Returns:
        The partition, with indices into `labels`.

    Raises:
        ValueError: If the server would take all of a class, or if the rule's result is not a valid
            split for this number of clients.
    """
    server = server_set(labels, server_per_class, rng)
    rest = np.setdiff1d(np.arange(len(labels)), server)
    dealt = [_indices(own) for own in rule(labels[rest], clients, rng)]
    if len(dealt) != clients:
        raise ValueError(f"the rule made {len(dealt):,} clients, not {clients:,}")
    _check_disjoint(dealt, len(rest))
    partition = Partition([cut_share(rest[own], rng, holdout, test, keep) for own in dealt], server)
    partition.check(len(labels))
    return partition


def cut_share(
    own: Indices, rng: np.random.Generator, holdout: float, test: float, keep: float
) -> Share:
    first, second, kept = _cuts(len(own), holdout, test, keep)
    drawn = rng.permutation(own)
    return Share(drawn[:first], drawn[first:second], drawn[second:kept])


@lru_cache(maxsize=1024)  # Exact fractions are slow, and many clients have one size.
def _cuts(size: int, holdout: float, test: float, keep: float) -> tuple[int, int, int]:
    kept = max(int(size * exact(keep)), 1)
    first = max(int(kept * (1 - exact(holdout) - exact(test))), 1)
    second = max(kept - int(kept * exact(test)), first) if holdout else first
    return first, second, kept


def deal_by_class(
    labels: Indices, examples: Indices, held: list[Indices], rng: np.random.Generator
) -> list[Indices]:
    """Share out `examples`, each class in proportion to how much of it the clients hold."""
    classes = int(labels.max()) + 1
    counts = np.array([np.bincount(labels[own], minlength=classes) for own in held], float)
    owners = np.empty(len(examples), np.int64)
    for label in np.unique(labels[examples]):
        places = rng.permutation(np.flatnonzero(labels[examples] == label))
        shares = counts[:, label] if counts[:, label].any() else counts.sum(axis=1)
        owners[places] = np.repeat(np.arange(len(held)), apportion(len(places), shares))
    ends = np.bincount(owners, minlength=len(held)).cumsum()
    return np.split(examples[np.argsort(owners, kind="stable")], ends[:-1])


def server_set(labels: Indices, per_class: int, rng: np.random.Generator) -> Indices:
    if per_class == 0:
        return np.empty(0, np.int64)
    classes, counts = np.unique(labels, return_counts=True)
    if per_class >= counts.min():
        raise ValueError(
            f"server_per_class {per_class:,} leaves the clients nothing of class "
            f"{classes[counts.argmin()]}, which has {counts.min():,} examples"
        )
    drawn = [rng.choice(np.flatnonzero(labels == c), per_class, replace=False) for c in classes]
    return np.sort(np.concatenate(drawn))


def _indices(values: Any) -> Indices:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError("indices must be flat lists of whole numbers")
    return array.astype(np.int64)


def _check_disjoint(lists: list[Indices], examples: int) -> None:
    used = np.concatenate(lists)
    outside = used[(used < 0) | (used >= examples)]
    if outside.size:
        raise ValueError(f"index {outside[0]} is outside the {examples:,} training examples")
    repeated = np.flatnonzero(np.bincount(used) > 1)
    if repeated.size:
        raise ValueError(f"example {repeated[0]} is given out more than once")
