"""The client of HeteroFL (Diao et al. 2021, arXiv 2010.01264) and of FedRolex.

    masked loss:   logit_c ← 0 for each class c that the client does not have

The client trains the network that the server sends it. With `masked_loss`, it sets the logits of
the classes that it lacks to zero before the loss, and tells the server which classes it has.

When the server asks, the client sends the statistics of the batch-norm layers over its examples.
These are each mini-batch's mean and variance, averaged over the mini-batches.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from clients.batch import Batch
from clients.client import Client
from clients.context import Context
from clients.examples import counts_of_all_classes
from clients.features import evaluating, features_and_logits
from clients.outputs import logits_of

CLASSES, BATCHES = "has_class", "batches"


@dataclass(frozen=True)
class Masking:
    masked_loss: bool = False


def batch_norms(model: nn.Module) -> dict[str, _BatchNorm]:
    layers = model.named_modules()
    return {
        n: each for n, each in layers if isinstance(each, _BatchNorm) and each.track_running_stats
    }


class HeteroFlClient(Client):
    """The client of HeteroFL and FedRolex, which can mask the logits of classes that it lacks.

    It takes the arguments of `Client`, and reads `masked_loss` from the server's config. With that
    on, it sends the extra `has_class`, which has one Boolean for each class.
    """

    replayable = takes_terms = uses_model_plainly = True

    def before_training(self, ctx: Context) -> None:
        if ctx.config_as(Masking).masked_loss and ctx.data.task.target_kind.has_classes:
            ctx.constants[CLASSES] = ctx.reply[CLASSES] = counts_of_all_classes(ctx.data) > 0

    def loss(self, ctx: Context, batch: Batch) -> Tensor:
        if (has_class := ctx.constants.get(CLASSES)) is None:
            return super().loss(ctx, batch)
        if any(term.needs_features for term in ctx.terms):
            features, logits = features_and_logits(ctx.model, batch.inputs)
        else:
            features, logits = None, logits_of(ctx.model, batch.inputs)
        kept = functional.pad(has_class, (0, logits.shape[-1] - len(has_class)))
        return self.task_loss(ctx, logits.where(kept, 0), batch, features)

    @torch.no_grad()
    def answer_question(self, ctx: Context) -> None:
        """Send each batch-norm layer's mean and variance, averaged over the client's batches.

        The reply also holds the number of batches, as `batches`. A batch of one example is skipped.
        """
        norms, count = batch_norms(ctx.model), 0
        momenta = {layer: layer.momentum for layer in norms.values()}
        with evaluating(ctx.model):
            for layer in momenta:
                layer.train().reset_running_stats()
                layer.momentum = None  # PyTorch then keeps a plain mean over the batches.
            try:
                for batch in ctx.data.in_order(max(self.settings.batch_size, 2)):
                    if len(batch.labels) > 1:
                        logits_of(ctx.model, batch.inputs)
                        count += 1
            finally:
                for layer, momentum in momenta.items():
                    layer.momentum = momentum
        ctx.reply[BATCHES] = torch.tensor(count)
        for name in (f"{path}.running_{kind}" for path in norms for kind in ("mean", "var")):
            ctx.reply[name] = ctx.model.get_buffer(name)
