"""Predicting real numbers, by the squared error of standardised targets.

    mae = mean |ŷ − y|      rmse = √mean (ŷ − y)²      r2 = 1 − Σ(ŷ − y)² / Σ(y − ȳ)²

y is a target, ŷ its prediction, and ȳ the mean target. The scores are in the targets' original
units. With several targets, each score is the mean over them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from clients.tasks.base import Task


class Regression(Task):
    """The task `regression`, which predicts one or more real numbers for each example.

    The outputs and the standardised targets both have the shape (N, targets). The loss is the mean
    squared error. The other scores are `r2`, which is the main score, and `mae` and `rmse`, which
    are in the targets' original units. With several targets, each score is the mean over them.
    """

    targets = "standardised"
    main_score = "r2"
    lower_is_better = ("mae", "rmse")
    deviations: Sequence[float] = (1.0,)
    """The standard deviation that each target was divided by. A run sets it from its data."""

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - labels).square().mean(-1)

    def sums(self, outputs: Tensor, labels: Tensor) -> Mapping[str, Tensor]:
        errors = outputs - labels
        each = {"|e|": errors.abs(), "e²": errors.square(), "y": labels, "y²": labels.square()}
        return {name: values.sum(0) for name, values in each.items()}

    def scores(self, sums: Mapping[str, NDArray[Any]], count: int) -> Mapping[str, float]:
        spread = sums["y²"] - sums["y"] ** 2 / count
        # Targets that are all alike leave only a rounding error here, and have no r2.
        spread = np.where(spread > 1e-12 * sums["y²"], spread, np.nan)
        return {
            "r2": np.mean(1 - sums["e²"] / spread),
            "mae": np.mean(sums["|e|"] / count * self.deviations),
            "rmse": np.mean(np.sqrt(sums["e²"] / count) * self.deviations),
        }
