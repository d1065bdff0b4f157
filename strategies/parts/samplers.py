"""Samplers that do not learn from the clients' answers.

With all clients available, `Uniform` and `Weighted` take time in proportion to the cohort's size,
not the population's.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from clients.protocol import generator
from strategies.parts import Federation, Sampler


class Uniform(Sampler, name="uniform"):
    """The sampler that draws clients with equal probability, without replacement."""

    def sample(self, server_round: int, count: int, rng: np.random.Generator) -> Iterable[int]:
        clients, available = len(self.federation.sizes), self.available_clients
        drawn = _without_replacement(clients, count, rng)
        if available is None or available[drawn].all():
            return drawn
        # A few more draws usually find enough available clients, without a pass over all.
        drawn = _without_replacement(clients, min(4 * count + 16, clients), rng)
        if len(drawn := drawn[available[drawn]]) < count:
            drawn = rng.permutation(np.flatnonzero(available))
        return drawn[:count]


def most_draws(clients: int, count: int, seed: int, rounds: int) -> int:
    """How often `Uniform` will draw the client that it draws most."""
    draws = np.zeros(clients, np.int64)
    for server_round in range(1, rounds + 1):
        draws[_without_replacement(clients, count, generator(seed, "cohort", server_round))] += 1
    return int(draws.max())


def _without_replacement(clients: int, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    return rng.choice(clients, count, replace=False)


def draw_by_size(sampler: Sampler, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Draw available clients without replacement, in proportion to their numbers of examples."""
    available = sampler.available_clients
    sizes = sampler.federation.sizes * (1 if available is None else available)
    if not (count := min(count, int(np.count_nonzero(sizes)))):
        return np.empty(0, np.int64)
    return rng.choice(len(sizes), count, replace=False, p=sizes / sizes.sum())


class BySize(Sampler, name="by_size"):
    """The sampler that draws clients by their numbers of examples, without replacement.

    Each draw picks one of the remaining clients, with a probability in proportion to its size.
    """

    draws_by_size = True

    def start(self, federation: Federation) -> None:
        super().start(federation)
        federation.total_examples()

    def sample(self, server_round: int, count: int, rng: np.random.Generator) -> Iterable[int]:
        return draw_by_size(self, count, rng)


class Weighted(Sampler, name="weighted"):
    """The sampler that draws clients by their numbers of examples, with replacement.

    Each draw picks client k with the probability p_k = n_k / Σn, its share of all examples. A
    client that is drawn twice trains once, and counts twice in the average.
    """

    draws_by_size = True

    def start(self, federation: Federation) -> None:
        super().start(federation)
        federation.total_examples()
        self._ends = np.cumsum(federation.sizes)

    def sample(self, server_round: int, count: int, rng: np.random.Generator) -> Iterable[int]:
        ends = self._ends
        if self.available_clients is not None:
            ends = np.cumsum(self.federation.sizes * self.available_clients)
        if not ends[-1]:
            return []
        return np.searchsorted(ends, rng.integers(ends[-1], size=count), side="right")
