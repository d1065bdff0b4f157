"""Strategies and clients driven by hand, on models of a few numbers."""

import torch
from torch import nn

from clients import Examples, Instruction, Update


class Vector(nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(values, dtype=torch.float32))


def started(kind, model, sizes, **options):
    strategy = kind(model, clients=len(sizes), **options)
    strategy.start(sizes)
    return strategy


def reply(strategy, client_id, extras=None, **changes):
    """An update that is the global model but for `changes`."""
    tensors = {
        name: torch.as_tensor(changes.get(name, old), dtype=old.dtype)
        for name, old in strategy.weights.items()
    }
    return Update(client_id, tensors, int(strategy.sizes[client_id]), extras or {})


def constant_gradient_steps(strategy, gradient, rounds):
    """The steps that a one-number model takes when its one client always returns w − gradient."""
    steps = []
    for server_round in range(1, rounds + 1):
        before = strategy.weights["w"]
        strategy.aggregate(server_round, [reply(strategy, 0, w=before - gradient)])
        steps.append((before - strategy.weights["w"]).item())
    return steps


def blobs(count, labels=None, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator, dtype=dtype)
    drawn = torch.randint(3, (count,), generator=generator)
    return Examples(inputs, drawn if labels is None else torch.tensor(labels))


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 3).double()


def instruction_for(model, server_round=1, extras=None, **config):
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    return Instruction(server_round, tensors, extras or {}, config)
