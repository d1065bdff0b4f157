"""The `ServerApp` and `ClientApp` behind `flwr run .`; pyproject.toml lists their settings."""

import logging
import shlex
from dataclasses import replace
from functools import cache
from pathlib import Path

from flwr.app import Context
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.server import History, Server, ServerAppComponents
from flwr.serverapp import ServerApp

from flwr_baselines.config.loader import load_config, parse_overrides
from flwr_baselines.config.schema import Config
from flwr_baselines.deployment.backends import Deployed
from flwr_baselines.deployment.outbox import Outbox
from flwr_baselines.deployment.policy import Policy
from flwr_baselines.deployment.roster import Roster
from flwr_baselines.deployment.site import Site, default_state_folder
from flwr_baselines.deployment.site_client import DecliningClient, SiteClient
from flwr_baselines.errors import InputError
from flwr_baselines.host.terminal import show_own_log
from flwr_baselines.runtimes import hardware
from flwr_baselines.storage.folder import RunFolder
from flwr_baselines.training.request import Request
from flwr_baselines.training.run import train_run

_log = logging.getLogger(__name__)

# The handshake may take long: a SuperNode starts a process for every message, and the first process
# may have to decode the site's data.
_HANDSHAKE_SECONDS = 600


class _Launcher(Server):
    """A placeholder that builds the real server when Flower calls `fit`.

    Flower wants a server at once, but the real one can be built only after the sites have answered.
    """

    def __init__(self, request: Request) -> None:
        self._request, self._roster = request, Roster(_HANDSHAKE_SECONDS)
        super().__init__(client_manager=self._roster)

    def fit(self, num_rounds: int, timeout: float | None) -> tuple[History, float]:
        request = self._request
        backend = Deployed(request.config, request.folder, self._roster, lambda clients: None)
        return History(), train_run(request, backend)["wall_seconds"]


def _load(config: str, assignments: str) -> Config:
    return load_config(config, parse_overrides(shlex.split(assignments)))


def _make_server(context: Context) -> ServerAppComponents:
    settings = context.run_config
    config, out = _load(str(settings["config"]), str(settings["set"])), str(settings["out"])
    if out and not Path(out).expanduser().is_absolute():
        raise InputError(f"out: Flower chooses the working directory, so {out} must be absolute")
    request = Request.of(config, out or None, bool(settings["resume"]))
    folder = request.folder or RunFolder.fresh("flwr-run", Path.home() / "flwr-baselines-runs")
    show_own_log()
    return ServerAppComponents(server=_Launcher(replace(request, folder=folder)))


@cache
def _site(
    config_name: str, assignments: str, data: str, state: Path, policy: Policy, name: str
) -> Site:
    """The site, cached because Flower's simulation asks for a new client with every message.

    The simulation's Ray actors outlive a message, so they keep this cache.
    """
    config = _load(config_name, assignments)
    device = hardware.choose_devices(config.runtime.device)[0]
    hardware.compute_alike(config.runtime.threads, device)
    return Site(config, device, Path(data) if data else None, state, policy, name or None)


def _make_client(context: Context) -> Client:
    settings, node = context.run_config, context.node_config
    client_id, state = (
        int(node["partition-id"]),
        Path(str(node.get("state") or default_state_folder())),
    )
    # Until the site's policy has been read, the text of an error must not leave the site.
    policy = Policy(send_statistics=False) if node.get("policy") else Policy()
    try:
        policy = Policy.read(Path(str(node["policy"]))) if node.get("policy") else policy
        config, assignments = str(settings["config"]), str(settings["set"])
        data, name = str(node.get("data", "")), str(node.get("name", ""))
        site = _site(config, assignments, data, state, policy, name)
        site.require_ids([client_id])
    except Exception as error:  # Flower would send its text to the server, past the outbox.
        _log.error("Client %d cannot take part: %s", client_id, error)
        return DecliningClient(Outbox(state, policy, Config()), client_id, error)
    # Each message may reach a different process, so the client id belongs to the node.
    return SiteClient(site, client_id, instance=str(context.node_id))


server_app = ServerApp(server_fn=_make_server)
"""The Flower `ServerApp` that trains an experiment under `flwr run`.

It reads these keys of Flower's run config:

- `config`: the name of a recipe, or the absolute path of a YAML file.
- `set`: changes to the config, separated by spaces, such as `rounds=5 strategy=fedadam`.
- `out`: the absolute path of the run folder. If it is empty, a new folder is made under
  `~/flwr-baselines-runs`.
- `resume`: whether to continue the run in `out`.
"""

client_app = ClientApp(client_fn=_make_client)
"""The Flower `ClientApp` that trains one client for `server_app`.

It reads `config` and `set` from Flower's run config, as `server_app` does. It also reads these keys
of the SuperNode's node config, of which only the first is required:

- `partition-id`: the client's id.
- `data`: the path of the site's own data.
- `state`: the folder for the client's state.
- `policy`: the path of a YAML file that limits what the site sends.
- `name`: the site's name in the run's files and in reports.
"""
