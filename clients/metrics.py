"""Scores beyond accuracy, each computed from statistics that add up over clients."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Metric(ABC):
    """A score that is reported beside the task's own, such as the macro F1 score.

    A metric is computed in two steps, so that no prediction has to leave a client. `statistics`
    reduces some examples to an array. The arrays of all clients are added, and `value` turns their
    sum into the score.
    """

    name: ClassVar[str]
    """The metric's name. Its scores are reported as `val_NAME`, `test_NAME` and so on."""
    lower_is_better: ClassVar[bool] = False
    """Whether a lower value is the better one."""

    @abstractmethod
    def statistics(self, logits: Tensor, labels: Tensor) -> NDArray[Any]:
        """Reduce the predictions for N examples to an array that can be summed over clients.

        Args:
            logits: The model's outputs, in float64 on the CPU. In classification their shape is (N,
                classes).
            labels: The targets. In classification, class indices of shape (N,).

        Returns:
            An array whose shape may depend on the number of classes, but not on N.
        """

    @abstractmethod
    def value(self, summed: NDArray[Any]) -> float:
        """Compute the score from summed statistics.

        Args:
            summed: The sum of the arrays that `statistics` returned.

        Returns:
            The score, or NaN if it is not defined for these examples.
        """


class _FromCounts(Metric):
    def statistics(self, logits: Tensor, labels: Tensor) -> NDArray[Any]:
        """Count each class's examples, predictions and right predictions, as (3, classes)."""
        predicted = logits.argmax(1)
        groups = labels, predicted, labels[predicted == labels]
        return np.stack([np.bincount(group, minlength=logits.shape[1]) for group in groups])


class MacroF1(_FromCounts):
    """The metric `macro_f1`, the mean F1 score of the classes that occur or are predicted."""

    name = "macro_f1"

    def value(self, summed: NDArray[Any]) -> float:
        examples, predicted, right = summed[:, summed[:2].any(axis=0)]
        return float(np.mean(2 * right / (examples + predicted)))


class BalancedAccuracy(_FromCounts):
    """The metric `balanced_accuracy`, the mean recall of the classes that occur."""

    name = "balanced_accuracy"

    def value(self, summed: NDArray[Any]) -> float:
        examples, _, right = summed[:, summed[0] > 0]
        return float(np.mean(right / examples))


class _Rate(_FromCounts):
    def __init__(self, positive: int | None = None) -> None:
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
    """The metric `sensitivity`, the share of positive examples that are predicted positive.

    Args:
        positive: The index of the positive class. With two classes the default is the second. With
            more, the default is to take each class against the rest and average the scores.
    """

    name = "sensitivity"

    def value(self, summed: NDArray[Any]) -> float:
        examples, _, right = summed
        return self._mean_share(right, examples, examples > 0)


class Specificity(_Rate):
    """The metric `specificity`, the share of negative examples that are predicted negative.

    Args:
        positive: The index of the positive class. With two classes the default is the second. With
            more, the default is to take each class against the rest and average the scores.
    """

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
        """Sum the examples, right predictions and probabilities in each bin, as (3, 15)."""
        confidence, predicted = logits.softmax(1).nan_to_num(0).max(1)
        bins = ((confidence * self._BINS).ceil() - 1).clamp(0, self._BINS - 1).long()
        columns = torch.ones_like(confidence), (predicted == labels).double(), confidence
        return np.stack([np.bincount(bins, column, self._BINS) for column in columns])

    def value(self, summed: NDArray[Any]) -> float:
        examples, right, confidence = summed
        return float(np.abs(right - confidence).sum() / examples.sum())


class Auroc(Metric):
    """The metric `auroc`, the area under the ROC curve.

    Each class is taken against the rest, and the areas are averaged over the classes. They are
    computed from histograms of the log-odds, so a positive and a negative example in the same bin
    count as a tie. The bins are finest around the odds of a blind guess, where the scores of an
    untrained model crowd together.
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
