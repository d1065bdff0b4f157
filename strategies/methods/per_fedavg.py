"""Per-FedAvg, personalised FedAvg (Fallah et al. 2020, arXiv 2002.07948).

    w ← mean_S w_k

Per-FedAvg applies meta-learning to personalisation. It looks for a global model that fits a client
well after one gradient step on that client's data. The clients train for that goal, and the server
takes the plain mean of their models.

w is the global model, S is the round's cohort, and w_k is the model that client k returns. The
personal step has the learning rate `alpha`. The paper's β is the clients' ordinary learning rate.
"""

from typing import Annotated, Any

from pydantic import Field
from torch import nn

from clients.methods.per_fedavg import Adaptation, PerFedAvgClient
from strategies.method import Method, NonNegative
from strategies.methods.fedavg import FedAvg
from strategies.parts import Weighting

Alpha = Annotated[NonNegative, Field(description="The rate of Per-FedAvg's personal step.")]


class PerFedAvg(FedAvg):
    """The server of Per-FedAvg, which learns a model that one local step can personalise.

    Args:
        model: The network whose tensors are the first global weights.
        alpha: The learning rate α of the personal step.
        weighting: How the clients' models are averaged, as a name or a `Weighting`.
        **options: Passed on to `FedAvg`.
    """

    briefs_for_scores = True

    def __init__(
        self,
        model: nn.Module,
        *,
        alpha: Alpha = 0.01,
        weighting: str | Weighting = "equal",
        **options: Any,
    ) -> None:
        super().__init__(model, weighting=weighting, **options)
        self.settings = Adaptation(alpha)
        """The hyperparameters that are sent to the clients."""

    def client_settings(self, server_round: int) -> Adaptation:
        return self.settings


METHOD = Method(
    PerFedAvg,
    PerFedAvgClient,
    summary="A start that one own step fits well",
    paper="Fallah et al. 2020, arXiv 2002.07948",
)
