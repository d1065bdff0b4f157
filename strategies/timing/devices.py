"""How long each client takes, and when it is there at all.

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
    """In examples a second, by client."""
    up: NDArray[np.float64]
    down: NDArray[np.float64]
    """In bytes a second. They may be infinite."""
    bytes_up: int | NDArray[np.int64]
    """Of an update, as it is known before training: one number, or one for each client."""
    cost: float | NDArray[np.float64] = 1.0
    """What an example costs on a client's network, where the dearest network has 1."""
    dropout: float = 0.0
    availability: float = 1.0
    deadline: float = math.inf

    @property
    def sha256(self) -> str:
        """Of rounded rates, since another processor may draw other last bits."""
        rates = np.stack([self.speed, self.up, self.down]).astype(np.float32)
        return hashlib.sha256(rates.tobytes()).hexdigest()

    def seconds_after_receipt(self, sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        """To train and to send, by client."""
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
        """None if everyone is."""
        if self.availability == 1:
            return None
        rng = generator(self.seed, "availability", server_round)
        return rng.random(len(self.speed)) < self.availability

    def drops_out(self, server_round: int, client_id: int, attempt: int = 0) -> bool:
        if not self.dropout:
            return False
        rng = generator(self.seed, f"dropout/{attempt}", server_round, client_id)
        return rng.random() < self.dropout
