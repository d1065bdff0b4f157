"""Scores kept as sums, which add up over clients, so that no prediction has to leave a client."""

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
    """The settings by which a client scores a model."""

    batch_size: int = 250
    """The number of examples in a batch during scoring."""
    metrics: Sequence[Metric] = ()
    """The metrics to compute besides the task's own scores."""
    after_training: bool = False
    """Whether the client also scores the model that it has just trained, on its hold-out."""


@dataclass(frozen=True)
class Tally:
    """The counts and sums from which scores are computed. Tallies add up over clients."""

    examples: NDArray[np.int64]
    """The number of examples of each class, of shape (classes,).

    A task without classes has a single entry, which counts its examples or its tokens.
    """
    correct: NDArray[np.int64]
    """The number of correct predictions for each class, in the shape of `examples`."""
    summed_loss: float
    """The sum of the examples' losses."""
    statistics: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Each metric's statistics under its name, and the task's `sums` under `task/NAME`."""

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor, metrics: Sequence[Metric] = ()) -> "Tally":
        """Tally a classifier's predictions, with cross-entropy as the loss.

        Args:
            logits: The model's outputs, of shape (N, classes).
            labels: The class indices, of shape (N,).
            metrics: The metrics whose statistics to include.

        Returns:
            The tally of all N examples.
        """
        return cls.per_group(logits, labels, [len(labels)], metrics)[0]

    @classmethod
    def per_group(
        cls, logits: Tensor, labels: Tensor, sizes: list[int], metrics: Sequence[Metric] = ()
    ) -> list["Tally"]:
        """Tally a classifier's predictions for consecutive groups of examples, such as clients.

        Args:
            logits: The model's outputs, of shape (N, classes).
            labels: The class indices, of shape (N,).
            sizes: The number of examples in each group. They sum to N.
            metrics: The metrics whose statistics to include.

        Returns:
            One tally for each group. The first holds the metrics' statistics of all the groups.
        """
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
        """Return the sum of the given tallies."""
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
        """The number of examples, over all classes."""
        return int(self.examples.sum())

    @property
    def accuracy(self) -> float:
        """The share of correct predictions, from 0 to 1."""
        return int(self.correct.sum()) / self.count

    @property
    def loss(self) -> float:
        """The mean loss of the examples."""
        return self.summed_loss / self.count

    def to_plain(self) -> list[object]:
        """Return the four fields as a list of plain values, which can be written as JSON."""
        statistics = {name: values.tolist() for name, values in self.statistics.items()}
        return [self.examples.tolist(), self.correct.tolist(), self.summed_loss, statistics]

    @classmethod
    def from_plain(cls, plain: Any, like: "Tally", optional: Collection[str] = ()) -> "Tally":
        """Rebuild a tally from the result of `to_plain`, and check that it is possible.

        Args:
            plain: The plain values, as a client sent them.
            like: A tally with the expected shapes and statistics.
            optional: The names of statistics that may be missing.

        Returns:
            The tally.

        Raises:
            ValueError: If a shape differs from that in `like`, or the counts are impossible.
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
