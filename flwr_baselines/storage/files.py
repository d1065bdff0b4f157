"""Writes files atomically, so that each is complete or absent, and reads and writes JSON."""

import json
import math
import os
from pathlib import Path
from typing import Any


def write_whole(path: Path, content: bytes | str, *, durable: bool = False) -> None:
    """Writes a file atomically. With `durable` it waits for the disk, to survive a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        if durable:
            sync(partial)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
    if durable:
        sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def to_json(value: Any, indent: int | None = None) -> str:
    """Returns strict JSON and a newline. NaN and infinity, which JSON lacks, become null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False) + "\n"


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Parses the complete lines of a JSON Lines file that may be absent or half written."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
