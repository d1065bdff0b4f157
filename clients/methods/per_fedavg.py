"""Per-FedAvg's client (Fallah et al. 2020, arXiv 2002.07948), in the first-order form.

    w_k ← w_k − η·∇F_k(w_k − α·∇F_k(w_k; D); D′)         D and D′: the halves of the batch
    its own model = w − α·∇F_k(w; a batch)

Each step adapts client k's weights w_k by a trial step of size α (`alpha`) on the first half of the
mini-batch. It takes the gradient of the loss F_k at the adapted weights on the second half, and
applies that gradient to w_k with the learning rate η. A batch of one example serves as both halves.

The client's personal model is the global model w after one step of size α on one mini-batch.
"""

from dataclasses import dataclass

from torch import Tensor

from clients.batch import Batch, rows_of
from clients.client import Client
from clients.context import Backward, Context
from clients.vector import Tensors


@dataclass(frozen=True)
class Adaptation:
    alpha: float


class PerFedAvgClient(Client):
    """The client of first-order Per-FedAvg, which trains a model to be personalised in one step.

    It takes the arguments of `Client`, and reads the size `alpha` of that step from the server's
    config.
    """

    has_own_model = replayable = True
    uses_model_plainly = True

    def fill_gradients(self, ctx: Context, batch: Batch, backward: Backward) -> Tensor:
        half = len(batch.labels) // 2
        first, second = (
            Batch(rows_of(batch.inputs, rows), batch.labels[rows])
            for rows in (slice(max(half, 1)), slice(half, None))
        )
        loss, gradient = ctx.gradient_of(backward, first)
        with ctx.detour():
            _adapt(ctx, gradient)
            backward(second)
        return loss

    def load_own_model(self, ctx: Context) -> None:
        for batch in ctx.data.shuffled(self.settings, ctx.generator):
            return _adapt(ctx, self.batch_gradient(ctx, batch))


def _adapt(ctx: Context, gradient: Tensors) -> None:
    for name, g in gradient.items():
        ctx.parameters[name].detach().sub_(g, alpha=ctx.config_as(Adaptation).alpha)
