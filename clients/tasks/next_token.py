"""Predicting the next token of a sequence, by cross-entropy. A negative label is padding.

The loss and accuracy are means over real tokens, and perplexity = exp(loss).
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from clients.batch import Batch
from clients.metrics import Metric
from clients.scoring import Tally
from clients.tasks.base import Task
from clients.tasks.targets import Targets


class NextToken(Task):
    """The task `next_token`, which predicts the token after each token of a sequence.

    The model returns logits of shape (N, length, vocabulary), and the labels have the shape (N,
    length). A negative label marks padding. The loss is cross-entropy. The scores are `accuracy`,
    which is the main score, `loss` and `perplexity`. Accuracy and loss are means over the real
    tokens, and perplexity is exp(loss).
    """

    targets: ClassVar[Targets] = "token"
    main_score = "accuracy"
    lower_is_better = ("perplexity",)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of each token, in the shape of `labels`. Padding has the loss 0."""
        flat = outputs.flatten(0, -2), labels.clamp(min=-1).flatten()
        return functional.cross_entropy(*flat, ignore_index=-1, reduction="none").view_as(labels)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self.losses(_wide(outputs), batch.labels).sum() / _real(batch)

    def mean_square_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self.losses(_wide(outputs), batch.labels).square().sum() / _real(batch)

    def batch_share(self, part: Batch, whole: Batch) -> Tensor:
        return (part.labels >= 0).sum() / _real(whole)

    def condense_outputs(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Reduce each sequence to its number of tokens, of right tokens, and its summed loss.

        The result has the shape (N, 3). The logits of a whole split would not fit in memory.
        """
        logits = _wide(outputs)
        each = labels >= 0, logits.argmax(-1) == labels, self.losses(logits, labels)
        return torch.stack([values.double().sum(-1) for values in each], dim=1)

    def tally_examples(
        self, rows: Tensor, labels: Tensor, sizes: list[int], metrics: Sequence[Metric]
    ) -> list[Tally]:
        group = np.repeat(np.arange(len(sizes)), sizes)
        *counts, losses = (np.bincount(group, own, len(sizes)) for own in rows.cpu().numpy().T)
        tokens, right = (own.astype(np.int64)[:, None] for own in counts)
        return list(map(Tally, tokens, right, losses.tolist()))

    def scores_of_tally(self, tally: Tally) -> dict[str, float]:
        perplexity = math.exp(tally.loss) if tally.loss < 700 else math.inf
        return {"accuracy": tally.accuracy, "perplexity": perplexity, "loss": tally.loss}


def _wide(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _real(batch: Batch) -> Tensor:
    return (batch.labels >= 0).sum().clamp(min=1)
