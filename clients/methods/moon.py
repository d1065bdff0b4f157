"""MOON's client (Li et al., arXiv 2103.16257), without the paper's projection head.

    loss = F_k + μ · cross-entropy([cos(z, z_global), cos(z, z_previous)] / τ, the first)

z are a batch's features under the model in training, the global one, and the client's own last
one. In a client's first round that is the global one too, and the term has no gradient.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from clients.client import Client
from clients.context import Context
from clients.examples import Batch
from clients.weights import Role


@dataclass(frozen=True)
class Contrast:
    contrast: float
    tau: float


class MoonClient(Client):
    replayable = takes_terms = reads_data_in_loss_only = True
    uses_model_plainly = needs_output_rows = True

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if not (hasattr(self.model, "features") and hasattr(self.model, "head")):
            raise ValueError("MOON needs a model with features(x) and head")

    def before_training(self, ctx: Context) -> None:
        ctx.frozen_copy("global", ctx.received)
        ctx.frozen_copy("previous", ctx.state or ctx.received)

    def loss(self, ctx: Context, batch: Batch) -> Tensor:
        model: Any = ctx.model
        others: list[Any] = [ctx.frozen_copy("global"), ctx.frozen_copy("previous")]
        z, settings = model.features(batch.inputs), ctx.config_as(Contrast)
        cosines = [functional.cosine_similarity(z, m.features(batch.inputs)) for m in others]
        contrast = -(torch.stack(cosines, 1) / settings.tau).log_softmax(1)[:, 0].mean()
        return self.task_loss(ctx, model.head(z), batch, z) + settings.contrast * contrast

    def after_training(self, ctx: Context) -> None:
        own, names = ctx.model.state_dict(), self.layout.names(*set(Role) - {Role.FROZEN})
        ctx.state = {name: own[name] for name in names}
