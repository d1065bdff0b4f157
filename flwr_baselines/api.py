"""The commands as Python functions. Each function checks its input before it imports torch."""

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
    """Train a model in a simulated federation, and return the run's summary.

    The config, the metrics of each round, the checkpoints and the trained model are written to a
    run folder.

    Args:
        config: The path of a YAML file, the name of a recipe (a config that comes with this
            package), a dictionary or a `Config`. A key that takes `module:Name` also takes the
            Python object itself, such as a model, a `Dataset` or a `Method`.
        out: The run folder. By default, a new folder is made under `runs/`.
        overrides: Changes to the config, by dotted key, such as `{"client.lr": 0.01}`.
        resume: Whether to continue the run if `out` already holds it. If `out` holds no run yet,
            the run starts from the beginning. This option needs `out`.
        allow_changed_code: Whether to resume even if your own modules or objects have changed
            since the run began.
        progress: Whether to show the progress and the final scores.
        on_round: A function to call after each round. It gets the round's line of metrics.jsonl
            as a dictionary, once that line is written.

    Returns:
        The content of summary.json. It includes the number of `rounds`, the last round's scores
        such as `test_accuracy`, the scores of the `best` round, and `weights_sha256`, the hash of
        the final weights.

    Raises:
        InputError: If the config or the data is invalid, or `out` cannot be used for this run.
            This is found before any training.
        Diverged: If training has produced weights that are not finite.
        RunError: If the run cannot go on for another reason, such as a lack of memory.

    Example:
        >>> import flwr_baselines
        >>> summary = flwr_baselines.run(
        ...     "quickstart",
        ...     out="runs/first",
        ...     overrides={"rounds": 2, "runtime": "local"},
        ...     progress=False,
        ... )
        >>> summary["rounds"]
        2
        >>> 0 <= summary["test_accuracy"] <= 1
        True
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
    """Continue a simulated run from its newest checkpoint, and return the run's summary.

    To extend a finished run, raise `rounds` in `overrides`.

    Args:
        folder: The run folder.
        overrides: Changes to the run's config, by dotted key. Only some keys may change, such as
            `rounds`, `data.root`, and the keys under `runtime`, `checkpoint` and `tracking`. The
            number of rounds is fixed under the cosine schedule and under a target
            `privacy.epsilon`. If the run was given Python objects, give them here again.
        allow_changed_code: Whether to resume even if your own modules or objects have changed
            since the run began.
        progress: Whether to show the progress and the final scores.

    Returns:
        The content of summary.json, as `run` returns it.

    Raises:
        InputError: If the folder holds no simulated run, an override changes a fixed key, or the
            data, the partition or your own code has changed.
        Diverged: If training has produced weights that are not finite.
        RunError: If the run cannot go on for another reason.
    """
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
    """Score a run's model, either on new labelled data or on the run's own data again.

    The scores are only returned, and are not written to the run folder.

    Args:
        folder: The run folder.
        overrides: Changes to the run's config, by dotted key. For example, `data.root` says where
            the run's data has moved to, and `data.charset` says how a new table is encoded.
        data: New labelled data: a table, an npz file, or a folder with a subfolder of images for
            each class. If the data has a test split, only that split is scored. By default, the
            run's own validation and test data is scored.
        which: The model to score: "last", "best", or the number of a round that was saved under
            `checkpoint.keep_models`. A number needs `data`. By default, the last model is scored
            on `data`, and without `data` both the last and the best model are scored.
        client: The name or the id of a client, to score that client's own model in place of the
            global model. This option needs `data`.
        device: The device on which the model scores `data`, such as "cpu" or "cuda".

    Returns:
        A dictionary with an entry for each model that was scored. Its key is "last", "best" or
        the round's number as a string. Its value is a dictionary with the model's `round` and its
        scores, such as `test_accuracy`.

    Raises:
        InputError: If the run has no such model, or the data cannot be read.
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
            "the model of one client or round needs --data; its scores from the run itself are in "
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
    """Load a run's trained model together with its preprocessing.

    Loading does not need Ray, and usually does not need the training data either. The data is read
    only if the method makes a client's own model from that client's examples, or if the run folder
    has no model.json.

    Args:
        folder: The run folder. At a site of a deployment, give the run's folder inside the
            client's state folder; the client prints this path when the run ends.
        which: The model to load: "last", "best" (by validation score), or the number of a round
            that was saved under `checkpoint.keep_models`.
        client: The name or the id of a client, to load that client's own model in place of the
            global model. A client's own model is kept for the last round only.
        device: The device to put the model on, such as "cpu" or "cuda".
        overrides: Changes to the run's config, by dotted key. Use them to say how new input files
            are formatted (such as `data.charset`), to give `model` again if it was a Python
            object, or to set `data.root` if the training data is needed and has moved.

    Returns:
        A `TrainedModel`. Its method `predict` takes raw inputs, and its attribute `model` is the
        `torch.nn.Module`.

    Raises:
        InputError: If the folder has no such model, or the device cannot be used.

    Example:
        >>> import numpy as np
        >>> import flwr_baselines
        >>> summary = flwr_baselines.run(
        ...     "quickstart",
        ...     out="runs/digits",
        ...     overrides={"rounds": 2, "runtime": "local"},
        ...     progress=False,
        ... )
        >>> trained = flwr_baselines.load("runs/digits")
        >>> images = np.full((3, 32, 32, 1), 128, dtype=np.uint8)
        >>> trained.predict(images).shape
        (3,)
        >>> trained.predict_proba(images).shape
        (3, 10)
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
    """Write a CSV file with a trained model's prediction for each input, in the inputs' order.

    Args:
        folder: The run folder.
        inputs: The path of a table, a text file, an npz file, or a folder of images.
        out: The CSV file to write. Predictions that do not fit in a row, such as segmentation
            masks, go into a folder beside this file.
        which: The model to use: "last", "best", or the number of a round that was saved under
            `checkpoint.keep_models`.
        client: The name or the id of a client, to use that client's own model in place of the
            global model.
        device: The device on which the model runs, such as "cpu" or "cuda".
        overrides: Changes to the run's config, by dotted key, as for `load`.

    Returns:
        The number of predictions that were written.

    Raises:
        InputError: If the run has no such model, an input cannot be read, or `out` already
            exists. In each case nothing is written.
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
    """Save a run's model in a form that runs without this package, together with a model card.

    The export is loaded again and compared with the run's model before it is put in place.

    Args:
        folder: The run folder.
        out: The file to write, or the folder to write for the formats "peft" and "hf".
        format: The kind of export. "onnx" and "torch" (a `torch.export` program) include the
            preprocessing. For a model from timm or torchvision, "timm" or "torchvision" writes
            the weights under that library's tensor names. For an `hf:NAME` model, "peft" writes
            the LoRA adapter, and "hf" writes the model with any adapter merged into it.
        which: The model to export: "last", "best", or the number of a round that was saved under
            `checkpoint.keep_models`.
        client: The name or the id of a client, to export that client's own model in place of the
            global model.
        overrides: Changes to the run's config, by dotted key, as for `load`.

    Returns:
        The path of the model card. The card lies beside an exported file, or inside an exported
        folder.

    Raises:
        InputError: If the run has no such model, the format is unknown or does not suit the
            model, or `out` already exists.
        RunError: If the exporter fails on this model, or the export's outputs differ from those
            of the run's model.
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
        config: The path of a YAML file, the name of a recipe, a dictionary or a `Config`.
        overrides: Changes to the config, by dotted key, such as `{"data.target": "label"}`.

    Returns:
        The data summary, as the command `inspect --json` prints it. If a run with this config
        would be refused, the entry `refused` holds the error message. Otherwise it is None.

    Raises:
        InputError: If the config is invalid, or the data cannot be read at all.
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
    """Run a sweep over seeds, variants and a grid of settings, and write its report.

    Calling the function again with the same `out` continues the sweep. Runs that have finished or
    diverged are not repeated.

    Args:
        file: The path of a sweep file, the name of a recipe, or a dictionary with the keys of a
            sweep file.
        out: The folder for the sweep's runs and its report.
        overrides: Changes to the config of every run, by dotted key.
        shard: A pair (I, N) that splits the sweep into N parts and runs only part I, for example
            in a job array that shares `out`. I may count from 0 or from 1.
        jobs: The number of runs to train at the same time. With more than one job, each job has
            its own process.
        progress: Whether to show the report's table and, with one job, each run's progress.

    Returns:
        The rows of results.csv, each as a dictionary.

    Raises:
        InputError: If the sweep or the config of any run is invalid, `shard` or `jobs` is out of
            range, or `out` holds a single run or files that the report would overwrite.
        RunError: If any run has failed for a reason other than divergence. The other runs and the
            report are completed first, and the next call tries the failed runs again.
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
    """Compare runs and sweeps in tables and figures, and return the rows of the table.

    The runs need not be finished. Runs that differ only in their seed share a row. An option that
    is None is taken from the `report` section of the first sweep, or else has its default.

    Args:
        folders: A folder, or several. Each is a run folder, a sweep folder, or a folder that
            contains such folders.
        out: The folder for report.html, results.csv, results.md, results.tex and the figures. An
            earlier report in this folder is replaced.
        at: The evaluation by which rows are compared: "last" (the default), "best" for the round
            with the best validation score, or "last5" for the mean of the last five evaluations.
        baseline: The variant that the other rows are compared with. By default, the first.
        target: The score that a run must reach, for "rounds to target" and the speed-up. Give an
            accuracy as a fraction, such as 0.7. The default, "baseline", stands for the
            baseline's last score.
        x: The cost on the x-axis of the learning curves, which also measures the speed-up:
            "rounds" (the default), "clock" for simulated time, "bytes" or "epsilon".
        score: The score by which rows are compared, such as "test_macro_f1". By default, the
            task's main score.
        columns: The names of further values in metrics.jsonl to show in the table.
        labels: Names to show in the figures and in results.tex. The dictionary maps a variant, a
            config key, a value or a `key=value` to its new name.
        math: Whether to typeset the text between dollar signs in `labels` as mathematics. By
            default, labels are plain text.
        highlight: A variant, or several, to emphasise in the figures.
        size: The width and the height of the figures that compare rows, in inches: two numbers,
            or a string such as "3.5,2.5".
        xlim: The lower and the upper limit of the learning curves' x-axis, in either form.
        ylim: The lower and the upper limit of the score's axis, in either form. Use the units
            that the axis shows, which are percent for an accuracy.
        progress: Whether to show the table in the terminal or the notebook.

    Returns:
        The rows of results.csv, each as a dictionary.

    Raises:
        InputError: If a folder holds no run and no sweep, an option is invalid, or the report
            would overwrite files that are not from an earlier report.
    """
    from flwr_baselines.reports.write import write_report

    given = [folders] if isinstance(folders, str | os.PathLike) else folders
    *sources, into = (Path(each).expanduser() for each in (*given, out))
    options = {"at": at, "baseline": baseline, "target": target, "x": x, "score": score}
    names = {"columns": columns, "labels": labels, "math": math}
    looks = {"highlight": highlight, "size": size, "xlim": xlim, "ylim": ylim}
    return write_report(sources, into, {**options, **names, **looks}, progress)
