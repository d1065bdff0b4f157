"""A whole experiment, built and tried out before anything is written or trained."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clients.protocol import to_device
from clients.steps.options import SpeedOptions
from clients.weights import Role, read_tensors
from flwr_baselines import registry
from flwr_baselines.assembly.building import partition as partitioning
from flwr_baselines.assembly.building.clients import ClientFactory, ClientSpec, find_client
from flwr_baselines.assembly.building.data import DataSource, load_dataset, stand_in
from flwr_baselines.assembly.building.flower_client import FlowerClientAdapter, is_flower_client
from flwr_baselines.assembly.building.method import (
    complete,
    find_method,
    import_paths,
    is_declared,
    settle,
)
from flwr_baselines.assembly.building.model import ModelSpec
from flwr_baselines.assembly.building.privacy import dp_sgd_of
from flwr_baselines.assembly.building.scores import ScorePlan, choose_selection
from flwr_baselines.assembly.building.server import build_chain
from flwr_baselines.assembly.building.start_weights import load_start
from flwr_baselines.assembly.building.strategy import build_strategy
from flwr_baselines.assembly.building.task import build_task, name_of, require_suited
from flwr_baselines.assembly.refusals import checks
from flwr_baselines.assembly.trials.model_probe import ModelProbe
from flwr_baselines.assembly.trials.self_check import SelfCheck
from flwr_baselines.assembly.trials.speed import choose_speed_options, with_device_noise
from flwr_baselines.config import plugins
from flwr_baselines.config.loader import building, load_config
from flwr_baselines.config.schema import Config
from flwr_baselines.config.updates import Updates
from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.dataset import Dataset
from flwr_baselines.datasets.strata import strata, strata_names
from flwr_baselines.errors import KeyProblem
from partitions import Partition, Share
from strategies import ComposedStrategy, TensorStrategy
from strategies.round import Chain


@dataclass(frozen=True)
class Experiment:
    config: Config
    """As the user gave it, with `auto` still `auto`."""
    settled: Config
    """With the method's choices filled in."""
    dataset: Dataset
    partition: Partition
    noisy_clients: list[int]
    chain: Chain
    factory: ClientFactory
    user_code: dict[str, Path]
    with_own_data: Sequence[int] = ()
    """Deployed clients that bring their own data, and leave their share of `dataset` unused."""
    sites_tested: bool = False
    """Whether a deployed client has a test share."""
    data_rules: int = field(default_factory=rules.in_force)

    @property
    def strategy(self) -> TensorStrategy:
        return self.chain.strategy

    @cached_property
    def score_plan(self) -> ScorePlan:
        factory, config, shares = self.factory, self.settled.evaluation, self.partition.clients
        whole, metrics = not factory.layout.names(Role.LOCAL), factory.scoring.metrics
        tested = self.sites_tested or any(len(share.test) for share in shares)
        own_models = factory.client_class.has_own_model or self.strategy.sends_several_models
        personal = tested or own_models or not whole
        task, blank = factory.task, factory.blank_tally()
        selection = choose_selection(config.select, task, blank, metrics, whole, personal)
        labels, classes = strata(self.dataset), len(strata_names(self.dataset))
        classes = max(classes, factory.spec.model.outputs) if task.targets == "class" else classes
        counts = np.array([np.bincount(labels[share.train], minlength=classes) for share in shares])
        counts[list(self.with_own_data)] = 0
        own = {name: split.own_labels for name, split in factory.splits().items()}
        noisy, stock = self.noisy_clients, factory.client_class is FlowerClientAdapter
        return ScorePlan(
            config, task, metrics, whole, personal, selection, own, counts, noisy, stock
        )

    @cached_property
    def partition_json(self) -> bytes:
        return self.partition.to_json().encode()

    @property
    def partition_sha256(self) -> str:
        return hashlib.sha256(self.partition_json).hexdigest()

    def facts(self) -> dict[str, Any]:
        """What its result rests on, besides the config, the code and the machine."""
        task, encoding = self.factory.task, self.dataset.encoding
        devices = self.chain.schedule.devices
        lower = task.main_score in ("loss", *task.lower_is_better)
        return {
            "task": {"name": name_of(task), "score": task.main_score, "lower_is_better": lower},
            "encoding": encoding and asdict(encoding),
            "data_sha256": self.dataset.sha256,
            "data_rules": self.data_rules,
            "partition_sha256": self.partition_sha256,
            "classes": strata_names(self.dataset),
            "selection": vars(self.score_plan.selection),
            "tuning": vars(self.factory.spec.options),
            **({"devices_sha256": devices.sha256} if devices else {}),
        }


@dataclass(frozen=True)
class OwnData:
    """Where sites bring their data: what of it this process holds, on the terms that all share."""

    dataset: Dataset
    shares: Mapping[int, Share]
    is_stand_in: bool = False
    sizes: Sequence[int] = ()
    """Of all clients, where this process needs them."""

    @classmethod
    def stand_in(cls, config: Config) -> "OwnData":
        return cls(stand_in(DataSource.of(config)), {}, is_stand_in=True)

    def partition(self, clients: int) -> Partition:
        none = np.empty(0, np.int64)
        return Partition([self.shares.get(k, Share(none, none)) for k in range(clients)], none)


def assemble(
    config: Config,
    device: torch.device,
    stored: Partition | None = None,
    *,
    own: OwnData | None = None,
    starts: bool = True,
    simulated: bool = False,
) -> Experiment:
    """`stored` is the partition of a run that goes on. Only who `starts` needs `model.weights`."""
    with building(config):
        return _assemble(config, device, stored, own, starts and stored is None, simulated)


def _assemble(
    config: Config,
    device: torch.device,
    stored: Partition | None,
    own: OwnData | None,
    new: bool,
    simulated: bool,
) -> Experiment:
    method, partition = find_method(config.strategy.name), stored
    config = complete(config, method)
    dataset = load_dataset(DataSource.of(config)) if own is None else own.dataset
    if own is not None:
        partition = own.partition(config.partition.clients)
    elif partition is None and config.partition.file is not None:
        partition = partitioning.read_partition(Path(config.partition.file))
    if partition is not None:
        config = _with_clients(len(partition.clients), config)
    elif config.partition.kind == registry.BY_SITE:
        config = _with_clients(partitioning.count_sites(dataset), config)
    settled, seed = settle(config, method), config.seed

    require_suited(settled, task := build_task(settled.task, dataset))
    spec = ModelSpec.of(settled.model, dataset, task, seed)
    kind = find_client(settled.strategy.name, settled.client)
    rehearsal = ModelProbe(spec, dataset, task, device, not kind.__module__.startswith("clients."))
    traits = rehearsal.traits(settled.runtime.channels_last and not is_flower_client(kind))
    model = (spec := replace(spec, traits=traits)).build(device)
    layout = spec.layout(model)
    # Local tensors never come from the server, so everyone needs their start.
    if new or layout.names(Role.LOCAL):
        load_start(model, settled.model, optional=traits.self_changing)
    new_strategy = partial(
        build_strategy,
        settled.strategy,
        method,
        model,
        layout=layout,
        clients=settled.partition.clients,
        clients_per_round=settled.clients_per_round,
        seed=seed,
    )
    strategy = new_strategy()
    require_suited(settled, task, strategy)
    checks.require_workable(strategy)

    filtered = checks.needs_server_set(strategy)
    if partition is None:
        per_class = partitioning.server_per_class(settled.partition, dataset, filtered)
        partition = partitioning.draw_partition(settled.partition, dataset, seed, per_class)
    if own is None:
        checks.require_sufficient(
            partition, settled.partition, settled.evaluation, len(dataset.labels), filtered
        )
        if new:
            partitioning.tell_of_unused(settled.partition, dataset, partition, settled.data.name)
    sizes = own.sizes if own else ()
    labels, noisy = partitioning.noisy_labels(settled.partition, dataset, partition, seed, sizes)

    client_spec = ClientSpec(
        method=settled.strategy.name,
        task=settled.task,
        client=settled.client,
        data=settled.data,
        model=spec,
        dataset=dataset,
        labels=labels,
        partition=partition,
        seed=seed,
        rounds=settled.rounds,
        evaluation=settled.evaluation,
        initial_local=to_device(read_tensors(model, layout.names(Role.LOCAL)), torch.device("cpu")),
        options=SpeedOptions(deterministic=False),  # The model may not allow it.
        updates=Updates(settled.transforms, settled.attack, settled.compression),
        dp_sgd=dp_sgd_of(settled, strategy),
        terms=strategy._terms if isinstance(strategy, ComposedStrategy) else (),
    )
    factory = ClientFactory(client_spec, device, model)
    if own is not None and not own.is_stand_in and factory.client_class.holds_all_data:
        raise KeyProblem(
            "strategy", "it needs all the data in one place, but sites bring their own"
        )
    # A stored run must still open, and whoever pairs two classes by name may mean it.
    strict = new and is_declared(settled.strategy.name)
    checks.require_methods_client(factory.client_class, method, strategy, strict)
    checks.require_fit_for_terms(factory)
    chain = build_chain(settled, strategy, factory)
    checks.try_out(factory)
    checks.require_room_for_filter(factory, settled.clients_per_round * filtered)
    options = choose_speed_options(
        settled.runtime, settled.clients_per_round, factory, SelfCheck(factory, new_strategy)
    )
    if simulated and settled.runtime.fast and settled.privacy.is_on:
        options = with_device_noise(options, device)
        chain.noise_source.on_device = options.device_noise
    factory = factory.like(replace(client_spec, options=options))
    code = plugins.source_files(import_paths(settled))
    experiment = Experiment(config, settled, dataset, partition, noisy, chain, factory, code)
    experiment.score_plan  # noqa: B018 (a wrong evaluation.select is bad input)
    return experiment


def _with_clients(clients: int, config: Config) -> Config:
    if config.clients_per_round > clients:
        raise KeyProblem(
            "clients_per_round",
            f"{config.clients_per_round} is more than the {clients} clients of the partition",
        )
    return load_config(config, {"partition.clients": clients})
