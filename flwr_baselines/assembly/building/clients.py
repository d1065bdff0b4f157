"""The clients of a config, made on demand around one model and one copy of the data."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from clients import Client, Examples, LocalTraining, StateStore, Term
from clients.engine.lanes import LaneEngine
from clients.engine.plain import ClientFactory as Cast
from clients.engine.plain import Engine
from clients.engine.stack_batches import Shares
from clients.engine.stacks import StackEngine
from clients.protocol import Tensors
from clients.scoring import Tally
from clients.steps.dp_sgd import DpSgd, PrivateStepper
from clients.steps.options import SpeedOptions
from clients.tasks.next_token import EachToken
from clients.transforms.noise import NoiseSource
from clients.vector import to_device
from flwr_baselines.assembly.building import numerics, transforms
from flwr_baselines.assembly.building.data import build_augmentation
from flwr_baselines.assembly.building.examples import examples_of, preparation
from flwr_baselines.assembly.building.flower_client import (
    FlowerClientAdapter,
    Maker,
    is_flower_client,
)
from flwr_baselines.assembly.building.method import find_method
from flwr_baselines.assembly.building.model import ModelSpec
from flwr_baselines.assembly.building.scores import build_scoring
from flwr_baselines.assembly.building.task import build_task
from flwr_baselines.config import plugins
from flwr_baselines.config.fields import Named
from flwr_baselines.config.schema import ClientConfig, DataConfig, EvaluationConfig
from flwr_baselines.config.updates import Updates
from flwr_baselines.datasets.common.dataset import Dataset, Labels
from flwr_baselines.errors import KeyProblem
from partitions import Partition


@dataclass(frozen=True)
class ClientSpec:
    """All that a process needs to play any client. It is what a Ray worker is sent."""

    method: str
    task: Named
    client: ClientConfig
    data: DataConfig
    model: ModelSpec
    dataset: Dataset
    labels: Labels
    """The training labels, with any noise."""
    partition: Partition
    seed: int
    rounds: int
    evaluation: EvaluationConfig
    initial_local: Tensors
    options: SpeedOptions
    updates: Updates
    dp_sgd: DpSgd | None
    terms: tuple[Term, ...]
    """The strategy's. A worker gets their classes this way, and their values in each round."""


class ClientFactory:
    def __init__(
        self, spec: ClientSpec, device: torch.device, model: nn.Module | None = None
    ) -> None:
        self.device = device
        self.model = spec.model.build(device) if model is None else model
        self.layout = spec.model.layout(self.model)
        self.task = build_task(spec.task, spec.dataset)
        self.scoring = build_scoring(spec.evaluation, self.task, spec.dataset)
        config, dataset, traits = spec.client, spec.dataset, spec.model.traits

        self.client_class, self._further = find_client(spec.method, config), {}
        if is_flower_client(target := self.client_class):
            maker = Maker(target, config.further, len(spec.partition.clients))
            self.client_class, self._further = FlowerClientAdapter, {"maker": maker}
        else:
            self._further = plugins.arguments(target, "client", config.further)
        clients = len(spec.partition.clients)
        self.uplink = transforms.build_uplink(
            spec.updates, self.model, self.layout, clients, spec.seed
        )
        self._poisoned: dict[int, Examples] = {}
        self._adopt(spec)

        prepare, arrays = preparation(dataset, traits), dataset.arrays
        pool = examples_of(arrays["x_train"], spec.labels, dataset, self.task, device)
        test = examples_of(arrays["x_test"], arrays["y_test"], dataset, self.task, device)
        self.pool = replace(pool, prepare=prepare, augment=build_augmentation(spec.data, dataset))
        self.test = replace(test, prepare=prepare)
        self.triggered = self.uplink and transforms.triggered(self.uplink, self.test)
        if self.uplink is not None:
            classes = len(dataset.classes) if self.task.targets == "class" else 0
            self._poisoned = transforms.poisoned(self.uplink, self.pool, spec.partition, classes)

    def like(self, spec: ClientSpec, on_trial: bool = False) -> "ClientFactory":
        """Around the same model and data, with another partition, training or options."""
        other = copy.copy(self)
        other._adopt(spec, on_trial)
        other._poisoned = {} if on_trial else self._poisoned
        return other

    def _adopt(self, spec: ClientSpec, on_trial: bool = False) -> None:
        self.spec, options = spec, spec.options
        keys = spec.client.model_dump(include={field.name for field in fields(LocalTraining)})
        self.settings = LocalTraining(**keys, rounds=spec.rounds)
        self._initial_local = to_device(spec.initial_local, self.device)
        self.noise_source = NoiseSource(spec.seed, on_device=options.device_noise)
        self._everyone: NDArray[np.int64] | None = None
        numerics.apply(self.device, options.tf32, options.deterministic)
        new_model = partial(spec.model.build, self.device)
        cast = Cast(
            self.client_class, self._client, self.model, new_model, self.layout, self._shares
        )
        self.engine: Engine = (
            LaneEngine(cast, options, on_trial)
            if options.lanes
            else (StackEngine if options.batch_clients > 1 else Engine)(cast, options)
        )
        if spec.dp_sgd is not None:
            self.engine.stepper = PrivateStepper(spec.dp_sgd, self.noise_source)

    def client(self, client_id: int, store: StateStore | None = None) -> Client:
        return self.engine.client(client_id, store)

    def _client(self, client_id: int, model: nn.Module, store: StateStore | None) -> Client:
        share = self.spec.partition.clients[client_id]
        if self.client_class.holds_all_data:
            if self._everyone is None:
                self._everyone = np.concatenate([s.train for s in self.spec.partition.clients])
            share = replace(share, train=self._everyone)
        client: Client = self.client_class(
            model,
            self._poisoned.get(client_id) or replace(self.pool, indices=share.train),
            *(replace(self.pool, indices=own) for own in (share.holdout, share.test)),
            client_id=client_id,
            settings=self.settings,
            seed=self.spec.seed,
            layout=self.layout,
            store=store,
            initial_local=self._initial_local,
            scoring=self.scoring,
            **self._further,
        )
        client._uplink = self.uplink
        return client

    def _shares(self, client_ids: Sequence[int]) -> Shares | None:
        if self.client_class.holds_all_data or not self._poisoned.keys().isdisjoint(client_ids):
            return None
        shares = self.spec.partition.clients
        return Shares(self.pool, [shares[client_id].train for client_id in client_ids])

    def blank_tally(self) -> Tally:
        """One of the form that all tallies of this experiment have."""
        task, width = self.task, self.spec.model.outputs
        outputs, labels = (
            torch.zeros(1, width),
            self.pool.labels.new_zeros((1, *self.pool.labels.shape[1:]), device="cpu"),
        )
        if task.targets == "token":
            outputs, labels = outputs[None], labels[:, :1]
        return task._tallies(task._condensed(outputs, labels), labels, [1], self.scoring.metrics)[0]

    def splits(self) -> dict[str, Examples]:
        """What a global model is scored on. The hold-outs are joined in client order."""
        partition = self.spec.partition
        holdouts = np.concatenate([share.holdout for share in partition.clients])
        return {
            "holdout": replace(self.pool, indices=holdouts),
            "server": replace(
                self.pool,
                indices=partition.server,
                task=EachToken() if self.task.targets == "token" else self.task,
            ),
            "test": replace(self.test, indices=np.arange(len(self.test))),
            **({"triggered": self.triggered} if self.triggered else {}),
        }


def find_client(method: str, config: ClientConfig) -> Any:
    """A subclass of our `Client`, or what makes one of Flower's."""
    name = find_method(method).client if config.name == "auto" else config.name
    found = plugins.resolve(name, "client.name")
    if not (is_flower_client(found) or (isinstance(found, type) and issubclass(found, Client))):
        problem = "is not a subclass of clients.Client or of Flower's NumPyClient"
        raise KeyProblem("client.name", f"{name} {problem}")
    return found
