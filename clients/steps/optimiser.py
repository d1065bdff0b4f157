"""The local optimiser: the operations of `torch.optim`'s SGD and Adam, on lists of tensors.

Building a `torch.optim` object imports the compiler, which takes over a second per process.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from clients.settings import LocalTraining
from clients.steps.kernels.bf16_copies import Bf16Copies

Rate = float | Tensor
"""A learning rate. A CUDA graph fixes a float when it is recorded, but reads a tensor each time."""


class LocalOptimiser:
    """The optimiser of one client, or of one stack of clients. `start` resets its state."""

    def __init__(
        self,
        settings: LocalTraining,
        lr: Rate,
        fused_adam: bool = False,
        copies: Bf16Copies | None = None,
    ) -> None:
        self._settings, self.lr, self._fused_adam = settings, lr, fused_adam
        self.copies = copies
        self._moments: dict[tuple[str, str], Tensor] = {}
        self._steps: dict[str, Tensor] = {}

    @property
    def moments_held(self) -> int:
        """The number of moment tensors, which is how many `start` sets to zero.

        A parameter's moments are created at its first gradient.
        """
        return len(self._moments)

    def start(self) -> None:
        for kept in (self._moments, self._steps):
            if kept:
                torch._foreach_zero_(list(kept.values()))
        if self.copies:
            self.copies.renew()

    @torch.no_grad()
    def step(self, parameters: Mapping[str, Tensor]) -> None:
        """Step the parameters that have a gradient, and drop those gradients."""
        if self.copies:
            self._sgd_with_copies(parameters, self.copies)
        active = {name: p for name, p in parameters.items() if p.grad is not None}
        gradients = [p.grad for p in active.values() if p.grad is not None]
        if active:
            (self._sgd if self._settings.optimizer == "sgd" else self._adam)(active, gradients)
        for parameter in active.values():
            parameter.grad = None

    def _sgd(self, parameters: Mapping[str, Tensor], gradients: Sequence[Tensor]) -> None:
        settings, values = self._settings, list(parameters.values())
        directions = list(gradients)
        if settings.weight_decay:
            directions = [*torch._foreach_add(directions, values, alpha=settings.weight_decay)]
        if settings.momentum:
            velocities = self._moment("velocity", parameters)
            torch._foreach_mul_(velocities, settings.momentum)
            torch._foreach_add_(velocities, directions)
            directions = velocities
        if isinstance(self.lr, Tensor):
            # Both forms are one fused multiply-add, and so round alike.
            downhill = (-self.lr).to(torch.promote_types(values[0].dtype, torch.float32))
            for value, direction in zip(values, directions, strict=True):
                value.addcmul_(direction, downhill)
        else:
            torch._foreach_add_(values, directions, alpha=-self.lr)

    def _sgd_with_copies(self, parameters: Mapping[str, Tensor], copies: Bf16Copies) -> None:
        from clients.steps.kernels.sgd import sgd_step

        momentum, decay = self._settings.momentum, self._settings.weight_decay
        rate = self._rate_beside(next(iter(parameters.values())))
        for name, weight in parameters.items():
            if weight in copies.of and (gradient := copies.take_gradient(weight)) is not None:
                velocity = self._moment("velocity", {name: weight})[0] if momentum else None
                tensors = weight, copies.of[weight], gradient, velocity
                sgd_step(*tensors, rate=rate, decay=decay, momentum=momentum)

    def _adam(self, parameters: Mapping[str, Tensor], gradients: Sequence[Tensor]) -> None:
        """Take an Adam step. The fused form counts steps on the device, as a CUDA graph needs."""
        values, fused = list(parameters.values()), self._fused_adam
        for name in parameters.keys() - self._steps.keys():
            self._steps[name] = torch.zeros((), device=values[0].device if fused else "cpu")
        adam(
            values,
            list(gradients),
            self._moment("first", parameters),
            self._moment("second", parameters),
            [],
            [self._steps[name] for name in parameters],
            foreach=not fused,
            fused=fused,
            decoupled_weight_decay=self._settings.optimizer == "adamw",
            has_complex=any(value.is_complex() for value in values),
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self._rate_beside(values[0]) if fused else self.lr,
            weight_decay=self._settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _rate_beside(self, tensor: Tensor) -> Tensor:
        if isinstance(self.lr, Tensor):
            return self.lr.float()
        return tensor.new_full((), self.lr, dtype=torch.float32)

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
