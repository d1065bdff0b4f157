"""Scores as sums, which add up over clients without any prediction leaving one."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from clients.metrics import Metric


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """How a client scores a model."""

    batch_size: int = 250
    metrics: Sequence[Metric] = ()
    after_training: bool = False
    """Also score the model that has just been trained, on the hold-out."""


@dataclass(frozen=True)
class Tally:
    """Examples and correct answers per class, the summed loss, and each metric's statistics."""

    examples: NDArray[np.int64]
    correct: NDArray[np.int64]
    summed_loss: float
    statistics: dict[str, NDArray[Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor, metrics: Sequence[Metric] = ()) -> "Tally":
        return cls.per_group(logits, labels, [len(labels)], metrics)[0]

    @classmethod
    def per_group(
        cls, logits: Tensor, labels: Tensor, sizes: list[int], metrics: Sequence[Metric] = ()
    ) -> list["Tally"]:
        """One tally for each run of `sizes` examples. The first carries the statistics of all."""
        logits, labels = logits.cpu().double(), labels.cpu()
        losses = functional.cross_entropy(logits, labels, reduction="none").numpy()
        right = (logits.argmax(1) == labels).numpy()
        groups, classes = len(sizes), logits.shape[1]
        group = np.repeat(np.arange(groups), sizes)
        cell = group * classes + labels.numpy()
        examples = np.bincount(cell, minlength=groups * classes).reshape(groups, classes)
        correct = np.bincount(cell[right], minlength=groups * classes).reshape(groups, classes)
        first, *rest = map(cls, examples, correct, np.bincount(group, losses, groups).tolist())
        statistics = {m.name: np.asarray(m.statistics(logits, labels)) for m in metrics}
        return [replace(first, statistics=statistics), *rest]

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        each = list(tallies)
        statistics: dict[str, Any] = {}
        for name, values in (pair for tally in each for pair in tally.statistics.items()):
            statistics[name] = statistics.get(name, 0) + values
        return cls(
            np.sum([tally.examples for tally in each], axis=0),
            np.sum([tally.correct for tally in each], axis=0),
            sum(tally.summed_loss for tally in each),
            statistics,
        )

    @property
    def count(self) -> int:
        return int(self.examples.sum())

    @property
    def accuracy(self) -> float:
        return int(self.correct.sum()) / self.count

    @property
    def loss(self) -> float:
        return self.summed_loss / self.count

    def to_plain(self) -> list[object]:
        statistics = {name: values.tolist() for name, values in self.statistics.items()}
        return [self.examples.tolist(), self.correct.tolist(), self.summed_loss, statistics]

    @classmethod
    def from_plain(cls, plain: Any, like: "Tally", optional: Collection[str] = ()) -> "Tally":
        """Raises `ValueError` unless it is a possible tally, of the same form as `like`.

        It may lack the statistics that `optional` names.
        """
        examples, correct, loss, given = plain
        names = [name for name in like.statistics if name in given or name not in optional]
        statistics = {name: np.array(given[name], float) for name in names}
        counts = np.array([examples, correct], np.int64)
        shapes = [(own.shape, like.statistics[name].shape) for name, own in statistics.items()]
        if counts.shape[1:] != like.examples.shape or any(a != b for a, b in shapes):
            raise ValueError("its tally has the wrong shape")
        if (counts < 0).any() or (counts[1] > counts[0]).any() or not 0 < counts.max() < 2**40:
            raise ValueError("its counts are impossible")
        return cls(counts[0], counts[1], float(loss), statistics)
