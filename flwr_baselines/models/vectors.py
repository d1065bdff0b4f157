"""Models for a table's rows, and for images taken as rows of pixels."""

from torch import nn

from flwr_baselines.models.classifier import Classifier, narrowed


def linear(classes: int, in_features: int) -> Classifier:
    return Classifier(nn.Flatten(), in_features, classes)


def mlp(classes: int, in_features: int, width: int = 2, width_share: float = 1) -> Classifier:
    """At the default width, the "2NN" of McMahan et al. 2017: two hidden layers of 200."""
    hidden = narrowed(100 * width, width_share)
    layers = nn.Linear(in_features, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return Classifier(nn.Sequential(nn.Flatten(), *layers), hidden, classes)
