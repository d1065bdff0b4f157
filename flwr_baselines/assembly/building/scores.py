"""Builds a config's metrics, and chooses the score that selects the `best` model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clients import Examples, InstructionTuning, Metric, Scoring, Task
from clients.examples import as_in_a_batch
from clients.scoring import Tally
from flwr_baselines import registry
from flwr_baselines.assembly.building.method import name_and_keys
from flwr_baselines.assembly.building.model import ModelSpec
from flwr_baselines.config import plugins
from flwr_baselines.config.schema import EvaluationConfig
from flwr_baselines.datasets.common.dataset import Dataset
from flwr_baselines.errors import KeyProblem, suggest

# A batch of long sequences or of large masks would take gigabytes of logits.
_MOST_LOGITS = 2**25
MOST_PROMPTS_AT_ONCE = 32


@dataclass(frozen=True)
class Selection:
    score: str
    lower_is_better: bool

    def improves(self, scores: Mapping[str, float], best: Mapping[str, float] | None) -> bool:
        """Whether `scores` beat the best scores so far. A tie goes to the earlier round."""
        if self.score not in scores or best is None:
            return self.score in scores
        gain = scores[self.score] - best[self.score]
        return gain < 0 if self.lower_is_better else gain > 0


@dataclass(frozen=True)
class ScorePlan:
    """What the server scores, and what it knows about the examples."""

    config: EvaluationConfig
    task: Task
    scoring: Scoring
    has_global_model: bool
    has_personal_scores: bool
    selection: Selection
    blank_tally: Tally
    """A template with the form that all tallies have. A site's tally is checked against it."""
    splits: Mapping[str, Examples]
    """The splits that a global model is run on, by name."""
    class_counts: NDArray[np.int64]
    """How many training examples each client has of each class, or of each group instead."""
    site_names: Mapping[int, str]
    """By client id, the name that the data or the site gives. Randomly drawn clients have none."""
    unseen: Mapping[str, int]
    """The name and the size of each client in the split `unseen`, in its order."""
    noisy_clients: Sequence[int]
    clients_count_for_themselves: bool
    """Whether clients report their own example counts.

    Flower clients do, and they may count batches or data of their own.
    """

    @property
    def all_site_names(self) -> list[str]:
        """The clients' names in order of id. Empty unless every client has a name."""
        everyone = range(len(self.class_counts))
        return (
            [self.site_names[k] for k in everyone] if len(self.site_names) == len(everyone) else []
        )

    @property
    def scores_an_attack(self) -> bool:
        return "triggered" in self.splits

    @cached_property
    def labels(self) -> dict[str, Tensor]:
        """The labels of each split."""
        return {name: split.own_labels for name, split in self.splits.items()}


def build_scoring(
    config: EvaluationConfig, task: Task, dataset: Dataset, model: ModelSpec
) -> Scoring:
    metrics: list[Metric] = []
    key = "evaluation.metrics"
    for name, keys in map(name_and_keys, config.metrics):
        target = plugins.resolve(registry.METRICS.get(name, name), key)
        metric = plugins.construct(target, key, keys)
        if not isinstance(metric, Metric) or not hasattr(metric, "name"):
            raise KeyProblem(key, f"{name} is not a subclass of clients.Metric with a `name`")
        if metric.name in ("accuracy", "loss", *(other.name for other in metrics)):
            raise KeyProblem(key, f"there is a score named {metric.name} already")
        metrics.append(metric)
    size = examples_per_pass(config, task, dataset.labels.shape[1:], model)
    if isinstance(task, InstructionTuning):  # Generating keeps the logits of one token only.
        task.texts_per_pass, size = size, min(config.batch_size, MOST_PROMPTS_AT_ONCE)
    return Scoring(batch_size=size, metrics=metrics, after_training=config.after_training)


def examples_per_pass(
    config: EvaluationConfig, task: Task, target_shape: Sequence[int], model: ModelSpec
) -> int:
    if len(shape := _output_shape(task, target_shape, model)) > 1:
        return min(config.batch_size, max(_MOST_LOGITS // math.prod(shape), 1))
    return config.batch_size


def named_scores(
    split: str, tally: Tally, task: Task, metrics: Sequence[Metric]
) -> dict[str, float]:
    """Returns the scores that are defined for these examples, with names like test_accuracy."""
    if not tally.count:
        return {}
    scores = task.scores_of_tally(tally)
    for metric in metrics:
        if metric.name in tally.statistics:  # Sites may withhold a metric's statistics.
            scores[metric.name] = float(metric.value(tally.statistics[metric.name]))
    return {f"{split}_{name}": v for name, v in scores.items() if math.isfinite(v)}


def blank_tally(examples: Examples, model: ModelSpec, metrics: Sequence[Metric]) -> Tally:
    """Returns a template with the form that all of the experiment's tallies have."""
    task, stored = examples.task, examples.labels
    labels = as_in_a_batch(stored.new_zeros((1, *stored.shape[1:]), device="cpu"))
    if task.target_kind.follows_text:
        labels = labels[:, :1]
    outputs = torch.zeros(1, *_output_shape(task, labels.shape[1:], model))
    return task.tally_examples(task.condense_outputs(outputs, labels), labels, [1], metrics)[0]


def _output_shape(task: Task, target_shape: Sequence[int], model: ModelSpec) -> tuple[int, ...]:
    required = task.required_output_shape(tuple(target_shape), model.outputs)
    return model.traits.output_shape if required is None else required


def choose_selection(
    wanted: str,
    task: Task,
    blank: Tally,
    metrics: Sequence[Metric],
    has_global: bool,
    has_personal: bool,
) -> Selection:
    with plugins.blamed_on("task"):
        lower = {
            name: name in ("loss", *task.lower_is_better) for name in task.scores_of_tally(blank)
        }
        if task.main_score not in lower:
            raise ValueError(f"its main_score {task.main_score} is not among {', '.join(lower)}")
    lower |= {metric.name: metric.lower_is_better for metric in metrics}
    wanted = task.main_score if wanted == "accuracy" else wanted
    prefixes = ["val_"] * has_global + ["personal_val_"] * has_personal
    known = {prefix + name: value for prefix in prefixes for name, value in lower.items()}
    score = prefixes[0] + wanted if wanted in lower else wanted
    if score not in known:
        hint = suggest(wanted, [*lower, *known])
        hint = "it is always a validation score" if "test" in wanted else hint
        raise KeyProblem("evaluation.select", f"{wanted} is not among evaluation.metrics; {hint}")
    return Selection(score, known[score])
