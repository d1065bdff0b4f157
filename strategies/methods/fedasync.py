"""FedAsync (Xie et al. 2019, arXiv 1903.03934).

    w_k ← argmin F_k(w_k) + (μ/2)‖w_k − w^(t − τ)‖²
    w ← (1 − α_t)·w + α_t·w_k        α_t = α · (1 + τ)^−exponent

FedAsync is for clients of very different speeds. The server does not wait for a cohort. It mixes
each client's model w_k into the global model w as soon as it arrives, and that is one step. The
older the model that the client started from, the smaller its share α_t.

At step t, client k has started τ steps ago, from the global model w^(t − τ). F_k is its loss, and μ
(`mu`) is the weight of a proximal term that holds it near that start. α (`mixing`) is the share of
a model that is not stale, and `exponent` sets how fast the share falls with τ. From the step
`halve_at` on, α is half as large.

`clients_per_round` serves only as the default of `concurrency`, the number of clients that train at
the same time.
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
    """FedAsync, an asynchronous method that mixes in each client's model as soon as it arrives.

    Args:
        model: The network whose tensors are the first global weights.
        mixing: The share α that a client's model gets in the global model if it is not stale.
        mu: The weight of the clients' proximal term.
        halve_at: The step from which `mixing` is halved. With None it is never halved.
        **options: Passed on to `AsyncStrategy` and `FedAvg`. They may not include `weighting`.
    """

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
            # Not w + share·(w_k − w), because a mask's −inf would make that difference NaN.
            if share < 1:
                w_k.mul_(share).add_(w, alpha=1 - share)
        return mixed


METHOD = Method(
    FedAsync,
    summary="Asynchronous, one update a step",
    without=("weighting", "filter"),
    paper="Xie et al. 2019, arXiv 1903.03934",
)
