"""The commands, as Python functions. Each checks its input before it imports torch."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flwr_baselines.config import objects
from flwr_baselines.config.loader import Source, flatten, load_config
from flwr_baselines.errors import InputError, RunError
from flwr_baselines.host.shadowing import require_own_packages
from flwr_baselines.storage.folder import RunFolder
from flwr_baselines.sweeps.plan import read_plan
from flwr_baselines.training.launch import simulate
from flwr_baselines.training.request import Location, Request, require_continuable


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
    A key that takes `module:Thing` also takes the thing: a model, a `Dataset`, a `Method`.
    With `resume`, `out` is continued if it holds this run, and else started.
    `on_round` is called with each line of metrics.jsonl once it is written.
    Raises `InputError` before any training, or `RunError` if the run cannot go on.
    """
    checked = load_config(config, overrides)
    with objects.in_use(flatten(checked)):
        return simulate(Request.of(checked, out, resume, allow_changed_code, progress, on_round))


def resume(
    folder: Location,
    *,
    overrides: Mapping[str, Any] | None = None,
    allow_changed_code: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Continue a run from its newest checkpoint, and return its summary."""
    config = load_config(RunFolder(folder).config(), overrides)
    with objects.in_use({} if allow_changed_code else flatten(config)):
        return simulate(Request.of(config, folder, True, allow_changed_code, progress))


def evaluate(folder: Location, *, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Score a run's last and best models again. Nothing is written."""
    stored = RunFolder(folder)
    config = load_config(stored.config(), overrides)
    require_continuable(stored, config, complete=False, any_code=True)
    objects.require_at_hand(flatten(config))
    require_own_packages()
    from flwr_baselines.deployment.backends import ServerAlone
    from flwr_baselines.training.inspection import score_stored_run

    deployed = ServerAlone(config, stored) if stored.sites_file.exists() else None
    with objects.in_use({}):
        return score_stored_run(stored, config, deployed)


def inspect(config: Source, *, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Read a config's data without training, and return what was read, left out and guessed.

    Args:
        config: A path, a recipe's name, a dictionary or a `Config`.
        overrides: Changes to it, by dotted key.

    Returns:
        The data summary, as `inspect --json` prints it. Its entry `refused` is the message with
        which a run would be refused, or None.

    Raises:
        InputError: If the data cannot be read at all.
    """
    checked = load_config(config, overrides)
    require_own_packages()
    from flwr_baselines.training.inspection import inspect_data

    with objects.in_use(flatten(checked)):
        return inspect_data(checked)


def sweep(
    file: Location | Mapping[str, Any],
    out: Location,
    *,
    overrides: Mapping[str, Any] | None = None,
    shard: tuple[int, int] = (1, 1),
    jobs: int = 1,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Run what is left of a sweep, write its report, and return the rows of results.csv.

    `file` is a sweep file, a recipe's name, or a dictionary with such a file's keys.
    `shard` (I, N) takes every Nth piece of the work. `jobs` runs go side by side.
    """
    plan, folder = read_plan(file, overrides or {}), Path(out).expanduser()
    if not 0 <= shard[0] <= shard[1] or min(shard[1], jobs) < 1:
        raise InputError("--shard I/N needs I from 0 to N, and --jobs at least 1")
    if RunFolder(folder).holds_run():
        raise InputError(f"{folder} holds a single run; choose another --out")
    require_own_packages()
    from flwr_baselines.reports.write import require_free_for_report, write_report
    from flwr_baselines.sweeps.runner import index_lock, run_sweep

    require_free_for_report(folder)
    with objects.in_use({}):
        faults = run_sweep(plan, folder, shard, jobs, progress)
    with index_lock(folder):
        records = write_report([folder], folder, {}, progress)
    if faults:
        raise RunError(f"{len(faults)} runs broke off, and are tried again next time; {faults[0]}")
    return records


def report(
    folders: Location | Sequence[Location],
    out: Location,
    *,
    at: str | None = None,
    baseline: str | None = None,
    target: float | str | None = None,
    x: str | None = None,
    score: str | None = None,
    columns: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Write the report over run and sweep folders, and return the rows of results.csv."""
    from flwr_baselines.reports.write import write_report

    given = [folders] if isinstance(folders, str | os.PathLike) else folders
    *sources, into = (Path(each).expanduser() for each in (*given, out))
    options = {"at": at, "baseline": baseline, "target": target, "x": x, "score": score}
    return write_report(sources, into, {**options, "columns": columns, "labels": labels}, progress)
