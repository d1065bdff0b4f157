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
