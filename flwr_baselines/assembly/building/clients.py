"""Creates a config's clients on demand. They share one model and one copy of the data."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import nn

from clients import Client, LocalTraining, Scoring, StateStore, Task, Term
from clients.protocol import Tensors
from clients.steps.dp_sgd import DpSgd
from clients.steps.options import SpeedOptions
from clients.transforms.uplink import Uplink
from clients.vector import to_device
from flwr_baselines.assembly.building import transforms
from flwr_baselines.assembly.building.client_data import ClientData
from flwr_baselines.assembly.building.data import build_augmentation
from flwr_baselines.assembly.building.examples import examples_of, preparation
from flwr_baselines.assembly.building.flower_client import (
    FlowerClientAdapter,
    Maker,
    is_flower_client,
)
from flwr_baselines.assembly.building.method import find_method
from flwr_baselines.assembly.building.model import ModelSpec
from flwr_baselines.assembly.building.network import Network
from flwr_baselines.assembly.building.scores import build_scoring
from flwr_baselines.assembly.building.task import build_task, tokenizer_of
from flwr_baselines.config import plugins
from flwr_baselines.config.fields import Named
from flwr_baselines.config.schema import ClientConfig, DataConfig, EvaluationConfig
from flwr_baselines.config.updates import Updates
from flwr_baselines.datasets.common.dataset import Dataset, Labels
from flwr_baselines.errors import KeyProblem
from partitions import Partition


@dataclass(frozen=True)
class ClientSpec:
    """Everything that a process needs to build any client. Each Ray worker is sent a copy."""

    method: str
    task: Named
    client: ClientConfig
    data: DataConfig
    model: ModelSpec
    dataset: Dataset
    labels: Labels
    """The training labels, with any label noise applied."""
    partition: Partition
    seed: int
    rounds: int
    evaluation: EvaluationConfig
    initial_local: Tensors
    options: SpeedOptions
    updates: Updates
    dp_sgd: DpSgd | None
    terms: tuple[Term, ...]
    """The strategy's loss terms. A worker gets their classes here, and their values each round."""


@dataclass(frozen=True)
class ClientMaker:
    """Creates a run's clients: it holds their class and their constructor's arguments."""

    kind: type[Client]
    further: Mapping[str, Any]
    """The extra arguments for the client class, from the config's `client` section."""
    network: Network
    data: ClientData
    settings: LocalTraining
    scoring: Scoring
    seed: int
    initial_local: Tensors
    uplink: Uplink | None

    def client(self, client_id: int, model: nn.Module, store: StateStore | None) -> Client:
        client = self.kind(
            model,
            *self.data.of_client(client_id),
            client_id=client_id,
            settings=self.settings,
            seed=self.seed,
            layout=self.network.layout,
            store=store,
            initial_local=self.initial_local,
            scoring=self.scoring,
            **self.further,
        )
        client.wire_uplink = self.uplink
        if client.needs_public_set:
            client.public_set = replace(self.data.pool, indices=self.data.partition.server)
        return client

    def on_network(self, client_id: int, network: int | None, store: StateStore | None) -> Client:
        """Creates a client in a run whose clients train different networks.

        The client gets its own network, unless `network` names another, as an instruction may.
        """
        maker = self.restricted_to(self.network.named_by(client_id, network))
        return maker.client(client_id, maker.network.model, store)

    def restricted_to(self, network: Network) -> "ClientMaker":
        """Returns a maker whose clients all train `network`."""
        local = self.initial_local if network is self.network else network.initial_local
        return replace(self, network=replace(network, of_clients=()), initial_local=local)


def build_maker(spec: ClientSpec, network: Network) -> ClientMaker:
    config, clients = spec.client, len(spec.partition.clients)
    task = build_task(spec.task, spec.dataset, tokenizer_of(spec.data, spec.model.config.name))
    target = find_client(spec.method, config)
    scoring = build_scoring(spec.evaluation, task, spec.dataset, spec.model)
    if is_flower_client(target):
        further = {"maker": Maker(target, config.further, clients)}
    else:
        further = plugins.arguments(target, "client", config.further)
    uplink = transforms.build_uplink(
        spec.updates, network.model, network.layout, clients, spec.seed
    )
    kind = client_class(target)
    keys = config.model_dump(include={field.name for field in fields(LocalTraining)})
    return ClientMaker(
        kind=kind,
        further=further,
        network=network,
        data=_build_data(spec, task, network.device, uplink, kind.holds_all_data),
        settings=LocalTraining(**keys, rounds=spec.rounds),
        scoring=scoring,
        seed=spec.seed,
        initial_local=to_device(spec.initial_local, network.device),
        uplink=uplink,
    )


def _build_data(
    spec: ClientSpec, task: Task, device: torch.device, uplink: Uplink | None, pooled: bool
) -> ClientData:
    dataset, arrays = spec.dataset, spec.dataset.arrays
    prepare, augment = (
        preparation(dataset, spec.model.traits),
        build_augmentation(spec.data, dataset),
    )
    pool = examples_of(arrays["x_train"], spec.labels, dataset, task, device)
    test = examples_of(arrays["x_test"], arrays["y_test"], dataset, task, device)
    pool, test = replace(pool, prepare=prepare, augment=augment), replace(test, prepare=prepare)
    if uplink is None:
        return ClientData(pool, test, spec.partition, pooled)
    classes = len(dataset.classes) if task.target_kind.has_classes else 0
    triggered = transforms.triggered(uplink, test)
    poisoned = transforms.poisoned(uplink, pool, spec.partition, classes)
    return ClientData(pool, test, spec.partition, pooled, poisoned, triggered)


def client_class(target: Any) -> type[Client]:
    """Returns the `Client` class for a result of `find_client`: an adapter if it is Flower's."""
    kind: type[Client] = FlowerClientAdapter if is_flower_client(target) else target
    return kind


def find_client(method: str, config: ClientConfig) -> Any:
    """Returns the config's client: a `Client` subclass, or a callable making a Flower client."""
    name = find_method(method).client if config.name == "auto" else config.name
    found = plugins.resolve(name, "client.name")
    if not (is_flower_client(found) or (isinstance(found, type) and issubclass(found, Client))):
        problem = "is not a subclass of clients.Client or of Flower's NumPyClient"
        raise KeyProblem("client.name", f"{name} {problem}")
    return found
