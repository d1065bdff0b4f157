"""FedProto's server (Tan et al. 2022, arXiv 2105.00243). It has no model, only prototypes.

P_c ← the mean of P_ck over the cohort's clients that have class c; without any, it stays
"""

from collections import defaultdict
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from clients.examples import Examples
from clients.features import linear_head_of
from clients.methods.fedproto import Attraction, FedProtoClient
from clients.protocol import Assignment, Tensors, Update
from strategies.base import RoundReport
from strategies.composed import ComposedStrategy
from strategies.method import Method, NonNegative
from strategies.screening import find_fault, find_odd_extra

Lambda = Annotated[NonNegative, Field(description="The pull towards FedProto's prototypes.")]


class FedProto(ComposedStrategy):
    remembered: ClassVar[tuple[str, ...]] = ("prototypes", "known")
    briefs_for_scores = True
    only_reads_updates = True

    def __init__(self, model: nn.Module, *, lam: Lambda = 0.1, **options: Any) -> None:
        super().__init__(model, **options)
        self.lam = lam
        if len({linear_head_of(each.model)[1].weight.shape for each in self.client_networks}) > 1:
            raise ValueError("the networks' features must have one length")
        self.prototypes = torch.zeros(linear_head_of(model)[1].weight.shape, device=self.device)
        self.known = torch.zeros(len(self.prototypes), dtype=torch.bool, device=self.device)
        self.received: dict[int, list[Tensor]] = defaultdict(list)
        """This round's means of each class, in the order of the clients."""

    def extras(self) -> Tensors:
        return {"prototypes": self.prototypes, "known": self.known}

    def expected_extras(self) -> Tensors:
        """At the most."""
        return {f"prototype/{c}": each for c, each in enumerate(self.prototypes)}

    def client_settings(self, server_round: int) -> Attraction:
        return Attraction(self.lam)

    def find_fault(self, update: Update) -> str | None:
        held = {n: p.shape for n, p in self.expected_extras().items() if n in update.extras}
        fault = find_odd_extra(update.extras, held) if held else "it sent no prototype"
        size = None if self.sizes is None else int(self.sizes[update.client_id])
        return fault or find_fault(update, self.update_form(update.client_id), {}, size)

    def observe(self, update: Update) -> None:
        for name, prototype in update.extras.items():
            self.received[int(name.removeprefix("prototype/"))].append(prototype.double())

    def end_of_round(self, server_round: int, report: RoundReport) -> None:
        self.prototypes, self.known = self.prototypes.clone(), self.known.clone()
        for c, each in self.received.items():
            self.prototypes[c], self.known[c] = torch.stack(each).mean(0), True

    def received_examples(self) -> Examples:
        """This round's means as examples of their classes, on the host."""
        classes = sorted(self.received)
        means = torch.stack([mean for c in classes for mean in self.received[c]]).float().cpu()
        return Examples(means, torch.tensor([c for c in classes for _ in self.received[c]]))

    def plan(self, server_round: int) -> list[Assignment]:
        self.received.clear()
        return super().plan(server_round)


METHOD = Method(
    FedProto,
    FedProtoClient,
    {"model.local": ["*"]},
    summary="Only class prototypes are shared",
    keys=("lam", "sampler", "terms"),
    paper="Tan et al. 2022, arXiv 2105.00243",
)
