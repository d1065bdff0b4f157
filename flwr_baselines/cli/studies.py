"""The commands that run many experiments and compare them."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
import typer.core

from flwr_baselines import api
from flwr_baselines.cli.options import Out, Overrides, config_changes, option
from flwr_baselines.errors import InputError
from flwr_baselines.host.shadowing import require_own_packages
from flwr_baselines.sweeps.plan import read_plan


def sweep(
    file: Annotated[
        str,
        typer.Argument(
            metavar="SWEEP", help="A YAML sweep file, or the name of a built-in recipe."
        ),
    ],
    overrides: Overrides = None,
    out: Annotated[
        Path | None, option("DIR", "The folder for the sweep's runs and its report.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and list the sweep's runs, without training.")
    ] = False,
    shard: Annotated[
        str, option("I/N", "Split the sweep into N parts, and run only part I.")
    ] = "1/1",
    jobs: Annotated[int, option("N", "Train N runs at the same time, in separate processes.")] = 1,
) -> None:
    """Run many experiments from one file, and compare them.

    SWEEP is a YAML sweep file, or the name of a built-in recipe. A sweep runs every combination of
    its seeds, its variants and its grid of settings, and then writes a report. Repeat the command
    to continue an unfinished sweep.
    """
    if not (share := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard)):
        raise InputError(f"--shard {shard}: expected I/N, such as 2/8")
    changes = config_changes(overrides)
    if dry_run:
        plan = read_plan(file, changes)
        require_own_packages()
        from flwr_baselines.sweeps.runner import list_cells

        print(*(cells := list_cells(plan)), f"{len(cells):,} runs", sep="\n")
    elif out is None:
        raise InputError("sweep needs --out, the folder for its runs; or --dry-run")
    else:
        api.sweep(file, out, overrides=changes, shard=(int(share[1]), int(share[2])), jobs=jobs)


def report(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="The folders of the runs and sweeps to compare."),
    ],
    out: Out,
    at: Annotated[
        str | None,
        option(
            "last|best|last5",
            "Compare rows at the last evaluation, at the best by validation score, or by the "
            "mean of the last five.",
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        option("VARIANT", "The variant that other rows are compared with. [default: the first]"),
    ] = None,
    target: Annotated[
        str | None,
        option(
            "X|baseline",
            "The score to reach for 'rounds to target' and the speed-up: a number such as 0.7, "
            "or baseline for the baseline's last score.",
        ),
    ] = None,
    x: Annotated[
        str | None,
        option(
            "rounds|clock|bytes|epsilon",
            "The cost on the x-axis of the learning curves, which also measures the speed-up.",
        ),
    ] = None,
    score: Annotated[
        str | None,
        option("NAME", "The score by which rows are compared. [default: the task's main score]"),
    ] = None,
    column: Annotated[
        list[str] | None,
        option("NAME", "Add a column for this value from metrics.jsonl. May be repeated."),
    ] = None,
    label: Annotated[
        list[str] | None,
        option(
            "OLD:NEW",
            "Show a variant, key or value under a new name in the figures and results.tex. "
            "May be repeated.",
        ),
    ] = None,
    math: Annotated[
        bool,
        typer.Option("--math", help="Typeset text between $ signs in a --label as mathematics."),
    ] = False,
    highlight: Annotated[
        list[str] | None,
        option("VARIANT", "Emphasise this variant in the figures. May be repeated."),
    ] = None,
    size: Annotated[
        str | None, option("W,H", "The width and height of the figures, in inches.")
    ] = None,
    xlim: Annotated[
        str | None, option("LOW,HIGH", "The range of the learning curves' x-axis.")
    ] = None,
    ylim: Annotated[
        str | None,
        option("LOW,HIGH", "The range of the score's axis, in percent for an accuracy."),
    ] = None,
) -> None:
    """Compare runs and sweeps in a table and figures.

    Each DIR is the folder of a run or of a sweep. The runs need not be finished.
    """
    if unclear := [each for each in label or () if ":" not in each]:
        raise InputError(f"--label {unclear[0]}: expected OLD:NEW, such as partition.alpha:α")
    labels = dict(each.rsplit(":", 1) for each in label or ())
    further: Any = {"x": x, "score": score, "columns": column or None, "labels": labels or None}
    further |= {"math": math or None, "highlight": highlight or None}
    further |= {"size": size, "xlim": xlim, "ylim": ylim}
    api.report(folders, out, at=at, baseline=baseline, target=target, **further)
