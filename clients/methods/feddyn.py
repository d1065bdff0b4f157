"""FedDyn's client (Acar et al., arXiv 2111.04264).

    minimise   F_k(θ) − ⟨h_k, θ⟩ + (α/2)‖θ − w‖²
    then       h_k ← h_k − α(w_k − w)

The last term is the ordinary proximal one, so the server sends α as `mu`.
"""

import torch

from clients.client import Client
from clients.context import Context


class FedDynClient(Client):
    stackable = reads_data_in_loss_only = True
    uses_model_plainly = True

    def before_training(self, ctx: Context) -> None:
        for name in ctx.parameters.keys() & ctx.received.keys():
            h_k = ctx.state.setdefault(name, torch.zeros_like(ctx.received[name]))
            ctx.constants[f"h/{name}"] = h_k

    def adjust_gradients(self, ctx: Context) -> None:
        for name, _, gradient in ctx.gradients():
            if name in ctx.received:
                gradient.sub_(ctx.constants[f"h/{name}"])

    def after_training(self, ctx: Context) -> None:
        alpha = float(ctx.config.get("mu", 0))
        for name in ctx.state.keys() & ctx.received.keys():
            ctx.state[name] -= alpha * (ctx.parameters[name] - ctx.received[name])
