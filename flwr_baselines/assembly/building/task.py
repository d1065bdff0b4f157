"""The task of a config, and what does not go with it."""

from typing import Any

from clients import Regression, Task
from clients.tasks.base import Targets
from flwr_baselines import registry
from flwr_baselines.assembly.building.method import name_and_keys
from flwr_baselines.config import plugins
from flwr_baselines.config.fields import Named
from flwr_baselines.config.schema import Config
from flwr_baselines.datasets.common.dataset import Dataset
from flwr_baselines.errors import KeyProblem
from strategies import ComposedStrategy, TensorStrategy
from strategies.methods.fedca import AccuracyFilter

_FOR_TARGETS = {
    "class": "classification",
    "labels": "multilabel",
    "standardised": "regression",
    "token": "next_token",
}


def wanted_targets(config: Named) -> Targets | None:
    """None leaves it to the data."""
    return None if name_and_keys(config)[0] == "auto" else _built(config).targets


def build_task(config: Named, dataset: Dataset) -> Task:
    name, keys = name_and_keys(config)
    task = _built({"name": _FOR_TARGETS[dataset.targets], **keys} if name == "auto" else config)
    if task.targets != dataset.targets:
        suited = _FOR_TARGETS.get(dataset.targets)
        raise KeyProblem(
            "task", f"this data is for {suited}; a table or an npz may have other targets"
        )
    if isinstance(task, Regression) and dataset.encoding:
        task.deviations = [deviation for _, deviation in dataset.encoding.target_scales]
    return task


def name_of(task: Task) -> str:
    ours = (n for n, path in registry.TASKS.items() if path.endswith(f":{type(task).__name__}"))
    return next(ours, type(task).__name__)


def require_suited(config: Config, task: Task, strategy: TensorStrategy | None = None) -> None:
    """`config` is settled, so a method's own choices count too."""
    if task.targets == "class":
        return
    composed: Any = strategy if isinstance(strategy, ComposedStrategy) else None
    needing = {
        "model.head": (
            config.model.head == "etf",
            "FedETF's head has one direction for each class",
        ),
        "client.wsm": (config.client.wsm, "WSM weighs the softmax by a client's classes"),
        "strategy.filter": (
            composed and isinstance(composed.filter, AccuracyFilter),
            "the accuracy filter counts the right classes; the loss filter needs none",
        ),
        "partition.noisy_clients": (config.partition.noisy_clients, "label noise swaps classes"),
        "evaluation.after_training": (config.evaluation.after_training, "it counts by class"),
    }
    for key, (used, reason) in needing.items():
        if used:
            raise KeyProblem(key, f"{name_of(task)} has no classes, but {reason}")


def _built(config: Named) -> Task:
    name, keys = name_and_keys(config)
    task = plugins.construct(plugins.resolve(registry.TASKS.get(name, name), "task"), "task", keys)
    if not isinstance(task, Task):
        raise KeyProblem("task", f"{name} is not a subclass of clients.Task")
    return task
