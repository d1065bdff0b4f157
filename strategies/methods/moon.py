"""MOON, model-contrastive federated learning (Li et al., arXiv 2103.16257).

    w ← Σ n_k w_k / Σ n_k

MOON reduces the drift of clients towards their own data. A contrastive term in each client's loss
pulls its features towards those of the global model, and away from those of its own previous model.
The server averages as FedAvg does, and tells the clients the term's weight μ and its temperature τ.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples.
"""

from typing import Annotated, Any

from pydantic import Field
from torch import nn

from clients.methods.moon import Contrast, MoonClient
from strategies.method import Method, NonNegative, Positive
from strategies.methods.fedavg import FedAvg

Mu = Annotated[NonNegative, Field(description="Under moon, the weight of the contrastive term.")]
Tau = Annotated[Positive, Field(description="MOON's temperature.")]


class Moon(FedAvg):
    """The server of MOON, whose clients add a contrastive term on features to their loss.

    Args:
        model: The network whose tensors are the first global weights.
        mu: The weight μ of the contrastive term. It does not add a proximal term.
        tau: The temperature τ of the contrastive term.
        **options: Passed on to `FedAvg`.

    Attributes:
        contrast: The value of the argument `mu`.
    """

    def __init__(self, model: nn.Module, *, mu: Mu = 1.0, tau: Tau = 0.5, **options: Any) -> None:
        super().__init__(model, **options)
        self.contrast, self.tau = mu, tau

    def client_settings(self, server_round: int) -> Contrast:
        return Contrast(self.contrast, self.tau)


METHOD = Method(
    Moon, MoonClient, summary="A contrastive term on features", paper="Li et al., arXiv 2103.16257"
)
