"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer
import typer.core

from flwr_baselines.config.loader import parse_overrides


def option(metavar: str, about: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=about)


ConfigName = Annotated[
    str,
    typer.Argument(metavar="CONFIG", help="A YAML config file, or the name of a built-in recipe."),
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Overrides = Annotated[
    list[str] | None,
    option("KEY=VALUE", "Change a config key, as in client.lr=0.01. May be repeated.", "--set"),
]
Out = Annotated[Path, option("DIR", "The folder to write to.")]
NewOut = Annotated[
    Path | None, option("DIR", "The run folder to write to. [default: a new folder in runs/]")
]
Resume = Annotated[
    bool,
    typer.Option("--resume", help="Continue the run if --out already holds it, or else start it."),
]
Profiled = Annotated[
    bool, typer.Option("--profile", help="Show how long each phase of a round takes.")
]
AllowChangedCode = Annotated[
    bool,
    typer.Option(
        "--allow-changed-code", help="Resume even if your own Python modules have changed."
    ),
]


def config_changes(overrides: list[str] | None, profile: bool = False) -> dict[str, Any]:
    return parse_overrides(overrides or []) | ({"runtime.profile": True} if profile else {})
