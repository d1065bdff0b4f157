"""Prints our log to the terminal, and formats times and names for people to read."""

import logging
import sys

LOGGERS = ("flwr_baselines", "strategies", "clients")


class _Notes(logging.Handler):
    """Prints log records. It looks up the stream each time, since a progress bar swaps it."""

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
    """Spells out bytes that are not UTF-8, which a file's name may hold, as in caf\\xe9."""
    return str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")


def printable(text: object) -> str:
    """Replaces unprintable characters with spaces, for one line of a terminal, table or figure."""
    return "".join(char if char.isprintable() else " " for char in readable(text))


def clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{second:02d}"
