"""ResNets (He et al. 2016) for small images: a 3×3 stem and no max-pool."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from clients.residual import Residual
from flwr_baselines.models.classifier import (
    Classifier,
    GlobalMean,
    Resize,
    Size,
    narrowed,
    norm_layer,
)

_FEWEST_SAFE_CHANNELS = 16


class _NarrowShortcut(nn.Conv2d):
    """A 1×1 convolution with stride 2, computed by taking every second pixel and using stride 1.

    PyTorch 2.14 corrupts the heap in the strided form when there are few channels and the layout is
    channels-last.
    """

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps[:, :, ::2, ::2])


def _convolution(source: int, target: int, kernel: int, stride: int, norm: str) -> list[nn.Module]:
    if (kernel, stride) == (1, 2) and source < _FEWEST_SAFE_CHANNELS:
        return [_NarrowShortcut(source, target, 1, bias=False), norm_layer(norm, target)]
    layer = nn.Conv2d(source, target, kernel, stride, padding=kernel // 2, bias=False)
    return [layer, norm_layer(norm, target)]


class Block(Residual):
    """A residual block. `source`, `width` and `channels` are counts at the network's full width."""

    def __init__(
        self, source: int, width: int, stride: int, norm: str, bottleneck: bool, share: float = 1
    ) -> None:
        super().__init__()
        self.channels = 4 * width if bottleneck else width
        reshaped = stride != 1 or source != self.channels
        source, width, target = (narrowed(each, share) for each in (source, width, self.channels))
        if bottleneck:
            shapes = [(source, width, 1, 1), (width, width, 3, stride), (width, target, 1, 1)]
        else:
            shapes = [(source, width, 3, stride), (width, width, 3, 1)]
        layers = [part for shape in shapes for part in (*_convolution(*shape, norm), nn.ReLU(True))]
        self.residual = nn.Sequential(*layers[:-1])
        self.shortcut = nn.Sequential(
            *(_convolution(source, target, 1, stride, norm) if reshaped else ())
        )


def _network(
    classes: int,
    channels: int,
    size: Size,
    norm: str,
    first: int,
    depths: Sequence[int],
    bottleneck: bool,
    share: float = 1,
) -> Classifier:
    # At 16 pixels the last stage still has four values per channel to normalise.
    stem = _convolution(channels, narrowed(first, share), 3, 1, norm)
    layers = [Resize.at_least(size, 16), *stem, nn.ReLU(True)]
    channels = first
    for stage, depth in enumerate(depths):
        for index in range(depth):
            stride = 2 if stage > 0 and index == 0 else 1
            block = Block(channels, first * 2**stage, stride, norm, bottleneck, share)
            layers.append(block)
            channels = block.channels
    return Classifier(nn.Sequential(*layers, GlobalMean()), narrowed(channels, share), classes)


def _four_stages(
    depths: Sequence[int],
    bottleneck: bool,
    classes: int,
    channels: int,
    size: Size,
    norm: str = "group",
    width: int = 2,
    width_share: float = 1,
) -> Classifier:
    return _network(classes, channels, size, norm, 32 * width, depths, bottleneck, width_share)


def resnet20(
    classes: int, channels: int, size: Size, norm: str = "group", width_share: float = 1
) -> Classifier:
    return _network(classes, channels, size, norm, 16, (3, 3, 3), False, width_share)


resnet18 = partial(_four_stages, (2, 2, 2, 2), False)
resnet34 = partial(_four_stages, (3, 4, 6, 3), False)
resnet50 = partial(_four_stages, (3, 4, 6, 3), True)
resnet101 = partial(_four_stages, (3, 4, 23, 3), True)
resnet152 = partial(_four_stages, (3, 8, 36, 3), True)
