"""Builds the task that a config names, or the usual task for its data."""

import numpy as np

from clients import InstructionTuning, Regression, Task
from clients.tasks.targets import KINDS, Groups, Targets
from flwr_baselines import registry
from flwr_baselines.assembly.building.method import name_and_keys
from flwr_baselines.config import plugins
from flwr_baselines.config.fields import Named
from flwr_baselines.config.schema import DataConfig
from flwr_baselines.datasets.common.dataset import SKEW, Dataset
from flwr_baselines.datasets.text.tokens import CHARACTERS, Texts
from flwr_baselines.errors import KeyProblem


def wanted_targets(config: Named) -> Targets | None:
    """Returns the kind of targets that the task needs, or None if the data decides (`auto`)."""
    return None if name_and_keys(config)[0] == "auto" else _built(config).targets


def build_task(config: Named, dataset: Dataset, tokenizer: Texts | None = None) -> Task:
    """Builds the task. A task that generates text needs `tokenizer` to score that text."""
    name, keys = name_and_keys(config)
    suited = _usual_task(dataset.targets)
    task = _built({"name": suited, **keys} if name == "auto" else config)
    if task.targets != dataset.targets:
        raise KeyProblem(
            "task", f"this data is for {suited}; a table or an npz may have other targets"
        )
    if isinstance(task, Regression) and dataset.encoding:
        task.deviations = [deviation for _, deviation in dataset.encoding.target_scales]
    if isinstance(task, InstructionTuning) and dataset.encoding and tokenizer:
        task.end_token, task.decode = dataset.encoding.end_token, tokenizer.decode
    return task


def name_of(task: Task) -> str:
    ours = (n for n, path in registry.TASKS.items() if path.endswith(f":{type(task).__name__}"))
    return next(ours, type(task).__name__)


def tokenizer_of(data: DataConfig, model: str) -> Texts:
    """Returns the tokenizer that the data is read with. It is loaded on first use."""
    usual = model.removeprefix(registry.HUB) if model.startswith(registry.HUB) else CHARACTERS
    return Texts(np.empty(0, object), data.tokenizer or usual)


def skew_groups(dataset: Dataset) -> Groups | None:
    """Groups the examples by the column in `data.skew_by`. Returns None without that column."""
    if SKEW not in dataset.columns:
        return None
    names, ids = np.unique(dataset.columns[SKEW].cells(), return_inverse=True)
    return ids.astype(np.int64), [name or "(none)" for name in names]


def groups_of(task: Task, dataset: Dataset) -> Groups | None:
    """Returns the task's grouping of the examples, which a non-IID partition can skew by."""
    with plugins.blamed_on("task"):
        groups = task.partition_groups(np.asarray(dataset.labels), dataset.classes)
        if groups is None:
            return None
        ids, names = np.asarray(groups[0], np.int64), list(groups[1])
        if ids.shape != (len(dataset.labels),) or ((ids < 0) | (ids >= len(names))).any():
            raise ValueError("its partition_groups must give each example the index of a name")
        return ids, names


def _usual_task(targets: Targets) -> str | None:
    """Returns the name of the first built-in task that takes such targets."""
    kinds = {name: plugins.resolve(path, "task").targets for name, path in registry.TASKS.items()}
    return next((name for name, kind in kinds.items() if kind == targets), None)


def _built(config: Named) -> Task:
    name, keys = name_and_keys(config)
    task = plugins.construct(plugins.resolve(registry.TASKS.get(name, name), "task"), "task", keys)
    if not isinstance(task, Task):
        raise KeyProblem("task", f"{name} is not a subclass of clients.Task")
    if task.targets not in KINDS:
        raise KeyProblem(
            "task", f"its targets are {task.targets!r}; choose from {', '.join(KINDS)}"
        )
    return task
