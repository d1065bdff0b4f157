"""How long each client takes for a round, and in which rounds it is available.

seconds = bytes down / bandwidth + examples trained on × cost / speed + bytes up / bandwidth
"""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clients.protocol import Assignment, generator
from clients.settings import LocalTraining
from clients.weights import Layout


@dataclass(frozen=True, kw_only=True)
class Devices:
    seed: int
    settings: LocalTraining
    speed: NDArray[np.float64]
    """Each client's training speed, in examples per second."""
    up: NDArray[np.float64]
    down: NDArray[np.float64]
    """Each client's bandwidth in bytes per second, as is `up`. Both may be infinite."""
    bytes_up: int | NDArray[np.int64]
    """The size of an update as known before training: one number, or one for each client."""
    cost: float | NDArray[np.float64] = 1.0
    """The time for an example on a client's network, relative to the most expensive network."""
    dropout: float = 0.0
    availability: float = 1.0
    deadline: float = math.inf

    @property
    def sha256(self) -> str:
        """A hash of the rates. They are rounded, as their last bits may vary by processor."""
        rates = np.stack([self.speed, self.up, self.down]).astype(np.float32)
        return hashlib.sha256(rates.tobytes()).hexdigest()

    def seconds_after_receipt(self, sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the time that each client needs to train and to send its update."""
        settings, known = self.settings, np.maximum(sizes, 1)
        steps = np.ceil(known / settings.batch_size)
        epochs, further = np.divmod(float(settings.max_steps or 0), steps)
        capped = epochs * known + further * settings.batch_size if settings.max_steps else np.inf
        examples = np.minimum(float(settings.epochs) * known, capped)
        seconds: NDArray[np.float64] = examples * self.cost / self.speed + self.bytes_up / self.up
        return seconds

    def seconds_to_receive(self, assignment: Assignment, layout: Layout) -> float:
        if (bandwidth := self.down[assignment.client_id]) == math.inf:
            return 0.0
        return float(assignment.bytes_to_receive(layout) / bandwidth)

    def online(self, server_round: int) -> NDArray[np.bool_] | None:
        """Return whether each client is available in that round, or None if all always are."""
        if self.availability == 1:
            return None
        rng = generator(self.seed, "availability", server_round)
        return rng.random(len(self.speed)) < self.availability

    def drops_out(self, server_round: int, client_id: int, attempt: int = 0) -> bool:
        if not self.dropout:
            return False
        rng = generator(self.seed, f"dropout/{attempt}", server_round, client_id)
        return rng.random() < self.dropout
