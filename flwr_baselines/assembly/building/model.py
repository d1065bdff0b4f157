"""Builds the model that a config describes. Every process builds the same model from the seed."""

import copy
import math
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

import torch
from torch import nn

from clients import EtfHead, Layout, Role, Task
from clients.batch import Inputs, for_each
from clients.features import note_head
from clients.lora import add_base_change, lora_layers
from clients.outputs import call, expect_classes
from clients.protocol import generator, seed_globals
from clients.steps.kernels.wide_linear import gains_from_onednn, route_wide_layers
from clients.weights import tensors_of
from flwr_baselines import registry
from flwr_baselines.assembly.building.model_keys import (
    WIDTH_SHARE,
    arguments_for_model,
    find_model,
    our_key,
)
from flwr_baselines.config import plugins
from flwr_baselines.config.schema import ModelConfig
from flwr_baselines.datasets.common.dataset import Dataset
from flwr_baselines.errors import KeyProblem, suggest
from flwr_baselines.models import libraries
from flwr_baselines.models.hub import HubOptions, hub_model
from flwr_baselines.models.shared_base import SharedBase
from flwr_baselines.models.unlike import add_scalers, with_common_features

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


@dataclass(frozen=True)
class ModelFacts:
    """What `ModelProbe` found out about a model. The defaults describe our built-in models."""

    channels_last: bool = True
    dtype: torch.dtype | None = None
    """The dtype that the model's inputs must have, if not float32."""
    outputs: int = 0
    """The number of logits if the model has more logits than the data has classes, otherwise 0."""
    head: tuple[str, ...] = ()
    """The layers that `head` refers to, if no layer has that name."""
    self_changing: tuple[str, ...] = ()
    """Tensors that change in training without a gradient, and would not count as buffers."""
    output_shape: tuple[int, ...] = ()
    """The shape of one example's output, for a task that does not prescribe a shape."""
    sample: Inputs | None = field(default=None, compare=False)
    """Inputs from which lazy layers learn their sizes."""


@dataclass(frozen=True)
class OtherInputs:
    in_features: int
    """The number of input features. 0 unless the inputs are rows of numbers."""
    vocabulary: int
    """The size of the vocabulary. 0 unless the inputs are tokens."""
    masked: bool
    per_token: bool


@dataclass(frozen=True)
class Variant:
    """How one of a run's networks differs from the model that its config names."""

    name: str = ""
    """The name under which this network's scores are reported."""
    rank: int | None = None
    width_share: float | None = None
    relative_width: float = 1.0
    """The width relative to the global network."""
    is_listed: bool = False
    """Whether it is an entry of `model.per_client`."""
    feature_length: int | None = None
    """The length that the network's feature vector is pooled to."""


@dataclass(frozen=True)
class ModelSpec:
    config: ModelConfig
    classes: int
    """The number of classes, or of whatever else the model must give an output for."""
    channels: int
    size: tuple[int, int]
    seed: int
    traits: ModelFacts = field(default_factory=ModelFacts)
    other_inputs: OtherInputs | None = None
    """None for images."""
    output_axes: int = 2
    """The number of axes in a batch's logits, which identifies them among the model's outputs."""
    variant: Variant = Variant()
    base: SharedBase | None = field(default=None, compare=False)
    """The base weights, if a LoRA run keeps them apart. A run's specs in a process share them."""
    base_sha256: str | None = None
    """The hash that the base weights must have."""
    of_clients: tuple["ModelSpec", ...] = ()
    """The networks that are assigned to the clients in turn. Empty if all train this network."""

    @classmethod
    def of(cls, config: ModelConfig, dataset: Dataset, task: Task, seed: int) -> "ModelSpec":
        x, per_token, other = dataset.arrays["x_train"], task.target_kind.follows_text, None
        if not dataset.has_images:
            masked = (
                "attention_mask" in (x.dtype.names or ())
                or getattr(dataset.encoding, "inputs", "") == "tokens"
            )
            is_text = dataset.encoding is not None and dataset.encoding.is_text
            plain = not (is_text or per_token or x.dtype.names or x.dtype.kind != "f")
            other = OtherInputs(
                math.prod(x.shape[1:]) * plain, dataset.vocabulary, masked, per_token
            )
        outputs = task.outputs(dataset.vocabulary if per_token else len(dataset.classes))
        target_shape = dataset.labels.shape[1:]
        shape = task.required_output_shape(target_shape, outputs) or (outputs, *target_shape[-2:])
        form = dataset.channels, dataset.size
        return cls(config, outputs, *form, seed, other_inputs=other, output_axes=1 + len(shape))

    @property
    def outputs(self) -> int:
        return self.traits.outputs or self.classes

    def build(self, device: torch.device) -> nn.Module:
        if self.base is not None:
            self.base.move_to(device)
        return self.finish(self.begin(), device)

    def begin(self) -> nn.Module:
        """Creates the model as its author wrote it, before `finish` adapts it.

        It is created on the CPU, so that the initial weights do not depend on the device.
        """
        seed_globals(generator(self.seed, "model"), torch.device("cpu"))
        config, other = self.config, self.other_inputs
        self._require_fit_for_inputs()
        if config.name.startswith(registry.HUB) and other:
            return self._from_the_hub(other)
        if config.name.startswith(registry.LIBRARY_MODELS):
            return libraries.library_model(config.name, self.classes)
        target, given = find_model(config), arguments_for_model(config)
        if isinstance(target, nn.Module):
            plugins.refuse_keys(given, "model", target)
            with plugins.blamed_on("model"):
                return _copy_of(target).cpu()
        offered: dict[str, Any] = {
            **dict.fromkeys(("classes", "num_classes"), self.classes),
            **dict.fromkeys(("channels", "in_channels"), self.channels),
            **{"size": self.size, "norm": config.norm, "width": config.width},
        }
        if other:
            offered |= {"outputs": self.classes, "per_token": other.per_token}
            offered |= {"in_features": other.in_features} if other.in_features else {}
            offered |= dict.fromkeys(
                ("vocabulary", "vocab_size") * bool(other.vocabulary), other.vocabulary
            )
        elif config.name in registry.MODELS:
            offered["in_features"] = self.channels * math.prod(self.size)
        if self.variant.width_share is not None:
            offered[WIDTH_SHARE] = self.variant.width_share
        model = plugins.construct(target, "model", given, offered)
        if not isinstance(model, nn.Module):
            raise KeyProblem("model.name", f"{config.name} does not make a torch.nn.Module")
        return model

    def _from_the_hub(self, inputs: OtherInputs) -> nn.Module:
        config, name = self.config, self.config.name.removeprefix(registry.HUB)
        lora = config.lora and config.lora | {"rank": self.variant.rank or config.lora["rank"]}
        checkpointing = bool(config.gradient_checkpointing)
        options = HubOptions(config.pretrained, lora, config.dtype or "float32", checkpointing)
        model: nn.Module = hub_model(
            name, self.classes, inputs.vocabulary, inputs.per_token, options, self.base
        )
        if self.base is not None and self.base_sha256 not in (None, self.base.sha256):
            problem = f"the weights of {name} are not those that this run began with; restore them"
            raise KeyProblem("model.name", problem)
        return model

    def finish(
        self, model: nn.Module, device: torch.device, for_training: bool = True
    ) -> nn.Module:
        """Adapts a model from `begin` to the run (head, variant, freezing) and moves it.

        Layers are routed to our own kernels only if `for_training` is true.
        """
        self._make_holdable(model)
        expect_classes(model, self.classes, self.output_axes)
        if self.config.head == "etf":
            self._fit_etf_head(model)
        if len(self.traits.head) == 1:
            note_head(model, *self.traits.head)
        model = self._as_its_variant(model)
        frozen = self.matching(model, "freeze")
        for name, tensor in tensors_of(model, live=True).items():
            if name in frozen:
                tensor.requires_grad_(False)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise KeyProblem("model.freeze" if frozen else "model.name", "leaves nothing to train")
        if for_training and gains_from_onednn(device):
            route_wide_layers(model, sequences_too=self.base is not None)
        if self.traits.channels_last:
            return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return model.to(device)

    def _as_its_variant(self, model: nn.Module) -> nn.Module:
        if our_key(self.config, "global_lora") == "merged":
            with plugins.blamed_on("model.lora"):
                add_base_change(model)
        if self.variant.relative_width != 1:
            with plugins.blamed_on("model.widths"):
                add_scalers(model, self.variant.relative_width)
        if self.variant.feature_length is not None:
            return with_common_features(model, self.variant.feature_length)
        return model

    def layout(self, model: nn.Module) -> Layout:
        local, frozen = self.matching(model, "local"), self.matching(model, "freeze")
        if our_key(self.config, "global_lora") == "merged":
            frozen |= {layer.change for layer in lora_layers(model)}
        layout = Layout.of(model, local, frozen)
        inside = "" if self.variant.feature_length is None else "body.network."
        for name in {inside + each for each in self.traits.self_changing} - frozen:
            layout.roles[name] = Role.LOCAL if name in local else Role.BUFFER
        if not self.variant.is_listed and self.variant.width_share is None:
            return layout
        # Frozen tensors would have to be the same in all networks.
        for name in layout.names(Role.FROZEN):
            layout.roles[name] = Role.LOCAL if name in local else Role.BUFFER
        return replace(layout, copies={})

    def matching(self, model: nn.Module, key: str) -> set[str]:
        """Returns the names of the tensors that `model.local` or `model.freeze` selects.

        A pattern may name a tensor itself, or a layer that contains it.
        """
        patterns, matched = getattr(self.config, key), set[str]()
        if not patterns or not isinstance(patterns, list):
            return matched
        names = list(tensors_of(model, live=True))
        layers = dict(model.named_modules(remove_duplicate=False))
        head = _named(names, "head") or [n for own in self.traits.head for n in _named(names, own)]
        for pattern in patterns:
            found = _named(names, pattern)
            if pattern == "norm":
                found = [n for n in names if isinstance(layers.get(n.rpartition(".")[0]), _NORMS)]
            elif pattern == "head" and not found:
                found = head
            elif pattern == "all_but_head" and head:
                found = [name for name in names if name not in head]
            elif pattern == "all_but_lora_a":
                found = [name for name in names if ".lora_A." not in name]
            if not found:
                hint = suggest(pattern, [name for name in layers if name and name.count(".") < 2])
                if pattern == "norm":
                    hint = "choose one with norm layers, such as resnet20"
                raise KeyProblem(f"model.{key}", f"{pattern} matches nothing in this model; {hint}")
            matched.update(found)
        return matched

    def _require_fit_for_inputs(self) -> None:
        """Refuses a built-in or library model that cannot take these inputs.

        A user's own model is simply tried.
        """
        name, other = self.config.name, self.other_inputs
        fitting = [
            "linear",
            "mlp",
            *registry.IMAGE_MODELS,
            *registry.PIXEL_MODELS,
            *registry.LIBRARY_MODELS,
        ]
        if other:
            fitting = ["linear", "mlp"] * bool(other.in_features) + ["lstm"] * bool(
                other.vocabulary
            )
            fitting += [registry.HUB] * other.masked
        library = next((each for each in registry.NOT_IMPORT_PATHS if name.startswith(each)), None)
        if (library or name in registry.MODELS) and (library or name) not in fitting:
            what = "images" if not other else "text" if other.vocabulary else "these inputs"
            choices = [each + "NAME" * each.endswith(":") for each in fitting[:4]]
            hint = "; it needs a tokenizer, not characters" * bool(
                library == registry.HUB and other and other.vocabulary
            )
            problem = (
                f"{name} is not for {what}{hint}; choose from {', '.join([*choices, 'your own'])}"
            )
            raise KeyProblem("model.name", problem)

    def _make_holdable(self, model: nn.Module) -> None:
        """Makes sure that every tensor that training changes can be read and written back."""
        for training in (False, True):
            if self.traits.sample is not None and has_lazy_tensors(model):
                with torch.no_grad():
                    call(model.train(training), for_each(self.traits.sample, torch.clone))
        for buffer in model.buffers():
            if buffer.layout is torch.strided and 0 in buffer.stride():  # Made by `expand`.
                buffer.data = buffer.data.contiguous()
        for path, _, name in (each.rpartition(".") for each in self.traits.self_changing):
            model.get_submodule(path)._non_persistent_buffers_set.discard(name)

    def _fit_etf_head(self, model: nn.Module) -> None:
        head = getattr(model, "head", None)
        if not isinstance(head, nn.Linear) or not hasattr(model, "features"):
            raise KeyProblem("model.head", "etf needs a model with features(x) and a linear `head`")
        with plugins.blamed_on("model.etf_dim"):
            rng = generator(self.seed, "etf")
            etf = EtfHead(head.in_features, self.classes, rng, self.config.etf_dim)
            model.head = etf.to(head.weight.dtype)


def has_lazy_tensors(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers())))


def _named(names: list[str], pattern: str) -> list[str]:
    return [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]


def _copy_of(model: nn.Module) -> nn.Module:
    """Deep-copies a model, even if it holds tensors that `deepcopy` refuses.

    `weight_norm` and stored activations leave such tensors on a module.
    """
    attributes = (value for layer in model.modules() for value in vars(layer).values())
    derived = {id(t): t.detach().clone() for t in attributes if getattr(t, "grad_fn", None)}
    return copy.deepcopy(model, derived)
