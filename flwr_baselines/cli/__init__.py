"""The command line. Nothing heavy is imported until the input has been checked."""

import io
import logging
import sys

import click
import typer
import typer.core

from flwr_baselines.cli import deployment, models, runs, studies
from flwr_baselines.errors import InputError, RunError
from flwr_baselines.host.signals import interruptible
from flwr_baselines.host.terminal import show_own_log
from flwr_baselines.version import VERSION

app = typer.Typer(
    help="Federated learning experiments, fast and repeatable bit for bit.\n\n"
    "`run` is the default command: try `quickstart` as the only argument.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"ignore_unknown_options": True})(runs.run)
for _command in (
    runs.resume,
    models.evaluate,
    models.predict,
    models.export,
    runs.inspect,
    runs.partition,
    deployment.server,
    deployment.client,
    deployment.credentials,
    studies.sweep,
    studies.report,
):
    app.command()(_command)
app.command("list")(runs.list_names)


def main() -> None:
    sys.exit(_exit_status(sys.argv[1:]))


def _exit_status(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        print(f"flwr-baselines {VERSION}")
        return 0
    command = typer.main.get_command(app)
    assert isinstance(command, click.Group)
    # With rich, typer escapes the brackets of plain help, as in \[required].
    typer.core.HAS_RICH = False
    arguments = arguments or ["--help"]
    if arguments[0] not in (*command.commands, "-h", "--help"):
        arguments = ["run", *arguments]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A path may hold bytes that are not valid text.
            stream.reconfigure(errors="backslashreplace")
    show_own_log()
    logging.getLogger("flwr").disabled = True
    try:
        with interruptible():
            status = command.main(arguments, standalone_mode=False)
    except click.ClickException as error:
        return _fail(f"{error.format_message()} See --help.", 2)
    except InputError as error:
        return _fail(str(error), 2)
    except RunError as error:
        return _fail(str(error), 1)
    except (KeyboardInterrupt, click.Abort):
        status = 130
    if status == 130:
        note = "Interrupted. A run goes on from its last finished round if you resume it."
        print(note, file=sys.stderr)
    return status or 0


def _fail(message: str, status: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status
