"""The command line. Nothing heavy is imported until the input has been checked."""

import io
import json
import logging
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import click
import typer
import typer.core

from flwr_baselines import api, registry
from flwr_baselines.config import catalogue, flags
from flwr_baselines.config.loader import load_config, parse_overrides
from flwr_baselines.config.recipes import recipes
from flwr_baselines.deployment import security
from flwr_baselines.deployment.id_ranges import parse_ids
from flwr_baselines.deployment.policy import Policy
from flwr_baselines.deployment.security import TlsFiles
from flwr_baselines.errors import InputError, RunError
from flwr_baselines.host.shadowing import require_own_packages
from flwr_baselines.host.signals import interruptible
from flwr_baselines.host.terminal import LOGGERS, show_own_log
from flwr_baselines.reports.data_text import full_form
from flwr_baselines.storage.folder import RunFolder, require_absent
from flwr_baselines.sweeps.plan import read_plan
from flwr_baselines.training.request import Request
from flwr_baselines.version import VERSION

app = typer.Typer(
    help="Federated learning experiments, fast and repeatable bit for bit.\n\n"
    "`run` is the default command: try `quickstart` as the only argument.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(metavar: str, about: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=about)


ConfigName = Annotated[
    str,
    typer.Argument(metavar="CONFIG", help="A YAML config file, or the name of a built-in recipe."),
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Overrides = Annotated[
    list[str] | None,
    _option("KEY=VALUE", "Change a config key, as in client.lr=0.01. May be repeated.", "--set"),
]
Out = Annotated[Path, _option("DIR", "The folder to write to.")]
NewOut = Annotated[
    Path | None, _option("DIR", "The run folder to write to. [default: a new folder in runs/]")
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


@app.command(context_settings={"ignore_unknown_options": True})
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

    In place of CONFIG, you can give the flags of the tool FederatedLearningBaselines, such as
    --fed_type=fedavgm --epochs=4000 --num_clients=450.
    """
    changes = _changes(overrides, profile)
    if arguments[0].startswith("--"):
        config = flags.config_from_flags(arguments, changes)
    elif len(arguments) > 1:
        name = arguments[1].lstrip("-").partition("=")[0].replace("-", "_")
        raise InputError(f"{arguments[1]}: not expected after a config; {flags.alternative(name)}")
    else:
        config = load_config(arguments[0], changes)
    api.run(config, out, resume=resume, allow_changed_code=allow_changed_code)


@app.command()
def resume(
    folder: Folder,
    overrides: Overrides = None,
    allow_changed_code: AllowChangedCode = False,
    profile: Profiled = False,
) -> None:
    """Continue a run from its newest checkpoint.

    With --set you can change rounds, data.root, and the keys under runtime, checkpoint and
    tracking.
    """
    changes = _changes(overrides, profile)
    api.resume(folder, overrides=changes, allow_changed_code=allow_changed_code)


_WHICH = _option(
    "last|best|ROUND",
    "The model to use: the last, the best by validation score, or that of a round saved "
    "under checkpoint.keep_models.",
)
OwnModel = Annotated[
    str | None, _option("NAME|ID", "Use this client's own model instead of the global model.")
]
Device = Annotated[
    str, _option("cpu|cuda", "The device on which the model processes the new data.")
]


@app.command()
def evaluate(
    folder: Folder,
    overrides: Overrides = None,
    data: Annotated[
        Path | None,
        _option(
            "PATH",
            "New labelled data to score on: a table, an npz file or a folder of images. "
            "[default: the run's own data]",
        ),
    ] = None,
    which: Annotated[str | None, _WHICH] = None,
    client: OwnModel = None,
    device: Device = "cpu",
) -> None:
    """Score a run's models, and print the scores as JSON.

    The models are scored on the run's own data, or on the new data given with --data.
    """
    chosen: Any = {"data": data, "which": which, "client": client, "device": device}
    found = api.evaluate(folder, overrides=_changes(overrides), **chosen)
    if all(scores.keys() == {"round"} for scores in found.values()):
        raise InputError("there is no score; give labelled data with --data")
    print(json.dumps(found, indent=2))


@app.command()
def predict(
    folder: Folder,
    inputs: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT", help="A table, a text file, an npz file or a folder of images."
        ),
    ],
    out: Annotated[Path, _option("FILE.csv", "The CSV file to write.")],
    which: Annotated[str, _WHICH] = "last",
    client: OwnModel = None,
    device: Device = "cpu",
    overrides: Overrides = None,
) -> None:
    """Write a model's predictions for new inputs to a CSV file."""
    chosen: Any = {"which": which, "client": client, "device": device}
    rows = api.predict(folder, inputs, out, overrides=_changes(overrides), **chosen)
    print(f"Wrote {rows:,} predictions to {out}")


@app.command()
def export(
    folder: Folder,
    out: Annotated[Path, _option("FILE", "The file to write, or the folder for peft and hf.")],
    form: Annotated[
        str, _option("|".join(registry.EXPORT_FORMATS), "The format to export to.", "--format")
    ] = "onnx",
    which: Annotated[str, _WHICH] = "last",
    client: OwnModel = None,
    overrides: Overrides = None,
) -> None:
    """Export a run's model for use without this package."""
    chosen: Any = {"format": form, "which": which, "client": client}
    card = api.export(folder, out, overrides=_changes(overrides), **chosen)
    print(f"Wrote {out}, and its model card {card}")


@app.command()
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
    summary = api.inspect(config, overrides=_changes(overrides))
    print(json.dumps(summary, indent=2) if as_json else full_form(summary))
    if summary["refused"]:
        raise InputError(summary["refused"])


@app.command()
def partition(config: ConfigName, out: Out, overrides: Overrides = None) -> None:
    """Split the data among the clients, without training.

    The split is written to partition.json and drawn in partition.png.
    """
    checked, folder = load_config(config, _changes(overrides)), RunFolder(out)
    require_absent(folder.partition_file, folder.partition_figure)
    require_own_packages()
    from flwr_baselines.training.inspection import write_partition

    sizes = [len(share.train) for share in write_partition(checked, folder).clients]
    print(f"{len(sizes):,} clients, with {min(sizes):,} to {max(sizes):,} training examples each")
    print(f"Wrote {folder.partition_file} and {folder.partition_figure}")


Address = Annotated[str, _option("HOST:PORT", "The server's address.")]
TokenFile = Annotated[
    Path | None,
    _option(
        "FILE",
        "A file with the token that the server and its clients share. "
        f"[default: ${security.TOKEN_VARIABLE}]",
    ),
]
Insecure = Annotated[
    bool,
    typer.Option(
        "--insecure", help="Allow an address other than loopback without TLS and a token."
    ),
]


@app.command()
def server(
    config: ConfigName,
    overrides: Overrides = None,
    address: Address = security.DEFAULT_ADDRESS,
    out: NewOut = None,
    resume: Resume = False,
    allow_changed_code: AllowChangedCode = False,
    profile: Profiled = False,
    cert: Annotated[Path | None, _option("FILE", "The server's TLS certificate.")] = None,
    key: Annotated[Path | None, _option("FILE", "The private key that belongs to --cert.")] = None,
    token_file: TokenFile = None,
    insecure: Insecure = False,
    ca: Annotated[
        Path | None,
        _option("FILE", "Admit only sites with a certificate from this certificate authority."),
    ] = None,
    shut_out: Annotated[
        str | None,
        _option("K", "Refuse the clients with these ids, such as 3,7-9. Use with --resume."),
    ] = None,
) -> None:
    """Run the server of a deployment.

    Its clients run as separate processes, which the command `client` starts.
    """
    checked = load_config(config, _changes(overrides, profile))
    endpoint = security.server_endpoint(address, TlsFiles(cert, key, ca), token_file, insecure)
    refused = parse_ids(shut_out, "--shut-out") if shut_out else []
    if (
        refused
        and not checked.partition.data_decides_clients
        and refused[-1] >= checked.partition.clients
    ):
        raise InputError(
            f"--shut-out {shut_out}: the config has {checked.partition.clients} clients"
        )
    request = Request.of(checked, out, resume, allow_changed_code)
    require_own_packages()
    from flwr_baselines.deployment.commands import serve

    serve(request, endpoint, refused)


@app.command()
def client(
    config: ConfigName,
    ids: Annotated[
        str, _option("K", "The id of the client to run, or several ids such as 0-9,15.", "--id")
    ],
    overrides: Overrides = None,
    address: Address = security.DEFAULT_ADDRESS,
    data: Annotated[
        Path | None,
        _option("PATH", "This site's own data: a folder of images, an npz file or a table."),
    ] = None,
    state: Annotated[
        Path | None,
        _option(
            "DIR",
            "The folder for the clients' state and the log of what they send. "
            "[default: ~/.local/state/flwr-baselines]",
        ),
    ] = None,
    ca: Annotated[
        Path | None, _option("FILE", "Connect with TLS, and trust this certificate authority.")
    ] = None,
    token_file: TokenFile = None,
    insecure: Insecure = False,
    cert: Annotated[Path | None, _option("FILE", "This site's own TLS certificate.")] = None,
    key: Annotated[Path | None, _option("FILE", "The private key that belongs to --cert.")] = None,
    policy: Annotated[
        Path | None, _option("FILE", "A YAML file that limits what this site sends to the server.")
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Print what this site would tell the server on joining, and stop."
        ),
    ] = False,
    name: Annotated[
        str | None, _option("NAME", "This site's name in the run's files and in reports.", "--name")
    ] = None,
) -> None:
    """Run one or more clients of a deployment.

    They connect to a server that the command `server` has started.
    """
    checked = load_config(config, _changes(overrides))
    endpoint = security.client_endpoint(address, TlsFiles(cert, key, ca), token_file, insecure)
    chosen, limits = parse_ids(ids), Policy.read(policy)
    limits.require_allows(checked)
    require_own_packages()
    from flwr_baselines.deployment.commands import rehearse, take_part

    if dry_run:
        for hello in rehearse(checked, chosen, data, state, limits, name):
            print(json.dumps(hello, indent=2, ensure_ascii=False))
    else:
        take_part(checked, chosen, data, state, limits, endpoint, name)


@app.command()
def credentials(
    out: Out,
    hosts: Annotated[
        list[str] | None,
        _option(
            "NAME",
            "The host name or IP address at which clients reach the server. May be repeated.",
            "--host",
        ),
    ] = None,
    sites: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=0,
            max=10_000,
            help="Also make a certificate for each of the sites 0 to N - 1.",
        ),
    ] = 0,
) -> None:
    """Make TLS certificates and a token for a deployment.

    This writes a certificate authority for testing, a server certificate and a token.
    """
    from flwr_baselines.deployment.credentials import make_credentials

    make_credentials(out, hosts or [], sites)
    if sites:
        print(f"Server:  --cert {out}/server.pem --key {out}/server.key --ca {out}/ca.pem")
        print(f"Site K:  --cert {out}/site-K.pem --key {out}/site-K.key --ca {out}/ca.pem")
        return
    print(f"Server:  --cert {out}/server.pem --key {out}/server.key --token-file {out}/token")
    print(f"Clients: --ca {out}/ca.pem --token-file {out}/token")


@app.command()
def sweep(
    file: Annotated[
        str,
        typer.Argument(
            metavar="SWEEP", help="A YAML sweep file, or the name of a built-in recipe."
        ),
    ],
    overrides: Overrides = None,
    out: Annotated[
        Path | None, _option("DIR", "The folder for the sweep's runs and its report.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and list the sweep's runs, without training.")
    ] = False,
    shard: Annotated[
        str, _option("I/N", "Split the sweep into N parts, and run only part I.")
    ] = "1/1",
    jobs: Annotated[int, _option("N", "Train N runs at the same time, in separate processes.")] = 1,
) -> None:
    """Run many experiments from one file, and compare them.

    A sweep runs every combination of its seeds, its variants and its grid of settings, and then
    writes a report. Repeat the command to continue an unfinished sweep.
    """
    if not (share := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard)):
        raise InputError(f"--shard {shard}: expected I/N, such as 2/8")
    changes = _changes(overrides)
    if dry_run:
        plan = read_plan(file, changes)
        require_own_packages()
        from flwr_baselines.sweeps.runner import list_cells

        print(*(cells := list_cells(plan)), f"{len(cells):,} runs", sep="\n")
    elif out is None:
        raise InputError("sweep needs --out, the folder for its runs; or --dry-run")
    else:
        api.sweep(file, out, overrides=changes, shard=(int(share[1]), int(share[2])), jobs=jobs)


@app.command()
def report(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="The folders of the runs and sweeps to compare."),
    ],
    out: Out,
    at: Annotated[
        str | None,
        _option(
            "last|best|last5",
            "Compare rows at the last evaluation, at the best by validation score, or by the "
            "mean of the last five.",
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        _option("VARIANT", "The variant that other rows are compared with. [default: the first]"),
    ] = None,
    target: Annotated[
        str | None,
        _option(
            "X|baseline",
            "The score to reach for 'rounds to target' and the speed-up: a number such as 0.7, "
            "or baseline for the baseline's last score.",
        ),
    ] = None,
    x: Annotated[
        str | None,
        _option(
            "rounds|clock|bytes|epsilon",
            "The cost on the x-axis of the learning curves, which also measures the speed-up.",
        ),
    ] = None,
    score: Annotated[
        str | None,
        _option("NAME", "The score by which rows are compared. [default: the task's main score]"),
    ] = None,
    column: Annotated[
        list[str] | None,
        _option("NAME", "Add a column for this value from metrics.jsonl. May be repeated."),
    ] = None,
    label: Annotated[
        list[str] | None,
        _option(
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
        _option("VARIANT", "Emphasise this variant in the figures. May be repeated."),
    ] = None,
    size: Annotated[
        str | None, _option("W,H", "The width and height of the figures, in inches.")
    ] = None,
    xlim: Annotated[
        str | None, _option("LOW,HIGH", "The range of the learning curves' x-axis.")
    ] = None,
    ylim: Annotated[
        str | None,
        _option("LOW,HIGH", "The range of the score's axis, in percent for an accuracy."),
    ] = None,
) -> None:
    """Compare runs and sweeps in a table and figures.

    The runs need not be finished.
    """
    if unclear := [each for each in label or () if ":" not in each]:
        raise InputError(f"--label {unclear[0]}: expected OLD:NEW, such as partition.alpha:α")
    labels = dict(each.rsplit(":", 1) for each in label or ())
    further: Any = {"x": x, "score": score, "columns": column or None, "labels": labels or None}
    further |= {"math": math or None, "highlight": highlight or None}
    further |= {"size": size, "xlim": xlim, "ylim": ylim}
    api.report(folders, out, at=at, baseline=baseline, target=target, **further)


@app.command("list")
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


def _changes(overrides: list[str] | None, profile: bool = False) -> dict[str, Any]:
    return parse_overrides(overrides or []) | ({"runtime.profile": True} if profile else {})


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
