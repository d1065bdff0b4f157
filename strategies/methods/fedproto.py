"""FedProto (Tan et al. 2022, arXiv 2105.00243).

    P_c ← the mean of P_ck over the cohort's clients that have class c; without any, it stays

FedProto is for clients whose data or architectures differ. The server has no model, and the clients
share only prototypes. The prototype P_ck is the mean of client k's features over its examples of
class c. The server averages these into a global prototype P_c, and each client trains its own model
to bring its features near the global prototypes.

If no client of the cohort has class c, then P_c keeps its value.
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
    """The server of FedProto, which averages the clients' mean features (prototypes) per class.

    Args:
        model: A network with a linear head, whose shape gives the numbers of classes and features.
        lam: The weight λ of the loss that pulls a client's features towards the prototypes.
        **options: Passed on to `ComposedStrategy`.

    Raises:
        ValueError: If the heads of the clients' networks differ in shape.
    """

    remembered: ClassVar[tuple[str, ...]] = ("prototypes", "known")
    briefs_for_scores = True
    only_reads_updates = True

    def __init__(self, model: nn.Module, *, lam: Lambda = 0.1, **options: Any) -> None:
        super().__init__(model, **options)
        self.lam = lam
        if len({linear_head_of(each.model)[1].weight.shape for each in self.client_networks}) > 1:
            raise ValueError("the networks' features must have one length")
        self.prototypes = torch.zeros(linear_head_of(model)[1].weight.shape, device=self.device)
        """The global prototypes, of shape classes × features."""
        self.known = torch.zeros(len(self.prototypes), dtype=torch.bool, device=self.device)
        """For each class, whether it has a global prototype yet."""
        self.received: dict[int, list[Tensor]] = defaultdict(list)
        """The prototypes that have arrived in this round, by class, in the clients' order."""

    def extras(self) -> Tensors:
        return {"prototypes": self.prototypes, "known": self.known}

    def expected_extras(self) -> Tensors:
        """Describe one prototype per class. A client sends only those of the classes it has."""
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
        """Return this round's prototypes on the CPU, as examples labelled with their classes."""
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
