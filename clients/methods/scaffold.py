"""SCAFFOLD's client (Karimireddy et al. 2020, option II).

    each step uses   ∇F_k + c − c_k
    afterwards       c_k ← c_k − c + (w − w_k)/(a_k η)

The paper divides by the number of steps. FedNova's a_k equals it for plain SGD, and keeps
c_k the size of a gradient under momentum.
"""

import torch

from clients.client import Client
from clients.context import Context
from clients.methods.fednova import effective_steps


class ScaffoldClient(Client):
    stackable = reads_data_in_loss_only = True
    uses_model_plainly = True
    needs_sgd = True

    def before_training(self, ctx: Context) -> None:
        for name, c in ctx.extras.items():
            c_k = ctx.state.setdefault(name, torch.zeros_like(c))
            ctx.constants[f"correction/{name}"] = c - c_k

    def adjust_gradients(self, ctx: Context) -> None:
        for name, _, gradient in ctx.gradients():
            if name in ctx.extras:
                gradient.add_(ctx.constants[f"correction/{name}"])

    def after_training(self, ctx: Context) -> None:
        reach = effective_steps(ctx.steps, self.settings.momentum) * ctx.lr
        trained = ctx.model.state_dict()
        for name, c in ctx.extras.items():
            ctx.reply[name] = (ctx.received[name] - trained[name]) / reach - c
            ctx.state[name] += ctx.reply[name]
