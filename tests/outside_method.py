"""A method as a researcher would write it, in one file: FedSAM's step, Power-of-Choice's draw, and
a running average of the weights on the server."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field

from flwr_baselines import Client, FedAvg, Method, Sampler


@dataclass(frozen=True)
class Ascent:
    radius: float


class SamClient(Client):
    replayable = True

    def __init__(
        self,
        *args,
        floor: Annotated[float, Field(gt=0, lt=1)] = 1e-12,
        log: Literal["first", "second"] = "first",
        **options,
    ):
        super().__init__(*args, **options)
        self.floor, self.log = floor, log

    def fill_gradients(self, ctx, batch, backward):
        first = backward(batch)
        with torch.no_grad():
            found = [(w, w.clone(), gradient) for _, w, gradient in ctx.gradients()]
            length = torch.cat([gradient.flatten() for *_, gradient in found]).norm()
            for w, _, gradient in found:
                w += gradient * (ctx.config_as(Ascent).radius / (length + self.floor))
                w.grad = None
        second = backward(batch)
        with torch.no_grad():
            for w, before, _ in found:
                w.copy_(before)
        return first if self.log == "first" else second


class HighestLoss(Sampler):
    def __init__(self, candidates):
        self.candidates = candidates

    def sample(self, server_round, count, rng):
        asked = rng.choice(len(self.federation.sizes), self.candidates, replace=False)
        losses = self.federation.poll_losses(server_round, asked)
        return sorted(losses, key=losses.get)[-count:]


class SamServer(FedAvg):
    remembered = ("smoothed",)

    def __init__(
        self,
        model,
        *,
        rho: Annotated[float, Field(ge=0, le=1)] = 0.05,
        candidates: Annotated[int, Field(ge=1)] = 5,
        smooth: bool = True,
        **options,
    ):
        super().__init__(model, sampler=HighestLoss(candidates), **options)
        self.rho, self.smooth, self.smoothed = rho, smooth, self.weights["head.bias"]

    def client_settings(self, server_round):
        return Ascent(self.rho)

    def end_of_round(self, server_round, report):
        if self.smooth:
            self.smoothed = (self.smoothed + self.weights["head.bias"]) / 2
            self.weights = self.weights | {"head.bias": self.smoothed}
        report.log("smoothed_norm", self.smoothed.norm().item())


SAM = Method(SamServer, SamClient, {"client.wsm": True}, without=("sampler",))
