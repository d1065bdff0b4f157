"""One of each thing that a user may name in a config."""

import numpy as np
from torch import nn

from flwr_baselines import Client, Filter, Sampler, ServerOptimizer


def stripes(count):
    labels = np.arange(count) % 3
    images = np.random.default_rng(0).integers(100, size=(count, 6, 6), dtype=np.uint8)
    images[np.arange(count), labels] = 255
    return {"x_train": images, "y_train": labels, "x_test": images[:9], "y_test": labels[:9]}


def perceptron(classes, hidden):
    return nn.Sequential(nn.Flatten(), nn.Linear(36, hidden), nn.ReLU(), nn.Linear(hidden, classes))


def dim(images, rng, most):
    return images // int(rng.integers(1, most + 1))


def in_turn(labels, clients, rng, skip):
    return [np.arange(skip + client, len(labels), clients) for client in range(clients)]


class Counting(Client):
    def __init__(self, *args, stride, **options):
        super().__init__(*args, **options)
        self.stride = stride

    def after_training(self, ctx):
        ctx.state["visits"] = ctx.state.get("visits", ctx.data.labels.new_zeros(())) + self.stride
        ctx.log("visits", ctx.state["visits"])
        ctx.log("round", 0.5)


class RoundRobin(Sampler):
    remembered = ("next_id",)

    def __init__(self, first):
        self.next_id = first

    def sample(self, server_round, count, rng):
        self.next_id += count
        return np.arange(self.next_id - count, self.next_id) % len(self.federation.sizes)


class LowestId(Filter):
    needs_server_set = False

    def select(self, updates):
        return updates[:1]


class SignStep(ServerOptimizer):
    def __init__(self, size):
        self.size = size

    def step(self, weights, gradient):
        return {name: w - self.size * gradient[name].sign() for name, w in weights.items()}
