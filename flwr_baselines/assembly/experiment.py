"""A whole experiment, built and tried out before anything is written or trained."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from clients import Layout
from clients.scoring import predict
from flwr_baselines import plugins
from flwr_baselines.assembly import partition as partitioning
from flwr_baselines.assembly.clients import ClientFactory, ClientRecipe
from flwr_baselines.assembly.data import load_dataset
from flwr_baselines.assembly.method import find_method, import_paths, settle
from flwr_baselines.assembly.model import ModelRecipe, load_weights
from flwr_baselines.assembly.strategy import build_strategy
from flwr_baselines.assembly.tuning import choose_tuning
from flwr_baselines.config.loader import load_config
from flwr_baselines.config.schema import Config
from flwr_baselines.datasets.dataset import Dataset
from flwr_baselines.errors import KeyProblem
from partitions import Partition, Share
from strategies import ComposedStrategy, TensorStrategy


@dataclass(frozen=True)
class Experiment:
    config: Config
    """As the user gave it, with `auto` still `auto`."""
    settled: Config
    """With the method's choices filled in."""
    dataset: Dataset
    partition: Partition
    noisy_clients: list[int]
    strategy: TensorStrategy
    factory: ClientFactory
    user_code: dict[str, Path]
    with_own_data: Sequence[int] = ()
    """Deployed clients that bring their own data, and leave their share of `dataset` unused."""

    @cached_property
    def partition_json(self) -> bytes:
        return self.partition.to_json().encode()

    @property
    def partition_sha256(self) -> str:
        return hashlib.sha256(self.partition_json).hexdigest()

    @cached_property
    def class_counts(self) -> NDArray[np.int64]:
        """Each client's training examples of each class."""
        labels, classes = np.asarray(self.dataset.labels), len(self.dataset.classes)
        shares = self.partition.clients
        counts = np.array([np.bincount(labels[share.train], minlength=classes) for share in shares])
        counts[list(self.with_own_data)] = 0
        return counts


@dataclass(frozen=True)
class OwnData:
    """Where sites bring their data: what of it this process holds, on the terms that all share."""

    dataset: Dataset
    shares: Mapping[int, Share]


def assemble(
    config: Config,
    device: torch.device,
    stored: Partition | None = None,
    *,
    own: OwnData | None = None,
    starts: bool = True,
) -> Experiment:
    """`stored` is the partition of a run that goes on. Only who `starts` needs `model.weights`."""
    with building(config):
        return _assemble(config, device, stored, own, starts and stored is None)


@contextmanager
def building(config: Config) -> Iterator[None]:
    """The user's modules can be found, and a fault is traced to where its key was set."""
    plugins.search_also([*reversed(config._origins.folders), Path.cwd()])
    try:
        yield
    except KeyProblem as problem:
        raise config._origins.locate(problem) from None


def needs_server_set(strategy: TensorStrategy) -> bool:
    part = strategy.filter if isinstance(strategy, ComposedStrategy) else None
    return part is not None and part.needs_server_set


def _assemble(
    config: Config,
    device: torch.device,
    partition: Partition | None,
    own: OwnData | None,
    starts: bool,
) -> Experiment:
    if own is not None:
        nothing = np.empty(0, np.int64)
        clients = range(config.partition.clients)
        partition = Partition(
            [own.shares.get(k, Share(nothing, nothing)) for k in clients], nothing
        )
    elif partition is None and config.partition.file is not None:
        partition = partitioning.read_partition(Path(config.partition.file))
    if partition is not None:
        config = _with_clients_of(partition, config)
    method = find_method(config.strategy.name)
    settled = settle(config, method)
    seed = settled.seed
    dataset = load_dataset(settled.data) if own is None else own.dataset

    recipe = ModelRecipe(settled.model, len(dataset.classes), dataset.channels, dataset.size, seed)
    model = recipe.build(device)
    if settled.model.weights is not None and starts:
        load_weights(model, settled.model.weights)
    strategy = build_strategy(
        settled.strategy,
        method,
        model,
        Layout.of(model),
        clients=settled.partition.clients,
        clients_per_round=settled.clients_per_round,
        seed=seed,
    )

    filtered = needs_server_set(strategy)
    if partition is None:
        per_class = partitioning.server_per_class(settled.partition, dataset.labels, filtered)
        partition = partitioning.draw_partition(settled.partition, dataset.labels, seed, per_class)
    if own is None:
        _require_sufficient(partition, settled, len(dataset.labels), filtered)
    labels, noisy = partitioning.noisy_labels(settled.partition, dataset, partition, seed)

    client_recipe = ClientRecipe(
        method=settled.strategy.name,
        client=settled.client,
        data=settled.data,
        model=recipe,
        dataset=dataset,
        labels=labels,
        partition=partition,
        seed=seed,
        rounds=settled.rounds,
        evaluation_batch=settled.evaluation.batch_size,
    )
    factory = ClientFactory(client_recipe, device, model)
    _try_out(factory, len(dataset.classes))
    factory = factory.like(replace(client_recipe, tuning=choose_tuning(settled, factory)))
    code = plugins.source_files(import_paths(settled, method))
    return Experiment(config, settled, dataset, partition, noisy, strategy, factory, code)


def _require_sufficient(
    partition: Partition, config: Config, examples: int, filtered: bool
) -> None:
    with plugins.blamed_on("partition.file"):
        partition.check(examples)
    if filtered and not len(partition.server):
        raise KeyProblem(
            "partition.server_per_class" if config.partition.file is None else "partition.file",
            "the filter scores models on the server's examples, and this partition gives it "
            "none; set partition.server_per_class to at least 1",
        )
    if config.evaluation.personalise and not any(len(s.holdout) for s in partition.clients):
        raise KeyProblem(
            "partition.holdout",
            "personalised models are scored on the hold-out, and there is none; "
            "raise it, or set evaluation.personalise to false",
        )


def _with_clients_of(partition: Partition, config: Config) -> Config:
    clients = len(partition.clients)
    if config.clients_per_round > clients:
        raise KeyProblem(
            "clients_per_round",
            f"{config.clients_per_round} is more than the {clients} clients of the partition",
        )
    return load_config(config, {"partition.clients": clients})


def _try_out(factory: ClientFactory, classes: int) -> None:
    """So that a client, an augmentation or a model that cannot work is bad input, not a crash."""
    with plugins.blamed_on("client"):
        data = factory.client(0).data
    blank = data.inputs.new_zeros((2, *data.inputs.shape[1:]))
    sample = replace(data, inputs=blank, labels=data.labels.new_zeros(2), indices=None)
    with plugins.blamed_on("model.name"):
        shape = tuple(predict(factory.model, sample, 2).shape)
    if shape != (2, classes):
        raise KeyProblem(
            "model.name", f"gives {shape} for 2 images, but the data has {classes} classes"
        )
    with plugins.blamed_on("data.augment"):
        next(sample.shuffled(factory.settings, np.random.default_rng(0)))
