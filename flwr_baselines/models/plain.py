"""Convolutional networks without shortcuts.

Pooling comes before ReLU: the two commute, and ReLU then has a quarter of the work.
"""

from torch import nn

from flwr_baselines.models.classifier import (
    Classifier,
    GlobalMean,
    Resize,
    Size,
    narrowed,
    norm_layer,
)


def lenet(classes: int, channels: int, size: Size, width_share: float = 1) -> Classifier:
    return _two_convolutions(classes, channels, size, (6, 16), (120, 84), width_share)


def lenet_norm(
    classes: int, channels: int, size: Size, norm: str = "group", width_share: float = 1
) -> Classifier:
    """LeNet with a norm layer after each pooling: the smallest network that suits every method."""
    return _two_convolutions(classes, channels, size, (6, 16), (120, 84), width_share, norm)


def cnn(classes: int, channels: int, size: Size, width_share: float = 1) -> Classifier:
    return _two_convolutions(classes, channels, size, (32, 64), (512,), width_share)


def simple_cnn(classes: int, channels: int, size: Size, width_share: float = 1) -> Classifier:
    """The network of pfl's benchmarks, with its dropout and its Glorot initialisation."""
    resize = Resize.at_least(size, 6)
    rows, columns = ((side - 4) // 2 for side in resize.size)
    first, second, hidden = (narrowed(each, width_share) for each in (32, 64, 128))
    maps = [nn.Conv2d(channels, first, 3), nn.ReLU(), nn.Conv2d(first, second, 3)]
    pooled = [nn.MaxPool2d(2), nn.ReLU(), nn.Dropout(0.25)]
    dense = [nn.Flatten(), nn.Linear(second * rows * columns, hidden), nn.ReLU(), nn.Dropout(0.5)]
    model = Classifier(nn.Sequential(resize, *maps, *pooled, *dense), hidden, classes)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
    return model


def vgg11(
    classes: int, channels: int, size: Size, norm: str = "group", width_share: float = 1
) -> Classifier:
    layers: list[nn.Module] = [Resize.at_least(size, 32)]
    for stage in ((64,), (128,), (256, 256), (512, 512), (512, 512)):
        for width in (narrowed(each, width_share) for each in stage):
            layers += [nn.Conv2d(channels, width, 3, padding=1), norm_layer(norm, width), nn.ReLU()]
            channels = width
        layers.insert(-1, nn.MaxPool2d(2))
    return Classifier(nn.Sequential(*layers, GlobalMean()), channels, classes)


def _two_convolutions(
    classes: int,
    channels: int,
    size: Size,
    maps: tuple[int, int],
    hidden: tuple[int, ...],
    width_share: float,
    norm: str | None = None,
) -> Classifier:
    # Batch norm needs more than one value, also from a single image.
    resize = Resize.at_least(size, 20 if norm else 16)
    layers: list[nn.Module] = [resize]
    rows, columns = resize.size
    for count in (narrowed(each, width_share) for each in maps):
        layers += [nn.Conv2d(channels, count, 5), nn.MaxPool2d(2)]
        layers += [norm_layer(norm, count), nn.ReLU()] if norm else [nn.ReLU()]
        channels, rows, columns = count, (rows - 4) // 2, (columns - 4) // 2
    layers.append(nn.Flatten())
    width = channels * rows * columns
    for count in (narrowed(each, width_share) for each in hidden):
        layers += [nn.Linear(width, count), nn.ReLU()]
        width = count
    return Classifier(nn.Sequential(*layers), width, classes)
