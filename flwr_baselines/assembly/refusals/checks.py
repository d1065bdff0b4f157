"""What can be found wrong only once the pieces of an experiment are together."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from clients import Client, Role
from clients.batch import for_each
from clients.engine.plain import declares
from clients.features import evaluating, features_and_logits, head_of
from clients.vector import changing
from flwr_baselines.assembly.building.clients import ClientFactory
from flwr_baselines.assembly.building.examples import sample_batch
from flwr_baselines.assembly.building.flower_client import FlowerClientAdapter, is_flower_client
from flwr_baselines.config import plugins
from flwr_baselines.config.schema import EvaluationConfig, PartitionConfig
from flwr_baselines.errors import KeyProblem
from flwr_baselines.host.resources import usable_memory
from partitions import Partition
from strategies import ComposedStrategy, Method, TensorStrategy

_log = logging.getLogger(__name__)


def needs_server_set(strategy: TensorStrategy) -> bool:
    part = strategy.filter if isinstance(strategy, ComposedStrategy) else None
    return part is not None and part.needs_server_set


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
            "the filter scores models on the server's examples, and this partition gives it "
            "none; set partition.server_per_class to at least 1",
        )
    for key in ("personalise", "after_training", "patience"):
        if getattr(evaluation, key) and not any(len(s.holdout) for s in partition.clients):
            raise KeyProblem(
                "partition.holdout",
                f"evaluation.{key} needs models scored on the hold-out, and there is none; "
                "raise this key, or switch that one off",
            )


def require_workable(strategy: TensorStrategy) -> None:
    if needs_server_set(strategy) and strategy.layout.names(Role.LOCAL):
        raise KeyProblem(
            "strategy.filter",
            "the filter runs whole models on the server, but model.local keeps a part away",
        )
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


def require_room_for_filter(factory: ClientFactory, cohort: int) -> None:
    """It holds each model's logits for every token of the server's."""
    labels = factory.splits()["server"].own_labels
    needed = 4 * cohort * labels.numel() * factory.spec.model.classes
    if factory.task.targets == "token" and needed > usable_memory() / 3:
        problem = f"the filter's logits would take {needed / 1e9:,.1f} GB; lower this key"
        raise KeyProblem("partition.server_per_class", problem)


def require_methods_client(
    kind: type, method: Method, strategy: TensorStrategy, strict: bool
) -> None:
    """A server that expects extras notices for itself when its method's client is missing."""
    own = plugins.resolve(method.client, "strategy")
    own = FlowerClientAdapter if is_flower_client(own) else own
    has_terms = getattr(strategy, "mu", 0) or getattr(strategy, "_terms", ())
    needs_our_steps = own not in (Client, FlowerClientAdapter) or bool(has_terms)
    if kind is FlowerClientAdapter and needs_our_steps:
        raise KeyProblem(
            "client.name",
            "a client of Flower's takes its own steps, but this method changes the local steps; "
            "move its `fit` into the hooks of a clients.Client",
        )
    if not (issubclass(kind, own) or strategy.expected_extras()):
        problem = f"{kind.__name__} must extend {own.__name__}, or this method is not computed"
        if strict:
            raise KeyProblem("client.name", problem)
        _log.warning("%s.", problem)


def require_fit_for_terms(factory: ClientFactory) -> None:
    kind, terms = factory.client_class, factory.spec.terms
    for term in terms:
        if term.needs_classes and factory.task.targets != "class":
            name = term.name or type(term).__name__
            raise KeyProblem(
                "strategy", f"{name} works class by class, and this task has no classes"
            )
    for hook in ("loss", "train") if terms else ():
        owner = next(base for base in kind.__mro__ if hook in vars(base))
        if owner is not Client and not declares(owner, "takes_terms"):
            problem = f"{owner.__name__} has its own `{hook}`, and does not declare takes_terms"
            raise KeyProblem("client.name", f"{problem}, so the strategy's terms would be lost")
    if kind.needs_features or any(term.needs_features for term in terms):
        with plugins.blamed_on("strategy"):
            _try_features(factory)


@torch.no_grad()
def _try_features(factory: ClientFactory) -> None:
    sample, model = sample_batch(factory.spec.dataset, factory.spec.model.traits), factory.model
    if factory.task.targets == "token":
        raise ValueError("it needs one feature vector for each example, not for each token")
    with evaluating(model):
        features, _ = features_and_logits(model, for_each(sample.inputs, Tensor.to, factory.device))
    if features.shape[:-1] != (len(sample.labels),):
        given = f"{head_of(model)[0]} is given {tuple(features.shape)}"
        raise ValueError(f"it needs one feature vector for each example, but {given}")


def try_out(factory: ClientFactory) -> None:
    """So that a client, an augmentation or a metric that cannot work is bad input, not a crash."""
    shares = factory.spec.partition.clients
    with plugins.blamed_on("client"):
        client = factory.client(next((k for k, share in enumerate(shares) if len(share.train)), 0))
        if isinstance(client, FlowerClientAdapter) and client.data:
            client.maker.warn_of_unused(factory.settings)
            client.try_out()
    if (data := client.data).augment is not None:
        blank = for_each(data.inputs, lambda pool: pool.new_zeros((2, *pool.shape[1:])))
        labels = data.labels.new_zeros((2, *data.labels.shape[1:]))
        sample = replace(data, inputs=blank, labels=labels, indices=None, lengths=None)
        with plugins.blamed_on("data.augment"):
            next(sample.shuffled(factory.settings, np.random.default_rng(0)))
    with plugins.blamed_on("evaluation.metrics" if factory.scoring.metrics else "task"):
        factory.blank_tally()
