"""FedDyn's client (Acar et al., arXiv 2111.04264).

    minimise   F_k(θ) − ⟨h_k, θ⟩ + (α/2)‖θ − w‖²
    then       h_k ← h_k − α(w_k − w)

Client k trains the weights θ, starting from the global model w, and w_k is the result. F_k is its
loss, and α is the strength of the regularisation. The correction h_k starts at zero, and the client
keeps it between rounds. The last term of the objective is the ordinary proximal term, so the server
sends α as `mu`.
"""

import torch

from clients.client import Client
from clients.context import Context


class FedDynClient(Client):
    """The client of FedDyn, which subtracts a correction of its own from each gradient.

    It takes the arguments of `Client`, and reads α from the server's config as `mu`. It keeps the
    correction as its state.
    """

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
