"""FedRep (Collins et al. 2021, arXiv 2102.07078).

    φ ← mean_S φ_k            for the body

FedRep learns one shared representation (the body) for clients with different data, and a personal
last layer (the head) for each client. In a round, a client first trains its head with the body
fixed, and then trains the body with the head fixed. The heads never leave the clients.

φ is the global body, φ_k is the body that client k returns, and S is the round's cohort.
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
    """The server of FedRep, whose clients train a personal head and then the shared body.

    Args:
        model: The network whose tensors are the first global weights.
        head_epochs: The number of epochs for which a client trains its head in each round.
        refit_heads: Whether clients also fit their heads again before they are evaluated.
        weighting: How the clients' models are averaged, as a name or a `Weighting`.
        **options: Passed on to `FedAvg`.
    """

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
        """The hyperparameters that are sent to the clients."""

    def client_settings(self, server_round: int) -> Alternation:
        return self.settings


METHOD = Method(
    FedRep,
    FedRepClient,
    {"model.local": ["head"]},
    summary="An own head first, then the shared body",
    paper="Collins et al. 2021, arXiv 2102.07078",
)
