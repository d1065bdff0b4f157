"""`TrainedModel`, which `flwr_baselines.load` returns, and the `Predictor` inside it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from clients import InstructionTuning, Task
from clients.generation import generate
from clients.outputs import logits_of
from clients.tasks.targets import widened
from flwr_baselines.assembly.building.examples import preparation, prepared
from flwr_baselines.assembly.building.model import ModelSpec
from flwr_baselines.assembly.building.scores import MOST_PROMPTS_AT_ONCE, examples_per_pass
from flwr_baselines.config.schema import Config
from flwr_baselines.datasets.text.tokens import padded
from flwr_baselines.errors import InputError
from flwr_baselines.trained.description import Description
from flwr_baselines.trained.inputs import InputReader, Piece
from flwr_baselines.trained.meanings import meaning_of, tokens_of


@dataclass(frozen=True)
class Origin:
    """Which of a run's models was loaded, and how that model scored in the run."""

    which: str
    round: int | None
    client: int | None
    method: str
    scores: Mapping[str, Any] = field(default_factory=dict)


class Predictor:
    """Passes raw inputs through the preprocessing and the network.

    `load`, `predict`, `export` and `evaluate --data` all use this class.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        spec: ModelSpec,
        description: Description,
        config: Config,
        hub_files: Path,
        origin: Origin,
    ) -> None:
        self.model, self.task, self.spec = model, task, spec
        self.config, self.origin = config, origin
        self.preprocessing, self.data_rules = description.preprocessing, description.data_rules
        self.reader = InputReader(description, config.data, hub_files)
        self.meaning = meaning_of(task, self.preprocessing, self.reader)
        self.prepare = preparation(self.preprocessing.blank_dataset(), spec.traits)

    @torch.no_grad()
    def outputs(self, raw: NDArray[Any]) -> Tensor:
        """The network's outputs, as float64 on the CPU, for a batch shaped like `x_train`."""
        device = next(self.model.parameters()).device
        return widened(logits_of(self.model, prepared(raw, self.prepare, device))).cpu().double()

    def batches(self, inputs: Any) -> Iterator[tuple[Piece, Tensor]]:
        """Yield each batch with its outputs. For prompts, the outputs are the generated tokens."""
        respond = self.outputs if self.reader.chats is None else self._answers
        for piece in self.reader.pieces(inputs):
            size = self.batch_size(piece.raw)
            if self.reader.chats:
                size = min(self.config.evaluation.batch_size, MOST_PROMPTS_AT_ONCE)
            for start in range(0, len(piece.raw), size):
                batch = piece.at(slice(start, start + size))
                yield batch, respond(batch.raw)

    def _answers(self, raw: NDArray[Any]) -> Tensor:
        task = self.task
        assert isinstance(task, InstructionTuning)
        prompts = [row[row >= 0].tolist() for row in raw]
        found = generate(self.model, prompts, self.prepare, task.max_new_tokens, task.end_token)
        return torch.from_numpy(padded([np.array(tokens, np.int32) for tokens in found]))

    def batch_size(self, raw: NDArray[Any]) -> int:
        encoding = self.preprocessing.encoding
        shape = encoding.blank_labels(tokens_of(raw[:0])).shape[1:] if encoding else ()
        return examples_per_pass(self.config.evaluation, self.task, shape, self.spec)


class TrainedModel:
    """A run's trained model, together with the preprocessing that it was trained with.

    Get one from `flwr_baselines.load`. Its methods take raw inputs of the kind that the run was
    trained on:

    - A table: a file, a pandas `DataFrame`, a dictionary of columns, or a list of rows.
    - Texts: a list of strings, a .txt file with one text on each line, or a table.
    - Prompts: any of the forms for texts, or a list of chats.
    - Images: a folder, a file, a list of files or PIL images, an N×H×W×C array, or a table with a
      column of image files.
    - Arrays: for a run on an npz file or a torch `Dataset`, arrays like those of the training data.

    Attributes:
        model: The `torch.nn.Module`, in evaluation mode. Unlike `predict`, it takes inputs that
            are already preprocessed.
        classes: The names of the model's outputs, in order. Depending on the task, they are
            classes, labels or target columns.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self.model: nn.Module = predictor.model
        self.classes: list[str] = list(predictor.preprocessing.classes)

    def predict(self, inputs: Any) -> NDArray[Any]:
        """Predict the target of each input.

        Args:
            inputs: Raw inputs, in one of the forms that `TrainedModel` lists.

        Returns:
            A NumPy array with one prediction for each input, in the inputs' order. What a
            prediction is depends on the task:

            - `classification`: the name of a class.
            - `multilabel`: a row of booleans, one for each label.
            - `regression`: one or more numbers, in the target's own units.
            - `next_token`: the next token, as text.
            - `instruction`: the generated answer.
            - `segmentation`: a mask of indices into `classes`.

        Raises:
            InputError: If the inputs are empty, cannot be read, or lack a column that the model
                needs.
        """
        meaning, batches = self._predictor.meaning, self._predictor.batches(inputs)
        return _joined([meaning.predictions(batch, outputs) for batch, outputs in batches])

    def predict_proba(self, inputs: Any) -> NDArray[np.float64]:
        """Predict the probability of every class or label for each input.

        Args:
            inputs: Raw inputs, in one of the forms that `TrainedModel` lists.

        Returns:
            An N×C array for N inputs, whose columns are in the order of `classes`. For
            `segmentation` the array is N×C×H×W. For `next_token`, a row holds the probability
            that each token of the vocabulary comes next.

        Raises:
            InputError: If the inputs are empty, cannot be read or lack a column, or if the model
                predicts numbers or generates answers, which have no class probabilities.
        """
        meaning, batches = self._predictor.meaning, self._predictor.batches(inputs)
        return _joined([meaning.probabilities(batch, outputs) for batch, outputs in batches])


def _joined(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    if not arrays:
        raise InputError("there is nothing to predict: the input is empty")
    return np.concatenate(arrays)
