"""The `server` and `client` commands."""

import logging
from collections.abc import Sequence
from concurrent.futures import as_completed, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from flwr.common import ReconnectIns

from flwr_baselines.config.loader import building
from flwr_baselines.config.schema import Config
from flwr_baselines.deployment import transport
from flwr_baselines.deployment.backends import Deployed
from flwr_baselines.deployment.handshake import Question
from flwr_baselines.deployment.outbox import values_in
from flwr_baselines.deployment.policy import Policy
from flwr_baselines.deployment.remote import in_thread
from flwr_baselines.deployment.roster import Roster
from flwr_baselines.deployment.security import Endpoint
from flwr_baselines.deployment.site import Site
from flwr_baselines.deployment.site_client import SiteClient
from flwr_baselines.host.resources import allow_connections
from flwr_baselines.runtimes import hardware
from flwr_baselines.training.request import Request
from flwr_baselines.training.run import train_run

_log = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 30
_GOODBYE_SECONDS = 10


def serve(request: Request, endpoint: Endpoint, shut_out: Sequence[int] = ()) -> None:
    """Runs the server of a deployment.

    Clients are told to leave only if the run finishes. Otherwise they wait for a resumed server.
    """
    roster = Roster(_HANDSHAKE_SECONDS, shut_out)
    with ExitStack() as stack:

        def listen(clients: int) -> None:
            allow_connections(clients)
            stack.enter_context(transport.listening(roster, endpoint, clients))
            stack.callback(roster.dismiss)

        train_run(request, Deployed(request.config, request.folder, roster, listen))
        goodbye = ReconnectIns(seconds=None), _GOODBYE_SECONDS, None
        leaving = [in_thread(partial(member.reconnect, *goodbye)) for member in roster.dismiss()]
        wait(leaving, _GOODBYE_SECONDS)


def rehearse(
    config: Config,
    ids: Sequence[int],
    data: Path | None,
    state: Path | None,
    policy: Policy,
    name: str | None = None,
) -> list[dict[str, Any]]:
    """Returns what each of these clients would say in the handshake, without sending it."""
    with building(config), hardware.own_device(config.runtime) as device:
        site = Site(config, device, data, state, policy, name)
        site.require_ids(ids)
        return [values_in(SiteClient(site, k).hello(Question())) for k in ids]


def take_part(
    config: Config,
    ids: Sequence[int],
    data: Path | None,
    state: Path | None,
    policy: Policy,
    endpoint: Endpoint,
    name: str | None = None,
) -> None:
    allow_connections(len(ids))
    with building(config), hardware.own_device(config.runtime) as device:
        site = Site(config, device, data, state, policy, name)
        site.require_ids(ids)

        def run_client(client_id: int) -> None:
            hardware.compute_alike(config.runtime.threads, device)  # This applies per thread.
            client = SiteClient(site, client_id)
            transport.run_client(client, endpoint, config.deployment.retry_seconds)

        try:
            for future in as_completed([in_thread(partial(run_client, k)) for k in ids]):
                future.result()
        finally:
            site.close()
    _log.info("The run is over.")
