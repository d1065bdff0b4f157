"""A class for each pixel, by cross-entropy. A model returns N×classes×H×W logits.

For each class, over all pixels of all images, with P the pixels that are predicted to have it and
T those that truly have it:

    dice = 2·|P ∩ T| / (|P| + |T|)        iou = |P ∩ T| / |P ∪ T|

Each score is the mean over the classes but class 0, which is the background. A class that is
neither true nor predicted anywhere is left out too.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clients.metrics import Metric
from clients.scoring import Tally
from clients.tasks.base import Task


class Segmentation(Task):
    """The task `segmentation`, which predicts a class for each pixel of an image.

    The model returns logits of shape (N, classes, H, W), and the labels are class indices of shape
    (N, H, W). The loss is cross-entropy. The other scores are `dice`, which is the main score, and
    `iou`. Both are means over the classes, without class 0 (the background) and without classes
    that are neither present nor predicted.
    """

    targets = "mask"
    main_score = "dice"

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Compute each image's mean cross-entropy over its pixels.

        torch's own cross-entropy for images is not used, because it is not deterministic on a GPU.
        """
        is_true = _one_hot(labels, outputs.shape[-3])
        return -outputs.log_softmax(-3).where(is_true, 0).sum(-3).mean((-2, -1))

    def condense_outputs(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Reduce each image to a row of 1 + 2·classes numbers.

        The row holds the image's loss, then `|P ∩ T|` for each class, then `|P| + |T|` for each
        class. P are the pixels that are predicted to have the class, and T those that have it.
        """
        logits, classes = super().condense_outputs(outputs, labels), outputs.shape[1]
        predicted, true = _one_hot(logits.argmax(1), classes), _one_hot(labels, classes)
        overlap, sizes = (predicted & true).sum((2, 3)), predicted.sum((2, 3)) + true.sum((2, 3))
        columns = self.losses(logits, labels)[:, None], overlap, sizes
        return torch.cat([column.double() for column in columns], dim=1)

    def tally_examples(
        self, rows: Tensor, labels: Tensor, sizes: list[int], metrics: Sequence[Metric]
    ) -> list[Tally]:
        rows = rows.cpu()
        overlap, both_sizes = rows[:, 1:].sum(0).chunk(2)
        return self.tallies_from_sums(rows[:, 0], {"overlap": overlap, "sizes": both_sizes}, sizes)

    def scores(self, sums: Mapping[str, NDArray[Any]], count: int) -> Mapping[str, float]:
        occurs = sums["sizes"][1:] > 0
        if not occurs.any():
            return {"dice": math.nan, "iou": math.nan}
        overlap, sizes = sums["overlap"][1:][occurs], sums["sizes"][1:][occurs]
        return {"dice": np.mean(2 * overlap / sizes), "iou": np.mean(overlap / (sizes - overlap))}


def _one_hot(masks: Tensor, classes: int) -> Tensor:
    """From …×H×W indices to …×classes×H×W truth values."""
    return masks.unsqueeze(-3) == torch.arange(classes, device=masks.device)[:, None, None]
