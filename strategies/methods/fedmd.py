"""FedMD (Li and Wang 2019, arXiv 1910.03581).

    consensus(x) ← mean_k logits_k(x),   for public examples x that are drawn anew each round

FedMD is for clients with different architectures. The server has no model, and only logits travel.
Each client k sends logits_k(x), its model's output on a public example x that all clients have. The
server averages these into a consensus, and in the next round the clients train their models to
match it.

The public examples are the server's set. Round 1 has no consensus yet, so it is the paper's phase
of transfer learning.
"""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from clients.examples import class_count
from clients.methods.fedmd import CONSENSUS, LOGITS, Digestion, FedMdClient
from clients.protocol import Assignment, Tensors, Update
from strategies.base import RoundReport
from strategies.composed import ComposedStrategy
from strategies.method import Method

Pretraining = Annotated[
    int, Field(ge=0, le=10**4, description="A FedMD client's first passes over the public labels.")
]
Fitting = Annotated[int, Field(ge=0, le=10**4, description="Its passes that fit the consensus.")]
Size = Annotated[int, Field(ge=1, le=10**6, description="Examples in a step of those passes.")]
Public = Annotated[
    int, Field(ge=1, le=10**7, description="The most examples in FedMD's consensus.")
]


class FedMd(ComposedStrategy):
    """The server of FedMD, which averages the clients' logits on public examples.

    The public examples are those of `server_set`.

    Args:
        model: A client's network. With the method's defaults, all of its tensors are local.
        pretrain_epochs: A client's passes over the labelled public examples, the first time that it
            trains.
        fit_epochs: A client's passes to fit the consensus, in each round.
        fit_batch_size: The mini-batch size for fitting the consensus.
        public_examples: The most public examples that are drawn for one round's consensus.
        **options: Passed on to `ComposedStrategy`.
    """

    remembered = ("consensus", "consensus_round")
    needs_server_set = True
    only_reads_updates = True

    def __init__(
        self,
        model: nn.Module,
        *,
        pretrain_epochs: Pretraining = 5,
        fit_epochs: Fitting = 1,
        fit_batch_size: Size = 256,
        public_examples: Public = 5000,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self._keys = pretrain_epochs, fit_epochs, fit_batch_size, public_examples
        self.consensus: Tensor | None = None
        """The latest mean logits, of shape examples × classes, or None before there are any."""
        self.consensus_round = 0
        """The round that `consensus` comes from, which decides the examples it is about."""
        self._sum: Any = 0

    def extras(self) -> Tensors:
        return {} if self.consensus is None else {CONSENSUS: self.consensus}

    def client_settings(self, server_round: int) -> Digestion:
        return Digestion(*self._keys, self.consensus_round)

    def expected_extras(self) -> Tensors:
        if self.server_set is None or (public := self.server_set.examples) is None:
            return {}
        return {LOGITS: torch.zeros(min(len(public), self._keys[-1]), class_count(public))}

    def plan(self, server_round: int) -> list[Assignment]:
        self._sum = 0
        return super().plan(server_round)

    def observe(self, update: Update) -> None:
        self._sum = self._sum + update.extras[LOGITS].double()

    def end_of_round(self, server_round: int, report: RoundReport) -> None:
        if report.answered:
            self.consensus = (self._sum / len(report.answered)).float()
            self.consensus_round = server_round


METHOD = Method(
    FedMd,
    FedMdClient,
    {"model.local": ["*"]},
    summary="Clients fit their mean logits on public examples",
    keys=("pretrain_epochs", "fit_epochs", "fit_batch_size", "public_examples", "sampler", "terms"),
    paper="Li and Wang 2019, arXiv 1910.03581",
)
