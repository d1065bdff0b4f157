"""Averaging for methods that send different models to different clients."""

from typing import Any

import torch
from torch import nn

from clients.compatibility.table import conflict_of
from clients.compatibility.traits import Trait
from clients.protocol import Tensors, Update
from clients.vector import Vector, as_vector, copy_into, pairs
from strategies.composed import ComposedStrategy
from strategies.parts.weightings import Equal, Samples


def refuse_unused_parts(method: type, options: dict[str, Any], *kinds: str) -> None:
    """Raise a ValueError if `options` has a part that the method would silently ignore."""
    for kind in kinds:
        if kind in options:
            raise ValueError(f"{method.__name__} averages in its own way, and takes no {kind}")


class OwnMeanStrategy(ComposedStrategy):
    """The base class of methods that compute their own means in `combine`.

    The weighting only decides what an update counts for: 1, or the client's number of examples.
    """

    only_reads_updates = True

    def __init__(self, model: nn.Module, **options: Any) -> None:
        refuse_unused_parts(type(self), options, "filter", "optimizer")
        super().__init__(model, **options)
        if type(self.weighting) not in (Equal, Samples):
            conflict = conflict_of(Trait.NO_PLAIN_MEAN, Trait.OWN_MEAN)
            raise ValueError(conflict.explain("this weighting", type(self).__name__))

    def weight_of(self, update: Update) -> int:
        """Return an update's weight in the mean. A client that was drawn twice counts twice."""
        weight = update.examples if self.weighting.weighs_by_size else 1
        return weight * max(self.cohort.count(update.client_id), 1)


class RunningMean:
    """A weighted mean of models, which are added one at a time.

    Float tensors are summed in float64. Integer buffers take their maximum instead of a mean.

    Args:
        like: A model with the names, shapes and dtypes of the tensors to average.
    """

    def __init__(self, like: Tensors) -> None:
        self._like = as_vector(like) or Vector.copy_of(like)
        inexact = self._like.inexact_names()
        self._sums = self._like.only(inexact).zeros(torch.float64)
        self._largest = self._like.only(set(self._like) - inexact).map(torch.clone)
        self.total = 0.0
        """The sum of the weights that have been added so far."""

    def add(self, model: Tensors, weight: float) -> None:
        """Add one model to the mean.

        Args:
            model: The model's tensors, under the names that `like` has.
            weight: The model's weight. The weights need not sum to 1.
        """
        for summed, values in pairs(self._sums, model):
            summed.add_(values, alpha=weight)
        for most, values in pairs(self._largest, model):
            most.copy_(torch.maximum(most, values) if self.total else values)
        self.total += weight

    def result(self) -> Vector:
        """Return the mean in the dtypes of `like`, or a copy of `like` if nothing was added."""
        mean = self._like.map(torch.clone)
        if self.total:
            copy_into(mean, self._sums.map(lambda summed: summed / self.total))
            copy_into(mean, self._largest)
        return mean
