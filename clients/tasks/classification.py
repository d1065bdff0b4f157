"""One class for each example, by cross-entropy. Its scores are accuracy and loss."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from clients.batch import Batch
from clients.losses import cross_entropy
from clients.metrics import Metric
from clients.scoring import Tally
from clients.tasks.base import Task


class Classification(Task):
    """The task `classification`, in which each example has one class.

    The model returns logits of shape (N, classes), and the labels are class indices of shape (N,).
    The loss is cross-entropy. The scores are `accuracy`, which is the main score, and `loss`.
    """

    targets = "class"
    main_score = "accuracy"

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        flat = functional.cross_entropy(outputs.flatten(0, -2), labels.flatten(), reduction="none")
        return flat.view_as(labels)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        if type(self).losses is Classification.losses:
            return cross_entropy(outputs, batch)
        return super().loss(outputs, batch)

    def condense_outputs(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return outputs

    def tally_examples(
        self, rows: Tensor, labels: Tensor, sizes: list[int], metrics: Sequence[Metric]
    ) -> list[Tally]:
        """Tally as `Task` does, and also count each class's examples and correct predictions."""
        logits, labels = rows.cpu().double(), labels.cpu()
        by_class = Tally.per_group(logits, labels, sizes, metrics)
        own = self.tallies_from_sums(self.losses(logits, labels), self.sums(logits, labels), sizes)
        return [
            replace(
                counted,
                summed_loss=summed.summed_loss,
                statistics=counted.statistics | summed.statistics,
            )
            for counted, summed in zip(by_class, own, strict=True)
        ]

    def scores_of_tally(self, tally: Tally) -> dict[str, float]:
        return {"accuracy": tally.accuracy, **super().scores_of_tally(tally)}
