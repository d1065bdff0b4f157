"""A sampler in the manner of Oort, and a task with H×W targets, as a user would write them."""

import math

import numpy as np
from torch import nn

from flwr_baselines import Sampler, Task


class LossAndSpeed(Sampler):
    """Untried clients first; then those with the highest loss for each second that they take."""

    needs_losses = True
    remembered = ("utility",)

    def start(self, federation):
        super().start(federation)
        self.utility = np.full(len(federation.sizes), np.inf)

    def observe(self, update):
        root_mean_square = math.sqrt(update.logs["train_loss_square"])
        self.utility[update.client_id] = update.examples * root_mean_square

    def estimates(self):
        return self.utility / self.federation.round_seconds

    def sample(self, server_round, count, rng):
        return np.argsort(-self.estimates(), kind="stable")[:count]


class Depth(Task):
    """A number for each pixel."""

    main_score, lower_is_better = "error", ("error",)

    def losses(self, outputs, labels):
        return (outputs[:, 0] - labels).square().mean((1, 2))

    def sums(self, outputs, labels):
        return {"error": (outputs[:, 0] - labels).abs().mean((1, 2)).sum()}

    def partition_groups(self, labels, names):
        return labels[:, :8].sum((1, 2)) > labels[:, 8:].sum((1, 2)), ["low", "high"]


class PixelAccuracy(Task):
    """A class for each pixel, with torch's own loss and nothing else declared."""

    main_score = "right"

    def losses(self, outputs, labels):
        return nn.functional.cross_entropy(outputs, labels, reduction="none").mean((1, 2))

    def sums(self, outputs, labels):
        return {"right": (outputs.argmax(1) == labels).double().mean((1, 2)).sum()}


class PerPixel(nn.Module):
    def __init__(self, maps):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Tanh(), nn.Conv2d(8, maps, 1))

    def forward(self, images):
        return {"out": self.layers(images), "hidden": images.mean((2, 3))}
