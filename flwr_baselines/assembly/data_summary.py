"""Builds the data summary: what was read, what was left out and why, and what was guessed."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from clients import Task
from clients.batch import for_each
from flwr_baselines.assembly.building.examples import examples_of, preparation
from flwr_baselines.assembly.building.model import ModelFacts
from flwr_baselines.assembly.building.task import name_of
from flwr_baselines.assembly.experiment import Experiment
from flwr_baselines.config.schema import Config
from flwr_baselines.datasets.common.account import Guess
from flwr_baselines.datasets.common.dataset import TEST, TRAIN, Dataset

Summary = dict[str, Any]

_EXAMPLES = 3


def summarise_data(config: Config, dataset: Dataset, task: Task) -> Summary:
    """Returns the part of the summary that follows from the data alone.

    It contains no example, so a run folder may store it.
    """
    account, left_out = dataset.account, Counter[str]()
    for each in account.left_out:
        left_out[each.reason] += each.rows
    used = _distinct_examples(dataset) if account.rows_used is None else account.rows_used
    guesses = list(account.guesses)
    if config.task == "auto":
        guesses.append(Guess(f"The task is {name_of(task)}", "task"))
    return {
        "data": config.data.name,
        "task": name_of(task),
        "files": [asdict(entry) for entry in account.files],
        "rows": {
            "read": sum(entry.rows for entry in account.files) if account.files else used,
            "used": used,
            "left_out": [{"rows": rows, "reason": why} for why, rows in left_out.items() if rows],
        },
        "columns": [asdict(entry) for entry in account.columns],
        "classes": _classes(dataset, task),
        "guesses": [asdict(guess) for guess in dict.fromkeys(guesses)],
        "warnings": list(dict.fromkeys(dataset.notes)),
    }


def summarise(experiment: Experiment, warnings: list[str]) -> Summary:
    """Returns the data's summary plus split sizes, pretrained tensors and extra `warnings`."""
    dataset, partition = experiment.dataset, experiment.partition
    summary = summarise_data(experiment.settled, dataset, experiment.task)
    dealt = {
        "train": sum(len(share.train) for share in partition.clients),
        "holdout": sum(len(share.holdout) for share in partition.clients),
        "personal_test": sum(len(share.test) for share in partition.clients),
        "server": len(partition.server),
    }
    pretrained = experiment.pretrained
    return summary | {
        "examples": {
            "clients": len(partition.clients),
            **dealt,
            "not_dealt": max(len(dataset.labels) - sum(dealt.values()), 0),
            "test": len(dataset.arrays["y_test"]),
        },
        "pretrained": pretrained and asdict(pretrained),
        "warnings": list(dict.fromkeys([*summary["warnings"], *warnings])),
    }


def _distinct_examples(dataset: Dataset) -> int:
    """Counts the examples, without counting twice a test set made of the sites' test shares."""
    tested = len(dataset.arrays["y_test"])
    return len(dataset.labels) + (0 if (dataset.uses == TEST).sum() == tested else tested)


def _classes(dataset: Dataset, task: Task) -> list[dict[str, Any]]:
    """Counts how often each class occurs: in examples, or in pixels for masks."""
    if not task.target_kind.names_classes:
        return []

    def counts(labels: NDArray[Any]) -> list[int]:
        if labels.ndim == 2:
            return [int(count) for count in labels.sum(axis=0)]
        total = np.zeros(len(dataset.classes), np.int64)
        for each in labels if labels.ndim > 2 else [labels]:
            total += np.bincount(each.ravel(), minlength=len(total))
        return [int(count) for count in total]

    train = counts(np.asarray(dataset.labels)[dataset.uses == TRAIN])
    rows = zip(dataset.classes, train, counts(dataset.arrays["y_test"]), strict=True)
    return [{"name": name, "train": trained, "test": tested} for name, trained, tested in rows]


def first_examples(dataset: Dataset, task: Task) -> list[dict[str, Any]]:
    """Describes the first training examples, prepared as they would be for a model."""
    rows = np.flatnonzero(dataset.uses == TRAIN)[:_EXAMPLES]
    inputs, labels = (np.array(dataset.arrays[name][rows]) for name in ("x_train", "y_train"))
    examples = examples_of(inputs, labels, dataset, task, torch.device("cpu"))
    prepared = preparation(dataset, ModelFacts())(examples.inputs)
    shown = []
    for place in range(len(rows)):
        texts = dataset.account.first_texts
        own = for_each(prepared, torch.select, 0, place)
        given = texts[place] if texts else _described_input(own, dataset)
        shown.append({"input": given, "target": _described_target(labels[place], dataset, task)})
    return shown


def _described_input(prepared: Any, dataset: Dataset) -> Any:
    encoding = dataset.encoding
    if encoding is None or encoding.inputs != "columns":
        return for_each(prepared, lambda tensor: _described(tensor.double().numpy()))
    marks = (f"{name}={each}" for name, known in encoding.categories.items() for each in known)
    values = dict(zip([*encoding.numbers, *marks], prepared.tolist(), strict=True))
    return {n: round(value, 4) for n, value in values.items() if value or n in encoding.numbers}


def _described_target(label: NDArray[Any], dataset: Dataset, task: Task) -> Any:
    kind = task.target_kind
    if kind.has_classes:
        return dataset.classes[int(label)]
    if kind.follows_text:
        return label[label >= 0].tolist()
    if label.ndim > 1:
        return _described(label)
    values = dict(zip(dataset.classes, label.tolist(), strict=True))
    if kind.names_classes:
        return [name for name, is_true in values.items() if is_true]
    return {name: round(value, 4) for name, value in values.items()}


def _described(array: NDArray[Any]) -> dict[str, Any]:
    numbers = {"min": array.min(), "mean": array.mean(), "max": array.max()}
    return {"shape": list(array.shape), **{n: round(float(v), 4) for n, v in numbers.items()}}
