"""The commands, as Python functions. Each checks its input before it imports torch."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from flwr_baselines.config.loader import Source, load_config
from flwr_baselines.config.schema import Config
from flwr_baselines.continuation import require_continuable
from flwr_baselines.errors import InputError
from flwr_baselines.shadowing import require_own_packages
from flwr_baselines.storage.folder import RunFolder

Location = str | os.PathLike[str]


def run(
    config: Source,
    out: Location | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    allow_changed_code: bool = False,
    progress: bool = True,
    on_round: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Train, and return the content of summary.json.

    `config` is a path, a recipe's name, a dictionary or a `Config`; `overrides` has dotted keys.
    With `resume`, `out` is continued if it holds this run, and else started.
    `on_round` is called with each line of metrics.jsonl once it is written.
    Raises `InputError` before any training, or `RunError` if the run cannot go on.
    """
    checked = load_config(config, overrides)
    folder, continues = claim_folder(checked, out, resume)
    if folder is not None and folder.sites_file.exists():
        raise InputError(
            f"{out} was run by a server; continue it with "
            f"`server {folder.config_file} --out {out} --resume`"
        )
    require_own_packages()
    from flwr_baselines.session import Sitting, sit

    return sit(Sitting(checked, folder, continues, allow_changed_code, progress, on_round))


def resume(
    folder: Location,
    *,
    overrides: Mapping[str, Any] | None = None,
    allow_changed_code: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Continue a run from its newest checkpoint, and return its summary."""
    return run(
        RunFolder(folder).config(),
        folder,
        overrides=overrides,
        resume=True,
        allow_changed_code=allow_changed_code,
        progress=progress,
    )


def evaluate(folder: Location, *, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Score a run's last and best models again. Nothing is written."""
    stored = RunFolder(folder)
    config = load_config(stored.config(), overrides)
    require_continuable(stored, config)
    require_own_packages()
    from flwr_baselines.inspection import score_stored_run

    return score_stored_run(stored, config)


def claim_folder(
    config: Config, out: Location | None, resume: bool
) -> tuple[RunFolder | None, bool]:
    """The folder to use, and whether it holds the beginning of this run."""
    if out is None:
        if resume:
            raise InputError("--resume needs --out, the folder to continue")
        return None, False
    folder = RunFolder(out)
    if resume and folder.holds_run():
        require_continuable(folder, config)
        return folder, True
    folder.require_unused()
    return folder, False
