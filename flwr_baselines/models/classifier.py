"""Defines `Classifier`, the body-and-head form of the built-in models, and shared layers."""

import math
from fractions import Fraction

from torch import Tensor, nn
from torch.nn import functional

Size = tuple[int, int]


class Classifier(nn.Module):
    """A model that computes `head(features(x))`. Methods may swap the head or read the features."""

    is_head_of_features = True
    """Whether `forward` is exactly `head(features(x))`. A subclass must state it again."""

    def __init__(self, body: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.body = body
        self.head: nn.Module = nn.Linear(width, classes)

    def features(self, images: Tensor) -> Tensor:
        features: Tensor = self.body(images)
        return features

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(images))
        return logits


class Resize(nn.Module):
    """Resizes images to a size that the following layers can take."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = size

    @classmethod
    def at_least(cls, size: Size, side: int) -> "Resize":
        return cls((max(size[0], side), max(size[1], side)))

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] == self.size:
            return images
        return functional.interpolate(images, self.size, mode="bilinear")


class GlobalMean(nn.Module):
    """Global average pooling as a mean, which unlike adaptive pooling is deterministic on CUDA.

    Adaptive average pooling has no deterministic backward pass there.
    """

    def forward(self, maps: Tensor) -> Tensor:
        return maps.mean(dim=(2, 3))


def narrowed(channels: int, width_share: float) -> int:
    """How many of a layer's channels a narrow network has: ⌈share · channels⌉."""
    return math.ceil(Fraction(str(width_share)) * channels)


def norm_layer(kind: str, channels: int) -> nn.Module:
    match kind:
        case "group":
            return nn.GroupNorm(math.gcd(2, channels), channels)
        case "batch":
            return nn.BatchNorm2d(channels)
        case "instance":
            # Affine instance norm, in the form that stays channels-last.
            return nn.GroupNorm(channels, channels)
        case "none":
            return nn.Identity()
    raise ValueError(f"there is no norm {kind!r}")
