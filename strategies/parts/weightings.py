"""Weighted averages of the clients' models, summed in float64 one update at a time.

K is the set of kept clients, w is the global model, and w_k is the model that client k returns.
Client k has n_k examples, and p_k = n_k / Σn is its share of the examples of all N clients.
"""

import logging
from abc import abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor

from clients.protocol import Tensors, Update
from clients.update_stack import UpdateStack, add_weighted_rows
from clients.vector import Vector, pairs, send
from clients.weights import Role
from strategies.parts import Federation, Weighting

_log = logging.getLogger(__name__)


class WeightedMean(Weighting):
    """The base class of weightings that give each client's model one scalar weight.

    A subclass implements `weight`. With w_k for the model of client k, the average is::

        Σ weight_k · w_k / Σ weight_k

    The sum is taken in float64, one update at a time. Float buffers always take this mean. `Stale`
    and `Pdp` normalise the trainable tensors in another way.
    """

    only_reads_updates = True
    """Whether this class never changes an update's tensors in place. It is not inherited."""

    @abstractmethod
    def weight(self, update: Update) -> float:
        """Return the weight of one client's update in the mean.

        The weights need not sum to 1, because the mean divides by their sum.

        Args:
            update: The update, with the client's id, its number of examples and its extras.
        """

    def _rescale(self, summed: Tensor, total: float, count: int, current: Tensor) -> None:
        """Turn the weighted sum of `count` clients' trainable values into a mean, in place."""
        summed.div_(total)

    def average(self, updates: Iterable[Update], current: Tensors) -> Tensors:
        sums = Vector.of(current).zeros(torch.float64)
        total, count = 0.0, 0
        for update in updates:
            weight = self.weight(update)
            for summed, values in pairs(sums, update.tensors):
                summed.add_(values, alpha=weight)
            total, count = total + weight, count + 1
        return self._divided(sums, total, count, current)

    def _mean_of_stacks(
        self, weighted: Iterable[tuple[UpdateStack, list[int]]], current: Tensors
    ) -> Tensors:
        """Average stacks of updates, each of which comes with the weights of its rows."""
        sums = Vector.of(current).zeros(torch.float64)
        total, count = 0.0, 0
        for stack, weights in weighted:
            factors = torch.tensor(weights, dtype=torch.float64)
            for name, summed in sums.items():
                factors = send(factors, summed.device)
                add_weighted_rows(summed, stack.tensors[name], factors)
            total, count = total + sum(weights), count + len(stack)
        return self._divided(sums, total, count, current)

    def _divided(self, sums: Vector, total: float, count: int, current: Tensors) -> Tensors:
        trainable = sums.only(self.federation.layout.names(Role.TRAINABLE))
        for summed, w in pairs(trainable, current):
            self._rescale(summed, total, count, w)
        for _, summed in sums.only(sums.keys() - trainable.keys()).parts:
            summed.div_(total)
        return sums


class Equal(WeightedMean, name="equal"):
    """The plain mean, in which every client counts equally.

    Over the models w_k of the kept clients K, it is::

        Σ_K w_k / |K|
    """

    only_reads_updates = True

    def weight(self, update: Update) -> float:
        return 1

    def average_stacks(self, stacks: Iterable[UpdateStack], current: Tensors) -> Tensors:
        return self._mean_of_stacks(((stack, [1] * len(stack)) for stack in stacks), current)


class Samples(WeightedMean, name="samples"):
    """The mean in which each client is weighted by its number of examples, as in FedAvg.

    Over the kept clients K, with models w_k and n_k examples, it is::

        Σ_K n_k w_k / Σ_K n_k
    """

    weighs_by_size = True
    only_reads_updates = True

    def weight(self, update: Update) -> float:
        return update.examples

    def average_stacks(self, stacks: Iterable[UpdateStack], current: Tensors) -> Tensors:
        return self._mean_of_stacks(((stack, stack.examples) for stack in stacks), current)


class _ByPopulation(Samples):
    def start(self, federation: Federation) -> None:
        super().start(federation)
        self._examples = federation.total_examples()


class Stale(_ByPopulation, name="stale"):
    """The mean over all clients, in which absent clients count with the old global model w.

    With w_k for the model of a kept client k in K, and p_k for its share of the examples of all
    clients, it is::

        Σ_K p_k w_k + (1 − Σ_K p_k) w
    """

    def _rescale(self, summed: Tensor, total: float, count: int, current: Tensor) -> None:
        summed.add_(current, alpha=self._examples - total).div_(self._examples)


class Pdp(_ByPopulation, name="pdp"):
    """The average that weights each client by its share of the whole population's examples.

    With w_k for the model of a kept client k in K, and p_k for its share of the examples of all N
    clients, it is::

        (N/|K|) Σ_K p_k w_k

    The weights sum to 1 only in expectation. If the clients differ in size, a round can therefore
    rescale the whole model. A warning is logged the first time that the sum is far from 1.
    """

    _warned = False

    def _rescale(self, summed: Tensor, total: float, count: int, current: Tensor) -> None:
        divisor = count * self._examples / len(self.federation.sizes)
        if not self._warned and not 2 / 3 <= total / divisor <= 3 / 2:
            self._warned = True
            _log.warning(
                "The pdp weights of this round sum to %.2f, which rescales the whole model. "
                "With clients of unequal size, the weighting samples is safer.",
                total / divisor,
            )
        summed.div_(divisor)
