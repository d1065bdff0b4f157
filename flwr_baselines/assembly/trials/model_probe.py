"""Probes a model that we did not write, by running a few steps on a copy of it.

The probe finds what the model takes, what it returns and which tensors it changes. The first probe
runs as plain PyTorch would. Channels-last is chosen only if a second probe agrees.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from clients import Batch, Layout, Task
from clients.batch import Inputs, for_each, tensors_in
from clients.faults import describe_error, is_machine_fault
from clients.outputs import call, likely_logits, logits_of
from clients.protocol import generator, seed_globals
from clients.steps.weight_loader import WeightLoader
from clients.tasks.targets import widened
from clients.weights import aliases, tensors_of
from flwr_baselines import registry
from flwr_baselines.assembly.building.examples import sample_batch
from flwr_baselines.assembly.building.model import ModelFacts, ModelSpec, has_lazy_tensors
from flwr_baselines.datasets.common.dataset import Dataset, tokens_in
from flwr_baselines.errors import InputError, KeyProblem
from flwr_baselines.models.hub import longest_input

_log = logging.getLogger(__name__)

_USUAL_SIDES = (28, 32, 64, 224, 256, 299, 384)


@dataclass(frozen=True)
class _Findings:
    traits: ModelFacts
    logits: Tensor
    risks_channels_last: bool
    warnings: list[str]


@dataclass(frozen=True)
class ModelProbe:
    spec: ModelSpec
    dataset: Dataset
    task: Task
    device: torch.device
    own_steps: bool
    """Whether the client's training may call the model in other ways than `model(inputs)`."""

    def traits(self, channels_last: bool) -> ModelFacts:
        """Probes the model. `channels_last` says whether that memory layout may be chosen."""
        is_known = self.spec.config.name in registry.MODELS.keys() - registry.PIXEL_MODELS
        if is_known and self.dataset.has_images and self.spec.output_axes == 2:
            return ModelFacts(channels_last)
        if self.spec.config.name.startswith(registry.HUB):
            self._require_window()
        if self.spec.base is not None:
            self.spec.base.move_to(self.device)
        may_change = channels_last and self.dataset.has_images
        try:
            found = self._as_written()
        except KeyProblem:
            # The model may have been written for channels-last, which our own models get.
            if not may_change or (other := self._in_channels_last(None)) is None:
                raise
            found = other
        else:
            if may_change and not found.risks_channels_last:
                other = self._in_channels_last(found.traits.dtype)
                found = other if other and _agree(found.logits, other.logits) else found
        for warning in found.warnings:
            _log.warning("%s", warning)
        return found.traits

    def _require_window(self) -> None:
        """Checks that the model accepts inputs as long as `data.window`, by trying it.

        Tokenizers and configs state limits that the model does not always keep.
        """
        stored = tokens_in(self.dataset.arrays["x_train"])
        length = 0 if stored is None or not len(stored) else stored.shape[1]
        if length and 0 < (most := longest_input(self.spec.begin(), length)) < length:
            name = self.spec.config.name
            problem = f"{name} takes at most {most:,} tokens, not {length:,}; set this key to that"
            raise KeyProblem("data.window", problem)

    def _as_written(self) -> _Findings:
        """Probes with float32 inputs and, if that fails, with the dtypes of the parameters."""
        model, errors = self.spec.begin(), list[tuple[torch.dtype, Exception]]()
        own = [p.dtype for p in model.parameters() if p.is_floating_point()]
        for dtype in dict.fromkeys([torch.float32, *own]):
            try:
                traits = ModelFacts(False, None if dtype is torch.float32 else dtype)
                return self._probe(self.spec.begin() if errors else model, traits)
            except Exception as error:
                if isinstance(error, InputError) or is_machine_fault(error):
                    raise
                errors.append((dtype, error))
        dtype, cause = next((each for each in errors if each[0] in own[:1]), errors[0])
        shape = "×".join(
            map(str, tensors_in(sample_batch(self.dataset, ModelFacts()).inputs)[0].shape[1:])
        )
        problem = f"fails on inputs of {shape}: {describe_error(cause)}{self._size_hint(dtype)}"
        raise KeyProblem("model.name", problem) from cause

    def _in_channels_last(self, dtype: torch.dtype | None) -> _Findings | None:
        with suppress(Exception):
            if not _risks_channels_last(model := self.spec.begin()):
                return self._probe(model, ModelFacts(True, dtype))
        return None

    def _probe(self, model: nn.Module, traits: ModelFacts) -> _Findings:
        sample, classes = sample_batch(self.dataset, traits), self.spec.classes
        traits = replace(traits, sample=sample.inputs if has_lazy_tensors(model) else None)
        # Which layer `head` refers to is not known yet, so it cannot be frozen.
        config = self.spec.config.model_copy(update={"freeze": self._frozen_but_the_head(model)})
        spec = replace(self.spec, traits=traits, config=config)
        model, inputs = (
            spec.finish(model, self.device),
            for_each(sample.inputs, Tensor.to, self.device),
        )
        batch = Batch(inputs, sample.labels.to(self.device))
        before = _require_holdable(model)
        seed_globals(generator(0, "rehearsal"), self.device)
        logits, head = _score(model, inputs)
        self._require_shape(logits, batch.labels)
        warnings = list(_doubts(model, inputs, logits, classes, self.task))
        moved: list[str] = []
        with suppress(*[Exception] * self.own_steps):
            moved = _train(
                model, Layout.of(model, (), spec.matching(model, "freeze")), batch, self.task
            )
        if (after := _require_holdable(model)) != before:
            name = next(n for n in before | after if before.get(n) != after.get(n))
            problem = f"its forward pass makes or resizes {name}; call it once before you give it"
            raise KeyProblem("model.name", problem)
        tensors = dict(chain(model.named_parameters(), model.named_buffers()))
        if hidden := [name for name in moved if name not in tensors]:
            warnings.append(
                f"Training changes the model's {hidden[0]}, which no checkpoint holds, so this "
                "run will not repeat on other workers or after a resume. Make it a buffer."
            )
        own = tuple(name for name in moved if name in tensors)
        has_more = self.task.target_kind.has_classes and logits.shape[1] > classes
        traits = replace(
            traits,
            outputs=logits.shape[1] if has_more else 0,
            head=head,
            self_changing=own,
            output_shape=tuple(widened(logits).shape[1:]),
        )
        return _Findings(traits, logits, _risks_channels_last(model), warnings)

    def _require_shape(self, outputs: Tensor, labels: Tensor) -> None:
        """Checks the outputs' shape. A model may know more classes or tokens than the data."""
        wanted = self.task.required_output_shape(tuple(labels.shape[1:]), self.spec.classes)
        kind, (count, *found) = self.task.target_kind, widened(outputs).shape or (0,)
        if wanted and found and kind.scored_by_softmax:
            found[-1] = min(found[-1], wanted[-1])
        if count == len(labels) and wanted in (None, tuple(found)):
            return
        needed = f"this task needs {(len(labels), *(wanted or ['…']))}"
        if kind.has_classes:
            needed = f"the data has {self.spec.classes} classes"
        elif labels.ndim > 2 and len(found) < 2:
            needed += f"; {' or '.join(registry.PIXEL_MODELS)} has an output for each pixel"
        examples = "images" if self.dataset.has_images else "examples"
        problem = f"gives {tuple(outputs.shape)} for {len(labels)} {examples}, but {needed}"
        raise KeyProblem("model.name", problem)

    def _frozen_but_the_head(self, model: nn.Module) -> list[str]:
        unknown = () if hasattr(model, "head") else ("head", "all_but_head")
        return [each for each in self.spec.config.freeze if each not in unknown]

    def _size_hint(self, dtype: torch.dtype) -> str:
        """Returns a hint about `data.size` if the model works at another image size, else ""."""
        if self.dataset.as_given:
            return ""
        model = self.spec.begin().eval()
        for side in (None, *_USUAL_SIDES):
            with suppress(Exception), torch.no_grad():
                if (
                    len(
                        logits_of(
                            model, sample_batch(self.dataset, ModelFacts(False, dtype), side).inputs
                        )
                    )
                    == 2
                ):
                    return f". It takes {side}×{side}, and data.size resizes them" * bool(side)
        return ""


def _require_holdable(model: nn.Module) -> dict[str, tuple[int, ...]]:
    entries = tensors_of(model, live=True)
    held = {id(tensor) for tensor in entries.values()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and id(parameter) not in held:
            problem = f"{name} trains, but is sparse or not in its state_dict, so cannot be sent"
            raise KeyProblem("model.name", problem)
    for name, tensor in entries.items():
        if tensor.is_quantized or tensor.dtype is torch.complex128:
            raise KeyProblem("model.name", f"{name} is {tensor.dtype}, which no checkpoint holds")
    return {name: tuple(tensor.shape) for name, tensor in entries.items()}


@torch.no_grad()
def _score(model: nn.Module, inputs: Inputs) -> tuple[Tensor, tuple[str, ...]]:
    """Returns the logits and the head, which is the last layer with parameters that runs."""
    owners = (name.rpartition(".")[0] for name, _ in model.named_parameters())
    own = {owner.partition(".parametrizations")[0] for owner in owners}
    layers = {layer: name for name, layer in model.named_modules() if name in own - {""}}
    ran = list(layers.values())
    with ExitStack() as hooks:
        for layer in (each for each in layers if not isinstance(each, torch.jit.ScriptModule)):
            hooks.enter_context(layer.register_forward_hook(lambda m, *_: ran.append(layers[m])))
        logits = logits_of(model.eval(), for_each(inputs, torch.clone))
    return logits, getattr(model, "library_heads", tuple(ran[-1:]))


def _doubts(
    model: nn.Module, inputs: Inputs, logits: Tensor, classes: int, task: Task
) -> Iterator[str]:
    sums_to_one = (logits >= 0).all() and (logits.float().sum(-1) - 1).abs().max() < 0.01
    if task.target_kind.scored_by_softmax and sums_to_one:
        yield (
            "The model seems to end in a softmax. The loss applies one too, so it will learn "
            "slowly; return the scores before it."
        )
    if task.target_kind.has_classes and logits.shape[1] > classes:
        yield f"The model has {logits.shape[1]} outputs, and the data only {classes} classes."
    with torch.no_grad():
        if len(likely_logits(model, call(model, for_each(inputs, torch.clone)))) > 1:
            yield "Several of the model's outputs could be the logits. The first is taken."


def _train(model: nn.Module, layout: Layout, batch: Batch, task: Task) -> list[str]:
    """Takes two small steps, and returns the names of the untracked values the second changed.

    These are frozen parameters, non-persistent buffers and plain numbers on the layers.
    """
    WeightLoader(model, layout).enter_training_mode()
    for _ in range(2):
        before = _outside_training(model)
        task.loss(logits_of(model, for_each(batch.inputs, torch.clone)).float(), batch).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad.to_dense().sgn(), alpha=0.01)
        model.zero_grad()
    after = _outside_training(model)
    return [name for name, old in before.items() if name in after and not _same(old, after[name])]


def _outside_training(model: nn.Module) -> dict[str, Any]:
    stored = model.state_dict(keep_vars=True)
    tensors = [(n, p) for n, p in model.named_parameters() if not p.requires_grad and n in stored]
    known = {id(tensor) for tensor in stored.values()}
    tensors += [(n, b) for n, b in model.named_buffers() if id(b) not in known]  # type: ignore[misc]
    found: dict[str, Any] = {n: t.detach().clone() for n, t in tensors if not t.is_sparse}
    for path, layer in model.named_modules():
        numbers = {n: v for n, v in vars(layer).items() if type(v) in (int, float)}
        found |= {f"{path}.{name}".lstrip("."): value for name, value in numbers.items()}
    return found


def _same(old: Any, new: Any) -> bool:
    if not isinstance(old, Tensor):
        return repr(old) == repr(new)
    return old.shape != new.shape or bool(old.isclose(new, 0, 0, equal_nan=True).all())


def _risks_channels_last(model: nn.Module) -> bool:
    """Whether channels-last could break this model in a way that no probe can show.

    The layout would separate two parameters that share memory. Also, PyTorch 2.14 corrupts the heap
    in a narrow, strided 1×1 convolution.
    """
    for conv in (layer for layer in model.modules() if isinstance(layer, nn.Conv2d)):
        narrow = conv.in_channels < 16 * conv.groups
        if narrow and conv.kernel_size == (1, 1) and max(conv.stride) > 1:
            return True
    entries = {} if has_lazy_tensors(model) else tensors_of(model, live=True)
    return any(len({id(entries[name]) for name in names}) > 1 for names in aliases(entries))


def _agree(plain: Tensor, other: Tensor) -> bool:
    tolerance = 0.1 if plain.element_size() < 4 else 0.01
    same_form = plain.shape == other.shape
    return same_form and bool((plain - other).float().norm() <= tolerance * plain.float().norm())
