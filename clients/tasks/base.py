"""A task: what a target is, the loss, and scores from sums that add up over clients."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clients.batch import Batch, masked_mean
from clients.metrics import Metric
from clients.scoring import Tally
from clients.tasks.targets import KINDS, Groups, Shape, TargetKind, Targets, widened

TASK_SUM = "task/"


class Task(ABC):
    """What is learnt. A subclass gives `losses`; and `sums`, if it has scores besides the loss.

    A model is scored in three steps, so that no prediction has to leave a client:

        each batch's outputs → `condense_outputs` → one row for each example
        all rows → `tally_examples` → sums, which add up over clients
        the total → `scores_of_tally` → scores by name
    """

    targets: ClassVar[Targets] = "number"
    """What the data must give it for each example:

    - "class": the index of a class
    - "labels": a row of 0 and 1
    - "number": a row of numbers, or an array of any shape, as it is stored
    - "standardised": a row of numbers, each column with mean 0 and standard deviation 1
    - "token": the next token after each input token
    - "response": the same where that token is part of a response, and −1 elsewhere
    - "mask": H×W indices of classes
    """
    main_score: ClassVar[str] = "loss"
    """What selection, early stopping, sweeps and reports go by, unless told otherwise."""
    lower_is_better: ClassVar[tuple[str, ...]] = ()
    """Such scores, besides the loss."""

    texts_per_pass = 25
    """How many texts of like length are scored together. A run lowers it for long outputs."""

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each example's loss. Stacked clients add a leading axis, so count axes from the end."""

    def sums(self, outputs: Tensor, labels: Tensor) -> Mapping[str, Tensor]:
        """Totals over these examples, in shapes that do not depend on their number.

        The outputs are float64, and so are the labels, unless they are arrays of whole numbers.
        """
        return {}

    def scores(self, sums: Mapping[str, NDArray[Any]], count: int) -> Mapping[str, float]:
        """From the `sums` of `count` examples. By default each sum is a score, as a mean."""
        return {name: float(total) / count for name, total in sums.items()}

    # The data and the model

    @property
    def target_kind(self) -> TargetKind:
        """What follows from `targets`."""
        return KINDS[self.targets]

    def outputs(self, targets: int) -> int:
        """How many outputs a model needs for that many classes or target columns."""
        return targets

    def required_output_shape(self, target_shape: Shape, outputs: int) -> Shape | None:
        """What a model must return for one example. It is checked before training.

        Args:
            target_shape: The shape of one example's target.
            outputs: What `outputs` has returned.

        Returns:
            The shape, or None to take any output that `losses` takes.
        """
        return self.target_kind.output_shape(target_shape, outputs)

    def partition_groups(self, labels: NDArray[Any], names: Sequence[str]) -> Groups | None:
        """What a partition skews by, in place of the class.

        Args:
            labels: The targets of all examples.
            names: The names of the classes or target columns.

        Returns:
            Each example's group, counted from 0, and the groups' names; or None without groups.
        """
        return self.target_kind.groups(labels, names)

    # Training

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The mean over a batch."""
        return masked_mean(self.losses(widened(outputs), batch.labels), batch.mask)

    def mean_square_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The mean of the squared losses, for a sampler that `needs_losses`."""
        return masked_mean(self.losses(widened(outputs), batch.labels).square(), batch.mask)

    def batch_share(self, part: Batch, whole: Batch) -> float | Tensor:
        """What the mean loss of a micro-batch counts for in the mean loss of its batch."""
        return len(part.labels) / len(whole.labels)

    # Scoring

    def condense_outputs(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """What `tally_examples` needs of a batch's outputs, with a first axis of examples.

        By default it is the outputs themselves. Override both methods where the outputs for a
        whole test set would not fit in memory.
        """
        return widened(outputs)

    def tally_examples(
        self, rows: Tensor, labels: Tensor, sizes: list[int], metrics: Sequence[Metric]
    ) -> list[Tally]:
        """Add up the condensed outputs of several clients.

        Args:
            rows: What `condense_outputs` has returned, joined in the order of the clients.
            labels: The targets of the same examples.
            sizes: How many of the examples each client has.
            metrics: The config's further metrics.

        Returns:
            One tally for each client. The first may carry the sums of all.
        """
        outputs, labels = rows.cpu().double(), labels.cpu()
        are_indices = labels.ndim > 2 and not labels.is_floating_point()
        labels = labels.to(torch.int64 if are_indices else torch.float64)
        losses, sums = self.losses(outputs, labels), self.sums(outputs, labels)
        first, *rest = self.tallies_from_sums(losses, sums, sizes)
        statistics = {m.name: np.asarray(m.statistics(outputs, labels)) for m in metrics}
        return [replace(first, statistics=statistics | first.statistics), *rest]

    def tallies_from_sums(
        self, losses: Tensor, sums: Mapping[str, Tensor], sizes: list[int]
    ) -> list[Tally]:
        """For `tally_examples`: from each example's loss, and the sums that `scores` is to get."""
        client = np.repeat(np.arange(len(sizes)), sizes)
        summed_losses = np.bincount(client, losses.numpy(), len(sizes)).tolist()
        counts = np.array(sizes, np.int64)[:, None]
        first, *rest = map(Tally, counts, np.zeros_like(counts), summed_losses)
        statistics = {TASK_SUM + name: np.asarray(total) for name, total in sums.items()}
        return [replace(first, statistics=statistics), *rest]

    def scores_of_tally(self, tally: Tally) -> dict[str, float]:
        """All scores by name, with the loss among them."""
        found = tally.statistics.items()
        sums = {
            name.removeprefix(TASK_SUM): each for name, each in found if name.startswith(TASK_SUM)
        }
        with np.errstate(divide="ignore", invalid="ignore"):
            own = self.scores(sums, tally.count)
        return {**{name: float(value) for name, value in own.items()}, "loss": tally.loss}
