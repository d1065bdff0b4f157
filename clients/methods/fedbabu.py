"""FedBABU's client (Oh et al. 2022, arXiv 2106.06042). The head h keeps its random start.

in training       φ_k ← the ordinary local epochs on F_k(φ, h)
to personalise    (φ, h) ← `tune_epochs` on F_k(φ, h), at the last round's rate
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
    stackable = True
    uses_model_plainly = True

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if any(each.requires_grad for each in head_of(self.model)[1].parameters()):
            raise ValueError("FedBABU never trains the head; set model.head to frozen")

    def personalise(self, ctx: Context) -> None:
        name, head = head_of(ctx.model)
        plain = Client(ctx.model, ctx.data, client_id=ctx.client_id, settings=self.settings)
        whole = ctx.parameters | dict(head.named_parameters(name))
        plain.take_steps(ctx, whole, epochs=ctx.config_as(Tuning).tune_epochs, max_steps=None)
