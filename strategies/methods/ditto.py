"""Ditto (Li et al., arXiv 2012.04221).

    w ← Σ n_k w_k / Σ n_k

Ditto gives each client a personal model, for data that one global model does not suit. A client
trains its personal model beside the global one, with a penalty of weight λ on the distance between
the two. The server averages as FedAvg does, and tells the clients λ.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples.
"""

from typing import Annotated, Any

from pydantic import Field
from torch import nn

from clients.methods.ditto import DittoClient, Tether
from strategies.method import Method, NonNegative
from strategies.methods.fedavg import FedAvg

Lambda = Annotated[NonNegative, Field(description="Ditto's λ.")]


class Ditto(FedAvg):
    """The server of Ditto, in which each client also trains a personal model near the global one.

    Args:
        model: The network whose tensors are the first global weights.
        lam: The weight λ of the penalty on a personal model's distance from the global model.
        **options: Passed on to `FedAvg`.
    """

    def __init__(self, model: nn.Module, *, lam: Lambda = 0.1, **options: Any) -> None:
        super().__init__(model, **options)
        self.lam = lam

    def client_settings(self, server_round: int) -> Tether:
        return Tether(self.lam)


METHOD = Method(
    Ditto,
    DittoClient,
    summary="An own model, held near the global one",
    paper="Li et al., arXiv 2012.04221",
)
