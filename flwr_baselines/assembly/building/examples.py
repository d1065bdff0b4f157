"""Turns a dataset's arrays into the tensors that clients take their batches from."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clients import Batch, Examples, Normalise, Task
from clients.batch import Inputs, for_each
from clients.examples import as_in_a_batch
from clients.tasks.targets import KINDS
from flwr_baselines.assembly.building.model import ModelFacts
from flwr_baselines.datasets.common.dataset import Dataset, tokens_in

# A dataset goes onto a GPU only if it takes at most this share of the GPU's memory, because several
# workers may each put a copy there.
_DEVICE_SHARE = 0.05
# Silences torch's warning about read-only arrays. Memory-mapped files and Ray's objects are
# read-only, and nothing writes to the tensors that wrap them.
read_only_allowed = partial(warnings.catch_warnings, action="ignore", category=UserWarning)


@dataclass(frozen=True)
class _Padded:
    """Replaces the negative padding in stored text with the padding token.

    Characters are returned as one tensor. A tokenizer's tokens come with their attention mask.
    """

    token: int
    masked: bool

    def __call__(self, stored: Tensor) -> Inputs:
        real = stored >= 0
        tokens = torch.where(real, stored, self.token).long()
        return {"input_ids": tokens, "attention_mask": real.long()} if self.masked else tokens


def preparation(dataset: Dataset, traits: ModelFacts) -> Callable[[Inputs], Inputs]:
    if (encoding := dataset.encoding) and encoding.is_text:
        return _Padded(encoding.pad_token, encoding.inputs == "tokens")
    return Normalise(dataset.mean, dataset.std, traits.dtype, traits.channels_last)


def examples_of(
    inputs: NDArray[Any], labels: NDArray[Any], dataset: Dataset, task: Task, device: torch.device
) -> Examples:
    is_text = dataset.encoding is not None and dataset.encoding.is_text
    lengths = (inputs >= 0).sum(axis=1) if is_text else None
    tensors = _on(device, inputs)
    return Examples(tensors, torch.tensor(labels, device=device), task=task, lengths=lengths)


def sample_batch(dataset: Dataset, traits: ModelFacts, side: int | None = None) -> Batch:
    """Returns a batch of two examples to try a model on.

    The inputs are synthetic, so that a deployed site gets the same findings as the server. Inputs
    that the user prepared are taken from the data instead, because they may be tokens, which must
    be valid.
    """
    encoding, rng = dataset.encoding, np.random.default_rng(0)
    raw: NDArray[Any]
    if dataset.as_given and len(dataset.labels) and not (encoding and encoding.inputs != "given"):
        raw = np.array(dataset.arrays["x_train"][[0, -1]])
    elif encoding and encoding.inputs != "pixels":
        raw = encoding.sample(2)
    else:
        size = dataset.size if side is None else (side, side)
        raw = rng.integers(256, size=(2, *size, dataset.channels), dtype=np.uint8)
        # Random bytes may be far from the scale of these images.
        if dataset.depth and not dataset.depth.whole:
            raw = (raw - 128.0) * 2 * dataset.std + 255 * np.array(dataset.mean)
    labels = np.zeros(2, np.int64)
    if encoding and not KINDS[dataset.targets].has_classes:
        labels = encoding.blank_labels(raw if (tokens := tokens_in(raw)) is None else tokens)
    inputs = preparation(dataset, traits)(_on(torch.device("cpu"), raw))
    return Batch(inputs, as_in_a_batch(torch.from_numpy(labels)))


def prepared(
    raw: NDArray[Any], prepare: Callable[[Inputs], Inputs], device: torch.device
) -> Inputs:
    """Converts one batch of a dataset's array into the inputs for a model on `device`."""
    return prepare(for_each(_on(torch.device("cpu"), raw), Tensor.to, device))


def _on(device: torch.device, array: NDArray[Any]) -> Inputs:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        device = device if array.nbytes <= _DEVICE_SHARE * total else torch.device("cpu")
    if names := array.dtype.names:
        return {name: torch.from_numpy(array[name].copy()).to(device) for name in names}
    with read_only_allowed():
        inputs = torch.from_numpy(array).to(device)
    return inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs
