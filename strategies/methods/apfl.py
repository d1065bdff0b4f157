"""APFL's server (Deng et al. 2020, arXiv 2003.13461). It tells the clients their first α.

w ← mean_S w_k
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

    def client_settings(self, server_round: int) -> Mixing:
        return self.settings


METHOD = Method(
    Apfl,
    ApflClient,
    summary="A mixture of an own model and the global one",
    paper="Deng et al. 2020, arXiv 2003.13461",
)
