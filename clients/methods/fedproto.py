"""FedProto's client (Tan et al. 2022, arXiv 2105.00243). It never sends its model.

    loss = F_k + λ · mean over the batch and the d features of (z − P_y)²
    it sends P_ck = the mean of its features z, for each class c that it has

z are an example's d features (the input of the last layer), and y is its class. P_c is the server's
prototype of class c, and P_ck is client k's. F_k is the client's ordinary loss, and λ (`lam`) sets
how strongly features are pulled towards their class's prototype. An example whose class has no
global prototype yet adds nothing to that term.

The client predicts the class with the nearest P_c, among the classes that it has. Until one of its
classes has a prototype, it predicts with its last layer.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from clients.batch import Batch
from clients.client import Client
from clients.context import Context
from clients.features import features_and_logits, features_by_class

# A class that the client would never predict gets a logit this far below the lowest one. With −inf,
# the loss would not be finite.
_RULED_OUT = 20


@dataclass(frozen=True)
class Attraction:
    lam: float


class FedProtoClient(Client):
    """The client of FedProto, which shares a mean feature vector (a prototype) for each class.

    It takes the arguments of `Client`, and reads `lam` from the server's config. It reads the
    extras `prototypes`, of shape (classes, features), and `known`, which marks the classes that
    have a prototype. It sends `prototype/C` for each class C that it has.
    """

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
        """Score each class by minus the mean squared distance of the features to its prototype.

        Until a class that the client may predict has a prototype, it returns the model's logits.
        """
        z, logits = features_and_logits(ctx.model, batch.inputs)
        prototypes, among = ctx.extras["prototypes"], self.classes_to_predict(ctx)
        if not among.any():
            return logits
        nearness = -torch.cdist(z.double(), prototypes.double()).square().float() / z.shape[1]
        return nearness.where(among, nearness.amin(1, keepdim=True) - _RULED_OUT)
