"""SCAFFOLD's client (Karimireddy et al. 2020, option II).

    each step uses   ∇F_k + c − c_k
    afterwards       c_k ← c_k − c + (w − w_k)/(a_k η)

Each step corrects the gradient of client k's loss F_k by two control variates: the server's c and
the client's own c_k. c_k starts at zero and is kept between rounds. w is the global model, w_k is
the client's trained model, and η is the learning rate. The client sends w_k and the change of c_k.

a_k is FedNova's effective number of steps, where the paper divides by the number of steps. The two
are equal for plain SGD. Under momentum, a_k keeps c_k the size of a gradient.
"""

import torch

from clients.client import Client
from clients.context import Context
from clients.methods.fednova import effective_steps


class ScaffoldClient(Client):
    """The client of SCAFFOLD, which corrects each gradient by control variates.

    It takes the arguments of `Client`, and needs the optimiser SGD. It reads the server's control
    variate from the extras, keeps its own as its state, and sends the change of its own as extras.
    """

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
