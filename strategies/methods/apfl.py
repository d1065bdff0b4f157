"""APFL, adaptive personalised federated learning (Deng et al. 2020, arXiv 2003.13461).

    w ← mean_S w_k

APFL is for clients whose data differ so much that one global model does not suit them all. Each
client trains a local model beside the global one, and predicts with a mixture of the two. The local
model's share in that mixture is α. The server tells the clients their first α, and takes the plain
mean of their copies of the global model.

w is the global model, S is the round's cohort, and w_k is the model that client k returns.
"""

from typing import Annotated, Any

from pydantic import Field
from torch import nn

from clients.methods.apfl import ApflClient, Mixing
from strategies.method import Method
from strategies.methods.fedavg import FedAvg
from strategies.parts import Weighting

Alpha = Annotated[float, Field(ge=0, le=1, description="The own model's share under apfl.")]
Adaptive = Annotated[bool, Field(description="Whether APFL's clients learn their α.")]
Decay = Annotated[float, Field(ge=0, le=1e30, description="APFL's weight decay on an adaptive α.")]


class Apfl(FedAvg):
    """The server of APFL, in which each client mixes a local model with the global model.

    Args:
        model: The network whose tensors are the first global weights.
        alpha: The share α of a client's local model in the mixture. If `adaptive`, its first value.
        adaptive: Whether each client learns its own α.
        alpha_decay: The weight decay on α, if `adaptive`.
        weighting: How the clients' models are averaged, as a name or a `Weighting`.
        **options: Passed on to `FedAvg`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        alpha: Alpha = 0.5,
        adaptive: Adaptive = False,
        alpha_decay: Decay = 0.0,
        weighting: str | Weighting = "equal",
        **options: Any,
    ) -> None:
        super().__init__(model, weighting=weighting, **options)
        self.settings = Mixing(alpha, adaptive, alpha_decay)
        """The hyperparameters that are sent to the clients."""

    def client_settings(self, server_round: int) -> Mixing:
        return self.settings


METHOD = Method(
    Apfl,
    ApflClient,
    summary="A mixture of an own model and the global one",
    paper="Deng et al. 2020, arXiv 2003.13461",
)
