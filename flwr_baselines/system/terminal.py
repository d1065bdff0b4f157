"""Our log on a person's terminal, and times as a person reads them."""

import logging
import sys

_LOGGERS = ("flwr_baselines", "strategies", "clients")


class _Notes(logging.Handler):
    """Looks the stream up each time, because a progress bar swaps it to stay below the text."""

    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        text = f"{'warning: ' * warns}{record.getMessage()}"
        print(text, file=sys.stderr if warns else sys.stdout, flush=True)


def show_own_log() -> None:
    for name in _LOGGERS:
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.handlers = [_Notes()]


def clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{second:02d}"
