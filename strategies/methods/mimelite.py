"""MimeLite (Karimireddy et al. 2021, arXiv 2008.03606).

    w ← Σ n_k w_k / Σ n_k
    m ← β·m + (1 − β)·Σ n_k ∇F_k(w) / Σ n_k          the gradients are at the old w; m starts at 0

MimeLite reduces the drift of clients towards their own data. The server sends a momentum m with the
model, and the clients mix that fixed m into every local step. Each client also returns ∇F_k(w), the
gradient of its loss over all of its examples, from which the server updates m.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples. β (`momentum`) is the decay of m.
"""

from collections.abc import Iterator
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import nn

from clients.methods.mimelite import Damping, MimeLiteClient
from clients.protocol import Tensors, Update
from clients.vector import Vector, elementwise, pairs
from clients.weights import Role
from strategies.base import RoundReport
from strategies.method import BelowOne, Method
from strategies.methods.fedavg import FedAvg

Beta = Annotated[BelowOne, Field(description="Under mimelite, the clients' steps apply it.")]


class MimeLite(FedAvg):
    """The server of MimeLite, whose clients apply the server's momentum in every local step.

    Args:
        model: The network whose tensors are the first global weights.
        momentum: The decay β of the server's momentum, which is also its share in a local step.
        **options: Passed on to `FedAvg`.
    """

    remembered = ("m",)
    only_reads_updates = True

    def __init__(self, model: nn.Module, *, momentum: Beta = 0.9, **options: Any) -> None:
        super().__init__(model, **options)
        self.momentum = momentum
        self.m: Tensors = Vector.of(self.weights).only(self.layout.names(Role.TRAINABLE)).zeros()
        """The server's momentum, a moving average of the clients' full gradients."""
        self._summed: Tensors = {}
        self._examples = 0

    def extras(self) -> Tensors:
        return self.m

    def expected_extras(self) -> Tensors:
        return self.m

    def client_settings(self, server_round: int) -> Damping:
        return Damping(self.momentum)

    def observe(self, update: Update) -> None:
        self._examples += update.examples
        for summed, gradient in pairs(self._summed, update.extras):
            summed.add_(gradient, alpha=update.examples)

    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        self._summed, self._examples = Vector.of(self.m).zeros(torch.float64), 0
        weights, beta = super().combine(server_round, updates, report), self.momentum
        (self.m,) = elementwise(
            lambda m, g: [(beta * m + (1 - beta) * g / self._examples).to(m.dtype)],
            self.m,
            self._summed,
        )
        return weights


METHOD = Method(
    MimeLite,
    MimeLiteClient,
    summary="The server's momentum in every local step",
    paper="Karimireddy et al. 2021, arXiv 2008.03606",
)
