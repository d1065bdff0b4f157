"""q-FFL's client (Li et al. 2020, arXiv 1905.10497). It reports its loss before it trains.

    F_k = F_k(w), on all of its training examples;   η, its rate in this round

Client k trains as in FedAvg, and sends two numbers with its model. F_k is the mean loss of the
global model w on the client's training examples, and η is the round's learning rate.
"""

import torch

from clients.client import Client
from clients.context import Context


class QFflClient(Client):
    """The client of q-FFL, which trains as in FedAvg and also reports the global model's loss.

    It takes the arguments of `Client`, and needs the optimiser SGD. Its extras are `loss`, on all
    of its training examples before it trains, and `rate`, the round's learning rate.
    """

    stackable = True
    uses_model_plainly = True
    needs_sgd = True

    def before_training(self, ctx: Context) -> None:
        for name, value in (("loss", self.training_loss(ctx)), ("rate", ctx.lr)):
            ctx.reply[name] = torch.tensor(value, dtype=torch.float64)
