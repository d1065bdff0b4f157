"""One module that goes all the way from raw inputs to predictions, for an export."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from clients.batch import Inputs
from clients.outputs import logits_of
from clients.tasks.targets import widened
from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.common.encoding import PADDING, Encoding
from flwr_baselines.datasets.records import as_matrix
from flwr_baselines.errors import InputError
from flwr_baselines.trained.model import Predictor

_MISSING_SHARE = 0.2


class WholeModel(nn.Module):
    """The preprocessing and the network together. It maps one batched tensor to another."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.network, self._predictor = predictor.model, predictor
        preprocessing = predictor.preprocessing
        self._kind, self._encoding = preprocessing.input_kind, preprocessing.encoding
        if self._kind == "given" and "" not in (preprocessing.given or ()):
            raise InputError("this model takes a dictionary of tensors, which cannot be exported")
        self._columns = (
            _Columns(self._encoding) if self._kind == "columns" and self._encoding else None
        )

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = widened(logits_of(self.network, self._prepared(inputs)))
        return self._predictor.meaning.values(outputs)

    def _prepared(self, inputs: Tensor) -> Inputs:
        if self._kind == "pixels":
            inputs = inputs.permute(0, 3, 1, 2)
        elif self._columns is not None:
            inputs = self._columns(inputs)
        elif self._kind == "given":
            return inputs
        return self._predictor.prepare(inputs)

    def sample(self, count: int) -> tuple[Tensor, NDArray[Any]]:
        """Make random inputs in two forms: for this module, and for `Predictor.outputs`."""
        rng, encoding = np.random.default_rng(count), self._encoding
        if encoding is not None and self._kind == "columns":
            return _sample_rows(encoding, count, rng)
        raw = self._predictor.preprocessing.sample(count)
        if encoding is not None and encoding.is_text:
            window = self._predictor.reader.texts.longest(encoding)
            raw = rng.integers(1, encoding.vocabulary, (count, window))
            raw[np.arange(window) > rng.integers(window, size=(count, 1))] = PADDING
        elif raw.dtype.kind == "f" and self._kind == "given":
            raw = rng.standard_normal(raw.shape).astype(raw.dtype)
        tensor = torch.from_numpy(raw)
        is_transposed = self._kind == "given" and raw.ndim == 4
        return (tensor.permute(0, 3, 1, 2).contiguous() if is_transposed else tensor), raw


class _Columns(nn.Module):
    """Standardises a table's numbers and one-hot encodes its categories.

    An input row has the numeric columns first, with NaN for a missing value. Then it has the index
    of the category for each categorical column.
    """

    means: Tensor
    deviations: Tensor
    sources: Tensor
    indices: Tensor

    def __init__(self, encoding: Encoding) -> None:
        super().__init__()
        means, deviations = torch.tensor([*encoding.numbers.values()]).reshape(-1, 2).T
        each = enumerate(encoding.categories.values(), len(means))
        marks = [(column, index) for column, known in each for index in range(len(known))]
        sources, indices = torch.tensor(marks, dtype=torch.int64).reshape(-1, 2).T
        constants = {"means": means, "deviations": deviations, "sources": sources}
        for name, tensor in (constants | {"indices": indices.float()}).items():
            self.register_buffer(name, tensor.clone(memory_format=torch.contiguous_format))

    def forward(self, rows: Tensor) -> Tensor:
        parts = []
        if count := len(self.means):
            scaled = (rows[:, :count] - self.means) / self.deviations
            parts.append(torch.where(scaled.isnan(), 0.0, scaled))
        if len(self.sources):
            parts.append((rows.index_select(1, self.sources) == self.indices).float())
        return torch.cat(parts, dim=1)


def _sample_rows(
    encoding: Encoding, count: int, rng: np.random.Generator
) -> tuple[Tensor, NDArray[Any]]:
    given, columns = list[NDArray[Any]](), {}
    for name, (mean, deviation) in encoding.numbers.items():
        numbers = rng.normal(mean, deviation, count).astype(np.float32)
        numbers[rng.random(count) < _MISSING_SHARE] = np.nan
        given.append(numbers)
        columns[name] = Column.of(numbers)
    for name, known in encoding.categories.items():
        given.append(indices := rng.integers(-1, len(known), count))
        columns[name] = Column.of([known[index] if index >= 0 else "" for index in indices])
    rows = torch.from_numpy(np.stack(given, axis=1).astype(np.float32))
    return rows, as_matrix(columns, np.ones(count, bool), encoding)
