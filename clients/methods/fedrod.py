"""FedRoD's client (Chen and Chao 2022, arXiv 2107.00778), with the linear personal head.

    z = the features,   G = the shared head,   P_k = the client's own, which starts at 0
    loss = WSM(G(z)) + cross-entropy(G(z) + P_k(z))          the second part trains P_k alone

The model has two heads (last layers) on the same features z. The shared model is trained with WSM,
the re-weighted softmax loss, which corrects for the client's class shares. Client k's personal head
P_k learns an addition to the shared logits, and stays on the client. The client's personal model
outputs G(z) + P_k(z).
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from clients.batch import Batch
from clients.client import Client
from clients.context import Context
from clients.features import features_and_logits, linear_head_of
from clients.vector import Tensors, copy_into


class FedRodClient(Client):
    """The client of FedRoD, which trains a personal linear head beside the shared head.

    It takes the arguments of `Client`, and keeps the personal head as its state. The shared head is
    trained with WSM if `settings.wsm` is on, as it is by default for the method `fedrod`.

    Raises:
        ValueError: If the model's head is not a linear layer.
    """

    has_own_model = replayable = needs_features = takes_terms = True
    uses_model_plainly = needs_classes = True

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        linear_head_of(self.model)

    def before_training(self, ctx: Context) -> None:
        weight = linear_head_of(ctx.model)[1].weight
        head = {"weight": torch.zeros_like(weight), "bias": weight.new_zeros(len(weight))}
        copy_into(head, ctx.state)
        ctx.variables = {name: tensor.requires_grad_() for name, tensor in head.items()}

    def loss(self, ctx: Context, batch: Batch) -> Tensor:
        z, logits = features_and_logits(ctx.model, batch.inputs)
        personal = _with_own_head(z.detach(), logits.detach(), ctx.variables)
        return self.task_loss(ctx, logits, batch, z) + self.data.task.loss(personal, batch)

    def after_training(self, ctx: Context) -> None:
        ctx.state = ctx.variables

    def own_outputs(self, ctx: Context, batch: Batch) -> Tensor:
        z, logits = features_and_logits(ctx.model, batch.inputs)
        return _with_own_head(z, logits, ctx.state) if ctx.state else logits


def _with_own_head(z: Tensor, logits: Tensor, head: Tensors) -> Tensor:
    return logits + functional.linear(z, head["weight"], head["bias"])
