"""Attacks, to test defences with. Δ is the change that an attacker's own training gives."""

from statistics import NormalDist
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from clients.batch import Batch
from clients.transforms.base import Attack, TransformContext

Scale = Annotated[float, Field(ge=0, le=1e30)]
_PATTERN = 4


class LabelFlip(Attack):
    """An attack that trains on wrong labels: with C classes, the label y becomes C − 1 − y."""

    needs_classes = True

    def poison(self, examples: Batch, classes: int, rng: np.random.Generator) -> Batch:
        if not classes:
            raise ValueError("label_flip needs a class for each example")
        return Batch(examples.inputs, classes - 1 - examples.labels)


class _Scaled(Attack):
    def __init__(self, scale: Scale = 1.0) -> None:
        self.scale = scale


class SignFlip(_Scaled):
    """An attack that reverses the change Δ from its training, and sends w − scale·Δ.

    Here w is the model that the attacker received.

    Args:
        scale: The factor on the reversed change.
    """

    def apply(self, change: Tensor, passage: TransformContext) -> Tensor:
        return -self.scale * change


class Noise(_Scaled):
    """An attack that sends the received model plus Gaussian noise, whatever it has learnt.

    Args:
        scale: The standard deviation of the noise on each weight.
    """

    def apply(self, change: Tensor, passage: TransformContext) -> Tensor:
        drawing = passage.torch_generator(change.device)
        return torch.empty_like(change).normal_(0, self.scale, generator=drawing)


class Ipm(_Scaled):
    """The attack by inner product manipulation (Xie et al. 2020).

    Every attacker sends w − scale·μ, where w is the received model and μ is the mean change of the
    round's honest clients.

    Args:
        scale: The factor on the reversed mean.
    """

    colludes = True

    def apply(self, change: Tensor, passage: TransformContext) -> Tensor:
        assert passage.honest is not None
        return -self.scale * passage.honest.mean(0)


class Alie(Attack):
    """The attack "A little is enough" (Baruch et al. 2019).

    Every attacker sends w + μ − z·σ. Here w is the received model, and μ and σ are the mean and the
    standard deviation of the honest clients' changes, for each weight. With m attackers among a
    round's n clients, and Φ the standard normal distribution function::

        z = Φ⁻¹((n − m − s) / (n − m)),   s = ⌊n/2 + 1⌋ − m

    s is at least 1, and z is at least 0.

    Args:
        scale: A fixed value for z. With None, z follows from the formula.
    """

    colludes = True

    def __init__(self, scale: Scale | None = None) -> None:
        self.scale = scale

    def apply(self, change: Tensor, passage: TransformContext) -> Tensor:
        assert passage.honest is not None
        z = _largest_z(len(passage.honest), passage.attackers)
        deviation, mean = torch.std_mean(passage.honest, 0, correction=0)
        return mean - (z if self.scale is None else self.scale) * deviation

    def doubt(self, attackers: int, cohort: int) -> str | None:
        if self.scale is not None or _largest_z(max(cohort - attackers, 1), attackers) > 0:
            return None
        return (
            f"With {attackers} attackers in {cohort}, alie's z is 0: they send the honest mean, "
            "and every defence will look good. Set attack.scale, to 1.5 for example."
        )


def _largest_z(honest: int, attackers: int) -> float:
    supporters = max((honest + attackers) // 2 + 1 - attackers, 1)
    return NormalDist().inv_cdf(max(1 - supporters / honest, 0.5))


class Backdoor(Attack):
    """An attack that teaches the model to give one class to images with a mark (Gu et al. 2017).

    Some of the attacker's images get a 4×4 chequered pattern and the label `target`. The attacker
    sends w + scale·Δ, where w is the received model and Δ is the change from its training.

    Args:
        scale: The factor on the change. Above 1 it boosts the attack (Bagdasaryan et al. 2020).
        target: The index of the class that marked images should get.
        poisoned: The share of the attacker's images that are marked.
    """

    needs_classes = True

    def __init__(
        self,
        scale: Scale = 1.0,
        target: Annotated[int, Field(ge=0)] = 0,
        poisoned: Annotated[float, Field(gt=0, le=1)] = 0.5,
    ) -> None:
        self.scale, self.target, self.poisoned = scale, target, poisoned

    def apply(self, change: Tensor, passage: TransformContext) -> Tensor:
        return self.scale * change

    def poison(self, examples: Batch, classes: int, rng: np.random.Generator) -> Batch:
        marked = _marked(examples.inputs)
        if self.target >= classes:
            raise ValueError(f"the target {self.target} is not among the data's {classes} classes")
        count = len(examples.labels)
        rows = torch.from_numpy(rng.permutation(count)[: max(round(self.poisoned * count), 1)])
        inputs, labels = examples.inputs.clone(), examples.labels.clone()
        inputs[rows], labels[rows] = marked[rows], self.target
        return Batch(inputs, labels)

    def trigger(self, examples: Batch) -> Batch:
        others = examples.labels != self.target
        wanted = torch.full_like(examples.labels[others], self.target)
        return Batch(_marked(examples.inputs)[others], wanted)


def _marked(images: Tensor) -> Tensor:
    """Add the pattern an eighth of a side from the lower right corner, where a crop keeps it."""
    if not isinstance(images, Tensor) or images.ndim != 4 or min(images.shape[2:]) < _PATTERN:
        raise ValueError(f"a backdoor needs images of at least {_PATTERN}×{_PATTERN} pixels")
    marked, (height, width) = images.clone(), images.shape[2:]
    corner = marked[..., : height - height // 8, : width - width // 8][..., -_PATTERN:, -_PATTERN:]
    bright = (torch.arange(_PATTERN)[:, None] // 2 + torch.arange(_PATTERN) // 2) % 2 == 0
    if images.dtype is torch.uint8:
        corner.copy_(255 * bright)
    else:
        high, low = (each(images, (1, 2, 3), keepdim=True) for each in (torch.amax, torch.amin))
        corner.copy_(torch.where(bright, high, low))
    return marked
