"""FedNova's client (Wang et al. 2020): it reports how far its steps could carry it.

a_k = (τ − ρ(1 − ρ^τ)/(1 − ρ))/(1 − ρ)          after τ steps with momentum ρ
"""

import torch

from clients.client import Client
from clients.context import Context


def effective_steps(steps: int, momentum: float) -> float:
    """a_k: the distance that a gradient of 1 covers at rate 1."""
    return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)


class FedNovaClient(Client):
    stackable = reads_data_in_loss_only = True
    uses_model_plainly = True
    needs_sgd = True

    def after_training(self, ctx: Context) -> None:
        steps = effective_steps(ctx.steps, self.settings.momentum)
        ctx.reply["effective_steps"] = torch.tensor(steps, dtype=torch.float64)
