"""Builds a whole experiment from a config, and tries it out before any writing or training."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clients import Task
from clients.compatibility.traits import Declaration, Trait
from clients.engine.plain import Engine
from clients.steps.options import SpeedOptions
from clients.tasks.targets import Groups
from clients.transforms.noise import NoiseSource
from clients.vector import to_device
from clients.weights import Role, read_tensors
from flwr_baselines import registry
from flwr_baselines.assembly.building import partition as partitioning
from flwr_baselines.assembly.building import unseen
from flwr_baselines.assembly.building.client_data import ClientData, server_set_of
from flwr_baselines.assembly.building.clients import (
    ClientSpec,
    build_maker,
    client_class,
    find_client,
)
from flwr_baselines.assembly.building.data import (
    DataSource,
    load_dataset,
    remembering_datasets,
    stand_in,
)
from flwr_baselines.assembly.building.engine import build_engine
from flwr_baselines.assembly.building.flower_client import FlowerClientAdapter
from flwr_baselines.assembly.building.method import (
    complete,
    find_method,
    import_paths,
    is_declared,
    settle,
)
from flwr_baselines.assembly.building.network import Network
from flwr_baselines.assembly.building.privacy import (
    client_privacy_of,
    dp_sgd_of,
    example_ledger,
    tell_what_epsilon_covers,
)
from flwr_baselines.assembly.building.scores import ScorePlan, blank_tally, choose_selection
from flwr_baselines.assembly.building.server import build_server
from flwr_baselines.assembly.building.strategy import build_strategy
from flwr_baselines.assembly.building.task import build_task, groups_of, name_of, skew_groups
from flwr_baselines.assembly.building.topology import build_topology
from flwr_baselines.assembly.building.transforms import build_attack
from flwr_baselines.assembly.networks import build_network, for_strategy
from flwr_baselines.assembly.refusals import checks, declarations
from flwr_baselines.assembly.refusals.conflicts import RunTraits
from flwr_baselines.assembly.trials.self_check import SelfCheck
from flwr_baselines.assembly.trials.speed import Subject, choose_speed_options, with_device_noise
from flwr_baselines.config import plugins
from flwr_baselines.config.loader import building, load_config
from flwr_baselines.config.schema import Config
from flwr_baselines.config.updates import Updates
from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.dataset import Dataset
from flwr_baselines.errors import KeyProblem
from flwr_baselines.models.pretrained import TensorAccount
from partitions import Partition, Share
from strategies import ComposedStrategy, Graph, TensorStrategy, Topology
from strategies.server import Server
from strategies.transforms.ledger import Ledger


@dataclass(frozen=True)
class Experiment:
    """Everything that a run needs, built from its config.

    Only the code that starts a run sees the whole experiment. It hands each piece to the code that
    needs that piece.
    """

    config: Config
    """The config as the user gave it, with `auto` still `auto`."""
    settled: Config
    """The config with the method's choices filled in."""
    dataset: Dataset
    groups: Groups
    """Each example's class, or the group that the task uses in place of a class."""
    noisy_clients: list[int]
    server: Server
    network: Network
    data: ClientData
    engine: Engine
    client_spec: ClientSpec
    """What another process needs to build its own network, data and engine."""
    user_code: dict[str, Path]
    pretrained: TensorAccount | None
    """Which tensors were loaded, newly initialised or unused, if initial weights were loaded."""
    topology: Topology | None = None
    with_own_data: Sequence[int] = ()
    """Deployed clients that bring their own data, and leave their share of `dataset` unused."""
    sites_tested: bool = False
    """Whether a deployed client has a test share."""
    stated_names: Mapping[int, str] = field(default_factory=dict)
    """By client id, the names that deployed clients give themselves."""
    data_rules: int = field(default_factory=rules.in_force)

    @property
    def strategy(self) -> TensorStrategy:
        return self.server.strategy

    @property
    def task(self) -> Task:
        return self.data.pool.task

    @property
    def partition(self) -> Partition:
        return self.data.partition

    @property
    def has_own_models(self) -> bool:
        """Whether a client's own model can differ from the global model."""
        is_split = bool(self.network.layout.names(Role.LOCAL))
        kind = self.engine.factory.kind
        return is_split or kind.has_own_model or self.strategy.clients_have_own_models

    @cached_property
    def score_plan(self) -> ScorePlan:
        config, shares, task = self.settled.evaluation, self.partition.clients, self.task
        kind, scoring = self.engine.factory.kind, self.engine.factory.scoring
        whole = not self.network.layout.names(Role.LOCAL)
        tested = self.sites_tested or any(len(share.test) for share in shares)
        personal = tested or self.has_own_models
        with plugins.blamed_on("evaluation.metrics" if scoring.metrics else "task"):
            blank = blank_tally(self.data.pool, self.network.spec, scoring.metrics)
        groups, names = self.groups
        width = max(len(names), self.network.spec.outputs if task.target_kind.has_classes else 0)
        counts = np.array([np.bincount(groups[share.train], minlength=width) for share in shares])
        counts[list(self.with_own_data)] = 0
        sites = unseen.site_names(self.config.partition, self.dataset)
        named = dict(enumerate(sites[k] for k in self.partition.drawn_numbers)) if sites else {}
        named = {k: name for k, name in named.items() if k not in self.with_own_data}
        unseen_rows = self.partition.unseen
        return ScorePlan(
            config=config,
            task=task,
            scoring=scoring,
            has_global_model=whole,
            has_personal_scores=personal,
            selection=choose_selection(
                config.select, task, blank, scoring.metrics, whole, personal
            ),
            blank_tally=blank,
            splits=self.data.splits(),
            class_counts=counts,
            site_names={**named, **self.stated_names},
            unseen={sites[k] if sites else str(k): len(own) for k, own in unseen_rows.items()},
            noisy_clients=self.noisy_clients,
            clients_count_for_themselves=kind is FlowerClientAdapter,
        )

    @cached_property
    def partition_json(self) -> bytes:
        return self.partition.to_json().encode()

    @property
    def partition_sha256(self) -> str:
        return hashlib.sha256(self.partition_json).hexdigest()

    def facts(self) -> dict[str, Any]:
        """Returns what the result depends on, besides the config, the code and the machine."""
        task, encoding, devices = self.task, self.dataset.encoding, self.server.schedule.devices
        lower = task.main_score in ("loss", *task.lower_is_better)
        return {
            "task": {"name": name_of(task), "score": task.main_score, "lower_is_better": lower},
            "encoding": encoding and asdict(encoding),
            "data_sha256": self.dataset.sha256,
            "data_rules": self.data_rules,
            "partition_sha256": self.partition_sha256,
            "classes": self.groups[1],
            "selection": vars(self.score_plan.selection),
            "has_own_models": self.has_own_models,
            "tuning": vars(self.engine.options),
            **({"devices_sha256": devices.sha256} if devices else {}),
            **({"graph_sha256": graph.sha256} if isinstance(graph := self.topology, Graph) else {}),
            **({"base_sha256": base} if (base := self.network.spec.base_sha256) else {}),
        }


@dataclass(frozen=True)
class OwnData:
    """The data that this process holds in a deployment where the sites bring their own.

    It is in the format that all sites share.
    """

    dataset: Dataset
    shares: Mapping[int, Share]
    is_stand_in: bool = False
    sizes: Sequence[int] = ()
    """The number of training examples of every client, if this process needs those numbers."""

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
    """Builds and checks the experiment that `config` describes.

    `stored` is the partition of a run that is being resumed. `starts` says whether this process
    starts the run, and so needs to load `model.weights`.
    """
    with building(config), remembering_datasets():
        return _assemble(config, device, stored, own, starts and stored is None, simulated)


def _assemble(
    config: Config,
    device: torch.device,
    stored: Partition | None,
    own: OwnData | None,
    new: bool,
    simulated: bool,
) -> Experiment:
    # The data, and the number of clients where that follows from it.
    method = find_method(config.strategy.name)
    config = complete(config, method)
    dataset = load_dataset(DataSource.of(config)) if own is None else own.dataset
    if new and own is None and dataset.faults:
        raise KeyProblem("data", dataset.faults[0].removesuffix("."))
    partition = _given_partition(config, stored, own)
    if partition is not None:
        config = _with_clients(len(partition.clients) + len(partition.unseen), config)
    elif config.partition.kind == registry.BY_SITE:
        config = _with_clients(partitioning.count_sites(dataset), config)
    settled, seed = settle(config, method), config.seed
    if partition is not None and own is None:
        chosen = unseen.choose_unseen(config.partition, dataset, config.partition.clients, seed)
        partition = unseen.set_aside(partition, chosen)
    if partition is not None and partition.unseen:
        dataset = unseen.without_unseen(DataSource.of(config), config.partition, dataset, partition)
        settled = _with_only(len(partition.clients), settled)

    # The task and the clients' class. Conflicts are refused as soon as both sides are known.
    task, traits = build_task(settled.task, dataset), RunTraits()
    skew = skew_groups(dataset)
    groups = (None if task.target_kind.has_classes else skew) or groups_of(task, dataset)
    kind = client_class(find_client(settled.strategy.name, settled.client))
    traits.add(
        declarations.of_config(settled),
        declarations.of_task(task, dataset, has_groups=groups is not None),
        declarations.of_client(kind, settled.strategy.name),
        declarations.of_partition_rule(settled) if partition is None else (),
    )
    if partition is not None and partition.unseen:  # A partition file may list unseen clients too.
        traits.add([Declaration(Trait.UNSEEN_CLIENTS, "partition.file", "it")])
    if settled.attack.is_on:
        traits.add(declarations.of_attack(build_attack(settled.attack), settled.attack.name))
    if own is not None and not own.is_stand_in:
        traits.add([Declaration(Trait.SITES_BRING_DATA, "data", "a site")])
    groups = groups or (np.zeros(len(dataset.labels), np.int64), ["all"])

    # The model and the strategy.
    network, pretrained = build_network(settled, dataset, task, kind, device, new)
    noise_source = NoiseSource(seed)
    client_privacy = client_privacy_of(settled, network, noise_source)
    topology = build_topology(settled.topology, settled.partition.clients, seed)
    new_strategy = partial(
        build_strategy,
        settled.strategy,
        method,
        network.model,
        layout=network.layout,
        clients=settled.partition.clients,
        clients_per_round=settled.clients_per_round,
        seed=seed,
        client_networks=for_strategy(network, dataset, settled.system.is_on),
        topology=topology,
    )
    strategy = new_strategy(private_parts=client_privacy.parts if client_privacy else None)
    traits.add(
        declarations.of_network(network, dataset, settled),
        declarations.of_strategy(strategy, method, settled),
    )
    checks.require_room_for_cohort(strategy)
    # Strict only for a new run of a declared method: a stored run must still open, and a user who
    # pairs a strategy and a client by name may mean it.
    checks.require_methods_client(
        kind, method, strategy, new and is_declared(settled.strategy.name)
    )

    # The partition.
    filtered = checks.needs_server_set(strategy)
    if partition is None:
        by = (skew or groups)[0]
        per_class = partitioning.server_per_class(settled.partition, dataset, by, filtered)
        partition = partitioning.draw_partition(settled.partition, dataset, by, seed, per_class)
        # Start again, because the encoding and the number of clients must follow from the remaining
        # clients.
        if partition.unseen:
            return _assemble(config, device, partition, own, new, simulated)
    if own is None:
        checks.require_sufficient(
            partition, settled.partition, settled.evaluation, len(dataset.labels), filtered
        )
        if new:
            partitioning.tell_of_unused(settled.partition, dataset, partition, settled.data.name)
    sizes = own.sizes if own else ()
    labels, noisy = partitioning.noisy_labels(settled.partition, dataset, partition, seed, sizes)

    # The clients.
    local = read_tensors(network.model, network.layout.names(Role.LOCAL))
    spec = ClientSpec(
        method=settled.strategy.name,
        task=settled.task,
        client=settled.client,
        data=settled.data,
        model=network.spec,
        dataset=dataset,
        labels=labels,
        partition=partition,
        seed=seed,
        rounds=settled.rounds,
        evaluation=settled.evaluation,
        initial_local=to_device(local, torch.device("cpu")),
        options=SpeedOptions(deterministic=False),  # The model may not support determinism.
        updates=Updates(settled.transforms, settled.attack, settled.compression),
        dp_sgd=dp_sgd_of(settled, strategy),
        terms=strategy.loss_terms if isinstance(strategy, ComposedStrategy) else (),
    )
    maker = build_maker(spec, network)
    data = maker.data
    traits.add(declarations.of_examples(data.pool))
    checks.require_test_set_for_trigger(data)
    if strategy.needs_server_set:
        strategy.use_server_set(server_set_of(data.splits()["server"], task))
    elif filtered:
        outputs, cohort = network.spec.classes, settled.clients_per_round
        checks.require_room_for_filter(data.splits()["server"], outputs, cohort)
    plain_engine = build_engine(maker, spec.options, spec.dp_sgd)
    if kind.needs_features or any(term.needs_features for term in spec.terms):
        for each in network.of_clients or [network]:
            checks.try_features(each, dataset)
    checks.try_client(plain_engine, partition)

    # The server.
    ledger = client_privacy.ledger if client_privacy else Ledger()
    if spec.dp_sgd is not None:
        ledger = example_ledger(spec.dp_sgd, maker.settings)
        if len(dataset.labels):
            tell_what_epsilon_covers(settled, dataset, task)
    server = build_server(settled, strategy, maker, ledger, noise_source)
    if new and own is None:
        checks.require_someone_in_time(server.schedule, partition)
    checks.warn_of_idle_attack(maker.uplink, settled)

    # The options for speed.
    subject, check = Subject(maker, spec.terms, traits), SelfCheck(maker, spec.dp_sgd, new_strategy)
    options = choose_speed_options(settled.runtime, settled.clients_per_round, subject, check)
    if simulated and settled.runtime.fast and settled.privacy.is_on:
        options = with_device_noise(options, device)
    if options.device_noise:
        noise_source.draw_on_device()

    experiment = Experiment(
        config=config,
        settled=settled,
        dataset=dataset,
        groups=groups,
        noisy_clients=noisy,
        server=server,
        network=network,
        data=data,
        engine=build_engine(maker, options, spec.dp_sgd),
        client_spec=replace(spec, options=options),
        user_code=plugins.source_files(import_paths(settled)),
        pretrained=pretrained,
        topology=topology,
    )
    experiment.score_plan  # noqa: B018 (a wrong metric or evaluation.select is bad input)
    return experiment


def _given_partition(
    config: Config, stored: Partition | None, own: OwnData | None
) -> Partition | None:
    """Returns the partition from the sites, a stored run or a file. None if it must be drawn."""
    if own is not None:
        return own.partition(config.partition.clients)
    if stored is None and config.partition.file is not None:
        return partitioning.read_partition(Path(config.partition.file))
    return stored


def _with_clients(clients: int, config: Config) -> Config:
    if config.clients_per_round > clients:
        raise KeyProblem(
            "clients_per_round",
            f"{config.clients_per_round} is more than the {clients} clients of the partition",
        )
    return load_config(config, {"partition.clients": clients})


def _with_only(clients: int, config: Config) -> Config:
    """Reduces the config to the `clients` that train, and caps the cohort at that number."""
    cohort = min(config.clients_per_round, clients)
    return load_config(config, {"partition.clients": clients, "clients_per_round": cohort})
