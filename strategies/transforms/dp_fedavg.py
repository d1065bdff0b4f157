"""DP-FedAvg (McMahan et al. 2018), as a sampler and a weighting.

    each of the N clients joins a round with the probability m/N
    average = w + (Σ Δ_k · min(1, C/‖Δ_k‖) + N(0, (z·C)²)) / m

m is the expected cohort size, w is the global model, and Δ_k is the change that client k made to
it. C is the clipping norm, z is the noise multiplier, and N(0, ·) is Gaussian noise.

Adaptive clipping (Andrew et al. 2021) moves C towards the quantile γ of the norms. It uses b, a
noisy estimate of the share of updates that are not clipped. The count behind b has noise with the
standard deviation σ. To keep the ε that belongs to z, the sum of the updates then uses the
multiplier (z⁻² − (2σ)⁻²)^−½ in place of z.

    b = ½ + (Σ ([‖Δ_k‖ ≤ C] − ½) + N(0, σ²)) / m
    C ← C · exp(−rate · (b − γ))

To simulate a larger cohort M, as pfl does, both noises are multiplied by m/M.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from clients.protocol import Tensors, Update
from clients.transforms.flattener import Flattener
from clients.transforms.noise import NoiseSource
from clients.update_stack import UpdateStack
from clients.vector import blocks, norm
from strategies.parts import Sampler, Weighting


class Poisson(Sampler):
    def __init__(self, noise_source: NoiseSource) -> None:
        self._noise_source = noise_source

    def sample(self, server_round: int, count: int, rng: np.random.Generator) -> Iterable[int]:
        # This equals an independent coin flip for each client, but its time grows with the
        # cohort and not with the population.
        own, clients = (
            self._noise_source.generator("cohort", server_round),
            len(self.federation.sizes),
        )
        return own.choice(clients, own.binomial(clients, count / clients), replace=False)


@dataclass(frozen=True)
class Adaptation:
    quantile: float
    rate: float
    count_noise: float


class PrivateMean(Weighting):
    remembered = ("clip", "rounds")
    adds_noise = True
    only_reads_updates = True

    def __init__(
        self,
        flattener: Flattener,
        noise_source: NoiseSource,
        *,
        clip: float,
        multiplier: float,
        cohort: int,
        noise_cohort: int | None = None,
        adaptation: Adaptation | None = None,
    ) -> None:
        self._flattener, self._noise_source, self._cohort = flattener, noise_source, cohort
        self.clip, self.rounds, self._adaptation = clip, 0, adaptation
        self._scale = cohort / (noise_cohort or cohort)
        if adaptation and multiplier:
            if 2 * adaptation.count_noise <= multiplier:
                raise ValueError(f"must be above half the noise multiplier {multiplier:.3g}")
            multiplier = (multiplier**-2 - (2 * adaptation.count_noise) ** -2) ** -0.5
        self._multiplier = multiplier

    def average(self, updates: Iterable[Update], current: Tensors) -> Tensors:
        start = self._flattener.read(current)
        total, count = torch.zeros_like(start, dtype=torch.float64), start.new_zeros(())
        for update in updates:
            # The difference of two finite values can overflow.
            change = self._flattener.read(update.tensors).sub_(start).nan_to_num_()
            factor = (self.clip / norm(change)).clamp(max=1)
            for summed, values in zip(blocks(total), blocks(change), strict=True):
                summed.addcmul_(values, factor)
            count += torch.where(factor == 1, 0.5, -0.5)
        return self.with_noise(total, count, start, current)

    def average_stacks(self, stacks: Iterable[UpdateStack], current: Tensors) -> Tensors:
        start = self._flattener.read(current)
        total, count = torch.zeros_like(start, dtype=torch.float64), start.new_zeros(())
        for stack in stacks:
            changes = self._flattener.read_rows(stack.tensors).sub_(start).nan_to_num_().double()
            factors = (self.clip / torch.linalg.vector_norm(changes, dim=1)).clamp(max=1)
            total.addmv_(changes.T, factors)
            count += torch.where(factors == 1, 0.5, -0.5).sum()
        return self.with_noise(total, count, start, current)

    def with_noise(self, total: Tensor, count: Tensor, start: Tensor, current: Tensors) -> Tensors:
        """The average, from the sum of the clipped changes and the count for adaptive clipping."""
        self.rounds += 1
        rng = self._noise_source.generator("noise", self.rounds, hides=(total, count))
        noise = self._noise_source.gaussian(rng, start)
        total.add_(noise, alpha=self._scale * self._multiplier * self.clip)
        if adaptation := self._adaptation:
            noisy = float(count) + self._scale * rng.normal(0, adaptation.count_noise)
            error = 0.5 + noisy / self._cohort - adaptation.quantile
            self.clip *= float(np.exp(-adaptation.rate * error))
        return self._flattener.moved(current, total.div_(self._cohort).to(start.dtype))
