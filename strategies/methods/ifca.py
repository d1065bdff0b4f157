"""IFCA, the iterative federated clustering algorithm (Ghosh et al. 2020, arXiv 2006.04088).

    j_k = argmin_j F_k(w^j),   and client k trains from that model
    w^j ← the mean of its members' w_k; without any, it stays

IFCA is for clients that fall into a few groups with similar data, where the groups are not known.
The server keeps J (`clusters`) models, w^1 … w^J. Client k picks the model j_k that has the lowest
loss F_k on its training data, trains it, and returns w_k. The server averages each model over the
clients that picked it, which are its members. This is the form of IFCA with model averaging.

All J models start as the run's model. As long as some of them have never been trained, the cohort
is dealt to those models at random. A client's own model is the one that it picks. The global model
is the one that most clients last picked, and ties go to the lower j.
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
    """IFCA, which keeps several models and lets each client train the one that fits it best.

    Args:
        model: The network that all of the models start as.
        clusters: The number of models.
        weighting: How much each client counts, either "equal" or "samples".
        **options: Passed on to `ComposedStrategy`.

    Raises:
        ValueError: If there are more clusters than clients, if the model has no shared tensors that
            change, or if the weighting is another one.
    """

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
            raise ValueError(
                conflict_of(Trait.NO_PLAIN_MEAN, Trait.OWN_MEAN).explain("this weighting", "IFCA")
            )
        if clusters > self.clients or not changing(self.weights):
            raise ValueError("IFCA needs a shared model, and a client for each of its clusters")
        self.models: list[Tensors] = [{}] * clusters
        """Each cluster's model, without the frozen tensors."""
        self.trained = np.zeros(clusters, bool)
        """For each cluster, whether any client has trained its model yet."""
        self.members = np.full(self.clients, -1)
        """The cluster whose model each client last trained, or −1 if it has not trained."""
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
