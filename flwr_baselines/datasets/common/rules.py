"""Tracks which version of the data-reading rules is in force. A stored run keeps its version.

Under the first rules, 16-bit images are reduced to their upper byte, floats are rounded to bytes,
only the training images decide between grey and colour, and fewer spellings are known.

Under the first and second rules, the types that a file states are guessed again from text, −1 is
always a class, a file such as loans_test.csv is a site, and next_token has no start token.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

FIRST, SECOND, LATEST = 1, 2, 3

_in_force = ContextVar("rules", default=LATEST)


def in_force() -> int:
    return _in_force.get()


def are_first() -> bool:
    return in_force() == FIRST


def are_before_third() -> bool:
    return in_force() <= SECOND


@contextmanager
def following(version: int) -> Iterator[None]:
    token = _in_force.set(version)
    try:
        yield
    finally:
        _in_force.reset(token)
