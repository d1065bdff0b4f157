"""Sharing the host's global random generators, so that each lane seems to have its own."""

import random
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from clients.protocol import seed_host_generators


class SharedGenerators:
    """Hands the global generators of Python, NumPy and torch's CPU from one lane to another.

    Seeding or saving them takes longer than launching a step, and a replayed graph never draws from
    them. So a lane gets them only when it is about to run Python that might draw.
    """

    def __init__(self) -> None:
        self._user: Hashable = None
        self._saved: dict[Hashable, int | tuple[Any, Any, torch.Tensor]] = {}
        """For each waiting lane, the seed or the generators' states to continue from."""

    def seed(self, user: Hashable, seed: int) -> None:
        """From that lane's next claim on, the draws follow from the seed."""
        self.give_up(user)
        self._saved[user] = seed

    def claim(self, user: Hashable) -> None:
        """Restore the generators to where that lane left them. Call it before code that draws."""
        if user is self._user:
            return
        if self._user is not None:
            states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
            self._saved[self._user] = states
        saved = self._saved.pop(user, None)
        if isinstance(saved, int):
            seed_host_generators(saved)
        elif saved is not None:
            random.setstate(saved[0])
            np.random.set_state(saved[1])
            torch.set_rng_state(saved[2])
        self._user = user

    def give_up(self, user: Hashable) -> None:
        """Release the generators without saving them, because that lane's client is done."""
        if user is self._user:
            self._user = None
