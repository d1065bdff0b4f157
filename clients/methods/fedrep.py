"""FedRep's client (Collins et al. 2021, arXiv 2102.07078). It trains head and body in turn.

    h_k ← `head_epochs` on F_k(φ, h), with the body φ fixed
    φ_k ← the ordinary local epochs on F_k(φ, h_k), with the head fixed

The head h_k is the model's local tensors, which stay on client k. The body φ is the shared rest,
and F_k is the client's loss. Each round the client first trains its head for `head_epochs` epochs.
It then trains the body, and sends the result φ_k.

With `refit_heads`, the head is also trained before a client is scored. That head is not kept.
"""

from dataclasses import dataclass
from typing import Any

from clients.client import Client
from clients.context import Context
from clients.weights import Role


@dataclass(frozen=True)
class Alternation:
    head_epochs: int
    refit_heads: bool = False


class FedRepClient(Client):
    """The client of FedRep, which trains its local head and then the shared body.

    It takes the arguments of `Client`, and reads `head_epochs` and `refit_heads` from the server's
    config. The head is the parameters that `layout` marks as local.

    Raises:
        ValueError: If the model does not have both local and shared trainable parameters.
    """

    replayable = takes_terms = True
    uses_model_plainly = True

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        roles = {self.layout.roles.get(name) for name, _ in self.model.named_parameters()}
        if not roles >= {Role.LOCAL, Role.TRAINABLE}:
            raise ValueError("FedRep trains a local head and a shared body; see model.local")

    def train(self, ctx: Context) -> None:
        self._fit_head(ctx)
        self.take_steps(
            ctx, {name: p for name, p in ctx.parameters.items() if name in ctx.received}
        )

    def load_own_model(self, ctx: Context) -> None:
        if ctx.config.get("refit_heads"):
            self._fit_head(ctx)
            # Those steps have also moved the body's batch-norm statistics.
            for name, buffer in ctx.model.named_buffers():
                if name in ctx.received:
                    buffer.copy_(ctx.received[name])

    def _fit_head(self, ctx: Context) -> None:
        head = {name: p for name, p in ctx.parameters.items() if name not in ctx.received}
        self.take_steps(ctx, head, epochs=ctx.config_as(Alternation).head_epochs)
