"""`predict`: a CSV file with one row for each input, written as the inputs are read."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from flwr_baselines.datasets.text.chats import ASSISTANT
from flwr_baselines.errors import InputError
from flwr_baselines.storage.folder import require_absent, writable
from flwr_baselines.storage.spreadsheets import csv_lines
from flwr_baselines.trained.inputs import Piece
from flwr_baselines.trained.meanings import Columns
from flwr_baselines.trained.model import Predictor


class _File(NamedTuple):
    path: Path
    name: str
    """The file's path relative to the CSV file."""


def write_predictions(predictor: Predictor, inputs: Any, out: Path) -> int:
    """Returns the number of rows. Masks and arrays go into a folder beside the file."""
    folder, count = out.with_name(f"{out.stem}-files"), 0
    with staged(out, folder) as stage, (stage / out.name).open("w", encoding="utf-8") as file:
        for batch, outputs in predictor.batches(inputs):
            new_file = partial(_new_file, stage / folder.name, batch, count)
            columns = {**batch.places, **predictor.meaning.columns(batch, outputs, new_file)}
            if predictor.task.target_kind.follows_text and len(batch.texts):
                columns |= _scores_of_texts(predictor, batch)
            if batch.chats:
                columns |= _scores_of_responses(predictor, batch)
            if not count:
                file.write(csv_lines([list(columns)]))
            file.write(csv_lines(zip(*columns.values(), strict=True)))
            count += len(batch.raw)
        if not count:
            raise InputError(f"there is nothing to predict: {inputs} has no rows")
    return count


@contextmanager
def staged(*paths: Path) -> Iterator[Path]:
    """Yield a temporary folder in which to write files with the names of `paths`.

    The files are moved to `paths` only if the block succeeds.
    """
    require_absent(*paths)
    with writable(parent := paths[0].parent):
        parent.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(".partial", ".", parent))
    try:
        with writable(parent):
            yield stage
            for path in (path for path in reversed(paths) if (stage / path.name).exists()):
                (stage / path.name).rename(path)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _new_file(folder: Path, batch: Piece, before: int, row: int, ending: str) -> _File:
    """The file for one row's prediction. The row's number tells images of one name apart."""
    folder.mkdir(exist_ok=True)
    stem = f"-{Path(batch.places['file'][row]).stem[:100]}" if "file" in batch.places else ""
    name = f"{before + row + 1:06d}{stem}{ending}"
    return _File(folder / name, f"{folder.name}/{name}")


def _scores_of_texts(predictor: Predictor, batch: Piece) -> Columns:
    """How well each text's own tokens are predicted, in the windows that a run would cut."""
    encoding = predictor.preprocessing.encoding
    assert encoding is not None
    alone = list(np.arange(len(batch.texts))[:, None])
    windows, labels, counts = predictor.reader.texts.with_texts(batch.texts).in_windows(
        alone, encoding
    )
    size, found = predictor.batch_size(windows), []
    for start in range(0, len(windows), size):
        wanted = torch.from_numpy(labels[start : start + size])
        outputs = predictor.outputs(windows[start : start + size])
        losses = predictor.task.losses(outputs, wanted)
        found.append(torch.stack([wanted >= 0, outputs.argmax(-1) == wanted, losses]).sum(-1))
    owner = np.repeat(np.arange(len(counts)), counts)
    tokens, correct, loss = (np.bincount(owner, own) for own in torch.cat(found, 1).numpy())
    return {
        "tokens": tokens.astype(int).tolist(),
        "correct": correct.astype(int).tolist(),
        "loss": (loss / tokens.clip(min=1)).tolist(),
    }


def _scores_of_responses(predictor: Predictor, batch: Piece) -> Columns:
    """How many tokens of each given response count in the loss, and their mean loss."""
    assert predictor.reader.chats is not None
    columns: Columns = {"tokens": [], "loss": []}
    for chat in batch.chats:
        tokens, loss = 0, 0.0
        if any(turn["role"] == ASSISTANT for turn in chat):
            found = predictor.reader.chats.for_training([chat])
            labels = torch.from_numpy(found.labels)
            tokens = int((labels >= 0).sum())
            loss = float(predictor.task.losses(predictor.outputs(found.inputs), labels).sum())
        columns["tokens"].append(tokens)
        columns["loss"].append(loss / tokens if tokens else "")
    return columns
