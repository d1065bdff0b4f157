"""The local optimiser: torch's own update rules, through their functional forms.

Building a `torch.optim` object imports the compiler, which takes over a second per process.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from clients.settings import LocalTraining


class LocalOptimiser:
    """Lives for one round of one client, or of one stack of clients."""

    def __init__(self, settings: LocalTraining, lr: float) -> None:
        self._settings = settings
        self._lr = lr
        self._moments: dict[tuple[str, str], Tensor] = {}
        self._steps: dict[str, Tensor] = {}

    @torch.no_grad()
    def step(self, parameters: Mapping[str, Tensor]) -> None:
        """Step the parameters that have a gradient, and drop those gradients."""
        active = {name: p for name, p in parameters.items() if p.grad is not None}
        values = list(active.values())
        gradients = [p.grad for p in values if p.grad is not None]
        settings = self._settings
        if settings.optimizer == "sgd":
            sgd(
                values,
                gradients,
                [*self.velocities(active)] or [None] * len(values),
                foreach=True,
                weight_decay=settings.weight_decay,
                momentum=settings.momentum,
                lr=self._lr,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )
        else:
            adam(
                values,
                gradients,
                self._moment("first", active),
                self._moment("second", active),
                [],
                [self._steps.setdefault(name, torch.zeros(())) for name in active],
                foreach=True,
                decoupled_weight_decay=settings.optimizer == "adamw",
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self._lr,
                weight_decay=settings.weight_decay,
                eps=1e-8,
                maximize=False,
            )
        for parameter in values:
            parameter.grad = None

    def velocities(self, parameters: Mapping[str, Tensor]) -> list[Tensor]:
        return self._moment("velocity", parameters) if self._settings.momentum else []

    def _moment(self, kind: str, parameters: Mapping[str, Tensor]) -> list[Tensor]:
        moments = []
        for name, parameter in parameters.items():
            if (kind, name) not in self._moments:
                self._moments[kind, name] = torch.zeros_like(parameter)
            moment = self._moments[kind, name]
            # A stack narrows as its clients finish.
            moments.append(moment if moment.shape == parameter.shape else moment[: len(parameter)])
        return moments


def clip_gradients(gradients: list[Tensor], limit: float, client_axes: int) -> None:
    """Scale each client's whole gradient down to length `limit`, as `clip_grad_norm_` does."""
    rows = [gradient.reshape(*gradient.shape[:client_axes], -1) for gradient in gradients]
    length = torch.stack([row.norm(dim=-1) for row in rows]).norm(dim=0)
    scale = (limit / (length + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(scale.view(scale.shape + (1,) * (gradient.ndim - client_axes)))
