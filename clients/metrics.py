"""Scores beyond accuracy, each computed from statistics that add up over clients."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Metric(ABC):
    name: ClassVar[str]
    """Reported as val_NAME, test_NAME and so on."""
    lower_is_better: ClassVar[bool] = False

    @abstractmethod
    def statistics(self, logits: Tensor, labels: Tensor) -> NDArray[Any]:
        """An array whose shape depends only on the classes, and that may be summed over clients."""

    @abstractmethod
    def value(self, summed: NDArray[Any]) -> float:
        """The score. NaN if these examples do not define one."""


class _FromCounts(Metric):
    def statistics(self, logits: Tensor, labels: Tensor) -> NDArray[Any]:
        """Per class: examples, predictions, and right predictions."""
        predicted = logits.argmax(1)
        groups = labels, predicted, labels[predicted == labels]
        return np.stack([np.bincount(group, minlength=logits.shape[1]) for group in groups])


class MacroF1(_FromCounts):
    """Over the classes that occur or are predicted."""

    name = "macro_f1"

    def value(self, summed: NDArray[Any]) -> float:
        examples, predicted, right = summed[:, summed[:2].any(axis=0)]
        return float(np.mean(2 * right / (examples + predicted)))


class BalancedAccuracy(_FromCounts):
    """The mean recall of the classes that occur."""

    name = "balanced_accuracy"

    def value(self, summed: NDArray[Any]) -> float:
        examples, _, right = summed[:, summed[0] > 0]
        return float(np.mean(right / examples))


class _Rate(_FromCounts):
    def __init__(self, positive: int | None = None) -> None:
        """Choose the class that counts as positive.

        Args:
            positive: Its index. By default it is the second of two classes. Of more classes, each
                is taken against the rest in turn, and the score is their mean.
        """
        self.positive = positive

    def statistics(self, logits: Tensor, labels: Tensor) -> NDArray[Any]:
        if self.positive is not None and self.positive not in range(logits.shape[1]):
            raise ValueError(f"positive is the index of a class, from 0 to {logits.shape[1] - 1}")
        return super().statistics(logits, labels)

    def _mean_share(self, hits: NDArray[Any], cases: NDArray[Any], occur: NDArray[Any]) -> float:
        positive = 1 if self.positive is None and len(cases) == 2 else self.positive
        counted = (cases > 0) & (occur if positive is None else np.arange(len(cases)) == positive)
        return float(np.mean(hits[counted] / cases[counted])) if counted.any() else math.nan


class Sensitivity(_Rate):
    """The share of the positive examples that are predicted to be positive."""

    name = "sensitivity"

    def value(self, summed: NDArray[Any]) -> float:
        examples, _, right = summed
        return self._mean_share(right, examples, examples > 0)


class Specificity(_Rate):
    """The share of the negative examples that are predicted to be negative."""

    name = "specificity"

    def value(self, summed: NDArray[Any]) -> float:
        examples, predicted, right = summed
        negatives = examples.sum() - examples
        return self._mean_share(negatives - (predicted - right), negatives, examples > 0)


class CalibrationError(Metric):
    """The expected calibration error of Guo et al. 2017, with 15 bins of equal width.

    The examples are binned by the probability of their predicted class. The score is the gap
    between a bin's accuracy and its mean probability, averaged over the examples.
    """

    name = "calibration_error"
    lower_is_better = True
    _BINS = 15

    def statistics(self, logits: Tensor, labels: Tensor) -> NDArray[Any]:
        """Per bin: examples, right predictions, and the summed probability."""
        confidence, predicted = logits.softmax(1).nan_to_num(0).max(1)
        bins = ((confidence * self._BINS).ceil() - 1).clamp(0, self._BINS - 1).long()
        columns = torch.ones_like(confidence), (predicted == labels).double(), confidence
        return np.stack([np.bincount(bins, column, self._BINS) for column in columns])

    def value(self, summed: NDArray[Any]) -> float:
        examples, right, confidence = summed
        return float(np.abs(right - confidence).sum() / examples.sum())


class Auroc(Metric):
    """One class against the rest, averaged over the classes, from histograms of log-odds.

    A pair that shares a bin counts as a tie. Bins are finest around the odds of a blind guess,
    where the scores of an untrained model crowd.
    """

    name = "auroc"
    _BINS, _REACH = 1024, 9.0

    def statistics(self, logits: Tensor, labels: Tensor) -> NDArray[Any]:
        classes = logits.shape[1]
        log_p = logits.log_softmax(1)
        odds = log_p - torch.log(-torch.expm1(log_p)) + math.log(classes - 1)
        position = torch.asinh(100 * odds).nan_to_num(0) / (2 * self._REACH) + 0.5
        bins = (position * self._BINS).clamp(0, self._BINS - 1).long()
        positive = labels[:, None] == torch.arange(classes)
        cells = (positive * classes + torch.arange(classes)) * self._BINS + bins
        return np.bincount(cells.ravel(), minlength=2 * classes * self._BINS).reshape(
            2, classes, -1
        )

    def value(self, summed: NDArray[Any]) -> float:
        negative, positive = summed[:, summed.any(axis=2).all(axis=0)].astype(float)
        beaten = negative.cumsum(axis=1) - negative / 2
        areas = (positive * beaten).sum(axis=1) / (positive.sum(axis=1) * negative.sum(axis=1))
        return float(areas.mean()) if len(areas) else math.nan
