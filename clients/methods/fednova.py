"""FedNova's client (Wang et al. 2020). It reports its effective number of local steps.

    a_k = (τ − ρ(1 − ρ^τ)/(1 − ρ))/(1 − ρ)          after τ steps with momentum ρ

Client k trains as in FedAvg, and sends a_k with its model. a_k is the distance that τ steps of SGD
with momentum ρ would cover if every gradient and the learning rate were 1. Without momentum, a_k is
simply τ. The server uses a_k to normalise the client's change.
"""

import torch

from clients.client import Client
from clients.context import Context


def effective_steps(steps: int, momentum: float) -> float:
    """Return a_k, the distance that these steps cover if gradient and learning rate are 1."""
    return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)


class FedNovaClient(Client):
    """The client of FedNova, which also sends its effective number of local steps.

    It takes the arguments of `Client`, and needs the optimiser SGD. The number is the extra
    `effective_steps`.
    """

    stackable = reads_data_in_loss_only = True
    uses_model_plainly = True
    needs_sgd = True

    def after_training(self, ctx: Context) -> None:
        steps = effective_steps(ctx.steps, self.settings.momentum)
        ctx.reply["effective_steps"] = torch.tensor(steps, dtype=torch.float64)
