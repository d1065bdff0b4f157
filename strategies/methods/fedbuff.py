"""FedBuff, buffered asynchronous aggregation (Nguyen et al. 2022, arXiv 2106.06639).

    g = − Σ_S (1 + τ_k)^−exponent · (w_k − w^(t − τ_k)) / |S|
    w ← w − lr·g

FedBuff is for clients of very different speeds. The server does not wait for particular clients. It
collects updates in a buffer S as they arrive, and takes a step once the buffer holds
`clients_per_round` of them. Older updates count for less.

At step t, client k has started τ_k steps ago from the global model w^(t − τ_k), and returns w_k.
`exponent` sets how fast its weight falls with τ_k. g is the pseudo-gradient for the global model w,
and lr is the server's learning rate. The model's own buffers, such as batch-norm statistics, are
averaged without any discount.
"""

from typing import Any

from torch import nn

from clients.protocol import Tensors
from clients.vector import Vector, pairs
from clients.weights import Role
from strategies.asynchronous import AsyncStrategy
from strategies.method import Method
from strategies.methods.fedavg import FedAvg
from strategies.parts import Weighting


class FedBuff(AsyncStrategy, FedAvg):
    """FedBuff, an asynchronous method that steps once `clients_per_round` updates have arrived.

    Args:
        model: The network whose tensors are the first global weights.
        weighting: How the clients' models are averaged, as a name or a `Weighting`.
        **options: Passed on to `AsyncStrategy` and `FedAvg`.
    """

    def __init__(
        self, model: nn.Module, *, weighting: str | Weighting = "equal", **options: Any
    ) -> None:
        super().__init__(model, weighting=weighting, **options)

    def discounted(self, trained: Tensors, start: Tensors, staleness: int) -> Tensors:
        if not staleness:
            return trained
        share, moved = (1 + staleness) ** -self.exponent, Vector.clone_of(trained)
        own = moved.only(self.layout.names(Role.TRAINABLE))
        for w_k, old in pairs(own, start):
            w_k.sub_(old).mul_(share)
        for change, w in pairs(own, self.weights):
            change.add_(w)
        return moved


METHOD = Method(
    FedBuff,
    summary="Asynchronous, with a buffer of updates",
    paper="Nguyen et al. 2022, arXiv 2106.06639",
)
