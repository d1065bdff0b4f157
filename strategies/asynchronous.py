"""A strategy that steps as soon as its buffer is full, while other clients are still at work."""

from abc import abstractmethod
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import nn

from clients.protocol import Tensors
from strategies.composed import ComposedStrategy
from strategies.method import NonNegative

Concurrency = Annotated[
    int, Field(ge=1, le=10**7, description="Clients in flight. By default, clients_per_round.")
]
Exponent = Annotated[
    NonNegative, Field(description="An update that is τ steps old counts (1 + τ)^−exponent.")
]


class AsyncStrategy(ComposedStrategy):
    """Under Flower's own loop it is synchronous, and no update is stale."""

    def __init__(
        self,
        model: nn.Module,
        *,
        concurrency: Concurrency | None = None,
        exponent: Exponent = 0.5,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.concurrency, self.exponent = concurrency or self.clients_per_round, exponent
        self._started_in: dict[int, int] = {}
        self.step_under_way = 0
        """The round whose updates are being discounted."""
        if self.concurrency > self.clients:
            raise ValueError(
                f"a concurrency of {concurrency} is more than the {self.clients} clients"
            )

    @property
    def buffer(self) -> int:
        """How many updates make a step."""
        return self.clients_per_round

    @abstractmethod
    def discounted(self, trained: Tensors, start: Tensors, staleness: int) -> Tensors:
        """What stands in for a model that was trained from `start`, that many steps ago."""

    def draw_among_free(
        self, server_round: int, count: int, rng: np.random.Generator, free: NDArray[np.bool_]
    ) -> list[int]:
        """Up to `count` clients to start now, from those who are not at work."""
        self.sampler.restrict_to(free)
        drawn = self.draw_from_sampler(server_round, count, rng)
        starting = [client_id for client_id in dict.fromkeys(drawn) if free[client_id]]
        self.draws[starting] += 1
        return starting

    def take_arrivals(self, server_round: int, rounds: dict[int, int]) -> None:
        """Make those clients the cohort. Each comes with the round in which it has started."""
        self.cohort, self._started_in = list(rounds), rounds
        self.step_under_way = server_round

    def round_trained_in(self, client_id: int, server_round: int) -> int:
        return self._started_in.get(client_id, server_round)
