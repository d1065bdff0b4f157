"""The commands that use a trained model."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
import typer.core

from flwr_baselines import api, registry
from flwr_baselines.cli.options import Folder, Overrides, config_changes, option
from flwr_baselines.errors import InputError

_WHICH = option(
    "last|best|ROUND",
    "The model to use: the last, the best by validation score, or that of a round saved "
    "under checkpoint.keep_models.",
)
OwnModel = Annotated[
    str | None, option("NAME|ID", "Use this client's own model instead of the global model.")
]
Device = Annotated[str, option("cpu|cuda", "The device on which the model processes the new data.")]


def evaluate(
    folder: Folder,
    overrides: Overrides = None,
    data: Annotated[
        Path | None,
        option(
            "PATH",
            "New labelled data to score on: a table, an npz file or a folder of images. "
            "[default: the run's own data]",
        ),
    ] = None,
    which: Annotated[str | None, _WHICH] = None,
    client: OwnModel = None,
    device: Device = "cpu",
) -> None:
    """Score the models of the run in DIR, and print the scores as JSON.

    The models are scored on the run's own data, or on the new data given with --data.
    """
    chosen: Any = {"data": data, "which": which, "client": client, "device": device}
    found = api.evaluate(folder, overrides=config_changes(overrides), **chosen)
    if all(scores.keys() == {"round"} for scores in found.values()):
        raise InputError("there is no score; give labelled data with --data")
    print(json.dumps(found, indent=2))


def predict(
    folder: Folder,
    inputs: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT", help="A table, a text file, an npz file or a folder of images."
        ),
    ],
    out: Annotated[Path, option("FILE.csv", "The CSV file to write.")],
    which: Annotated[str, _WHICH] = "last",
    client: OwnModel = None,
    device: Device = "cpu",
    overrides: Overrides = None,
) -> None:
    """Write a model's predictions for new inputs to a CSV file.

    DIR is the run's folder. INPUT is a table, a text file, an npz file or a folder of images.
    """
    chosen: Any = {"which": which, "client": client, "device": device}
    rows = api.predict(folder, inputs, out, overrides=config_changes(overrides), **chosen)
    print(f"Wrote {rows:,} predictions to {out}")


def export(
    folder: Folder,
    out: Annotated[Path, option("FILE", "The file to write, or the folder for peft and hf.")],
    form: Annotated[
        str, option("|".join(registry.EXPORT_FORMATS), "The format to export to.", "--format")
    ] = "onnx",
    which: Annotated[str, _WHICH] = "last",
    client: OwnModel = None,
    overrides: Overrides = None,
) -> None:
    """Export the model of the run in DIR, for use without this package."""
    chosen: Any = {"format": form, "which": which, "client": client}
    card = api.export(folder, out, overrides=config_changes(overrides), **chosen)
    print(f"Wrote {out}, and its model card {card}")
