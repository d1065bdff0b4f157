"""A small U-Net (Ronneberger et al. 2015, arXiv 1505.04597), for an output at each pixel."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from flwr_baselines.models.classifier import norm_layer

_LEVELS = 3


class UNet(nn.Module):
    """Each level halves the image and doubles the channels. It takes images of any size."""

    def __init__(self, classes: int, channels: int, norm: str, first_width: int) -> None:
        super().__init__()
        widths = [first_width * 2**level for level in range(_LEVELS)]
        inputs = [channels, *widths[:-1]]
        self.down = nn.ModuleList(_block(*pair, norm) for pair in zip(inputs, widths, strict=True))
        self.up = nn.ModuleList(_block(3 * width, width, norm) for width in reversed(widths[:-1]))
        self.head = nn.Conv2d(first_width, classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        first, *deeper = self.down
        maps, skipped = first(images), []
        for block in deeper:
            skipped.append(maps)
            maps = block(functional.max_pool2d(maps, 2, ceil_mode=True))
        for block in self.up:
            across = skipped.pop()
            enlarged = functional.interpolate(maps, across.shape[2:], mode="nearest")
            maps = block(torch.cat([across, enlarged], dim=1))
        logits: Tensor = self.head(maps)
        return logits


def unet(classes: int, channels: int, norm: str = "group", width: int = 2) -> UNet:
    """At the default width, its three levels have 16, 32 and 64 channels."""
    return UNet(classes, channels, norm, 8 * width)


def _block(inputs: int, outputs: int, norm: str) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        norm_layer(norm, outputs),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        norm_layer(norm, outputs),
        nn.ReLU(),
    )
