"""Any number of labels for each example, by binary cross-entropy. A logit above 0 means yes.

F1 = 2·right / (true + predicted). The micro F1 counts all labels together, and the macro F1 is the
mean of each label's F1. As in scikit-learn, a label that is neither true nor predicted anywhere has
an F1 of 0.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from clients.tasks.base import Task


class Multilabel(Task):
    """The task `multilabel`, in which each example has any number of labels.

    The model returns logits of shape (N, labels), and the targets are 0 or 1 in the same shape. The
    loss is binary cross-entropy, and a logit above 0 predicts the label. The scores are `micro_f1`,
    which is the main score, `macro_f1` and `loss`.
    """

    targets = "labels"
    main_score = "micro_f1"

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        wanted = labels.to(outputs.dtype).expand_as(outputs)
        each = functional.binary_cross_entropy_with_logits(outputs, wanted, reduction="none")
        return each.mean(-1)

    def sums(self, outputs: Tensor, labels: Tensor) -> Mapping[str, Tensor]:
        predicted = outputs > 0
        return {"right": (labels * predicted).sum(0), "either": (labels + predicted).sum(0)}

    def scores(self, sums: Mapping[str, NDArray[Any]], count: int) -> Mapping[str, float]:
        right, either = sums["right"], sums["either"]
        return {
            "micro_f1": 2 * right.sum() / max(either.sum(), 1),
            "macro_f1": np.mean(2 * right / either.clip(min=1)),
        }
