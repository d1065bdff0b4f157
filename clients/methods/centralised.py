"""The one client of the centralised bound. It holds the training data of all."""

from dataclasses import dataclass, replace

import numpy as np

from clients.client import Client
from clients.context import Context
from clients.protocol import generator


@dataclass(frozen=True)
class Quota:
    share: float
    """Of all examples: as many as a cohort holds, on average."""


class CentralisedClient(Client):
    """Ordinary epochs over the union, cut into rounds of as many examples as a cohort sees."""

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
        # The local epochs are in the count already.
        once = replace(self.settings, epochs=1)
        ordinary = Client(ctx.model, ctx.data, client_id=0, settings=once)
        ordinary.stepper = self.stepper
        ordinary.train(ctx)
