"""MOON's client (Li et al., arXiv 2103.16257), without the paper's projection head.

    loss = F_k + μ · cross-entropy([cos(z, z_global), cos(z, z_previous)] / τ, the first)

The contrastive term pulls an example's features towards the global model's, and away from those of
the client's previous model. z, z_global and z_previous are the features under the model in
training, the global model, and the model that the client last trained. cos is the cosine
similarity, and the cross-entropy takes the first of the two similarities as the right answer. F_k
is the client's ordinary loss, μ (`mu`) is the weight of the term, and τ (`tau`) is the temperature.

In a client's first round, the previous model is the global model, so the term has no gradient.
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
    """The client of MOON, which adds a contrastive loss on the model's features.

    It takes the arguments of `Client`, and reads the loss's weight `contrast` and its temperature
    `tau` from the server's config. It keeps its last trained model as its state.

    Raises:
        ValueError: If the model lacks `features(x)` or `head`.
    """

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
