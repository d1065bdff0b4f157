"""Which release's rules files are decoded by. A stored run keeps those that it began with.

Under the first rules, 16 bits became 8 by their upper byte, floats were rounded to bytes, only
the training images had a say in grey or colour, and fewer spellings were known.

Until the third, the types that a file states were guessed again from text, −1 was always a class,
a file such as loans_test.csv was a site, and next_token had no start token.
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
