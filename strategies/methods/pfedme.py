"""pFedMe, personalisation with Moreau envelopes (Dinh et al. 2020, arXiv 2006.08848).

    w ← (1 − β)·w + β·Σ n_k w_k / Σ n_k

pFedMe gives each client a personal model, for data that one global model does not suit. The
personal model minimises the client's loss plus a penalty on its distance from the client's copy of
the global model. That copy in turn moves towards the personal model, and is what the client
returns.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples. The paper's β, which is the setting `lr`, says how far the server moves towards
the average.
"""

from typing import Annotated, Any

from pydantic import Field
from torch import nn

from clients.methods.pfedme import Envelope, PFedMeClient
from strategies.method import Method, Positive
from strategies.methods.fedavg import FedAvg

Lambda = Annotated[Positive, Field(description="pFedMe's λ.")]
PersonalRate = Annotated[Positive, Field(description="The rate of pFedMe's inner steps.")]
Steps = Annotated[int, Field(ge=1, le=1000, description="pFedMe's K, for each batch.")]


class PFedMe(FedAvg):
    """The server of pFedMe, whose clients learn personal models near the global model.

    Args:
        model: The network whose tensors are the first global weights.
        lam: The weight λ of the penalty that ties a personal model to the global one.
        personal_lr: The learning rate of the inner steps, which train the personal model.
        inner_steps: The number K of inner steps on each mini-batch.
        **options: Passed on to `FedAvg`. Its `lr` is the paper's β.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        lam: Lambda = 15.0,
        personal_lr: PersonalRate = 0.01,
        inner_steps: Steps = 5,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.settings = Envelope(lam, personal_lr, inner_steps)
        """The hyperparameters that are sent to the clients."""

    def client_settings(self, server_round: int) -> Envelope:
        return self.settings


METHOD = Method(
    PFedMe,
    PFedMeClient,
    summary="Own models by a Moreau envelope",
    paper="Dinh et al. 2020, arXiv 2006.08848",
)
