"""The commands that run a server and its clients as separate processes."""

import json
from pathlib import Path
from typing import Annotated

import typer
import typer.core

from flwr_baselines.cli.options import (
    AllowChangedCode,
    ConfigName,
    NewOut,
    Out,
    Overrides,
    Profiled,
    Resume,
    config_changes,
    option,
)
from flwr_baselines.config.loader import load_config
from flwr_baselines.deployment import security
from flwr_baselines.deployment.id_ranges import parse_ids
from flwr_baselines.deployment.policy import Policy
from flwr_baselines.deployment.security import TlsFiles
from flwr_baselines.errors import InputError
from flwr_baselines.host.shadowing import require_own_packages
from flwr_baselines.training.request import Request

Address = Annotated[str, option("HOST:PORT", "The server's address.")]
TokenFile = Annotated[
    Path | None,
    option(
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


def server(
    config: ConfigName,
    overrides: Overrides = None,
    address: Address = security.DEFAULT_ADDRESS,
    out: NewOut = None,
    resume: Resume = False,
    allow_changed_code: AllowChangedCode = False,
    profile: Profiled = False,
    cert: Annotated[Path | None, option("FILE", "The server's TLS certificate.")] = None,
    key: Annotated[Path | None, option("FILE", "The private key that belongs to --cert.")] = None,
    token_file: TokenFile = None,
    insecure: Insecure = False,
    ca: Annotated[
        Path | None,
        option("FILE", "Admit only sites with a certificate from this certificate authority."),
    ] = None,
    shut_out: Annotated[
        str | None,
        option("K", "Refuse the clients with these ids, such as 3,7-9. Use with --resume."),
    ] = None,
) -> None:
    """Run the server of a deployment.

    Its clients run as separate processes, which the command `client` starts.
    """
    checked = load_config(config, config_changes(overrides, profile))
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


def client(
    config: ConfigName,
    ids: Annotated[
        str, option("K", "The id of the client to run, or several ids such as 0-9,15.", "--id")
    ],
    overrides: Overrides = None,
    address: Address = security.DEFAULT_ADDRESS,
    data: Annotated[
        Path | None,
        option("PATH", "This site's own data: a folder of images, an npz file or a table."),
    ] = None,
    state: Annotated[
        Path | None,
        option(
            "DIR",
            "The folder for the clients' state and the log of what they send. "
            "[default: ~/.local/state/flwr-baselines]",
        ),
    ] = None,
    ca: Annotated[
        Path | None, option("FILE", "Connect with TLS, and trust this certificate authority.")
    ] = None,
    token_file: TokenFile = None,
    insecure: Insecure = False,
    cert: Annotated[Path | None, option("FILE", "This site's own TLS certificate.")] = None,
    key: Annotated[Path | None, option("FILE", "The private key that belongs to --cert.")] = None,
    policy: Annotated[
        Path | None, option("FILE", "A YAML file that limits what this site sends to the server.")
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Print what this site would tell the server on joining, and stop."
        ),
    ] = False,
    name: Annotated[
        str | None, option("NAME", "This site's name in the run's files and in reports.", "--name")
    ] = None,
) -> None:
    """Run one or more clients of a deployment.

    They connect to a server that the command `server` has started.
    """
    checked = load_config(config, config_changes(overrides))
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


def credentials(
    out: Out,
    hosts: Annotated[
        list[str] | None,
        option(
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
