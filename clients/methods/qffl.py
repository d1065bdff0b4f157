"""q-FFL's client (Li et al. 2020, arXiv 1905.10497). It trains as FedAvg's, and also sends

F_k = F_k(w), on all of its training examples;   η, its rate in this round
"""

import torch

from clients.client import Client
from clients.context import Context


class QFflClient(Client):
    stackable = True
    uses_model_plainly = True
    needs_sgd = True

    def before_training(self, ctx: Context) -> None:
        for name, value in (("loss", self.training_loss(ctx)), ("rate", ctx.lr)):
            ctx.reply[name] = torch.tensor(value, dtype=torch.float64)
