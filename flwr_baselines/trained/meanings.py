"""What a model's outputs mean, for each kind of target."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from clients import Task
from clients.tasks.targets import Targets
from flwr_baselines.datasets.common.dataset import tokens_in
from flwr_baselines.datasets.common.encoding import COLOURS, mask_value
from flwr_baselines.datasets.common.preprocessing import Preprocessing
from flwr_baselines.datasets.common.target_arrays import resized_by_nearest
from flwr_baselines.errors import InputError
from flwr_baselines.trained.inputs import InputReader, Piece

Columns = dict[str, list[Any]]
NewFile = Callable[[int, str], Any]
"""A function that takes a row of the batch and a file extension, and returns the path and the name
of a new file for that row's prediction."""


class Meaning:
    """Interprets outputs as numbers in the target's units. Subclasses cover other targets."""

    output_name = "values"
    """What an exported model's output is called."""
    about = "the predicted numbers, in the target's own units"

    def __init__(self, preprocessing: Preprocessing, reader: InputReader) -> None:
        self.names, self.reader = preprocessing.classes, reader
        scales = preprocessing.encoding.target_scales if preprocessing.encoding else []
        self.means, self.deviations = torch.tensor(scales or [(0, 1)], dtype=torch.float64).T

    def values(self, outputs: Tensor) -> Tensor:
        """What an exported model returns. It must be plain tensor arithmetic."""
        return outputs * self.deviations.to(outputs.dtype) + self.means.to(outputs.dtype)

    def predictions(self, batch: Piece, outputs: Tensor) -> NDArray[Any]:
        values: NDArray[Any] = self.values(outputs).numpy()
        return values[:, 0] if values.shape[1:] == (1,) else values

    def probabilities(self, batch: Piece, outputs: Tensor) -> NDArray[Any]:
        raise InputError("this model predicts numbers, which have no probabilities")

    def columns(self, batch: Piece, outputs: Tensor, new_file: NewFile) -> Columns:
        """The batch's rows of the CSV file."""
        values = self.predictions(batch, outputs)
        if values.ndim == 1:
            return {"prediction": values.tolist()}
        if values.ndim == 2:
            names = self.names if len(self.names) == values.shape[1] else range(values.shape[1])
            return {f"prediction_{n}": v for n, v in zip(names, values.T.tolist(), strict=True)}
        files = [new_file(row, ".npy") for row in range(len(values))]
        for file, array in zip(files, values, strict=True):
            np.save(file.path, array.astype(np.float32))
        return {"prediction": [file.name for file in files]}


class _Class(Meaning):
    output_name = "probabilities"
    about = "each class's probability; the largest is the prediction"

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def predictions(self, batch: Piece, outputs: Tensor) -> NDArray[Any]:
        """The name of each predicted class. An output beyond the classes is named by its index."""
        spare = [f"(output {index})" for index in range(len(self.names), outputs.shape[1])]
        found: NDArray[Any] = np.array([*self.names, *spare], object)[outputs.argmax(1).numpy()]
        return found

    def probabilities(self, batch: Piece, outputs: Tensor) -> NDArray[Any]:
        found: NDArray[Any] = self.values(outputs)[:, : len(self.names)].numpy()
        return found

    def columns(self, batch: Piece, outputs: Tensor, new_file: NewFile) -> Columns:
        each = zip(self.names, self.probabilities(batch, outputs).T.tolist(), strict=True)
        probabilities = {f"probability_{name}": values for name, values in each}
        return {"prediction": self._cells(self.predictions(batch, outputs)), **probabilities}

    def _cells(self, predictions: NDArray[Any]) -> list[str]:
        return list(predictions)


class _Labels(_Class):
    about = "each label's probability; those over 0.5 are predicted"

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def predictions(self, batch: Piece, outputs: Tensor) -> NDArray[Any]:
        found: NDArray[Any] = (outputs > 0).numpy()
        return found

    def _cells(self, predictions: NDArray[Any]) -> list[str]:
        return ["|".join(np.array(self.names, object)[row]) for row in predictions]


class _Mask(_Class):
    about = "each class's probability at each pixel, as N×classes×H×W"

    def predictions(self, batch: Piece, outputs: Tensor) -> NDArray[Any]:
        found: NDArray[Any] = outputs.argmax(1).to(torch.uint8).numpy()
        return found

    def columns(self, batch: Piece, outputs: Tensor, new_file: NewFile) -> Columns:
        """Write each mask at its image's original size, with the training masks' pixel values."""
        values, names = self._pixel_values(), []
        for row, mask in enumerate(self.predictions(batch, outputs)):
            whole = resized_by_nearest(mask, batch.sizes[row]) if batch.sizes else mask
            Image.fromarray(values[whole]).save((file := new_file(row, ".png")).path)
            names.append(file.name)
        return {"prediction": names}

    def _pixel_values(self) -> NDArray[Any]:
        values = np.array([*map(mask_value, self.names)])
        if values.max() < COLOURS:
            return values.astype(np.uint8 if values.max() < 256 else np.uint16)
        colours = np.where(values < COLOURS, values * 0x010101, values - COLOURS)
        return (colours[:, None] >> np.array([16, 8, 0]) & 255).astype(np.uint8)


class _NextToken(Meaning):
    output_name = "probabilities"
    about = "after each token, the probability of every token to come next, as N×T×vocabulary"

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def predictions(self, batch: Piece, outputs: Tensor) -> NDArray[Any]:
        tokens = self.probabilities(batch, outputs).argmax(1).tolist()
        return np.array([*map(self.reader.token_as_text, tokens)], object)

    def probabilities(self, batch: Piece, outputs: Tensor) -> NDArray[Any]:
        """For each text, the probabilities of the token that follows its last token."""
        last = torch.from_numpy((tokens_of(batch.raw) >= 0).sum(1) - 1)
        found: NDArray[Any] = self.values(outputs[torch.arange(len(last)), last]).numpy()
        return found

    def columns(self, batch: Piece, outputs: Tensor, new_file: NewFile) -> Columns:
        return {
            "prediction": self.predictions(batch, outputs).tolist(),
            "probability": self.probabilities(batch, outputs).max(1).tolist(),
        }


class _Answer(_NextToken):
    """Generated answers. In a prediction, `outputs` holds the generated tokens."""

    def predictions(self, batch: Piece, outputs: Tensor) -> NDArray[Any]:
        return np.array(
            [self.reader.texts.decode(row[row >= 0].tolist()) for row in outputs], object
        )

    def probabilities(self, batch: Piece, outputs: Tensor) -> NDArray[Any]:
        raise InputError("this model generates text, which has no probability for each class")

    def columns(self, batch: Piece, outputs: Tensor, new_file: NewFile) -> Columns:
        return {"prediction": self.predictions(batch, outputs).tolist()}


_MEANINGS: dict[Targets, type[Meaning]] = {
    "class": _Class,
    "labels": _Labels,
    "number": Meaning,
    "standardised": Meaning,
    "token": _NextToken,
    "response": _Answer,
    "mask": _Mask,
}


def meaning_of(task: Task, preprocessing: Preprocessing, reader: InputReader) -> Meaning:
    return _MEANINGS[task.targets](preprocessing, reader)


def tokens_of(raw: NDArray[Any]) -> NDArray[Any]:
    """The field with the tokens if the array has named fields, or else the array itself."""
    tokens = tokens_in(raw)
    return raw if tokens is None else tokens
