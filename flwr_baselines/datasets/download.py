"""Fetching a file whole, or not at all."""

import hashlib
import http.client
import logging
import os
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from flwr_baselines.errors import InputError

_log = logging.getLogger(__name__)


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


def download(url: str, target: Path, md5: str) -> None:
    if not _allowed.get():
        raise NotDownloaded(f"{target} has not been downloaded yet")
    _log.info("Downloading %s", url)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    digest = hashlib.md5(usedforsecurity=False)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=30) as response, partial.open("wb") as file:
            while block := response.read(2**20):
                digest.update(block)
                file.write(block)
        if digest.hexdigest() != md5:
            raise OSError("it arrived cut short or changed")
        partial.replace(target)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"cannot download {url}: {getattr(error, 'reason', error)}. Try again, or fetch "
            f"{target.name} by other means and put it in {target.parent}"
        ) from None
    finally:
        if partial.exists():
            partial.unlink()
