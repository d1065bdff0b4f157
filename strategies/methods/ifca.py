"""IFCA (Ghosh et al. 2020, arXiv 2006.04088), with model averaging, on the models w^1 … w^J.

    j_k = argmin_j F_k(w^j),   and client k trains from that model
    w^j ← the mean of its members' w_k; without any, it stays

All start as the run's model. While some have not been trained, the cohort is dealt to those at
random. A client's own model is the one that it picks. The global one is the one that most clients
last picked; ties go to the lower j.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import nn

from clients.compatibility.table import conflict_of
from clients.compatibility.traits import Trait
from clients.protocol import Instruction, Tensors, Update, generator
from clients.vector import Vector, changing, copy_into
from strategies.base import RoundReport
from strategies.composed import ComposedStrategy
from strategies.method import Method
from strategies.parts import Weighting
from strategies.parts.weightings import Equal, Samples

Clusters = Annotated[int, Field(ge=1, le=100, description="The number of IFCA's models.")]


class Ifca(ComposedStrategy):
    remembered = ("models", "trained", "members")
    polls = True
    only_reads_updates = True

    def __init__(
        self,
        model: nn.Module,
        *,
        clusters: Clusters = 2,
        weighting: str | Weighting = "equal",
        **options: Any,
    ) -> None:
        super().__init__(model, weighting=weighting, **options)
        if type(self.weighting) not in (Equal, Samples):
            raise ValueError(conflict_of(Trait.NO_PLAIN_MEAN, Trait.OWN_MEAN).explain("it", "IFCA"))
        if clusters > self.clients or not changing(self.weights):
            raise ValueError("IFCA needs a shared model, and a client for each of its clusters")
        self.models: list[Tensors] = [{}] * clusters
        """Without the frozen tensors."""
        self.trained = np.zeros(clusters, bool)
        self.members = np.full(self.clients, -1)
        """The cluster that each client last trained."""
        self._picked: dict[int, int] = {}
        self._sent: list[Tensors] = []

    def start(self, sizes: Sequence[int] | None) -> None:
        super().start(sizes)
        self.models = [changing(self.weights)] * len(self.models)

    def choose_views(self, server_round: int, client_ids: list[int]) -> None:
        self._sent = self._whole_models()
        if untrained := np.flatnonzero(~self.trained).tolist():
            dealt = generator(self.seed, "ifca", server_round).permutation(client_ids).tolist()
            self._picked = {k: untrained[i % len(untrained)] for i, k in enumerate(dealt)}
        else:
            self._picked = self._pick(server_round, client_ids, self._sent)

    def client_view(self, server_round: int, client_id: int) -> Tensors:
        return self._sent[self._picked[client_id]]

    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        groups = defaultdict(list)
        for update in updates:
            self.members[update.client_id] = j = self._picked[update.client_id]
            groups[j].append(update)
        for j, own in groups.items():
            self.models[j] = changing(super().combine(server_round, iter(own), report))
            self.trained[j] = True
        return self._whole_models()[np.bincount(self.members[self.members >= 0]).argmax()]

    def instruct_for_scores(self, server_round: int, model: Tensors) -> list[Instruction]:
        models = self._whole_models()
        picked = self._pick(server_round, range(self.clients), models)
        sent = [Instruction(server_round, each) for each in models]
        return [sent[picked[k]] for k in range(self.clients)]

    def further_models(self) -> dict[str, Tensors]:
        return {f"cluster-{j}": model for j, model in enumerate(self._whole_models())}

    def client_records(self) -> dict[str, NDArray[Any]]:
        return super().client_records() | {"cluster": self.members}

    def _pick(self, server_round: int, ids: Iterable[int], models: list[Tensors]) -> dict[int, int]:
        polls = [self.poll_losses(server_round, ids, m) if len(models) > 1 else {} for m in models]
        losses = {k: [poll.get(k, math.inf) for poll in polls] for k in ids}
        return {k: int(np.nan_to_num(own, nan=math.inf).argmin()) for k, own in losses.items()}

    def _whole_models(self) -> list[Tensors]:
        whole: list[Tensors] = [Vector.clone_of(self.weights) for _ in self.models]
        for model, own in zip(whole, self.models, strict=True):
            copy_into(model, own)
        return whole


METHOD = Method(
    Ifca,
    summary="Several models; each client picks the best",
    keys=("clusters", "sampler", "weighting", "mu", "terms"),
    paper="Ghosh et al. 2020, arXiv 2006.04088",
)
