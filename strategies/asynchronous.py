"""The base class of strategies that take a step while other clients are still training."""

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
    """The base class of asynchronous methods, whose server does not wait for slow clients.

    Several clients train at the same time. As soon as `buffer` updates have arrived, the server
    takes a step, which counts as one round. An update is stale if the server has taken steps since
    its client started. A subclass implements `discounted` to say how a stale update counts.

    Under Flower's own loop the strategy is synchronous, and no update is stale.

    Args:
        model: The network whose tensors are the first global weights.
        concurrency: How many clients train at the same time. By default, `clients_per_round`.
        exponent: How strongly stale updates are discounted. An update that is τ steps old counts
            `(1 + τ)^−exponent`.
        **options: Passed on to `ComposedStrategy`.

    Raises:
        ValueError: If `concurrency` is more than the number of clients.
    """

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
        """The number of updates that make one server step. By default, `clients_per_round`."""
        return self.clients_per_round

    @abstractmethod
    def discounted(self, trained: Tensors, start: Tensors, staleness: int) -> Tensors:
        """Return the model to average in place of a client's possibly stale model.

        Args:
            trained: The model that the client returned.
            start: The global model that the client started from.
            staleness: How many steps the server has taken since then.
        """

    def draw_among_free(
        self, server_round: int, count: int, rng: np.random.Generator, free: NDArray[np.bool_]
    ) -> list[int]:
        """Draw up to `count` clients to start now, from the clients that are not busy."""
        self.sampler.restrict_to(free)
        drawn = self.draw_from_sampler(server_round, count, rng)
        starting = [client_id for client_id in dict.fromkeys(drawn) if free[client_id]]
        self.draws[starting] += 1
        return starting

    def take_arrivals(self, server_round: int, rounds: dict[int, int]) -> None:
        """Make the arrived clients the cohort. `rounds` maps each to the round it started in."""
        self.cohort, self._started_in = list(rounds), rounds
        self.step_under_way = server_round

    def round_trained_in(self, client_id: int, server_round: int) -> int:
        return self._started_in.get(client_id, server_round)
