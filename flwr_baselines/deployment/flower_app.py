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

# A SuperNode starts a process for every message, and the first may have data to decode.
_HANDSHAKE_SECONDS = 600


class _Launcher(Server):
    """Flower wants a server at once, but ours can be built only once the sites have answered."""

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
    """Flower's simulation asks for a client with every message; its actors keep this cache."""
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
    # Until the policy is read, no error's text may leave.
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
    # Each message may reach another process, so the node is what holds the id.
    return SiteClient(site, client_id, instance=str(context.node_id))


server_app = ServerApp(server_fn=_make_server)
client_app = ClientApp(client_fn=_make_client)
