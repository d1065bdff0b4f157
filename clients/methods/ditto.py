"""Ditto's client (Li et al., arXiv 2012.04221). It trains a personal model beside the global one.

    F_k(v) + (λ/2)‖v − w‖²

When client k is drawn, it first trains the global model w as in FedAvg, and that result is what it
sends. It then trains its personal model v_k by minimising the objective above over v. F_k is the
client's loss, and λ (`lam`) sets how strongly v_k is pulled towards the w that the client received.
v_k starts as the global model, and is kept between rounds.
"""

from dataclasses import dataclass

from clients.client import Client
from clients.context import Context
from clients.methods.fedprox import Proximal
from clients.weights import Role, read_tensors, write_tensors


@dataclass(frozen=True)
class Tether:
    lam: float


class DittoClient(Client):
    """The client of Ditto, which also trains a personal model that stays near the global one.

    It takes the arguments of `Client`, and reads `lam` from the server's config. It keeps the
    personal model as its state, and logs that model's loss as `own_train_loss`.
    """

    has_own_model = True
    replayable = takes_terms = reads_data_in_loss_only = True
    uses_model_plainly = True

    def train(self, ctx: Context) -> None:
        super().train(ctx)
        names = self.layout.names(Role.TRAINABLE, Role.BUFFER, Role.LOCAL)
        for_the_server = read_tensors(ctx.model, names)
        write_tensors(ctx.model, ctx.state or ctx.received)
        terms = [term for term in ctx.terms if not isinstance(term, Proximal)]
        if lam := ctx.config_as(Tether).lam:
            terms.append(Proximal(mu=lam))
        own = ctx.with_own_logs(terms=tuple(terms), config={}, steps=0)
        super().train(own)
        # DP-SGD may have drawn no example, and then there is no loss.
        if (loss := own.log_means().get("train_loss")) is not None:
            ctx.log("own_train_loss", loss)
        ctx.state = read_tensors(ctx.model, names)
        write_tensors(ctx.model, for_the_server)

    def load_own_model(self, ctx: Context) -> None:
        write_tensors(ctx.model, ctx.state)
