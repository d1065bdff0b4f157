"""A server-side method: no client may move the model further than `limit`.

run.py quickstart --set strategy=examples.clipped_average:ClippedFedAvg --set strategy.limit=0.5
"""

from collections.abc import Iterable
from typing import Any

import torch

from flwr_baselines import ComposedStrategy, Update, Weighting

Tensors = dict[str, torch.Tensor]


class ClippedAverage(Weighting):
    def __init__(self, limit: float = 1.0) -> None:
        self.limit = limit

    def average(self, updates: Iterable[Update], current: Tensors) -> Tensors:
        total = {name: torch.zeros_like(w, dtype=torch.float64) for name, w in current.items()}
        count = 0
        for update in updates:
            change = {name: update.tensors[name].double() - w for name, w in current.items()}
            length = torch.cat([each.flatten() for each in change.values()]).norm()
            for name in total:
                total[name] += change[name] * (self.limit / length).clamp(max=1)
            count += 1
        return {name: w + total[name] / count for name, w in current.items()}


class ClippedFedAvg(ComposedStrategy):
    def __init__(self, model: torch.nn.Module, *, limit: float = 1.0, **options: Any) -> None:
        super().__init__(model, weighting=ClippedAverage(limit), **options)
