"""SCAFFOLD's server (Karimireddy et al. 2020). It sends its control variate c with the model.

w ← w − lr·(w − mean_S w_k)
c ← c + Σ_S Δc_k / N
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
    only_reads_updates = True

    def __init__(
        self, model: nn.Module, *, weighting: str | Weighting = "equal", **options: Any
    ) -> None:
        super().__init__(model, weighting=weighting, **options)
        self.c: Tensors = Vector.of(self.weights).only(self.layout.names(Role.TRAINABLE)).zeros()
        self._change: Tensors = {}

    def extras(self) -> Tensors:
        return self.c

    def expected_extras(self) -> Tensors:
        return self.c

    def observe(self, update: Update) -> None:
        # A client that the filter drops has moved its c_k all the same, and c is their mean.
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
