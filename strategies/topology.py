"""Who exchanges models with whom: a graph of clients, or a tree with edge servers."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations

import networkx


@dataclass(frozen=True)
class Graph:
    """The links between clients in a decentralised method, which has no server.

    Attributes:
        neighbours: For each client, by id, the ids of the clients that it is linked to.
    """

    neighbours: tuple[tuple[int, ...], ...]

    @classmethod
    def of_edges(cls, clients: int, edges: Iterable[tuple[int, int]]) -> "Graph":
        """Build a graph from a list of links.

        Args:
            clients: The number of clients.
            edges: Pairs of client ids. A link goes both ways. Repeated links, and links from a
                client to itself, are ignored.
        """
        linked: list[set[int]] = [set() for _ in range(clients)]
        for first, second in edges:
            linked[first].add(second)
            linked[second].add(first)
        return cls(tuple(tuple(sorted(own - {k})) for k, own in enumerate(linked)))

    @classmethod
    def ring(cls, clients: int) -> "Graph":
        """Build a ring of that many clients, each linked to the previous and the next id."""
        return cls.of_edges(clients, ((k, (k + 1) % clients) for k in range(clients)))

    @classmethod
    def complete(cls, clients: int) -> "Graph":
        """Build a graph of that many clients, each linked to every other."""
        return cls.of_edges(clients, combinations(range(clients), 2))

    @classmethod
    def random(cls, clients: int, degree: int, seed: int) -> "Graph":
        """Draw a random graph in which every client has the same number of neighbours.

        Args:
            clients: The number of clients.
            degree: The number of neighbours of each client.
            seed: The seed of the draw.

        Raises:
            ValueError: If `degree` is not below `clients`, or if both are odd.
        """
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
        """A hash of the links, in hexadecimal, which identifies the graph."""
        return hashlib.sha256(repr(self.neighbours).encode()).hexdigest()

    def parts(self) -> int:
        """Return the number of connected components: groups with no path between them."""
        graph = networkx.from_dict_of_lists(dict(enumerate(self.neighbours)))
        return int(networkx.number_connected_components(graph))

    def mixing_weights(self, client_id: int) -> dict[int, float]:
        """Return the Metropolis-Hastings weights with which a client averages models.

        A neighbour's weight is 1 / (1 + d), where d is the larger of the two clients' degrees. The
        client's own model gets the rest, so that the weights sum to 1.

        Args:
            client_id: The client that averages.

        Returns:
            The weights of the client and its neighbours, by id.
        """
        own = self.neighbours[client_id]
        larger = [max(len(own), len(self.neighbours[other])) for other in own]
        weights = {other: 1 / (1 + degree) for other, degree in zip(own, larger, strict=True)}
        rest = 1 - sum(Fraction(larger.count(degree), 1 + degree) for degree in set(larger))
        return dict(sorted({**weights, client_id: float(rest)}.items()))


@dataclass(frozen=True)
class Tree:
    """A hierarchy in which clients report to edge servers, and edge servers to one cloud server.

    Attributes:
        groups: The number of edge servers. Client k belongs to the edge server k mod `groups`.
    """

    groups: int


Topology = Graph | Tree
"""The type of a strategy's `topology` argument, which is either a `Graph` or a `Tree`."""
