"""Builds a run's global network, and the clients' networks where those differ from it.

A client's network may have another LoRA rank, width or architecture.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from clients import Client, Role, Task
from clients.features import linear_head_of
from clients.lora import lora_layers
from clients.outputs import logits_of
from clients.promises import declares
from flwr_baselines import registry
from flwr_baselines.assembly.building.examples import sample_batch
from flwr_baselines.assembly.building.flower_client import FlowerClientAdapter
from flwr_baselines.assembly.building.method import name_and_keys
from flwr_baselines.assembly.building.model import ModelSpec, Variant
from flwr_baselines.assembly.building.model_keys import WIDTH_SHARE, can_be_narrow, our_key
from flwr_baselines.assembly.building.network import Network
from flwr_baselines.assembly.building.start_weights import load_start
from flwr_baselines.assembly.trials.model_probe import ModelProbe
from flwr_baselines.config import objects, plugins
from flwr_baselines.config.fields import Named
from flwr_baselines.config.model import ModelConfig
from flwr_baselines.config.schema import Config
from flwr_baselines.datasets.common.dataset import Dataset
from flwr_baselines.errors import KeyProblem
from flwr_baselines.models.pretrained import TensorAccount
from flwr_baselines.models.shared_base import SharedBase
from strategies import ClientNetwork

_COMMON_FEATURES = 512
_HOST = torch.device("cpu")

Probe = Callable[..., ModelSpec]
"""Tries a spec's model, and returns the spec with the findings.

Passing `channels_last=False` rules out the channels-last layout.
"""


def build_network(
    config: Config,
    dataset: Dataset,
    task: Task,
    kind: type[Client],
    device: torch.device,
    new: bool,
) -> tuple[Network, TensorAccount | None]:
    """Builds the network and loads its initial weights.

    Returns the network and, if weights were loaded, an account of which tensors they filled.
    """
    may_change = config.runtime.channels_last and kind is not FlowerClientAdapter

    def probed(spec: ModelSpec, channels_last: bool = True) -> ModelSpec:
        # The scalers must know the head, which the probe has yet to find.
        plain = replace(spec, variant=replace(spec.variant, relative_width=1))
        probe = ModelProbe(plain, dataset, task, device, not declares(kind, "uses_model_plainly"))
        return replace(spec, traits=probe.traits(may_change and channels_last))

    model, spec = config.model, ModelSpec.of(config.model, dataset, task, config.seed)
    _require_keys_that_agree(model)
    if our_key(model, "per_client"):
        spec = _with_own_networks(spec, probed)
    elif our_key(model, "widths"):
        spec = _with_widths(spec, probed)
    elif _keeps_base_apart(model, task):
        spec = _with_ranks(replace(spec, base=SharedBase()), probed, config)
    else:
        spec = probed(spec)
    network = Network.build(spec, device)
    # Local tensors never come from the server, so every process must load their initial values.
    if not (new or network.layout.names(Role.LOCAL)):
        return network, None
    account = load_start(network.model, model, optional=spec.traits.self_changing)
    if new and account is not None and account.fault:
        raise KeyProblem("model.name", account.fault)
    return network, account


def saves_base(config: ModelConfig, task: Task) -> bool:
    stated = our_key(config, "save_base")
    return task.targets != "response" if stated is None else bool(stated)


def for_strategy(network: Network, dataset: Dataset, has_clock: bool) -> list[ClientNetwork]:
    distinct = {each.spec.variant.name: each for each in network.of_clients}
    # LoRA adapters cost almost nothing beside their base, so all ranks count as equal work.
    counted = has_clock and network.spec.base is None and bool(distinct)
    work = {
        each.spec.variant.name: _operations(each.spec, dataset) if counted else 1
        for each in (network, *distinct.values())
    }
    made = {
        name: ClientNetwork(name, each.model, each.layout, work[name] / max(work.values()))
        for name, each in distinct.items()
    }
    return [made[each.spec.variant.name] for each in network.of_clients]


@torch.no_grad()
def _operations(spec: ModelSpec, dataset: Dataset) -> int:
    """Counts the FLOPs in the matrix products and convolutions of one forward pass."""
    model = spec.finish(spec.begin(), _HOST, for_training=False).eval()
    with FlopCounterMode(display=False) as counter:
        logits_of(model, sample_batch(dataset, spec.traits).inputs)
    return max(counter.get_total_flops(), 1)


def _require_keys_that_agree(model: ModelConfig) -> None:
    widths, networks = our_key(model, "widths"), our_key(model, "per_client")
    if widths and networks:
        raise KeyProblem("model.widths", "is for one network; remove it, or model.per_client")
    if our_key(model, "server_width") not in (None, 1) and not widths:
        raise KeyProblem("model.server_width", "is for model.widths, which is not given")
    if our_key(model, "common_features") and not networks:
        raise KeyProblem("model.common_features", "is for model.per_client, which is not given")
    if networks and model.weights:
        raise KeyProblem("model.weights", "fits one network, and model.per_client has several")
    if our_key(model, "save_base") is False and not our_key(model, "lora"):
        raise KeyProblem("model.save_base", "is for model.lora; without that, the base is trained")


# Ranks


def _keeps_base_apart(model: ModelConfig, task: Task) -> bool:
    if not (model.name.startswith(registry.HUB) and model.lora):
        return False
    has_new_keys = model.global_lora or model.dtype or isinstance(model.lora["rank"], list)
    return bool(has_new_keys or task.targets == "response" or not saves_base(model, task))


def _with_ranks(spec: ModelSpec, probed: Probe, config: Config) -> ModelSpec:
    assert spec.config.lora is not None and spec.base is not None
    stated, base = spec.config.lora["rank"], spec.base
    ranks: list[int] = stated if isinstance(stated, list) else [stated]

    def with_rank(rank: int) -> ModelSpec:
        return replace(spec, variant=Variant(f"rank_{rank}", rank))

    spec = probed(with_rank(rank := max(ranks)))
    spec = replace(spec, base_sha256=base.sha256)
    if spec.config.global_lora == "stacked":
        dealt = sorted(ranks[k % len(ranks)] for k in range(config.partition.clients))
        rank = max(min(sum(dealt[-config.clients_per_round :]), _full_rank(spec)), rank)
    return replace(
        with_rank(rank), of_clients=() if {*ranks} == {rank} else (*map(with_rank, ranks),)
    )


def _full_rank(spec: ModelSpec) -> int:
    """Returns the highest rank that a sum of adapters can have in any layer."""
    with plugins.blamed_on("model.lora"):
        layers = lora_layers(model := spec.begin())
    tensors = model.state_dict()
    return max(min(tensors[each.a].shape[1], len(tensors[each.b])) for each in layers)


# Widths


def _with_widths(spec: ModelSpec, probed: Probe) -> ModelSpec:
    config, widths = spec.config, our_key(spec.config, "widths")
    if not can_be_narrow(config):
        raise KeyProblem(
            "model.widths",
            f"{config.name} cannot be made narrow, since nothing says which of its tensors' axes "
            f"are channels; take mlp, a CNN or a ResNet of ours, or give your model an argument "
            f"{WIDTH_SHARE}",
        )
    whole = our_key(config, "server_width") or max(widths)
    if whole < max(widths):
        raise KeyProblem("model.server_width", f"is less than the widest client's {max(widths):g}")
    if config.freeze and {*widths} == {whole}:
        raise KeyProblem("model.freeze", "does not go with model.widths; remove one of them")
    variants = [
        Variant(f"width_{width:g}", None, width, width / whole) for width in (whole, *widths)
    ]
    first, *others = _probed_alike([replace(spec, variant=each) for each in variants], probed)
    return replace(first, of_clients=() if {*widths} == {whole} else tuple(others))


# Architectures


def _with_own_networks(spec: ModelSpec, probed: Probe) -> ModelSpec:
    entries, specs, names = our_key(spec.config, "per_client"), [], dict[str, str]()
    for entry in entries:
        name = _name_for(entry, names)
        config = _config_of(entry, spec.config)
        specs.append(replace(spec, config=config, variant=Variant(name, is_listed=True)))
    try:
        specs = _probed_alike(specs, probed)
        lengths = set(map(_feature_length, {each.variant.name: each for each in specs}.values()))
    except KeyProblem as problem:
        if not problem.key.startswith("model"):
            raise
        raise KeyProblem("model.per_client", problem.problem) from None
    stated = our_key(spec.config, "common_features")
    if None not in lengths and (stated or len(lengths) > 1):
        length = stated or _COMMON_FEATURES
        specs = [replace(s, variant=replace(s.variant, feature_length=length)) for s in specs]
    return replace(specs[0], of_clients=tuple(specs))


def _config_of(entry: Named, section: ModelConfig) -> ModelConfig:
    name, keys = name_and_keys(entry)
    if name.startswith(registry.NOT_IMPORT_PATHS):
        problem = f"takes our models and your own; wrap {name} in a function, and name that"
        raise KeyProblem("model.per_client", problem)
    shared = section.model_dump(include={"norm", "head", "width", "etf_dim", "local", "freeze"})
    with plugins.blamed_on("model.per_client"):
        return ModelConfig(**(shared | keys), name=name)


def _name_for(entry: Named, names: dict[str, str]) -> str:
    """Names a network after its model, adding a number if the model recurs with other keys."""
    if (key := repr(entry)) not in names:
        stem = objects.without_digests(name_and_keys(entry)[0]).strip("'").rpartition(":")[2]
        numbered = (f"{stem}_{count}" if count > 1 else stem for count in range(1, len(names) + 2))
        names[key] = next(name for name in numbered if name not in names.values())
    return names[key]


def _feature_length(spec: ModelSpec) -> int | None:
    model = spec.finish(spec.begin(), _HOST, for_training=False)
    try:
        return linear_head_of(model)[1].in_features
    except ValueError:
        return None


def _probed_alike(specs: list[ModelSpec], probed: Probe) -> list[ModelSpec]:
    """Probes the networks, and makes sure that they accept the same memory layout and dtype.

    They must, because all networks get the same batches.
    """
    distinct = {spec.variant.name: spec for spec in specs}
    found = {name: probed(spec) for name, spec in distinct.items()}
    if len({spec.traits.channels_last for spec in found.values()}) > 1:
        found = {name: probed(spec, channels_last=False) for name, spec in distinct.items()}
    if len({(spec.traits.dtype, spec.outputs) for spec in found.values()}) > 1:
        raise KeyProblem("model", "the networks differ in their dtype or their number of outputs")
    return [found[spec.variant.name] for spec in specs]
