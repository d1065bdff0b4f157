"""The commands, as Python functions. Each checks its input before it imports torch."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr_baselines import registry
from flwr_baselines.config import objects
from flwr_baselines.config.loader import Source, flatten, load_config
from flwr_baselines.errors import InputError, RunError
from flwr_baselines.host.shadowing import require_own_packages
from flwr_baselines.storage.folder import RunFolder, require_absent
from flwr_baselines.sweeps.plan import read_plan
from flwr_baselines.training.launch import simulate
from flwr_baselines.training.request import Location, Request, require_continuable

if TYPE_CHECKING:
    from flwr_baselines.trained.model import Predictor, TrainedModel

_log = logging.getLogger(__name__)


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


def evaluate(
    folder: Location,
    *,
    overrides: Mapping[str, Any] | None = None,
    data: Location | None = None,
    which: str | int | None = None,
    client: str | int | None = None,
    device: str = "cpu",
) -> dict[str, Any]:
    """Score a run's model, on new data or on its own again. Nothing is written.

    Args:
        folder: The run's folder.
        overrides: Config keys, as `load` takes them.
        data: New labelled data: a table, an npz file, or a folder of classes.
        which: As for `load`. Without `data`, both the last and the best model are scored unless
            this names one.
        client: As for `load`. It needs `data`.
        device: Where the model runs on `data`.

    Returns:
        For "last", "best" or the round's number: that model's `round` and its scores.

    Raises:
        InputError: If there is no such model, or the data cannot be read.
    """
    if data is not None:
        predictor = _predictor(
            folder, "last" if which is None else which, client, device, overrides
        )
        from flwr_baselines.trained.labelled import score_new_data

        scores = score_new_data(predictor, Path(data).expanduser())
        return {predictor.origin.which: {"round": predictor.origin.round, **scores}}
    if client is not None or which not in (None, "last", "best"):
        raise InputError(
            "the model of one client or round is scored on --data; its scores in the run are in "
            "clients.jsonl and metrics.jsonl"
        )
    stored = RunFolder(folder)
    config = load_config(stored.config(), overrides)
    require_continuable(stored, config, complete=False, any_code=True)
    objects.require_at_hand(flatten(config))
    require_own_packages()
    from flwr_baselines.deployment.backends import ServerAlone
    from flwr_baselines.training.inspection import score_stored_run

    deployed = ServerAlone(config, stored) if stored.sites_file.exists() else None
    with objects.in_use({}):
        found = score_stored_run(stored, config, deployed)
    if found["last"].keys() == {"round"}:
        cause = "its data is at its sites" if deployed else "it has no hold-out and no test set"
        _log.warning(
            "The run in %s cannot be scored here, since %s. Give labelled data with --data.",
            *(stored.path, cause),
        )
    if which is not None and which not in found:
        raise InputError(f"{stored.path} has no best model")
    return found if which is None else {str(which): found[str(which)]}


def load(
    folder: Location,
    which: str | int = "last",
    *,
    client: str | int | None = None,
    device: str = "cpu",
    overrides: Mapping[str, Any] | None = None,
) -> "TrainedModel":
    """Load a run's model, with its preprocessing. It needs neither the training data nor Ray.

    Args:
        folder: The run's folder; or, at a site, the run's folder among the client's states.
        which: "last", "best", or the number of a round under `checkpoint.keep_models`.
        client: The name or the id of a client, for its own model in place of the global one.
        device: Such as "cpu" or "cuda".
        overrides: Config keys, by dotted name: how new files are written, such as `data.charset`;
            a `model` that was given as a Python object; or `data.root`, for an older run.

    Returns:
        An object with the `nn.Module` as `.model`, and `.predict` for raw inputs.

    Raises:
        InputError: If the folder has no such model.
    """
    predictor = _predictor(folder, which, client, device, overrides)
    from flwr_baselines.trained.model import TrainedModel

    return TrainedModel(predictor)


def predict(
    folder: Location,
    inputs: Location,
    out: Location,
    *,
    which: str | int = "last",
    client: str | int | None = None,
    device: str = "cpu",
    overrides: Mapping[str, Any] | None = None,
) -> int:
    """Write a CSV file with a prediction for each input, in their order.

    Args:
        folder: The run's folder. The keyword arguments are those of `load`.
        inputs: A table, a text file, an npz file, or a folder of images.
        out: The file to write. Masks go into a folder beside it.

    Returns:
        The number of rows.

    Raises:
        InputError: If an input cannot be read, or `out` exists. Nothing is written then.
    """
    require_absent(file := Path(out).expanduser())
    predictor = _predictor(folder, which, client, device, overrides)
    from flwr_baselines.trained.predictions import write_predictions

    return write_predictions(predictor, inputs, file)


def export(
    folder: Location,
    out: Location,
    *,
    format: str = "onnx",
    which: str | int = "last",
    client: str | int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Save a run's model as a file that runs without this package, and a model card beside it.

    Args:
        folder: The run's folder. `which`, `client` and `overrides` are those of `load`.
        out: The file or the folder to write.
        format: "onnx" or "torch", with the preprocessing inside. For a model of timm or
            torchvision, that library's name gives the weights under its own names. For an hf:
            model, "peft" gives a folder with the adapter, and "hf" one with the merged model.

    Returns:
        The model card's file.

    Raises:
        InputError: If there is no such model or format, or `out` exists.
        RunError: If the exported model does not give the outputs of the run's.
    """
    if (form := format.lower()) not in registry.EXPORT_FORMATS:
        raise InputError(f"--format {format}: choose from {', '.join(registry.EXPORT_FORMATS)}")
    require_absent(file := Path(out).expanduser())
    predictor = _predictor(folder, which, client, "cpu", overrides)
    from flwr_baselines.trained.exporting import export_model

    return export_model(predictor, form, file)


def _predictor(
    folder: Location,
    which: str | int,
    client: str | int | None,
    device: str,
    overrides: Mapping[str, Any] | None,
) -> "Predictor":
    stored, deployed = RunFolder(folder), None
    if not stored.description_file.exists():
        stored.require_run()
    require_own_packages()
    from flwr_baselines.trained.loading import Choice
    from flwr_baselines.training.opening import open_model

    if stored.sites_file.exists() and not stored.description_file.exists():
        from flwr_baselines.deployment.backends import ServerAlone

        deployed = ServerAlone(load_config(stored.config(), overrides), stored)
    with objects.in_use({}):
        return open_model(stored, Choice(which, client, device), overrides or {}, deployed)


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
    math: bool | None = None,
    highlight: str | Sequence[str] | None = None,
    size: str | Sequence[float] | None = None,
    xlim: str | Sequence[float] | None = None,
    ylim: str | Sequence[float] | None = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Write the report over run and sweep folders, and return the rows of results.csv."""
    from flwr_baselines.reports.write import write_report

    given = [folders] if isinstance(folders, str | os.PathLike) else folders
    *sources, into = (Path(each).expanduser() for each in (*given, out))
    options = {"at": at, "baseline": baseline, "target": target, "x": x, "score": score}
    names = {"columns": columns, "labels": labels, "math": math}
    looks = {"highlight": highlight, "size": size, "xlim": xlim, "ylim": ylim}
    return write_report(sources, into, {**options, **names, **looks}, progress)
