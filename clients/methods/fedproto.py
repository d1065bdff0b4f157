"""FedProto's client (Tan et al. 2022, arXiv 2105.00243). Its model never leaves it.

    loss = F_k + λ · mean over the batch and the d features of (z − P_y)²
    it sends P_ck = the mean of its features z, for each class c that it has

A class without a global prototype P_c adds nothing. It predicts the nearest P_c among its own
classes; until one of those has a prototype, by its head.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from clients.batch import Batch
from clients.client import Client
from clients.context import Context
from clients.features import features_and_logits, features_by_class

# A class that it would never predict lies this far below the others, so that a loss stays finite.
_RULED_OUT = 20


@dataclass(frozen=True)
class Attraction:
    lam: float


class FedProtoClient(Client):
    has_own_model = replayable = needs_features = takes_terms = True
    uses_model_plainly = True
    needs_classes = True

    def loss(self, ctx: Context, batch: Batch) -> Tensor:
        z, logits = features_and_logits(ctx.model, batch.inputs)
        prototypes, known = (ctx.extras[name][batch.labels] for name in ("prototypes", "known"))
        distance = ((z - prototypes).square().mean(1) * known).mean()
        return self.task_loss(ctx, logits, batch, z) + ctx.config_as(Attraction).lam * distance

    def after_training(self, ctx: Context) -> None:
        for c, z in features_by_class(ctx.model, ctx.data, self.scoring.batch_size).items():
            ctx.reply[f"prototype/{c}"] = z.mean(0).float()

    def classes_to_predict(self, ctx: Context) -> Tensor:
        known = ctx.extras["known"]
        return known & (ctx.data.own_labels.bincount(minlength=len(known)) > 0)

    def own_outputs(self, ctx: Context, batch: Batch) -> Tensor:
        z, logits = features_and_logits(ctx.model, batch.inputs)
        prototypes, among = ctx.extras["prototypes"], self.classes_to_predict(ctx)
        if not among.any():
            return logits
        nearness = -torch.cdist(z.double(), prototypes.double()).square().float() / z.shape[1]
        return nearness.where(among, nearness.amin(1, keepdim=True) - _RULED_OUT)
