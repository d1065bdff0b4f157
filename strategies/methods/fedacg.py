"""FedACG (Kim, Kim and Han 2024, arXiv 2201.03172).

    w = θ + λ·m                                     this is sent
    w_k ← argmin F_k(w_k) + (μ/2)‖w_k − w‖²
    m ← λ·m + (mean_S w_k − w),   θ ← θ + m         θ is scored and saved

When clients have different data, their updates pull in different directions. FedACG keeps them
aligned with the server's momentum m. It sends the clients a point w that lies ahead of the global
model θ along m, and a proximal term holds them near that point.

λ (`lam`) is the decay of the momentum, and also how far the server looks ahead. μ (`mu`) is the
weight of the proximal term. F_k is the loss of client k, w_k is its model, and S is the round's
cohort.

Seen as an update of w, this is Nesterov momentum with the velocity v = −m, and that is how it is
computed. Buffers, such as batch-norm statistics, are only averaged.
"""

from typing import Annotated, Any

from pydantic import Field
from torch import nn

from clients.protocol import Tensors
from clients.vector import Vector, pairs
from strategies.composed import ComposedStrategy, Mu
from strategies.method import BelowOne, Method
from strategies.methods.fedavgm import Momentum
from strategies.parts import Weighting

Lambda = Annotated[
    BelowOne, Field(description="It may be written lambda. How far FedACG looks ahead.")
]


class FedACG(ComposedStrategy):
    """The server of FedACG, whose clients start ahead of the model, along the server's momentum.

    `weights` is the point that the clients are sent. `model_to_score` gives the model itself.

    Args:
        model: The network whose tensors are the first global weights.
        lam: The decay λ of the server's momentum, which is also how far it looks ahead.
        mu: The weight of the clients' proximal term.
        weighting: How the clients' models are averaged, as a name or a `Weighting`.
        **options: Passed on to `ComposedStrategy`. They may not include `optimizer`.
    """

    optimizer: Momentum

    def __init__(
        self,
        model: nn.Module,
        *,
        lam: Lambda = 0.85,
        mu: Mu = 0.002,
        weighting: str | Weighting = "equal",
        **options: Any,
    ) -> None:
        ahead = Momentum(momentum=lam, nesterov=True)
        super().__init__(model, optimizer=ahead, mu=mu, weighting=weighting, **options)

    def model_to_score(self, server_round: int) -> Tensors:
        theta = Vector.clone_of(self.weights)
        for v, w in pairs(self.optimizer.v, theta):
            w.copy_(w + self.optimizer.momentum * v)
        return theta


METHOD = Method(
    FedACG,
    summary="Clients start ahead, along the server's momentum",
    without=("optimizer",),
    paper="Kim et al. 2024, arXiv 2201.03172",
)
