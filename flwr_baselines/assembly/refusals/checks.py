"""Checks for problems that show only once the pieces of an experiment are put together."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from clients import Examples
from clients.batch import for_each
from clients.engine.plain import Engine
from clients.features import evaluating, features_and_logits, head_of
from clients.transforms.uplink import Uplink
from clients.vector import changing
from flwr_baselines.assembly.building.client_data import ClientData
from flwr_baselines.assembly.building.clients import client_class
from flwr_baselines.assembly.building.examples import sample_batch
from flwr_baselines.assembly.building.flower_client import FlowerClientAdapter
from flwr_baselines.assembly.building.network import Network
from flwr_baselines.config import plugins
from flwr_baselines.config.schema import Config, EvaluationConfig, PartitionConfig
from flwr_baselines.datasets.common.dataset import Dataset
from flwr_baselines.errors import KeyProblem
from flwr_baselines.host.resources import usable_memory
from partitions import Partition
from strategies import ComposedStrategy, Method, TensorStrategy
from strategies.timing.schedule import Schedule

_log = logging.getLogger(__name__)


def needs_server_set(strategy: TensorStrategy) -> bool:
    part = strategy.filter if isinstance(strategy, ComposedStrategy) else None
    return strategy.needs_server_set or (part is not None and part.needs_server_set)


def require_sufficient(
    partition: Partition,
    config: PartitionConfig,
    evaluation: EvaluationConfig,
    examples: int,
    filtered: bool,
) -> None:
    with plugins.blamed_on("partition" if config.file is None else "partition.file"):
        partition.check(examples)
    if filtered and not len(partition.server):
        raise KeyProblem(
            "partition.server_per_class" if config.file is None else "partition.file",
            "the strategy runs models on the server's examples, and this partition gives it "
            "none; set partition.server_per_class to at least 1",
        )
    for key in ("personalise", "after_training", "patience"):
        if getattr(evaluation, key) and not any(len(s.holdout) for s in partition.clients):
            raise KeyProblem(
                "partition.holdout",
                f"evaluation.{key} needs models scored on the hold-out, and there is none; "
                f"raise this key, or turn off evaluation.{key}",
            )


def require_room_for_cohort(strategy: TensorStrategy) -> None:
    composed = strategy if isinstance(strategy, ComposedStrategy) else None
    if composed and not composed.filter and composed.weighting.streams:
        return
    needed = strategy.clients_per_round * sum(t.nbytes for t in changing(strategy.weights).values())
    if needed > (memory := usable_memory()):
        raise KeyProblem(
            "clients_per_round",
            f"this strategy holds a whole cohort at once, and {strategy.clients_per_round:,} "
            f"models take {needed / 1e9:,.1f} GB of the {memory / 1e9:,.1f} at hand; lower it",
        )


def require_room_for_filter(examples: Examples, outputs: int, cohort: int) -> None:
    """Refuses a filter that would run out of memory on text.

    The filter holds each model's logits for every token of the server's examples.
    """
    needed = 4 * cohort * examples.own_labels.numel() * outputs
    if examples.task.target_kind.follows_text and needed > usable_memory() / 3:
        problem = f"the filter's logits would take {needed / 1e9:,.1f} GB; lower this key"
        raise KeyProblem("partition.server_per_class", problem)


def require_test_set_for_trigger(data: ClientData) -> None:
    if data.triggered is not None and not data.triggered and len(data.pool):
        raise KeyProblem("attack.name", "its success is scored on a test set, and there is none")


def require_someone_in_time(schedule: Schedule, partition: Partition) -> None:
    seconds = schedule.round_seconds(np.array([len(share.train) for share in partition.clients]))
    if schedule.devices and seconds is not None and seconds.min() > schedule.devices.deadline:
        raise KeyProblem(
            "system.deadline",
            f"no client could ever answer in time; the quickest takes {seconds.min():.3g} s",
        )


def warn_of_idle_attack(uplink: Uplink | None, config: Config) -> None:
    if uplink is not None and uplink.attack is not None:
        cohort = config.clients_per_round
        attackers = round(len(uplink.attackers) * cohort / config.partition.clients)
        if doubt := uplink.attack.doubt(max(attackers, 1), cohort):
            _log.warning("%s", doubt)


def require_methods_client(
    kind: type, method: Method, strategy: TensorStrategy, strict: bool
) -> None:
    """Checks that the client class extends the method's client. Only warns unless `strict`.

    A strategy that expects extras is exempt, because it notices the wrong client by itself.
    """
    own = client_class(plugins.resolve(method.client, "strategy"))
    if not (issubclass(kind, own) or strategy.expected_extras()):
        problem = (
            f"{kind.__name__} must extend {own.__name__}, or the method's local steps are lost"
        )
        if strict:
            raise KeyProblem("client.name", problem)
        _log.warning("%s.", problem)


@torch.no_grad()
def try_features(network: Network, dataset: Dataset) -> None:
    sample, model = sample_batch(dataset, network.spec.traits), network.model
    with plugins.blamed_on("strategy"), evaluating(model):
        features, _ = features_and_logits(model, for_each(sample.inputs, Tensor.to, network.device))
        if features.shape[:-1] != (len(sample.labels),):
            given = f"{head_of(model)[0]} is given {tuple(features.shape)}"
            raise ValueError(f"it needs one feature vector for each example, but {given}")


def try_client(engine: Engine, partition: Partition) -> None:
    """Tries the client and the augmentation, so that a fault is bad input and not a later crash."""
    with_data = (k for k, share in enumerate(partition.clients) if len(share.train))
    with plugins.blamed_on("client"):
        client = engine.client(next(with_data, 0))
        if isinstance(client, FlowerClientAdapter) and client.data:
            client.maker.warn_of_unused(client.settings)
            client.try_out()
    if (data := client.data).augment is not None:
        blank = for_each(data.inputs, lambda pool: pool.new_zeros((2, *pool.shape[1:])))
        labels = data.labels.new_zeros((2, *data.labels.shape[1:]))
        sample = replace(data, inputs=blank, labels=labels, indices=None, lengths=None)
        with plugins.blamed_on("data.augment"):
            next(sample.shuffled(client.settings, np.random.default_rng(0)))
