"""`evaluate --data`: a trained model's scores on new labelled data."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from clients.examples import predict_by_batch
from clients.generation import with_answers
from clients.outputs import logits_of
from flwr_baselines.assembly.building.data import DataSource, read_dataset
from flwr_baselines.assembly.building.examples import examples_of
from flwr_baselines.assembly.building.scores import build_scoring, named_scores
from flwr_baselines.config.loader import building
from flwr_baselines.config.schema import DataConfig
from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.dataset import Dataset
from flwr_baselines.datasets.common.names import positions_in
from flwr_baselines.datasets.images.conform import conform
from flwr_baselines.datasets.records import blamed_on_source, to_dataset
from flwr_baselines.errors import InputError, suggest
from flwr_baselines.host import extras
from flwr_baselines.trained.model import Predictor

_log = logging.getLogger(__name__)


def score_new_data(predictor: Predictor, path: Path) -> dict[str, float]:
    """Score the model on the data's test split if it has one, and else on all its examples."""
    if not path.exists():
        raise InputError(f"--data: there is no {path}")
    task, device = predictor.task, next(predictor.model.parameters()).device
    with building(predictor.config), rules.following(predictor.data_rules):
        dataset = _read(predictor, path)
        scoring = build_scoring(predictor.config.evaluation, task, dataset, predictor.spec)
    split = "test" if len(dataset.arrays["y_test"]) else "train"
    inputs, labels = dataset.arrays[f"x_{split}"], dataset.arrays[f"y_{split}"]
    if dataset.encoding is None:
        labels = _among(predictor.preprocessing.classes, dataset.classes, labels, path)
    examples = replace(
        examples_of(inputs, labels, dataset, task, device), prepare=predictor.prepare
    )
    with torch.no_grad():
        rows = predict_by_batch(
            examples, scoring.batch_size, lambda batch: logits_of(predictor.model, batch.inputs)
        )
    rows = with_answers(rows, predictor.model, examples, scoring)
    (tally,) = task.tally_examples(rows, examples.labels, [len(examples)], scoring.metrics)
    return {"test_examples": tally.count, **named_scores("test", tally, task, scoring.metrics)}


def _read(predictor: Predictor, path: Path) -> Dataset:
    keys, preprocessing = predictor.config.data, predictor.preprocessing
    if preprocessing.input_kind == "given" and preprocessing.encoding is None:
        raise InputError(
            "this model was trained on ready-made tensors, which --data cannot read; score it "
            "with flwr_baselines.load(RUN).predict"
        )
    if path.suffix.lower() == ".npz":
        data = DataConfig(name="npz", root=str(path))
    elif path.is_dir() and preprocessing.encoding is None:
        data = DataConfig(name="folder", root=str(path))
    elif path.is_dir() or not (keys.target or keys.text or predictor.reader.chats):
        kind = "a folder of classes" if preprocessing.encoding is None else "a table"
        raise InputError(f"--data: for this model, {path} must be {kind} or an npz file")
    else:
        return _table(predictor, path)
    source = DataSource(data, model="", one_site=True, task=predictor.config.task)
    try:
        dataset = read_dataset(source, preprocessing.form)
    except KeyError as error:
        raise InputError(f"{path} lacks a column, or has a class that is new: {error}") from None
    assert dataset is not None
    return dataset


def _table(predictor: Predictor, path: Path) -> Dataset:
    extras.require("pyarrow", "data.name")
    from flwr_baselines.datasets.tables.cells import Part, column_key
    from flwr_baselines.datasets.tables.files import read_sheet, require_within_limit
    from flwr_baselines.datasets.tables.roles import to_records
    from flwr_baselines.datasets.tables.stated_encoding import unknown_targets
    from flwr_baselines.trained import tables

    keys, encoding = predictor.config.data, predictor.preprocessing.encoding
    assert encoding is not None
    needed = [*tables.needed_columns(keys, encoding), *map(column_key, keys.target or ())]
    require_within_limit([path])
    tables.require_columns(
        sheet := read_sheet(path, tables.dialect_of(keys, needed, encoding)), needed
    )
    # The owner column matters only for next-token data, where it decides how texts are cut into
    # windows.
    has_owner = encoding.targets == "token" and column_key(keys.owner) in sheet.columns
    spare = [name for name in sheet.columns if name not in needed]
    if encoding.inputs == "pixels":
        spare = [name for name in spare if name in map(column_key, keys.ignore or ())]
    roles = replace(
        tables.chat_roles(keys),
        target=keys.target or (),
        owner=keys.owner if has_owner else None,
        text=keys.text,
        ignore=spare,
        categorical=[
            n
            for n in (*encoding.categories, *map(column_key, keys.categorical or ()))
            if n in needed
        ],
        numeric=[name for name in map(column_key, keys.numeric or ()) if name in needed],
        decimal=keys.decimal,
        unlabelled="none" if "-1" in encoding.outputs else keys.unlabelled,
        tokenizer=predictor.reader.texts.tokenizer,
        window=keys.window,
    )
    form = replace(predictor.preprocessing.form, targets=encoding.targets)
    records = to_records([Part(sheet, folder=path.parent)], roles, form, one_site=False)
    for note in records.notes:
        _log.warning("%s", note)
    if encoding.inputs == "columns":
        records = replace(records, inputs=tables.input_columns(sheet, keys, encoding))
    targets = records.targets
    if isinstance(targets, Mapping) and targets and (strange := unknown_targets(encoding, targets)):
        raise _unknown_class(min(strange), encoding.outputs, path)
    with blamed_on_source(str(path)):
        return conform(to_dataset(records, form), form)


def _among(classes: list[str], own: list[str], labels: NDArray[Any], path: Path) -> NDArray[Any]:
    """Convert labels that index the new data's classes (`own`) to the model's class indices."""
    known = {name.casefold() for name in classes}
    for name in (name for name in own if name.casefold() not in known):
        raise _unknown_class(name, classes, path)
    relabelled: NDArray[Any] = np.array(positions_in(classes, own), np.int64)[labels]
    return relabelled


def _unknown_class(name: str, classes: list[str], path: Path) -> InputError:
    hint = suggest(name, classes[:30])
    return InputError(f"{path} has the target {name!r}, which the model does not know; {hint}")
