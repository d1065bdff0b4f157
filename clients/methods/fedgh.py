"""FedGH's client (Yi et al. 2023, arXiv 2303.13137). It never sends its network.

    its head ← the server's, and then all of it trains by the task's loss
    it sends the mean of its features for each class that it has

The head is the network's last layer, and the features are the head's input. Each round the client
replaces its head with the server's, and trains its whole network on its own examples. It then sends
one mean feature vector (a prototype) for each of its classes.
"""

import torch

from clients.client import Client
from clients.context import Context
from clients.features import features_by_class, linear_head_of


class FedGhClient(Client):
    """The client of FedGH, which takes its head from the server and sends mean features.

    It takes the arguments of `Client`, and needs a model with a linear head. It reads the head from
    the extras `head/NAME`, and sends `prototype/C` for each class C that it has.
    """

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
