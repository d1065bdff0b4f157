"""Python's and NumPy's global generators, of which each client must seem to have its own."""

import random
from collections.abc import Hashable
from typing import Any

import numpy as np


class SharedGenerators:
    """Saving them takes longer than launching a step, so they change hands only when needed."""

    def __init__(self) -> None:
        self._user: Hashable = None
        self._saved: dict[Hashable, tuple[Any, Any]] = {}

    def claim(self, user: Hashable) -> None:
        """Before code that might draw. They go on where this user left them."""
        if user is self._user:
            return
        if self._user is not None:
            self._saved[self._user] = random.getstate(), np.random.get_state(legacy=False)
        if saved := self._saved.pop(user, None):
            random.setstate(saved[0])
            np.random.set_state(saved[1])
        self._user = user

    def give_up(self) -> None:
        """The present user's client is done."""
        self._user = None
