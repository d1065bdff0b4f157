"""FedGH's client (Yi et al. 2023, arXiv 2303.13137). Its network never leaves it.

its head ← the server's, and then all of it trains by the task's loss
it sends the mean of its features for each class that it has
"""

import torch

from clients.client import Client
from clients.context import Context
from clients.features import features_by_class, linear_head_of


class FedGhClient(Client):
    has_own_model = replayable = needs_features = needs_classes = uses_model_plainly = True

    def before_training(self, ctx: Context) -> None:
        self.load_own_model(ctx)

    @torch.no_grad()
    def load_own_model(self, ctx: Context) -> None:
        for name, parameter in linear_head_of(ctx.model)[1].named_parameters():
            parameter.copy_(ctx.extras[f"head/{name}"])

    def after_training(self, ctx: Context) -> None:
        for c, z in features_by_class(ctx.model, ctx.data, self.scoring.batch_size).items():
            ctx.reply[f"prototype/{c}"] = z.mean(0).float()
