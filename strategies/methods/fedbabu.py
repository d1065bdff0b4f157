"""FedBABU (Oh et al. 2022, arXiv 2106.06042).

    φ ← Σ n_k φ_k / Σ n_k            for the body

FedBABU learns a shared model that is meant to be personalised. During federated training, the last
layer (the head) is frozen at its random start, and only the layers before it (the body) are trained
and averaged. After the last round, each client fine-tunes body and head on its own data.

φ is the global body, φ_k is the body that client k returns, and n_k is that client's number of
training examples.
"""

from typing import Annotated, Any

from pydantic import Field
from torch import nn

from clients.methods.fedbabu import FedBabuClient, Tuning
from strategies.method import Method
from strategies.methods.fedavg import FedAvg

Epochs = Annotated[int, Field(ge=1, le=10**4, description="Under fedbabu, they tune the body too.")]


class FedBabu(FedAvg):
    """The server of FedBABU, which trains under a frozen head and fine-tunes at the end.

    The head must be frozen in the model. The method's default `model.head: frozen` does that.

    Args:
        model: The network whose tensors are the first global weights.
        tune_epochs: The number of epochs for which each client fine-tunes body and head.
        **options: Passed on to `FedAvg`.
    """

    briefs_for_scores = True

    def __init__(self, model: nn.Module, *, tune_epochs: Epochs = 5, **options: Any) -> None:
        super().__init__(model, **options)
        self.settings = Tuning(tune_epochs)
        """The hyperparameters that are sent to the clients."""

    def client_settings(self, server_round: int) -> Tuning:
        return self.settings


METHOD = Method(
    FedBabu,
    FedBabuClient,
    {"model.head": "frozen", "evaluation.personalise": True},
    summary="A frozen random head, then fine-tuning",
    paper="Oh et al. 2022, arXiv 2106.06042",
)
