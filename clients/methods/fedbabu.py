"""FedBABU's client (Oh et al. 2022, arXiv 2106.06042). It trains only the model's body.

    in training       φ_k ← the ordinary local epochs on F_k(φ, h)
    to personalise    (φ, h) ← `tune_epochs` on F_k(φ, h), at the last round's rate

The head h is the model's last layer, and the body φ is the rest. F_k is client k's loss, and φ_k is
the body that it sends. During federated training the head keeps its random initial values. To
personalise the final model, a client fine-tunes both body and head for `tune_epochs` epochs, at the
learning rate of the last round.
"""

from dataclasses import dataclass
from typing import Any

from clients.client import Client
from clients.context import Context
from clients.features import head_of


@dataclass(frozen=True)
class Tuning:
    tune_epochs: int


class FedBabuClient(Client):
    """The client of FedBABU, which leaves the head untrained until it personalises the model.

    It takes the arguments of `Client`, and reads `tune_epochs` from the server's config.

    Raises:
        ValueError: If the model's head is not frozen.
    """

    stackable = True
    uses_model_plainly = True

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if any(each.requires_grad for each in head_of(self.model)[1].parameters()):
            raise ValueError("FedBABU never trains the head; set model.head to frozen")

    def personalise(self, ctx: Context) -> None:
        """Fine-tune the whole model, including the head, for `tune_epochs` epochs."""
        name, head = head_of(ctx.model)
        plain = Client(ctx.model, ctx.data, client_id=ctx.client_id, settings=self.settings)
        whole = ctx.parameters | dict(head.named_parameters(name))
        plain.take_steps(ctx, whole, epochs=ctx.config_as(Tuning).tune_epochs, max_steps=None)
