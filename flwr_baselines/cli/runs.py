"""The commands that train a model, or show what a run would be given."""

import json
import logging
from typing import Annotated

import click
import typer
import typer.core

from flwr_baselines import api, registry
from flwr_baselines.cli.options import (
    AllowChangedCode,
    ConfigName,
    Folder,
    NewOut,
    Out,
    Overrides,
    Profiled,
    Resume,
    config_changes,
)
from flwr_baselines.config import catalogue, flags
from flwr_baselines.config.loader import load_config
from flwr_baselines.config.recipes import recipes
from flwr_baselines.errors import InputError
from flwr_baselines.host.shadowing import require_own_packages
from flwr_baselines.host.terminal import LOGGERS
from flwr_baselines.reports.data_text import full_form
from flwr_baselines.storage.folder import RunFolder, require_absent


def run(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="CONFIG", help="A YAML config file, the name of a recipe, or the flags above."
        ),
    ],
    overrides: Overrides = None,
    out: NewOut = None,
    resume: Resume = False,
    allow_changed_code: AllowChangedCode = False,
    profile: Profiled = False,
) -> None:
    """Train a model with simulated clients.

    CONFIG is a YAML file, or the name of a built-in recipe. In its place you can give the flags of
    the tool FederatedLearningBaselines, such as --fed_type=fedavgm --epochs=4000 --num_clients=450.
    """
    changes = config_changes(overrides, profile)
    if arguments[0].startswith("--"):
        config = flags.config_from_flags(arguments, changes)
    elif len(arguments) > 1:
        name = arguments[1].lstrip("-").partition("=")[0].replace("-", "_")
        raise InputError(f"{arguments[1]}: not expected after a config; {flags.alternative(name)}")
    else:
        config = load_config(arguments[0], changes)
    api.run(config, out, resume=resume, allow_changed_code=allow_changed_code)


def resume(
    folder: Folder,
    overrides: Overrides = None,
    allow_changed_code: AllowChangedCode = False,
    profile: Profiled = False,
) -> None:
    """Continue the run in DIR from its newest checkpoint.

    With --set you can change rounds, data.root, and the keys under runtime, checkpoint and
    tracking.
    """
    changes = config_changes(overrides, profile)
    api.resume(folder, overrides=changes, allow_changed_code=allow_changed_code)


def inspect(
    config: ConfigName,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Show how a config's data is read, without training.

    The summary says what is used, what is left out and what is guessed.
    """
    for name in LOGGERS:  # The printed summary already includes the warnings.
        logging.getLogger(name).handlers = [logging.NullHandler()]
    summary = api.inspect(config, overrides=config_changes(overrides))
    print(json.dumps(summary, indent=2) if as_json else full_form(summary))
    if summary["refused"]:
        raise InputError(summary["refused"])


def partition(config: ConfigName, out: Out, overrides: Overrides = None) -> None:
    """Split the data among the clients, without training.

    The split is written to partition.json and drawn in partition.png.
    """
    checked, folder = load_config(config, config_changes(overrides)), RunFolder(out)
    require_absent(folder.partition_file, folder.partition_figure)
    require_own_packages()
    from flwr_baselines.training.inspection import write_partition

    sizes = [len(share.train) for share in write_partition(checked, folder).clients]
    print(f"{len(sizes):,} clients, with {min(sizes):,} to {max(sizes):,} training examples each")
    print(f"Wrote {folder.partition_file} and {folder.partition_figure}")


def list_names() -> None:
    """Show the built-in names that a config can use.

    These include the strategies, tasks, models, datasets, partitions and recipes.
    """
    print("strategies")
    for name, method in catalogue.METHODS.items():
        print(f"  {name:<17}{method['summary']}")
    tables = {
        **{f"strategy.{kind}": catalogue.PARTS[kind] for kind in registry.PART_KINDS},
        "compression": registry.COMPRESSORS,
        "attack": registry.ATTACKS,
        "tasks": registry.TASKS,
        "models": registry.MODELS,
        "datasets": registry.DATASETS,
        "partitions": registry.PARTITIONS,
        "recipes": recipes(),
    }
    for title, names in tables.items():
        print(f"{title}\n{click.wrap_text(', '.join(names), 78, '  ', '  ')}")
