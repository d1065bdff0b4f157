"""The settings of local training."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class LocalTraining:
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: float = 0.03
    epochs: int = 1
    batch_size: int = 20
    momentum: float = 0.0
    weight_decay: float = 0.0
    wsm: bool = False
    max_steps: int | None = None
    micro_batches: int = 1
    clip_norm: float | None = None
    lr_schedule: Literal["constant", "exponential", "step", "cosine"] = "constant"
    lr_decay: float | None = None
    lr_step: int = 100
    lr_min: float = 0.0
    rounds: int | None = None

    def __post_init__(self) -> None:
        if self.optimizer not in ("sgd", "adam", "adamw"):
            raise ValueError(f"there is no local optimizer {self.optimizer!r}")
        if self.lr_schedule not in ("constant", "exponential", "step", "cosine"):
            raise ValueError(f"there is no lr_schedule {self.lr_schedule!r}")
        if self.lr_schedule == "cosine" and self.rounds is None:
            raise ValueError("the cosine schedule needs the number of rounds")

    def rate(self, server_round: int) -> float:
        """The learning rate of a round. Round 1 has the full `lr` under every schedule."""
        elapsed = server_round - 1
        match self.lr_schedule:
            case "exponential":
                rate = self.lr * (self.lr_decay or 0.99) ** elapsed
            case "step":
                rate = self.lr * (self.lr_decay or 0.1) ** (elapsed // self.lr_step)
            case "cosine":
                assert self.rounds is not None
                left = (1 + math.cos(math.pi * elapsed / self.rounds)) / 2
                rate = self.lr_min + (self.lr - self.lr_min) * left
            case _:
                return self.lr
        return max(rate, self.lr_min)
