"""The manual's page of commands, from their help texts, for `make reference`."""

import sys
from pathlib import Path

import click
import typer

from flwr_baselines.cli import app

PAGE = "docs/reference/commands.md"
_INTRODUCTION = """\
# Commands

<!-- `make reference` writes this page. -->

CONFIG is a YAML file or the name of a recipe, and DIR is a run's folder. `run` is the default
command, so `flwr-baselines quickstart` is `flwr-baselines run quickstart`.
[Write a config](../how-to/configs.md) explains `--set` and the exit statuses.
"""


def commands_page() -> str:
    """Each command's description, usage and options."""
    program = typer.main.get_command(app)
    assert isinstance(program, click.Group)
    sections = [_section(name, command) for name, command in program.commands.items()]
    return "\n".join([_INTRODUCTION, *sections])


def _section(name: str, command: click.Command) -> str:
    context = click.Context(command)
    usage = " ".join(["flwr-baselines", name, *command.collect_usage_pieces(context)])
    lines = [f"## `{name}`", "", command.help or "", "", "```text", usage, "```", ""]
    for parameter in command.params:
        if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
            spelling, meaning = record
            plain = " ".join(meaning.split()).replace("\\[", "[").replace("$", "\\$")
            lines.append(f"- `{spelling}`: {plain}")
    return "\n".join(lines).rstrip() + "\n"


if __name__ == "__main__":
    Path(sys.argv[1], PAGE).write_text(commands_page(), "utf-8")
