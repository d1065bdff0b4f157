"""The only client of the centralised baseline. It holds the training data of all clients.

    examples in a round = max(round(share · N), 1) · epochs

The client runs ordinary shuffled epochs over all N examples, and each round continues where the
last one stopped. `share` is the share of the examples that a round's clients hold on average, and
`epochs` is the number of local epochs. A round therefore sees as many examples as a federated round
would.
"""

from dataclasses import dataclass, replace

import numpy as np

from clients.client import Client
from clients.context import Context
from clients.protocol import generator


@dataclass(frozen=True)
class Quota:
    share: float
    """The share of all examples that a round's clients hold, on average."""


class CentralisedClient(Client):
    """The client of the centralised baseline, which trains on all clients' examples together.

    It runs ordinary epochs, cut into rounds of as many examples as a federated round would see. It
    takes the arguments of `Client`, and reads `share` from the server's config.
    """

    holds_all_data = True
    replayable = True
    uses_model_plainly = True

    def before_training(self, ctx: Context) -> None:
        total = len(ctx.data)
        count = max(round(total * ctx.config_as(Quota).share), 1) * self.settings.epochs
        start = (ctx.round - 1) * count
        epochs = range(start // total, (start + count - 1) // total + 1)
        orders = [generator(ctx.seed, "centralised", epoch).permutation(total) for epoch in epochs]
        rows = np.concatenate(orders)[start % total :][:count]
        ctx.data = replace(
            ctx.data, indices=rows if ctx.data.indices is None else ctx.data.indices[rows]
        )

    def train(self, ctx: Context) -> None:
        # `before_training` has already multiplied the number of examples by the local epochs.
        once = replace(self.settings, epochs=1)
        ordinary = Client(ctx.model, ctx.data, client_id=0, settings=once)
        ordinary.stepper = self.stepper
        ordinary.train(ctx)
