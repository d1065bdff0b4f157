"""FedAsync (Xie et al. 2019, arXiv 1903.03934). Each update that arrives is a step.

    w_k ← argmin F_k(w_k) + (μ/2)‖w_k − w^(t − τ)‖²
    w ← (1 − α_t)·w + α_t·w_k        α_t = α · (1 + τ)^−exponent

Client k began τ steps ago. `clients_per_round` is only the default of `concurrency`.
From the step `halve_at` on, α is half as large.
"""

from typing import Annotated, Any

from pydantic import Field
from torch import nn

from clients.protocol import Tensors
from clients.vector import Vector, is_inexact, pairs
from strategies.asynchronous import AsyncStrategy
from strategies.composed import Mu
from strategies.method import Method
from strategies.methods.fedavg import FedAvg

Mixing = Annotated[float, Field(gt=0, le=1, description="FedAsync's α: a fresh model's share.")]
HalveAt = Annotated[
    int, Field(ge=1, le=10**9, description="The step from which FedAsync's α is halved.")
]


class FedAsync(AsyncStrategy, FedAvg):
    def __init__(
        self,
        model: nn.Module,
        *,
        mixing: Mixing = 0.6,
        mu: Mu = 0.005,
        halve_at: HalveAt | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, weighting="equal", mu=mu, **options)
        self.mixing, self.halve_at = mixing, halve_at

    @property
    def buffer(self) -> int:
        return 1

    def discounted(self, trained: Tensors, start: Tensors, staleness: int) -> Tensors:
        is_halved = self.halve_at is not None and self.step_under_way >= self.halve_at
        alpha = self.mixing / 2 if is_halved else self.mixing
        share, mixed = alpha * (1 + staleness) ** -self.exponent, Vector.clone_of(trained)
        for w_k, w in pairs(mixed.only([n for n in mixed if is_inexact(mixed[n])]), self.weights):
            if share < 1:  # Not as a difference, which a mask's −inf has none of.
                w_k.mul_(share).add_(w, alpha=1 - share)
        return mixed


METHOD = Method(
    FedAsync,
    summary="Asynchronous, one update a step",
    without=("weighting", "filter"),
    paper="Xie et al. 2019, arXiv 1903.03934",
)
