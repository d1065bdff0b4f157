"""FedMD's client (Li and Wang 2019, arXiv 1910.03581). It never sends its network.

    the first time:   it trains on the labelled public examples
    each round:       it fits the consensus, by loss = mean |logits(x) − consensus(x)|
                      it trains on its own examples
                      it sends its logits on the public examples that are drawn for this round

Clients learn from each other through a public dataset that all of them can see. x is a public
example, and logits(x) is the client's output for it. The server forms consensus(x) from the logits
that clients sent in an earlier round. A client skips that phase until there is a consensus. All
three training phases use the config's local optimiser.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from clients.client import Client
from clients.context import Context
from clients.examples import Examples, class_count, own_rows
from clients.features import evaluating
from clients.outputs import logits_of
from clients.protocol import generator
from clients.steps.optimiser import LocalOptimiser, clip_gradients
from clients.steps.step import Stepper

CONSENSUS, LOGITS, _PRETRAINED = "consensus", "logits", "pretrained"


@dataclass(frozen=True)
class Digestion:
    pretrain_epochs: int
    fit_epochs: int
    fit_batch_size: int
    public_examples: int
    consensus_round: int
    """The round whose public examples the consensus is about."""


class FedMdClient(Client):
    """The client of FedMD, which shares its logits on public examples instead of its weights.

    It takes the arguments of `Client`, and needs `public_set`. It reads the extra `consensus` and
    sends the extra `logits`, both of shape (public examples, classes).
    """

    needs_public_set = needs_classes = replayable = uses_model_plainly = True

    def before_training(self, ctx: Context) -> None:
        plan, rows = ctx.config_as(Digestion), own_rows(self._public)
        if _PRETRAINED not in ctx.state:
            ctx.state[_PRETRAINED] = torch.ones((), device=ctx.data.labels.device)
            labels, size = self._public.own_labels, self.settings.batch_size
            self._fit(
                ctx,
                "pretraining",
                rows,
                labels,
                functional.cross_entropy,
                plan.pretrain_epochs,
                size,
            )
        if (consensus := ctx.extras.get(CONSENSUS)) is not None:
            drawn = self._drawn(ctx, plan.consensus_round)
            self._fit(
                ctx, "digest", drawn, consensus, _mean_error, plan.fit_epochs, plan.fit_batch_size
            )

    def after_training(self, ctx: Context) -> None:
        drawn = replace(self._public, indices=self._drawn(ctx, ctx.round))
        with evaluating(ctx.model):
            logits = Stepper().predict(ctx.model, drawn, self.scoring.batch_size)
        ctx.reply[LOGITS] = logits[:, : class_count(drawn)].float()

    @property
    def _public(self) -> Examples:
        if self.public_set is None:
            raise ValueError("FedMD's client needs a public_set")
        return self.public_set

    def _drawn(self, ctx: Context, server_round: int) -> NDArray[np.int64]:
        """Return the rows of that round's public examples. Every client draws the same rows."""
        shuffled = generator(ctx.seed, "fedmd", server_round).permutation(own_rows(self._public))
        return shuffled[: ctx.config_as(Digestion).public_examples]

    def _fit(
        self,
        ctx: Context,
        phase: str,
        rows: NDArray[np.int64],
        targets: Tensor,
        loss: Callable[[Tensor, Tensor], Tensor],
        epochs: int,
        batch_size: int,
    ) -> None:
        optimiser, rng = LocalOptimiser(self.settings, ctx.lr), ctx.stream(phase)
        for _ in range(epochs):
            order = rng.permutation(len(rows))
            for places in np.split(order, range(batch_size, len(order), batch_size)):
                if len(places) == 1 < batch_size:  # Batch norm cannot take a lone example.
                    continue
                logits = logits_of(ctx.model, self._public.batch_of_rows(rows[places], None).inputs)
                loss(logits, targets[torch.from_numpy(places).to(targets.device)]).backward()
                if (length := self.settings.clip_norm) is not None:
                    clip_gradients([gradient for _, _, gradient in ctx.gradients()], length, 0)
                optimiser.step(ctx.parameters)


def _mean_error(logits: Tensor, consensus: Tensor) -> Tensor:
    return functional.l1_loss(logits[:, : consensus.shape[1]], consensus)
