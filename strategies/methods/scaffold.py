"""SCAFFOLD (Karimireddy et al. 2020).

    w ← w − lr·(w − mean_S w_k)
    c ← c + Σ_S Δc_k / N

When clients have different data, each drifts towards the minimum of its own loss. SCAFFOLD corrects
this with control variates. A client's c_k estimates the gradient of its own loss, and the server's
c is the mean of all c_k. The server sends c with the model, and the client adds c − c_k to the
gradient in every local step.

w is the global model, S is the round's cohort, and w_k is the model that client k returns. Δc_k is
the change of that client's control variate in this round. N is the number of all clients, and lr is
the server's learning rate.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from clients.methods.scaffold import ScaffoldClient
from clients.protocol import Tensors, Update
from clients.vector import Vector, elementwise, pairs
from clients.weights import Role
from strategies.base import RoundReport
from strategies.method import Method
from strategies.methods.fedavg import FedAvg
from strategies.parts import Weighting


class Scaffold(FedAvg):
    """The server of SCAFFOLD, which corrects client drift with control variates.

    Args:
        model: The network whose tensors are the first global weights.
        weighting: How the clients' models are averaged, as a name or a `Weighting`.
        **options: Passed on to `FedAvg`.
    """

    only_reads_updates = True

    def __init__(
        self, model: nn.Module, *, weighting: str | Weighting = "equal", **options: Any
    ) -> None:
        super().__init__(model, weighting=weighting, **options)
        self.c: Tensors = Vector.of(self.weights).only(self.layout.names(Role.TRAINABLE)).zeros()
        """The server's control variate, with one tensor for each trainable tensor."""
        self._change: Tensors = {}

    def extras(self) -> Tensors:
        return self.c

    def expected_extras(self) -> Tensors:
        return self.c

    def observe(self, update: Update) -> None:
        # A client that the filter drops has still changed its c_k, and c is the mean of all c_k.
        for summed, change in pairs(self._change, update.extras):
            summed.add_(change)

    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        self._change = Vector.of(self.c).zeros(torch.float64)
        weights = super().combine(server_round, updates, report)
        (self.c,) = elementwise(
            lambda c, change: [(c + change / self.clients).to(c.dtype)], self.c, self._change
        )
        return weights

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "c": self.c}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.c = Vector.of({name: state["c"][name] for name in self.c})


METHOD = Method(
    Scaffold,
    ScaffoldClient,
    summary="Control variates against client drift",
    paper="Karimireddy et al. 2020",
)
