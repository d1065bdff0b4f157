"""HierFAVG, hierarchical federated averaging (Liu et al. 2020, arXiv 1905.06641).

    each round:            w^e ← Σ n_k w_k / Σ n_k       over the cohort's clients at edge server e
    every `edge_rounds`:   each w^e ← Σ_e m_e w^e / Σ_e m_e

HierFAVG reduces the traffic to a distant cloud server by putting edge servers between it and the
clients. In each round, every edge server e averages its own clients into its model w^e. Only once
in `edge_rounds` rounds does the cloud average the edge servers' models and send the result back to
them.

Client k returns w_k and has n_k examples. m_e is the sum of the n_k that edge server e has averaged
since the cloud's last mean. Between two of the cloud's means, the global model that is evaluated is
the mean that the cloud would take at that moment.
"""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch import nn

from clients.protocol import Tensors, Update, model_bytes
from clients.vector import Vector, changing, copy_into
from strategies.base import RoundReport
from strategies.method import Method
from strategies.own_mean import OwnMeanStrategy, RunningMean
from strategies.topology import Topology, Tree

EdgeRounds = Annotated[
    int, Field(ge=1, le=10**6, description="HierFAVG's rounds between two means of the cloud.")
]


class HierFAvg(OwnMeanStrategy):
    """HierFAVG, in which edge servers average their clients and a cloud averages the edges.

    Args:
        model: The network whose tensors are the first global weights.
        edge_rounds: The number of rounds between two of the cloud's means.
        topology: The `Tree` that gives the number of edge servers. It is required.
        **options: Passed on to `ComposedStrategy`. The weighting must be "equal" or "samples". A
            filter and a server optimiser are refused.

    Raises:
        ValueError: If `topology` is not a `Tree`, or if the weighting is another one.

    Attributes:
        groups: The number of edge servers.
    """

    remembered = ("edge_models", "averaged")
    takes_topology = True
    only_reads_updates = True

    def __init__(
        self,
        model: nn.Module,
        *,
        edge_rounds: EdgeRounds = 2,
        topology: Topology | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        if not isinstance(topology, Tree):
            raise ValueError("hierfavg needs the topology tree; a graph is for dfedavg")
        self.edge_rounds, self.groups = edge_rounds, topology.groups
        self.edge_models: dict[int, Tensors] = {}
        """The model of each edge server that has averaged since the cloud's last mean.

        The key −1 holds that last mean, which the other edge servers still have.
        """
        self.averaged = np.zeros(self.groups)
        """For each edge server, the total weight it has averaged since the cloud's last mean."""
        self._views: dict[int, Tensors] = {}
        self._cloud_messages = 0, 0

    @property
    def clients_have_own_models(self) -> bool:
        return False

    def choose_views(self, server_round: int, client_ids: list[int]) -> None:
        self._views = {e: Vector.clone_of(self.weights) for e in self.edge_models}
        for edge, view in self._views.items():
            copy_into(view, self.edge_models[edge])

    def client_view(self, server_round: int, client_id: int) -> Tensors:
        return self._views.get(client_id % self.groups, self._views.get(-1, self.weights))

    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        means: dict[int, RunningMean] = {}
        for update in updates:
            if (edge := update.client_id % self.groups) not in means:
                means[edge] = RunningMean(self.weights)
            means[edge].add(update.tensors, self.weight_of(update))
        self.edge_models.setdefault(-1, changing(self.weights))
        for edge, mean in means.items():
            self.edge_models[edge] = changing(mean.result())
            self.averaged[edge] += mean.total
        cloud = RunningMean(self.weights)
        for edge in np.flatnonzero(self.averaged).tolist():
            cloud.add(self.edge_models[edge], float(self.averaged[edge]))
        return cloud.result()

    def end_of_round(self, server_round: int, report: RoundReport) -> None:
        self._cloud_messages = 0, 0
        if server_round % self.edge_rounds == 0 and self.edge_models:
            self._cloud_messages = int(np.count_nonzero(self.averaged)), self.groups
            self.edge_models, self.averaged = {}, np.zeros(self.groups)

    def bytes_on_links(self, report: RoundReport, up: int, down: int) -> tuple[int, int]:
        size, (to_cloud, from_cloud) = model_bytes(self.weights, self.layout), self._cloud_messages
        return up + to_cloud * size, down + from_cloud * size


METHOD = Method(
    HierFAvg,
    defaults={"topology": "tree"},
    summary="Edge servers average, and then the cloud",
    keys=("edge_rounds", "sampler", "weighting", "mu", "terms"),
    paper="Liu et al. 2020, arXiv 1905.06641",
)
