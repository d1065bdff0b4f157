"""Keeps the secret that seeds privacy noise in a deployment, where every site knows the seed."""

import secrets
from pathlib import Path

from filelock import FileLock

from flwr_baselines.storage.files import sync, write_whole

_BYTES = 32


def secret_in(parent: Path, must_exist: bool = False) -> bytes:
    """Returns the secret under `parent`, creating it from the system's randomness on first use.

    It is kept in a folder that only its owner can open.
    """
    file = parent / "secret" / "key"
    if not (file.exists() or must_exist):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(file.with_name(".lock")):  # Several processes may share the folder.
            if not file.exists():
                write_whole(file, secrets.token_bytes(_BYTES), durable=True)
                sync(parent)
    if not file.exists() or len(secret := file.read_bytes()) != _BYTES:
        raise OSError(f"{file} is missing or damaged, and the run's noise comes from it")
    return secret
