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
    """What the model learns: the kind of target, the loss, and the scores.

    A subclass implements `losses`. If it has scores besides the loss, it also implements `sums`.

    A model is scored in three steps, so that no prediction has to leave a client::

        each batch's outputs → condense_outputs → one row for each example
        all rows → tally_examples → sums, which add up over clients
        the total → scores_of_tally → scores by name
    """

    targets: ClassVar[Targets] = "number"
    """The kind of target that the data must give for each example.

    - "class": the index of a class
    - "labels": a row of 0 and 1
    - "number": a row of numbers, or an array of any shape, as it is stored
    - "standardised": a row of numbers, each column with mean 0 and standard deviation 1
    - "token": the next token after each input token
    - "response": the next token where that token is part of a response, and −1 elsewhere
    - "mask": H×W indices of classes
    """
    main_score: ClassVar[str] = "loss"
    """The score that model selection, early stopping, sweeps and reports use by default."""
    lower_is_better: ClassVar[tuple[str, ...]] = ()
    """The names of the scores for which lower is better. The loss need not be listed."""

    texts_per_pass = 25
    """How many texts of similar length are scored together. A run lowers it for long outputs."""

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of each example.

        A stack of K clients adds a leading axis to both arguments, so count axes from the end.

        Args:
            outputs: The model's outputs for N examples, usually of shape (N, outputs).
            labels: The targets, of shape (N, ...), in the form that `targets` names.

        Returns:
            The losses, of shape (N,), or (K, N) in a stack.
        """

    def sums(self, outputs: Tensor, labels: Tensor) -> Mapping[str, Tensor]:
        """Compute the totals over some examples from which `scores` computes the scores.

        Args:
            outputs: The model's outputs for N examples, in float64.
            labels: The targets. They are float64 too, unless they are class indices or arrays of
                whole numbers, such as masks.

        Returns:
            Tensors by name, whose shapes do not depend on N. By default there are none.
        """
        return {}

    def scores(self, sums: Mapping[str, NDArray[Any]], count: int) -> Mapping[str, float]:
        """Compute the scores from the totals. By default each total is divided by `count`.

        Args:
            sums: The results of `sums`, added over all clients.
            count: The number of examples that the totals cover.

        Returns:
            The scores by name, without the loss.
        """
        return {name: float(total) / count for name, total in sums.items()}

    # The data and the model

    @property
    def target_kind(self) -> TargetKind:
        """The properties and defaults that follow from `targets`."""
        return KINDS[self.targets]

    def outputs(self, targets: int) -> int:
        """Return the number of outputs that a model needs. By default it equals `targets`.

        Args:
            targets: The number of classes or target columns in the data.
        """
        return targets

    def required_output_shape(self, target_shape: Shape, outputs: int) -> Shape | None:
        """Return the shape that a model must output for one example. It is checked before training.

        Args:
            target_shape: The shape of one example's target.
            outputs: The number that `outputs` has returned.

        Returns:
            The shape, or None to accept any output that `losses` accepts.
        """
        return self.target_kind.output_shape(target_shape, outputs)

    def partition_groups(self, labels: NDArray[Any], names: Sequence[str]) -> Groups | None:
        """Put the examples into groups, which a non-IID partition uses in place of classes.

        Args:
            labels: The targets of all examples.
            names: The names of the classes or target columns.

        Returns:
            Each example's group, counted from 0, and the groups' names; or None without groups.
        """
        return self.target_kind.groups(labels, names)

    # Training

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Compute the training loss of a mini-batch. By default it is the mean of `losses`.

        Args:
            outputs: The model's outputs for the batch.
            batch: Gives the labels, and the mask that leaves a stack's padding out of the mean.

        Returns:
            A scalar tensor, or a tensor of shape (K,) in a stack of K clients.
        """
        return masked_mean(self.losses(widened(outputs), batch.labels), batch.mask)

    def mean_square_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Compute the mean of the squared losses, for a sampler that sets `needs_losses`.

        The arguments and the shape of the result are those of `loss`.
        """
        return masked_mean(self.losses(widened(outputs), batch.labels).square(), batch.mask)

    def batch_share(self, part: Batch, whole: Batch) -> float | Tensor:
        """Return the weight of a micro-batch's mean loss in the mean loss of its mini-batch.

        Args:
            part: The micro-batch.
            whole: The mini-batch that it was cut from.

        Returns:
            The weight. By default it is the micro-batch's share of the examples.
        """
        return len(part.labels) / len(whole.labels)

    # Scoring

    def condense_outputs(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Reduce a batch's outputs to what `tally_examples` needs.

        By default it keeps all the outputs. Override both methods if the outputs for a whole test
        set would not fit in memory.

        Args:
            outputs: The model's outputs for a batch.
            labels: The batch's targets.

        Returns:
            A tensor with one row for each example.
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
        """Build the result of `tally_examples` from losses and totals.

        Args:
            losses: Each example's loss, of shape (N,), on the CPU and in the order of the clients.
            sums: The totals over all N examples, which `scores` will get.
            sizes: How many of the examples each client has.

        Returns:
            One tally for each client. The first holds `sums`.
        """
        client = np.repeat(np.arange(len(sizes)), sizes)
        summed_losses = np.bincount(client, losses.numpy(), len(sizes)).tolist()
        counts = np.array(sizes, np.int64)[:, None]
        first, *rest = map(Tally, counts, np.zeros_like(counts), summed_losses)
        statistics = {TASK_SUM + name: np.asarray(total) for name, total in sums.items()}
        return [replace(first, statistics=statistics), *rest]

    def scores_of_tally(self, tally: Tally) -> dict[str, float]:
        """Compute all of the task's scores from a tally.

        Args:
            tally: A tally from `tally_examples`, or the total of several.

        Returns:
            The scores by name, including "loss".
        """
        found = tally.statistics.items()
        sums = {
            name.removeprefix(TASK_SUM): each for name, each in found if name.startswith(TASK_SUM)
        }
        with np.errstate(divide="ignore", invalid="ignore"):
            own = self.scores(sums, tally.count)
        return {**{name: float(value) for name, value in own.items()}, "loss": tally.loss}
