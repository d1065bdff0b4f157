"""Samplers that do not learn. A round costs them the cohort's size, not the population's."""

from collections.abc import Iterable

import numpy as np

from strategies.parts import Federation, Sampler


class Uniform(Sampler, name="uniform"):
    """Without replacement."""

    def sample(self, server_round: int, count: int, rng: np.random.Generator) -> Iterable[int]:
        return rng.choice(len(self.federation.sizes), count, replace=False)


class Weighted(Sampler, name="weighted"):
    """With replacement, client k with probability p_k = n_k / Σn."""

    draws_by_size = True

    def start(self, federation: Federation) -> None:
        super().start(federation)
        self._examples = federation.total_examples()
        self._ends = np.cumsum(federation.sizes)

    def sample(self, server_round: int, count: int, rng: np.random.Generator) -> Iterable[int]:
        return np.searchsorted(self._ends, rng.integers(self._examples, size=count), side="right")
