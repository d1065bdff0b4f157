"""Loads saved or pretrained weights into the model that a run starts from."""

import logging
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import nn

from clients.protocol import Tensors
from clients.weights import aliases, base_of, tensors_of, write_tensors
from flwr_baselines.config.schema import ModelConfig
from flwr_baselines.errors import KeyProblem
from flwr_baselines.models import libraries
from flwr_baselines.models.pretrained import TensorAccount

_log = logging.getLogger(__name__)


def load_start(
    model: nn.Module, config: ModelConfig, optional: Collection[str] = ()
) -> TensorAccount | None:
    """Loads the initial weights that the config names, if any.

    Returns an account of which tensors were loaded, newly initialised or left unused.
    """
    if config.weights is not None:
        try:
            saved = load(Path(config.weights).read_bytes())
        except (OSError, SafetensorError) as error:
            problem = f"{config.weights} is not a safetensors file: {error}"
            raise KeyProblem("model.weights", problem) from None
        return _load(model, saved, config.weights, optional)
    if isinstance(model, libraries.LibraryModel) and config.pretrained:
        return _load(model, libraries.pretrained_weights(config.name), config.name, optional)
    account: TensorAccount | None = getattr(
        model, "tensor_account", None
    )  # Hugging Face models load their own weights.
    return account


def _load(
    model: nn.Module, saved: Tensors, source: str, optional: Collection[str]
) -> TensorAccount:
    own, heads = tensors_of(model, live=True), getattr(model, "library_heads", ("head",))
    if isinstance(model, libraries.LibraryModel) and not any(n.startswith("body.") for n in saved):
        saved = {model.own_name(name): tensor for name, tensor in saved.items()}
    for names in aliases(own):  # safetensors' `save_model` keeps only one name of a tied tensor.
        if kept := next((name for name in names if name in saved), None):
            saved = {name: saved[kept] for name in names if own[name] is own[kept]} | saved

    for name, tensor in base_of(model).items():
        if name in saved and not torch.equal(saved.pop(name), tensor.cpu()):
            problem = f"{source} has a different base ({name} differs); name it in model.name"
            raise KeyProblem("model.weights", problem)

    def head_of(tensors: Tensors) -> dict[str, torch.Size]:
        prefixes = tuple(f"{head}." for head in heads)
        return {name: t.shape for name, t in tensors.items() if name.startswith(prefixes)}

    new: dict[str, str] = {}
    unused: dict[str, str] = {}
    if head_of(saved) != head_of(own):
        new = dict.fromkeys(head_of(own), "the task's own head")
        unused = dict.fromkeys(head_of(saved), "that head does not fit this task")
        _log.info("The head in %s does not fit this task, so a new one takes its place.", source)
        saved = {n: t for n, t in saved.items() if n not in head_of(saved)}
        saved |= {name: own[name] for name in head_of(own)}
    # Files saved by old PyTorch versions lack the `num_batches_tracked` counters.
    spare = [name for name in own if name in optional or name.endswith("num_batches_tracked")]
    new |= {name: "a buffer that the file need not have" for name in spare if name not in saved}
    saved = {name: own[name] for name in spare} | saved
    faults = [
        *(f"it lacks {name}" for name in own if name not in saved),
        *(f"the model has no {name}" for name in saved if name not in own),
        *(
            f"{name} has shape {list(saved[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in own.items()
            if name in saved and saved[name].shape != tensor.shape
        ),
    ]
    if faults:
        more = f", and {len(faults) - 1} more" if len(faults) > 1 else ""
        raise KeyProblem("model.weights", f"{source} does not fit the model: {faults[0]}{more}")
    write_tensors(model, saved)
    return TensorAccount(source, len(own) - len(new), new, unused)
