"""MimeLite's client (Karimireddy et al. 2021, arXiv 2008.03606). It uses the server's momentum.

    w_k ← w_k − η·((1 − β)·∇F_k(w_k; batch) + β·m)

Each local step mixes the mini-batch's gradient with the server's momentum m, which stays fixed for
the round. w_k are client k's weights, F_k is its loss, η is the learning rate, and β is the
momentum coefficient.

The client also sends ∇F_k(w), the gradient over all of its examples at the global model w.
"""

from dataclasses import dataclass

import torch

from clients.client import Client
from clients.context import Context


@dataclass(frozen=True)
class Damping:
    momentum: float


class MimeLiteClient(Client):
    """The client of MimeLite, which mixes the server's momentum into each step's gradient.

    It takes the arguments of `Client`. It reads the coefficient `momentum` from the server's
    config, and the server's momentum from the extras. Its own extras are the gradient over all of
    its examples at the global model, by parameter name.
    """

    stackable = True
    uses_model_plainly = True

    def before_training(self, ctx: Context) -> None:
        ctx.reply |= {name: torch.zeros_like(m) for name, m in ctx.extras.items()}
        device, entries = ctx.data.labels.device, ctx.model.state_dict(keep_vars=True)
        # A tensor with two names has its gradient under the first.
        first = {id(parameter): name for name, parameter in ctx.parameters.items()}
        with ctx.detour(), torch.random.fork_rng([device] * (device.type == "cuda")):
            for batch in ctx.data.in_order(self.settings.batch_size):
                gradient = self.batch_gradient(ctx, batch)
                for name, summed in ctx.reply.items():
                    if (g := gradient.get(first[id(entries[name])])) is not None:
                        summed.add_(g, alpha=len(batch.labels) / len(ctx.data))

    def adjust_gradients(self, ctx: Context) -> None:
        beta = ctx.config_as(Damping).momentum
        for name, _, gradient in ctx.gradients():
            if name in ctx.extras:
                gradient.mul_(1 - beta).add_(ctx.extras[name], alpha=beta)
