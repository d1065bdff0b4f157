"""Lists the traits of each piece of a run, for checking against the compatibility table.

Most are declared, by class attributes such as `needs_classes`. The others are inferred here, and
only here, from which hooks a class overrides. Our own classes are treated as a user's are.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from clients import (
    Attack,
    Classification,
    Client,
    Examples,
    InstructionTuning,
    Role,
    Task,
    Term,
    TextMetric,
)
from clients.batch import for_each
from clients.compatibility.traits import Declaration, Trait
from clients.examples import has_target_maps, is_uniform
from clients.outputs import logits_of
from clients.promises import author_of, declares, first_unpromised
from clients.steps.weight_loader import WeightLoader
from clients.transforms.flattener import Flattener
from clients.vector import bytes_of
from clients.weights import read_tensors
from flwr_baselines import registry
from flwr_baselines.assembly.building.clients import client_class
from flwr_baselines.assembly.building.examples import sample_batch
from flwr_baselines.assembly.building.flower_client import FlowerClientAdapter
from flwr_baselines.assembly.building.method import name_and_keys
from flwr_baselines.assembly.building.network import Network
from flwr_baselines.assembly.building.task import name_of
from flwr_baselines.assembly.building.unseen import stated_unseen
from flwr_baselines.config import plugins
from flwr_baselines.config.schema import Config
from flwr_baselines.datasets.common.dataset import Dataset
from strategies import (
    AsyncStrategy,
    ComposedStrategy,
    Equal,
    Method,
    Samples,
    TensorStrategy,
    Uniform,
    Weighted,
)

Declarations = Iterator[Declaration]

_SEE_SINGLE_UPDATES = ("aggregate", "combine", "observe", "find_fault", "client_view")
_SEE_UPDATES = (*_SEE_SINGLE_UPDATES, "end_of_round", "plan")
_SEE_EXAMPLES = (
    *("run_round", "fit", "train", "before_training", "after_training"),
    *("fill_gradients", "adjust_gradients"),
)


def _held(key: str, name: str, traits: dict[Trait, Any]) -> Declarations:
    """Yields a declaration for each trait whose value is true."""
    return (Declaration(trait, key, name) for trait, is_held in traits.items() if is_held)


def of_config(config: Config) -> Declarations:
    """Yields the traits of a settled config, which includes the method's own choices."""
    client, evaluation, privacy = config.client, config.evaluation, config.privacy
    is_on: object
    for key, name, is_on in (
        ("model.head", "FedETF's head", config.model.head == "etf"),
        ("client.wsm", "WSM", client.wsm),
        ("partition.noisy_clients", "label noise", config.partition.noisy_clients),
        ("evaluation.after_training", "the score after training", evaluation.after_training),
    ):
        yield from _held(key, name, {Trait.NEEDS_CLASSES: is_on})
    for name, _ in map(name_and_keys, evaluation.metrics):
        metric = plugins.resolve(registry.METRICS.get(name, name), "evaluation.metrics")
        of_text = issubclass(metric if isinstance(metric, type) else type(metric), TextMetric)
        traits = {
            Trait.NEEDS_CLASSES: name in registry.METRICS and not of_text,
            Trait.NEEDS_OUTPUTS: not of_text,
            Trait.NEEDS_GENERATED_TEXT: of_text,
        }
        yield from _held("evaluation.metrics", name, traits)
    yield from _held("client.wsm", "WSM, by its class counts,", {Trait.MIXES_EXAMPLES: client.wsm})
    traits = {
        Trait.ADAPTIVE_STEPS: client.optimizer != "sgd",
        Trait.MICRO_BATCHES: client.micro_batches > 1,
    }
    yield from _held("client", client.optimizer, traits)
    if privacy.is_on:
        level = Trait.CLIENT_PRIVACY if privacy.level == "client" else Trait.EXAMPLE_PRIVACY
        yield Declaration(level, "privacy", f"privacy.level {privacy.level}")
        yield from _held("privacy", "privacy", {Trait.PRIVACY: True, Trait.ACTS_ON_WEIGHTS: True})
    down = config.compression.down != "none"
    for key, is_on in (
        ("attack", config.attack.is_on),
        ("compression", down or config.compression.up != "none"),
        ("transforms", config.transforms),
        ("secure_aggregation", config.secure_aggregation),
    ):
        yield from _held(key, "it", {Trait.ACTS_ON_WEIGHTS: is_on})
    for key, trait, is_on in (
        ("compression.down", Trait.COMPRESSES_DOWN, down),
        ("compression.up", Trait.COMPRESSES_UP, config.compression.up != "none"),
        ("evaluation.after_training", Trait.SCORES_AFTER_TRAINING, evaluation.after_training),
        ("attack", Trait.ATTACK, config.attack.is_on),
        ("attack", Trait.SIMULATION_ONLY, config.attack.is_on),
        ("privacy.noise_cohort", Trait.SIMULATION_ONLY, privacy.noise_cohort),
        ("privacy.population", Trait.SIMULATION_ONLY, privacy.population),
        ("partition.unseen", Trait.UNSEEN_CLIENTS, stated_unseen(config.partition)),
        ("topology", Trait.TOPOLOGY, config.topology),
        ("model.freeze", Trait.FROZEN_TENSORS, config.model.freeze or config.model.head == "etf"),
        ("system", Trait.CLOCK, config.system.is_on),
        ("system.over_select", Trait.OVER_SELECTS, config.system.over_select > 1),
        ("deployment.arrival", Trait.REAL_ARRIVALS, config.deployment.arrival == "real"),
    ):
        yield from _held(key, "it", {trait: is_on})
    if config.secure_aggregation:
        yield Declaration(Trait.SECURE_AGGREGATION, "secure_aggregation", "secure aggregation")


def of_partition_rule(config: Config) -> Declarations:
    """Returns the partition rule's traits. They apply only if the partition is drawn."""
    kind = config.partition.kind
    skews = kind in registry.PARTITIONS.keys() - {"iid", registry.BY_SITE}
    return _held("partition.kind", kind, {Trait.SKEWS_BY_GROUP: skews})


def of_task(task: Task, dataset: Dataset, has_groups: bool) -> Declarations:
    kind, has_arrays = task.target_kind, dataset.labels.ndim > 2
    condenses = author_of(type(task), "condense_outputs") not in (Task, Classification)
    traits = {
        Trait.NO_CLASSES: not kind.has_classes,
        Trait.NO_GROUPS: not has_groups,
        Trait.NO_GENERATION: not isinstance(task, InstructionTuning),
        Trait.MANY_OUTPUTS: kind.follows_text or has_arrays,
        Trait.ARRAY_TARGETS: has_arrays,
        Trait.CONDENSED_OUTPUTS: kind.follows_text or condenses,
        Trait.SEQUENCES: kind.follows_text,
    }
    return _held("task", name_of(task), traits)


def of_examples(pool: Examples) -> Declarations:
    traits = {
        Trait.SEQUENCES: not is_uniform(pool),
        Trait.UNEQUAL_LENGTHS: pool.lengths is not None and not pool.task.target_kind.follows_text,
        Trait.TARGET_MAPS: has_target_maps(pool),
    }
    yield from _held("data", "this data", traits)
    if pool.augment is not None:
        # An inherited `with_masks` would skip what a subclass's own `__call__` does.
        kind = type(pool.augment)
        moves_masks = hasattr(kind, "with_masks") and issubclass(
            author_of(kind, "with_masks"), author_of(kind, "__call__")
        )
        yield from _held("data.augment", "it", {Trait.MOVES_IMAGES_ONLY: not moves_masks})


def of_client(kind: type[Client], method_name: str) -> Declarations:
    traits = {
        Trait.FLOWER_CLIENT: kind is FlowerClientAdapter,
        Trait.NEEDS_CLASSES: kind.needs_classes,
        Trait.NEEDS_FEATURES: kind.needs_features or kind.needs_output_rows,
        Trait.NEEDS_SGD: kind.needs_sgd,
        Trait.NOT_STACKABLE: not declares(kind, "stackable"),
        Trait.NOT_REPLAYABLE: not (declares(kind, "replayable") or declares(kind, "stackable")),
        Trait.OWN_RUN_ROUND: kind.run_round is not Client.run_round,
    }
    yield from _held("client.name", kind.__name__, traits)
    traits = {Trait.POOLS_DATA: kind.holds_all_data, Trait.NEEDS_PUBLIC_SET: kind.needs_public_set}
    yield from _held("strategy", method_name, traits)
    for trait, hooks, promise in (
        (Trait.LOSES_TERMS, ("loss", "train"), "takes_terms"),
        (Trait.READS_EXAMPLES, _SEE_EXAMPLES, "reads_data_in_loss_only"),
    ):
        if found := first_unpromised(kind, hooks, promise, trusted=[Client]):
            author, hook = found
            yield Declaration(trait, "client.name", f"{author.__name__}, with its own `{hook}`,")


def of_attack(attack: Attack, name: str) -> Declarations:
    traits = {
        Trait.NEEDS_CLASSES: attack.needs_classes,
        Trait.COLLUDES: attack.colludes,
        Trait.TRIGGER: type(attack).trigger is not Attack.trigger,
    }
    return _held("attack.name", name, traits)


def of_network(network: Network, dataset: Dataset, config: Config) -> Declarations:
    model, layout = network.model, network.layout
    traits = {
        Trait.LOCAL_TENSORS: layout.names(Role.LOCAL),
        Trait.SENDS_NO_WEIGHTS: not Flattener.trainable(model, layout).size,
        Trait.NO_CHANNELS_LAST: dataset.has_images and not network.spec.traits.channels_last,
    }
    yield from _held("model", config.strategy.name, traits)
    if network.of_clients:
        first = network.of_clients[0].spec.variant
        key, name = "model.widths", "unlike widths"
        if first.rank:
            key, name = "model.lora", "unlike ranks"
        elif first.is_listed:
            key, name = "model.per_client", "unlike networks"
        traits = {
            Trait.UNLIKE_NETWORKS: True,
            Trait.UNLIKE_SHAPES: not first.rank,
            Trait.SENDS_UNLIKE_WEIGHTS: any(each.layout.shared for each in network.of_clients),
        }
        yield from _held(key, name, traits)
    # The remaining traits conflict only with privacy, and finding them takes a forward pass.
    if not config.privacy.is_on:
        return
    trained = network.new_model()
    WeightLoader(trained, layout).enter_training_mode()
    for name, layer in trained.named_modules():
        if isinstance(layer, _BatchNorm) and layer.training:
            described = f"the batch norm {name}, unlike model.norm group,"
            yield Declaration(Trait.MIXES_EXAMPLES, "model", described)
    for name in _changed_by_a_forward_pass(trained, network, dataset):
        is_sent = layout.roles[name] is Role.BUFFER
        yield from _held(
            "model", name, {Trait.DATA_IN_TENSORS: True, Trait.DATA_IN_BUFFERS: is_sent}
        )


@torch.no_grad()
def _changed_by_a_forward_pass(
    model: torch.nn.Module, network: Network, dataset: Dataset
) -> list[str]:
    before = read_tensors(model, network.layout.roles)
    sample = sample_batch(dataset, network.spec.traits)
    # A user's client may call the model differently. No buffer is sent anyway.
    with suppress(Exception):
        logits_of(model, for_each(sample.inputs, torch.Tensor.to, network.device))
    after = model.state_dict()
    return [name for name in before if bytes_of(before[name]) != bytes_of(after[name])]


def of_strategy(strategy: TensorStrategy, method: Method, config: Config) -> Declarations:
    name, is_async = config.strategy.name, isinstance(strategy, AsyncStrategy)
    is_composed = isinstance(strategy, ComposedStrategy)
    own_client = client_class(plugins.resolve(method.client, "strategy"))
    has_terms = getattr(strategy, "mu", 0) or getattr(strategy, "loss_terms", ())
    traits = {
        Trait.ASYNCHRONOUS: is_async,
        Trait.SYNCHRONOUS: not is_async,
        Trait.OWN_COHORT: not is_composed,
        Trait.CHOOSES_MODELS: strategy.sends_several_models or not is_composed,
        Trait.POLLS: strategy.polls,
        Trait.HAS_VIEWS: is_composed
        and author_of(type(strategy), "client_view") is not ComposedStrategy,
        Trait.ONE_NETWORK: not (strategy.takes_unlike_networks and strategy.client_networks),
        Trait.MAPS_VIEWS: strategy.takes_unlike_networks,
        Trait.STAR: not strategy.takes_topology,
        Trait.NO_SERVER: strategy.has_no_server,
        Trait.NEEDS_CLASSES: strategy.needs_classes,
        Trait.EXTRAS_UP: strategy.expected_extras(),
        Trait.CHANGES_STEPS: has_terms or own_client not in (Client, FlowerClientAdapter),
    }
    yield from _held("strategy", name, traits)
    if isinstance(strategy, ComposedStrategy):
        for hook in _SEE_UPDATES:
            if getattr(type(strategy), hook) is not getattr(ComposedStrategy, hook):
                traits = {
                    Trait.SEES_UPDATES: True,
                    Trait.NEEDS_SINGLE_UPDATES: hook in _SEE_SINGLE_UPDATES,
                }
                yield from _held("strategy", f"{name}, in its `{hook}`,", traits)
        yield from _of_parts(strategy, config)
        for term in strategy.loss_terms:
            yield from _of_term(term)


def _of_parts(strategy: ComposedStrategy, config: Config) -> Declarations:
    """Yields the traits of the strategy's sampler, weighting and filter.

    Privacy may replace a method's default sampler and weighting, but not those that the config
    states.
    """
    sampler, weighting, stated = strategy.sampler, strategy.weighting, config.strategy.options
    fair = (Uniform,) if "sampler" in stated else (Uniform, Weighted)
    plain = (Equal,) if "weighting" in stated else (Equal, Samples)
    traits = {
        Trait.NEEDS_LOSSES: sampler.needs_losses,
        Trait.POLLS: sampler.polls,
        Trait.UNEQUAL_CHANCES: type(sampler) not in fair,
    }
    yield from _held("strategy.sampler", "this sampler", traits)
    traits = {
        Trait.NO_PLAIN_SUM: type(weighting) not in plain,
        Trait.NO_PLAIN_MEAN: type(weighting) not in (Equal, Samples),
    }
    yield from _held("strategy.weighting", "this weighting", traits)
    if (part := strategy.filter) is not None:
        traits = {
            Trait.FILTERS: True,
            Trait.RUNS_MODELS_ON_SERVER: part.needs_server_set,
            Trait.NEEDS_CLASSES: part.needs_classes,
            Trait.NEEDS_OUTPUT_ROWS: part.needs_output_rows,
        }
        yield from _held("strategy.filter", "this filter", traits)


def _of_term(term: Term) -> Declarations:
    traits = {
        Trait.HAS_TERMS: True,
        Trait.NEEDS_CLASSES: term.needs_classes,
        Trait.NEEDS_FEATURES: term.needs_features,
        Trait.MIXES_EXAMPLES: not term.per_example,
    }
    yield from _held("strategy", term.name or type(term).__name__, traits)
    yield from _held("strategy", type(term).__name__, {Trait.NOT_STACKABLE: not term.stackable})
