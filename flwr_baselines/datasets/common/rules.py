"""Which release's rules files are decoded by. A stored run keeps those that it began with.

Under the first rules, 16 bits became 8 by their upper byte, floats were rounded to bytes, only
the training images had a say in grey or colour, and fewer spellings were known.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

FIRST, LATEST = 1, 2

_in_force = ContextVar("rules", default=LATEST)


def in_force() -> int:
    return _in_force.get()


def are_first() -> bool:
    return in_force() == FIRST


@contextmanager
def following(version: int) -> Iterator[None]:
    token = _in_force.set(version)
    try:
        yield
    finally:
        _in_force.reset(token)
