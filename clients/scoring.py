"""Scores as sums, which add up over clients without any prediction leaving one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from clients.examples import Examples


@torch.no_grad()
def predict(model: nn.Module, examples: Examples, batch_size: int) -> Tensor:
    """Plain logits. The batch size can change the last bits, so callers keep it fixed."""
    model.eval()
    return torch.cat([model(batch.inputs) for batch in examples.in_order(batch_size)])


@dataclass(frozen=True)
class Tally:
    """Examples and correct answers per class, and the summed loss."""

    examples: NDArray[np.int64]
    correct: NDArray[np.int64]
    summed_loss: float

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor) -> "Tally":
        return cls.per_group(logits, labels, [len(labels)])[0]

    @classmethod
    def per_group(cls, logits: Tensor, labels: Tensor, sizes: list[int]) -> list["Tally"]:
        """One tally for each run of `sizes` consecutive examples."""
        logits, labels = logits.cpu().double(), labels.cpu()
        losses = functional.cross_entropy(logits, labels, reduction="none").numpy()
        right = (logits.argmax(1) == labels).numpy()
        groups, classes = len(sizes), logits.shape[1]
        group = np.repeat(np.arange(groups), sizes)
        cell = group * classes + labels.numpy()
        examples = np.bincount(cell, minlength=groups * classes).reshape(groups, classes)
        correct = np.bincount(cell[right], minlength=groups * classes).reshape(groups, classes)
        return list(map(cls, examples, correct, np.bincount(group, losses, groups).tolist()))

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        each = list(tallies)
        return cls(
            np.sum([tally.examples for tally in each], axis=0),
            np.sum([tally.correct for tally in each], axis=0),
            sum(tally.summed_loss for tally in each),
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
        return [self.examples.tolist(), self.correct.tolist(), self.summed_loss]

    @classmethod
    def from_plain(cls, plain: Any, classes: int) -> "Tally":
        """Raises `ValueError` unless it is a possible tally."""
        examples, correct, loss = plain
        tally = cls(np.array(examples, np.int64), np.array(correct, np.int64), float(loss))
        if not tally.examples.shape == tally.correct.shape == (classes,):
            raise ValueError(f"a tally must have {classes} classes")
        if (tally.correct < 0).any() or (tally.correct > tally.examples).any() or tally.count < 1:
            raise ValueError("its counts are impossible")
        return tally
