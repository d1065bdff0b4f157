"""Whether a fast path computes on this machine what the plain one does."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from clients import Instruction, protocol
from flwr_baselines.assembly.clients import ClientFactory, Tuning
from partitions import Partition, Share

# How far, as a share of its length, an option's update may lie from the plain one.
_TOLERANCE = 0.05
_TOLERANCE_BF16 = 0.5


def disagreement(factory: ClientFactory, plain: Tuning, trial: Tuning) -> str | None:
    """Train two small clients both ways."""
    with _without_dropout(factory.model):
        expected = _probe(factory, plain)
        try:
            found = _probe(factory, trial)
        except Exception as error:  # Whatever the cause, the plain path still works.
            return str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
    distance = float((found - expected).norm() / expected.norm().clamp(min=1e-30))
    if not distance <= (_TOLERANCE_BF16 if trial.precision == "bf16" else _TOLERANCE):
        return f"its update lies {distance:.0%} from the plain one"
    return None


def _probe(factory: ClientFactory, tuning: Tuning) -> Tensor:
    recipe, size = factory.recipe, factory.settings.batch_size
    rng = np.random.default_rng(0)
    pool = next((s.train for s in recipe.partition.clients if len(s.train)), None)
    if pool is None:
        return torch.zeros(1)  # A server without data trains nothing.
    shares = [Share(rng.choice(pool, count), pool[:0]) for count in (size, max(size - 1, 1))]
    one_step = recipe.client.model_copy(update={"epochs": 1, "wsm": False})
    probe = replace(recipe, partition=Partition(shares, pool[:0]), client=one_step, tuning=tuning)
    start = protocol.read_tensors(factory.model, factory.layout.roles)
    instruction = Instruction(1, {name: start[name] for name in factory.layout.shared})
    try:
        results = factory.like(probe).train(instruction, [(0, {}), (1, {})])
    finally:
        protocol.write_tensors(factory.model, start)
    names = factory.layout.names(protocol.Role.TRAINABLE)
    moves = [(u.tensors[name] - start[name]).flatten() for u, _ in results for name in names]
    return torch.cat(moves).double() if moves else torch.zeros(1)


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """The two paths draw different masks."""
    rates = {m: m.p for m in model.modules() if isinstance(m, nn.modules.dropout._DropoutNd)}
    for layer in rates:
        layer.p = 0.0
    try:
        yield
    finally:
        for layer, rate in rates.items():
            layer.p = rate
