"""APFL's client (Deng et al. 2020, arXiv 2003.13461). It mixes a local and the global model.

    g = ∇F_k(α_k·v_k + (1 − α_k)·w_k)
    w_k ← w_k − η·∇F_k(w_k)
    v_k ← v_k − η·α_k·g
    α_k ← α_k − η·(⟨v_k − w_k, g⟩ + alpha_decay·α_k), held within 0 and 1     if `adaptive`

Client k trains w_k, its copy of the global model w. Between rounds it keeps a local model v_k,
which starts as w, and a mixing weight α_k, which starts as `alpha`. F_k is the client's loss, η is
the learning rate, and g is the gradient at the mixed model. Each step takes both gradients on the
same mini-batch, and then updates w_k, v_k and α_k.

The client's personal model is α_k·v_k + (1 − α_k)·w, with batch-norm statistics of its own.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from clients.batch import Batch
from clients.client import Client
from clients.context import Backward, Context
from clients.vector import Tensors, copy_into, real, send

_ALPHA = "apfl/alpha"


@dataclass(frozen=True)
class Mixing:
    alpha: float
    adaptive: bool
    alpha_decay: float = 0.0


class ApflClient(Client):
    """The client of APFL, whose personal model is a mixture of a local and the global model.

    It takes the arguments of `Client`, and reads `alpha`, `adaptive` and `alpha_decay` from the
    server's config. It keeps the local model and the mixing weight as its state.
    """

    has_own_model = replayable = True
    uses_model_plainly = True

    def before_training(self, ctx: Context) -> None:
        device, own = ctx.data.labels.device, ctx.parameters | ctx.buffers
        ctx.variables = {name: t.detach().clone() for name, t in own.items()}
        ctx.variables[_ALPHA] = send(torch.tensor(float(ctx.config_as(Mixing).alpha)), device)
        copy_into(ctx.variables, ctx.state)
        ctx.constants["rate"] = send(torch.tensor(ctx.lr), device)

    def fill_gradients(self, ctx: Context, batch: Batch, backward: Backward) -> Tensor:
        v, alpha = ctx.variables, ctx.variables[_ALPHA]
        with ctx.detour():
            _mix_into_model(ctx, v)
            _, gradient = ctx.gradient_of(backward, batch)
            copy_into(v, ctx.buffers)
        with torch.no_grad():
            for name, g in gradient.items():
                v[name].grad = alpha * g
            if ctx.config_as(Mixing).adaptive:
                slopes = (real(v[n] - ctx.parameters[n]) * real(g) for n, g in gradient.items())
                slope = torch.stack([each.sum(dtype=alpha.dtype) for each in slopes]).sum()
                if decay := ctx.config_as(Mixing).alpha_decay:
                    slope = slope + decay * alpha
                alpha.sub_(ctx.constants["rate"] * slope).clamp_(0, 1)
        return backward(batch)

    def after_training(self, ctx: Context) -> None:
        ctx.state = ctx.variables
        ctx.log("alpha", ctx.state[_ALPHA])

    def load_own_model(self, ctx: Context) -> None:
        if ctx.state:
            _mix_into_model(ctx, ctx.state)


@torch.no_grad()
def _mix_into_model(ctx: Context, v: Tensors) -> None:
    for name, w in ctx.parameters.items():
        w.add_(v[_ALPHA] * (v[name] - w))
    copy_into(ctx.buffers, {name: v[name] for name in ctx.buffers})
