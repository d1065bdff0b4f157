"""Our log on a person's terminal, and times and names as a person reads them."""

import logging
import sys

LOGGERS = ("flwr_baselines", "strategies", "clients")


class _Notes(logging.Handler):
    """Looks the stream up each time, because a progress bar swaps it to stay below the text."""

    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        text = f"{'warning: ' * warns}{record.getMessage()}"
        print(readable(text), file=sys.stderr if warns else sys.stdout, flush=True)


def show_own_log() -> None:
    for name in LOGGERS:
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.handlers = [_Notes()]


def readable(text: object) -> str:
    """A file's name may hold bytes that are no UTF-8. They are spelt out, as in caf\\xe9."""
    return str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")


def printable(text: object) -> str:
    """For one line of a terminal, a table or a figure."""
    return "".join(char if char.isprintable() else " " for char in readable(text))


def clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{second:02d}"
