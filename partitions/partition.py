"""A whole partition: the server's set, and each client's training and held-out examples."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from partitions.sizes import Indices, exact

Rule = Callable[[Indices, int, np.random.Generator], Sequence[Indices]]


@dataclass(frozen=True)
class Share:
    """One client's examples, as indices into the training set."""

    train: Indices
    holdout: Indices


@dataclass(frozen=True)
class Partition:
    clients: list[Share]
    server: Indices

    def to_json(self) -> str:
        clients = [{"train": s.train.tolist(), "holdout": s.holdout.tolist()} for s in self.clients]
        return json.dumps({"clients": clients, "server": self.server.tolist()}) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "Partition":
        saved = json.loads(text)
        try:
            clients = [
                Share(_indices(client["train"]), _indices(client.get("holdout", [])))
                for client in saved["clients"]
            ]
            return cls(clients, _indices(saved.get("server", [])))
        except (KeyError, TypeError, AttributeError):
            raise ValueError(
                'expected {"clients": [{"train": [...], "holdout": [...]}, ...], "server": [...]}'
            ) from None

    def check(self, examples: int) -> None:
        """Raise unless this is a disjoint split of a training set of that many examples."""
        if not self.clients:
            raise ValueError("it has no clients")
        for client, share in enumerate(self.clients):
            if len(share.train) == 0:
                raise ValueError(f"client {client} has no training examples")
        lists = [part for share in self.clients for part in (share.train, share.holdout)]
        _check_disjoint([*lists, self.server], examples)


def split(
    labels: Indices,
    rule: Rule,
    clients: int,
    rng: np.random.Generator,
    *,
    holdout: float = 0.1,
    server_per_class: int = 0,
    keep: float = 1.0,
) -> Partition:
    """Set the server's examples aside, share the rest by `rule`, and cut each hold-out.

    `keep` is the share of its examples that each client keeps at all.
    """
    server = _server_set(labels, server_per_class, rng)
    rest = np.setdiff1d(np.arange(len(labels)), server)
    dealt = [_indices(own) for own in rule(labels[rest], clients, rng)]
    if len(dealt) != clients:
        raise ValueError(f"the rule made {len(dealt):,} clients, not {clients:,}")
    _check_disjoint(dealt, len(rest))
    partition = Partition([cut_share(rest[own], rng, holdout, keep) for own in dealt], server)
    partition.check(len(labels))
    return partition


def cut_share(own: Indices, rng: np.random.Generator, holdout: float, keep: float) -> Share:
    kept = rng.permutation(own)[: max(int(len(own) * exact(keep)), 1)]
    cut = max(int(len(kept) * (1 - exact(holdout))), 1)
    return Share(kept[:cut], kept[cut:])


def _server_set(labels: Indices, per_class: int, rng: np.random.Generator) -> Indices:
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
