"""pFedMe's client (Dinh et al. 2020, arXiv 2006.08848). Each round θ and w_k start as w.

    for each batch, `inner_steps` times   θ ← θ − personal_lr·(∇F_k(θ; batch) + λ(θ − w_k))
    and then                              w_k ← w_k − η·λ(w_k − θ)

It sends w_k. Its own model is its last θ.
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
