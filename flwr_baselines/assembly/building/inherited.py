"""Reuses an earlier run's preprocessing when a run starts from that run's weights.

Weights are only meaningful with the preprocessing that they were trained with.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from flwr_baselines.datasets.common.encoding import Encoding
from flwr_baselines.datasets.common.preprocessing import METADATA_KEY, Preprocessing
from flwr_baselines.errors import KeyProblem

_LONGEST_HEADER = 10**8  # The limit that safetensors sets.

_settled: ContextVar[list[Preprocessing | None]] = ContextVar("inherited")


@contextmanager
def inheriting(preprocessing: Preprocessing | None) -> Iterator[None]:
    """Makes a resumed run keep its preprocessing, even if the weights file has changed since."""
    token = _settled.set([preprocessing])
    try:
        yield
    finally:
        _settled.reset(token)


def preprocessing_with(weights: str | None) -> Preprocessing | None:
    """Returns the preprocessing saved with a weights file, or None if no run wrote the file.

    A damaged file also gives None. The code that loads the weights reports the damage.
    """
    if settled := _settled.get(None):
        return settled[0]
    if weights is None:
        return None
    try:
        with Path(weights).open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER))
        if stored := json.loads(header).get("__metadata__", {}).get(METADATA_KEY):
            return Preprocessing.model_validate_json(stored)
        return _of_an_older_run(Path(weights))
    except (OSError, ValueError, KeyError, AttributeError):
        return None


def _of_an_older_run(weights: Path) -> Preprocessing | None:
    """Reads the preprocessing of a run whose weights file has no such metadata.

    Such a run keeps a table's encoding in `provenance.json`, and records nothing about images.
    """
    if weights.name not in ("model.safetensors", "best.safetensors"):
        return None
    encoding = json.loads(weights.with_name("provenance.json").read_bytes())["encoding"]
    return Preprocessing(classes=[], size=(1, 1), channels=0, mean=[], std=[], encoding=encoding)


def inherited_encoding(saved: Preprocessing, own: Encoding | None) -> Encoding | None:
    """Returns this data's encoding, changed to encode the inputs as the earlier run did.

    The earlier run's outputs are taken too, if they match this data's or include all its classes.
    """
    earlier = saved.encoding
    if own is None or earlier is None or earlier.inputs != own.inputs:
        return own
    if own.inputs == "columns":
        for name in (*earlier.numbers, *earlier.categories):
            if name not in own.numbers and name not in own.categories:
                problem = f"its model takes the column {name}, of which this data has no values"
                raise KeyProblem("model.weights", problem)
            if name in earlier.numbers and name not in own.numbers:
                problem = f"its model takes numbers in the column {name}, which has categories here"
                raise KeyProblem("model.weights", problem)
        own = replace(
            own, numbers=earlier.numbers, categories=earlier.categories, shape=earlier.shape
        )
    elif own.inputs == "characters":
        own = replace(own, alphabet=earlier.alphabet, vocabulary=earlier.vocabulary)
    outputs, earlier_outputs = set(own.outputs), set(earlier.outputs)
    fits = outputs <= earlier_outputs if own.targets == "class" else outputs == earlier_outputs
    if fits and own.targets == earlier.targets:
        own = replace(own, outputs=earlier.outputs, target_scales=earlier.target_scales)
    return own


def inherited_normalisation(saved: Preprocessing, channels: int) -> dict[str, list[float]]:
    """Returns the earlier run's `mean` and `std`, if its images had that many channels."""
    if saved.input_kind != "pixels" or saved.channels != channels:
        return {}
    return {"mean": saved.mean, "std": saved.std}


def what_is_lost(own: Encoding, inherited: Encoding) -> list[str]:
    """Returns warnings about columns and categories that the inherited encoding lacks."""
    notes, taken = [], {*inherited.numbers, *inherited.categories}
    if unused := sorted({*own.numbers, *own.categories} - taken):
        notes.append(f"The model in model.weights does not take the columns {', '.join(unused)}.")
    for name, known in inherited.categories.items():
        if strange := sorted({*own.categories.get(name, ())} - {*known}):
            notes.append(
                f"The column {name} has {len(strange):,} values that the model in model.weights "
                f"does not know, such as {strange[0]!r}. They count as missing."
            )
    return notes
