"""The settings of local training."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class LocalTraining:
    """The hyperparameters of a client's local training.

    Raises:
        ValueError: If the optimiser or the schedule is unknown, or if the cosine schedule is chosen
            without `rounds`.
    """

    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """The local optimiser. Its state starts afresh in each round."""
    lr: float = 0.03
    """The learning rate of round 1."""
    epochs: int = 1
    """The number of passes over the client's examples in a round."""
    batch_size: int = 20
    """The number of examples in a mini-batch. The last batch of an epoch may be smaller."""
    momentum: float = 0.0
    """The momentum of SGD. Adam and AdamW ignore it."""
    weight_decay: float = 0.0
    """The weight decay. It is an L2 penalty under SGD and Adam, and is decoupled under AdamW."""
    wsm: bool = False
    """Whether to use the re-weighted softmax (WSM) of Legate et al. 2023.

    WSM adds the logarithm of the client's share of each class to that class's logit.
    """
    max_steps: int | None = None
    """The largest number of steps in a round, or None for no limit."""
    micro_batches: int = 1
    """The number of passes that each mini-batch is split into, to save memory."""
    clip_norm: float | None = None
    """The L2 norm to which each step's whole gradient is clipped, or None for no clipping."""
    lr_schedule: Literal["constant", "exponential", "step", "cosine"] = "constant"
    """How the learning rate changes from round to round. See `rate`."""
    lr_decay: float | None = None
    """The factor of the exponential schedule (default 0.99) or of the step schedule (0.1)."""
    lr_step: int = 100
    """The number of rounds between two drops of the step schedule."""
    lr_min: float = 0.0
    """The learning rate below which no decaying schedule goes."""
    rounds: int | None = None
    """The number of rounds in the run. Only the cosine schedule needs it."""

    def __post_init__(self) -> None:
        if self.optimizer not in ("sgd", "adam", "adamw"):
            raise ValueError(f"there is no local optimizer {self.optimizer!r}")
        if self.lr_schedule not in ("constant", "exponential", "step", "cosine"):
            raise ValueError(f"there is no lr_schedule {self.lr_schedule!r}")
        if self.lr_schedule == "cosine" and self.rounds is None:
            raise ValueError("the cosine schedule needs the number of rounds")

    def rate(self, server_round: int) -> float:
        """Compute the learning rate of a round. Round 1 has the full `lr` under every schedule.

        With t = `server_round` − 1, and never below `lr_min` unless the schedule is constant::

            constant       lr
            exponential    lr · lr_decay^t
            step           lr · lr_decay^⌊t / lr_step⌋
            cosine         lr_min + (lr − lr_min) · (1 + cos(π·t / rounds)) / 2

        Args:
            server_round: The round, counted from 1.

        Returns:
            The learning rate.
        """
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
