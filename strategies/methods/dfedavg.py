"""Decentralised FedAvg (Sun et al. 2022, arXiv 2104.11375).

    z_i = client i's model x_i after its local steps;  z_i = x_i if it has not trained this round
    x_i ← Σ_j W_ij z_j        W has the Metropolis-Hastings weights of the graph

This method is for federations without a server. The clients are the nodes of a graph, and each
keeps its own model x_i. In every round, `clients_per_round` of them train. Then all clients, drawn
or not, average their models with those of their neighbours. W_ij is the weight that client i gives
to the model z_j of client j. It is 0 unless j is i or a neighbour of i.

Setting `client.momentum` gives the paper's DFedAvgM. The global model that is evaluated is the mean
x̄ of all x_i. The metric `consensus_distance`, √(mean_i ‖x_i − x̄‖²), shows how far the clients'
models are apart. The models are kept on disk.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from clients.protocol import Assignment, Tensors, Update, model_bytes
from clients.vector import Vector, as_vector, squared_distance, to_device
from clients.weights import Role, pack
from strategies.base import RoundReport
from strategies.composed import ComposedStrategy
from strategies.method import Method
from strategies.model_file import ModelFile
from strategies.own_mean import RunningMean, refuse_unused_parts
from strategies.topology import Graph, Topology


class DFedAvg(ComposedStrategy):
    """Decentralised FedAvg, in which clients average with their neighbours in a graph.

    Args:
        model: The network whose tensors are the first global weights.
        topology: The `Graph` of the clients. By default it is a ring.
        **options: Passed on to `ComposedStrategy`. A filter, a weighting and a server optimiser
            are refused.

    Raises:
        ValueError: If `topology` is not a graph with one node for each client.
    """

    remembered = ("models",)
    takes_topology = has_no_server = True
    only_reads_updates = True

    def __init__(
        self, model: nn.Module, *, topology: Topology | None = None, **options: Any
    ) -> None:
        refuse_unused_parts(type(self), options, "filter", "weighting", "optimizer")
        super().__init__(model, **options)
        topology = topology or Graph.ring(self.clients)
        if not isinstance(topology, Graph) or len(topology.neighbours) != self.clients:
            raise ValueError("dfedavg needs a graph of its clients; a tree is for hierfavg")
        self.graph = topology
        """The links between the clients."""
        self.models: ModelFile | None = None
        """Each client's model, or None while all clients still have the initial model."""

    def client_view(self, server_round: int, client_id: int) -> Tensors:
        return self.weights if self.models is None else self.models.read(client_id, self._form)

    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        trained, mixed = ModelFile.new(self.scratch_folder), ModelFile.new(self.scratch_folder)
        for update in updates:
            trained.write(update.client_id, update.tensors)
        has_trained, form = set(report.answered), self._form

        def mix(weights: dict[int, float]) -> Tensors:
            mean = RunningMean(form)
            for j, weight in weights.items():
                z = trained.read(j, form) if j in has_trained else self.client_view(server_round, j)
                mean.add(to_device(z, self.device), weight)
            return mean.result()

        mean, last_weights = RunningMean(form), None
        for i in range(self.clients):
            if (
                weights := self.graph.mixing_weights(i)
            ) != last_weights:  # Clients in a clique have the same weights.
                x, last_weights = mix(weights), weights
            mixed.write(i, x)
            mean.add(x, 1)
        self.models, global_model = mixed, mean.result()
        report.log("consensus_distance", self._consensus_distance(mixed, global_model))
        return global_model

    def _consensus_distance(self, models: ModelFile, mean: Vector) -> float:
        names = set(self.layout.names(Role.TRAINABLE)) - self.layout.twins
        centre = to_device(mean.only(names), self.device)
        each = (to_device(models.read(i, mean), self.device) for i in range(self.clients))
        return math.sqrt(sum(float(squared_distance(centre, x)) for x in each) / self.clients)

    @property
    def _form(self) -> Vector:
        return as_vector(self.weights) or pack(self.weights, self.layout)

    # Every client sends its model to each of its neighbours, and nothing comes from a server.

    def copies_uploaded(self, client_id: int) -> int:
        return len(self.graph.neighbours[client_id])

    def plan(self, server_round: int) -> list[Assignment]:
        size = model_bytes(self.weights, self.layout)
        return [
            replace(each, download_bytes=size * self.copies_uploaded(each.client_id))
            for each in super().plan(server_round)
        ]

    def bytes_on_links(self, report: RoundReport, up: int, down: int) -> tuple[int, int]:
        links = sum(map(len, self.graph.neighbours)) if report.answered else 0
        return links * model_bytes(self.weights, self.layout), 0


METHOD = Method(
    DFedAvg,
    defaults={"topology": "ring"},
    summary="No server: neighbours mix their models",
    keys=("sampler", "mu", "terms"),
    paper="Sun et al. 2022, arXiv 2104.11375",
)
