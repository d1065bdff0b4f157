"""Who exchanges models with whom: a graph of clients, or a tree with edge servers."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations

import networkx


@dataclass(frozen=True)
class Graph:
    """Clients without a server. `neighbours[k]` has the ids that client k is linked to."""

    neighbours: tuple[tuple[int, ...], ...]

    @classmethod
    def of_edges(cls, clients: int, edges: Iterable[tuple[int, int]]) -> "Graph":
        """A link goes both ways. One that is repeated, or from a client to itself, adds nothing."""
        linked: list[set[int]] = [set() for _ in range(clients)]
        for first, second in edges:
            linked[first].add(second)
            linked[second].add(first)
        return cls(tuple(tuple(sorted(own - {k})) for k, own in enumerate(linked)))

    @classmethod
    def ring(cls, clients: int) -> "Graph":
        return cls.of_edges(clients, ((k, (k + 1) % clients) for k in range(clients)))

    @classmethod
    def complete(cls, clients: int) -> "Graph":
        return cls.of_edges(clients, combinations(range(clients), 2))

    @classmethod
    def random(cls, clients: int, degree: int, seed: int) -> "Graph":
        """Every client has exactly `degree` neighbours."""
        if degree >= clients or degree * clients % 2:
            raise ValueError(
                f"{clients} clients cannot have {degree} neighbours each: the degree must be lower "
                "than the number of clients, and one of the two must be even"
            )
        # Drawing a dense graph fails again and again, so its missing links are drawn instead.
        sparse = networkx.random_regular_graph(min(degree, clients - 1 - degree), clients, seed)
        return cls.of_edges(
            clients, (networkx.complement(sparse) if 2 * degree >= clients else sparse).edges
        )

    @property
    def sha256(self) -> str:
        return hashlib.sha256(repr(self.neighbours).encode()).hexdigest()

    def parts(self) -> int:
        """How many groups of clients there are with no path between them."""
        graph = networkx.from_dict_of_lists(dict(enumerate(self.neighbours)))
        return int(networkx.number_connected_components(graph))

    def mixing_weights(self, client_id: int) -> dict[int, float]:
        """Metropolis-Hastings: 1 / (1 + the larger degree) on each link, and the rest on itself."""
        own = self.neighbours[client_id]
        larger = [max(len(own), len(self.neighbours[other])) for other in own]
        weights = {other: 1 / (1 + degree) for other, degree in zip(own, larger, strict=True)}
        rest = 1 - sum(Fraction(larger.count(degree), 1 + degree) for degree in set(larger))
        return dict(sorted({**weights, client_id: float(rest)}.items()))


@dataclass(frozen=True)
class Tree:
    """A cloud over `groups` edge servers. Client k belongs to the edge server k mod `groups`."""

    groups: int


Topology = Graph | Tree
