"""Downloads a file and verifies it, so that the file is either complete or absent."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import pooch

from flwr_baselines.errors import InputError

_log = logging.getLogger(__name__)
pooch.get_logger().setLevel("WARNING")

_allowed: ContextVar[bool] = ContextVar("downloads", default=True)


class NotDownloaded(InputError):
    """The data is absent, and a dry run fetches nothing."""


@contextmanager
def without_downloads() -> Iterator[None]:
    token = _allowed.set(False)
    try:
        yield
    finally:
        _allowed.reset(token)


def require_allowed(what: object) -> None:
    if not _allowed.get():
        raise NotDownloaded(f"{what} has not been downloaded yet")


def download(host: str, target: Path, md5: str) -> None:
    require_allowed(target)
    _log.info("Downloading %s%s", host, target.name)
    source = pooch.create(
        target.parent, host, registry={target.name: f"md5:{md5}"}, retry_if_failed=2
    )
    try:
        source.fetch(target.name, progressbar=sys.stderr.isatty())
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot download {host}{target.name}: {error}. Try again, or fetch "
            f"{target.name} by other means and put it in {target.parent}"
        ) from None
