"""Where the time of a round goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

T = TypeVar("T")


class Profile:
    """Seconds by phase. A phase inside another is not counted twice."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.rounds = 0
        self._open: list[str] = []
        self._since = 0.0

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._charge()
        self._open.append(name)
        try:
            yield
        finally:
            self._charge()
            self._open.pop()

    def move_on_to(self, name: str) -> None:
        """Count the rest of the current phase under another name."""
        self._charge()
        self._open[-1] = name

    def _charge(self) -> None:
        now = time.perf_counter()
        if self._open:
            self.seconds[self._open[-1]] += now - self._since
        self._since = now

    def waiting_for(self, replies: Iterator[T]) -> Iterator[T]:
        """Count the wait for each reply as its own phase, apart from processing the reply."""
        return iter(self.phase("waiting for clients")(partial(next, replies, None)), None)
