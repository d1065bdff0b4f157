"""FedRep's server (Collins et al. 2021, arXiv 2102.07078). Each client keeps its own head.

φ ← mean_S φ_k            for the body
"""

from typing import Annotated, Any

from pydantic import Field
from torch import nn

from clients.methods.fedrep import Alternation, FedRepClient
from strategies.method import Method
from strategies.methods.fedavg import FedAvg
from strategies.parts import Weighting

HeadEpochs = Annotated[int, Field(ge=1, le=10**4, description="FedRep's passes on the head.")]
Refit = Annotated[
    bool,
    Field(description="Whether FedRep's clients fit their heads again before they are scored."),
]


class FedRep(FedAvg):
    briefs_for_scores = True

    def __init__(
        self,
        model: nn.Module,
        *,
        head_epochs: HeadEpochs = 10,
        refit_heads: Refit = False,
        weighting: str | Weighting = "equal",
        **options: Any,
    ) -> None:
        super().__init__(model, weighting=weighting, **options)
        self.settings = Alternation(head_epochs, refit_heads)

    def client_settings(self, server_round: int) -> Alternation:
        return self.settings


METHOD = Method(
    FedRep,
    FedRepClient,
    {"model.local": ["head"]},
    summary="An own head first, then the shared body",
    paper="Collins et al. 2021, arXiv 2102.07078",
)
