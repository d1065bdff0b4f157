"""pFedMe's client (Dinh et al. 2020, arXiv 2006.08848).

    for each batch, `inner_steps` times   θ ← θ − personal_lr·(∇F_k(θ; batch) + λ(θ − w_k))
    and then                              w_k ← w_k − η·λ(w_k − θ)

Client k has personal weights θ and a local copy w_k of the global model w. Both start each round as
w. On each mini-batch, θ takes several steps on the loss F_k while it is pulled towards w_k, and
then w_k takes one step towards θ. λ (`lam`) is the strength of the pull, and η is the ordinary
learning rate.

The client sends w_k. Its personal model is its last θ.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from clients.batch import Batch
from clients.client import Client
from clients.context import Backward, Context
from clients.vector import copy_into


@dataclass(frozen=True)
class Envelope:
    lam: float
    personal_lr: float
    inner_steps: int


class PFedMeClient(Client):
    """The client of pFedMe, which trains personal weights and moves the shared ones towards them.

    It takes the arguments of `Client`, and reads `lam`, `personal_lr` and `inner_steps` from the
    server's config. It keeps the personal weights as its state.
    """

    has_own_model = replayable = True
    uses_model_plainly = True

    def before_training(self, ctx: Context) -> None:
        ctx.variables = {name: w.detach().clone() for name, w in ctx.parameters.items()}

    def fill_gradients(self, ctx: Context, batch: Batch, backward: Backward) -> Tensor:
        own, theta, losses = ctx.config_as(Envelope), ctx.parameters, []
        w_k = {name: w.detach().clone() for name, w in ctx.parameters.items()}
        copy_into(theta, ctx.variables)
        for _ in range(own.inner_steps):
            loss, gradient = ctx.gradient_of(backward, batch)
            losses.append(loss)
            with torch.no_grad():
                for name, g in gradient.items():
                    theta[name].sub_(g + own.lam * (theta[name] - w_k[name]), alpha=own.personal_lr)
        copy_into(ctx.variables, theta)
        copy_into(ctx.parameters, w_k)
        for name, w in ctx.parameters.items():
            w.grad = own.lam * (w_k[name] - ctx.variables[name])
        return losses[0]

    def after_training(self, ctx: Context) -> None:
        ctx.state = ctx.variables | ctx.buffers

    def load_own_model(self, ctx: Context) -> None:
        copy_into(ctx.parameters | ctx.buffers, ctx.state)
