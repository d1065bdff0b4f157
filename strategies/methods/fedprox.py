"""FedProx (Li et al., arXiv 1812.06127).

    w_k ← argmin F_k(w_k) + (μ/2)‖w_k − w‖²
    w ← mean_S w_k

When clients have different data, local training carries their models far apart. FedProx limits this
drift with a proximal term, which penalises the distance of a client's model w_k from the global
model w. F_k is the loss of client k, and μ (`mu`) is the weight of the term.

The cohort S is drawn with replacement, in proportion to the clients' numbers of examples. The
server then takes the plain mean.
"""

from typing import Any

from torch import nn

from strategies.method import Method
from strategies.methods.fedavg import FedAvg
from strategies.parts import Sampler, Weighting


class FedProx(FedAvg):
    """FedProx: FedAvg with a proximal term that holds each client near the global model.

    Args:
        model: The network whose tensors are the first global weights.
        mu: The weight μ of the proximal term.
        sampler: How each round's clients are drawn, as a name or a `Sampler`.
        weighting: How the clients' models are averaged, as a name or a `Weighting`.
        **options: Passed on to `FedAvg`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        mu: float = 0.1,
        sampler: str | Sampler = "weighted",
        weighting: str | Weighting = "equal",
        **options: Any,
    ) -> None:
        super().__init__(model, mu=mu, sampler=sampler, weighting=weighting, **options)


METHOD = Method(
    FedProx, summary="A proximal term on the client", paper="Li et al., arXiv 1812.06127"
)
