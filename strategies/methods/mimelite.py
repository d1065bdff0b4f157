"""MimeLite's server (Karimireddy et al. 2021, arXiv 2008.03606). It sends m with the model.

w ← Σ n_k w_k / Σ n_k
m ← β·m + (1 − β)·Σ n_k ∇F_k(w) / Σ n_k          the gradients are at the old w; m starts at 0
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
    remembered = ("m",)
    only_reads_updates = True

    def __init__(self, model: nn.Module, *, momentum: Beta = 0.9, **options: Any) -> None:
        super().__init__(model, **options)
        self.momentum = momentum
        self.m: Tensors = Vector.of(self.weights).only(self.layout.names(Role.TRAINABLE)).zeros()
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
