"""Collects the warnings that the project logs, so that a run can store them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from flwr_baselines.host.terminal import LOGGERS


class _Keeping(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())
        # Python shows a warning by itself only as long as no logger has a handler.
        if logging.lastResort and not _has_other_handlers(logging.getLogger(record.name)):
            logging.lastResort.handle(record)


def _has_other_handlers(logger: logging.Logger | None) -> bool:
    while logger is not None:
        if any(not isinstance(handler, _Keeping) for handler in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False


@contextmanager
def keeping_warnings() -> Iterator[list[str]]:
    """Yields a list that collects each logged warning. The user still sees the warnings."""
    handler, loggers = _Keeping(), [logging.getLogger(name) for name in LOGGERS]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield handler.messages
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
