"""Weighted averages of the kept clients K, summed as a stream in float64.

Client k has n_k examples, and p_k = n_k / Σn over all N clients.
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
    """Σ weight_k · w_k / Σ weight_k. Buffers always take this; `rescale` may alter the rest."""

    only_reads_updates = True

    @abstractmethod
    def weight(self, update: Update) -> float: ...

    def _rescale(self, summed: Tensor, total: float, count: int, current: Tensor) -> None:
        """Make the weighted sum of `count` clients' trainable values their average, in place."""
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
        """Each stack comes with the weights of its rows."""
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
    """Σ_K w_k / |K|"""

    only_reads_updates = True

    def weight(self, update: Update) -> float:
        return 1

    def average_stacks(self, stacks: Iterable[UpdateStack], current: Tensors) -> Tensors:
        return self._mean_of_stacks(((stack, [1] * len(stack)) for stack in stacks), current)


class Samples(WeightedMean, name="samples"):
    """Σ_K n_k w_k / Σ_K n_k"""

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
    """Σ_K p_k w_k + (1 − Σ_K p_k) w: absent clients count as if they had returned w."""

    def _rescale(self, summed: Tensor, total: float, count: int, current: Tensor) -> None:
        summed.add_(current, alpha=self._examples - total).div_(self._examples)


class Pdp(_ByPopulation, name="pdp"):
    """(N/|K|) Σ_K p_k w_k. The weights sum to 1 only in expectation."""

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
