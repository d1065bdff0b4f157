"""Flower's gRPC service, with the token check and the reconnection that it lacks.

Flower's own entry points to it are deprecated, so everything that touches it is in this module.
"""

import errno
import logging
import queue
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import grpc
from flwr.common import GRPC_MAX_MESSAGE_LENGTH, serde
from flwr.proto import transport_pb2_grpc as service
from flwr.proto.transport_pb2 import ClientMessage, ServerMessage
from flwr.server import ClientManager
from flwr.server.superlink.fleet.grpc_bidi.flower_service_servicer import FlowerServiceServicer
from flwr.server.superlink.fleet.grpc_bidi.grpc_bridge import GrpcBridge, GrpcBridgeClosed
from flwr.server.superlink.fleet.grpc_bidi.grpc_client_proxy import GrpcClientProxy

from flwr_baselines.deployment.handshake import IN_USE, printable
from flwr_baselines.deployment.security import Endpoint
from flwr_baselines.deployment.site_client import SiteClient
from flwr_baselines.errors import InputError, RunError

_log = logging.getLogger(__name__)

_PROOF, _NO_TOKEN = "token-proof", "its token is wrong or missing"
_LOOPBACKS = ("127.0.0.1", "::1")
_LONGEST_PAUSE = 5.0
_PING_SECONDS, _PONG_SECONDS = 10, 20
# After this long, the server has noticed if the process that holds an id is hung or gone.
_ID_SECONDS = 1.5 * (_PING_SECONDS + _PONG_SECONDS)
_OPTIONS = [
    ("grpc.max_send_message_length", GRPC_MAX_MESSAGE_LENGTH),
    ("grpc.max_receive_message_length", GRPC_MAX_MESSAGE_LENGTH),
    # Pings notice a machine that vanished without closing its connection.
    ("grpc.keepalive_time_ms", 1000 * _PING_SECONDS),
    ("grpc.keepalive_timeout_ms", 1000 * _PONG_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * _PONG_SECONDS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Else a second server on the same port would silently get half of the clients.
    ("grpc.so_reuseport", 0),
    # Else the clients of one process share a connection, and gRPC's own back-off of minutes.
    ("grpc.use_local_subchannel_pool", 1),
]
# Phrases in gRPC's errors that mean a retry will not help, each with advice for the user.
_LASTING_FAULTS = {
    "certificate_required": "it wants this site's own certificate; give --cert and --key",
    "unknown_ca": "it does not know the authority of this site's certificate",
    "certificate has expired": "its certificate has expired",
    "certificate": "its certificate is not from the authority in --ca, or not valid yet",
    "hostname verification": "its certificate is not for that host name",
    "handshake_failure": "the two sides share no kind of key; gRPC takes RSA and ECDSA",
    "proxy returned response code 4": "a proxy is in the way; add the host to no_proxy",
}


class _Connection(GrpcClientProxy):
    def __init__(self, context: Any, is_certified: bool, cid: str, bridge: GrpcBridge) -> None:
        super().__init__(cid, bridge)
        self.hang_up = context.cancel
        names = context.auth_context().get("x509_common_name") or [b"nobody"]
        self.certified_name = names[0].decode(errors="replace") if is_certified else None


class _Gate(service.FlowerServiceServicer):
    def __init__(self, manager: ClientManager, endpoint: Endpoint) -> None:
        self._manager, self._endpoint = manager, endpoint
        self._quiet_until = 0.0

    def Join(self, request_iterator: Any, context: Any) -> Iterator[ServerMessage]:
        if not self._endpoint.accepts(dict(context.invocation_metadata()).get(_PROOF, "")):
            if time.monotonic() > self._quiet_until:
                self._quiet_until = time.monotonic() + 1
                _log.warning("Refused %s: %s.", printable(context.peer()), _NO_TOKEN)
            context.abort(grpc.StatusCode.UNAUTHENTICATED, _NO_TOKEN)
        proxies = partial(_Connection, context, self._endpoint.authority is not None)
        servicer = FlowerServiceServicer(self._manager, grpc_client_proxy_factory=proxies)
        with suppress(GrpcBridgeClosed):
            yield from servicer.Join(request_iterator, context)


@contextmanager
def listening(manager: ClientManager, endpoint: Endpoint, clients: int) -> Iterator[None]:
    # A connection occupies a thread for as long as it lasts.
    server = grpc.server(ThreadPoolExecutor(2 * clients + 32), options=_OPTIONS)
    service.add_FlowerServiceServicer_to_server(_Gate(manager, endpoint), server)
    try:
        _require_free(endpoint.address)
        if endpoint.certificate is None:
            server.add_insecure_port(endpoint.address)
        else:
            credentials = grpc.ssl_server_credentials(
                [(endpoint.key, endpoint.certificate)],
                endpoint.authority,
                require_client_auth=endpoint.authority is not None,
            )
            server.add_secure_port(endpoint.address, credentials)
    except RuntimeError:
        raise InputError(
            f"cannot listen on {endpoint.address}: the port is in use, "
            "or the host is not an address of this machine"
        ) from None
    server.start()
    offered = {
        "TLS": endpoint.certificate,
        "a token": endpoint.proof,
        "a certificate for each site": endpoint.authority,
    }
    guards = " and ".join(name for name, is_on in offered.items() if is_on)
    _log.info("Listening on %s, with %s.", endpoint.address, guards or "no TLS or token")
    try:
        yield
    finally:
        server.stop(None).wait(10)


def _require_free(address: str) -> None:
    """Raises `RuntimeError` if the port is in use on any of the host's addresses.

    gRPC is content to bind just one address of a name, and clients may then reach another server.
    """
    host, _, port = address.rpartition(":")
    hosts = [host.strip("[]").lower()]
    for each in _LOOPBACKS if hosts[0] in ("localhost", *_LOOPBACKS) else hosts:
        with suppress(socket.gaierror):
            for family, *_, place in socket.getaddrinfo(each, port, type=socket.SOCK_STREAM):
                try:
                    socket.create_server(place, family=family).close()
                except OSError as error:
                    if error.errno == errno.EADDRINUSE:
                        raise RuntimeError from error


def run_client(client: SiteClient, endpoint: Endpoint, retry_seconds: float) -> None:
    """Answer the server until it ends the run, dialling again whenever the connection breaks."""
    pause, lost_at, told = 0.1, time.monotonic(), ""
    id_taken_at: float | None = None
    while True:
        client.verdict, cause = None, "it hung up"
        try:
            if _converse(client, endpoint):
                return
        except grpc.RpcError as error:
            cause = printable(error.details()).rpartition("last error: ")[2].strip()
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                client.verdict = cause
            for words, meaning in _LASTING_FAULTS.items():
                if words in cause.lower():
                    problem = f"cannot connect to {endpoint.address}: {meaning}"
                    raise InputError(f"{problem} ({cause})") from None
        if client.fault is not None:
            raise client.fault
        now, verdict = time.monotonic(), client.verdict
        if verdict:
            id_taken_at = id_taken_at or now
            if IN_USE not in verdict or now - id_taken_at >= min(retry_seconds, _ID_SECONDS):
                raise InputError(f"the server refused client {client.client_id}: {verdict}")
            cause, lost_at = verdict, now
        elif verdict is not None:
            pause, lost_at, told, id_taken_at = 0.1, now, "", None
        if now - lost_at >= retry_seconds:
            raise RunError(f"no server at {endpoint.address} for {retry_seconds:g} s: {cause}")
        kind = "absent" if "refused" in cause else "unanswered" if verdict is None else "lost"
        if kind != told:
            told, hint = kind, ""
            if kind == "unanswered":
                hint = (
                    " Do both sides use TLS, or neither? A server with --ca needs a site's --cert."
                )
            where = f"{endpoint.address} ({cause}).{hint}"
            _log.info("Client %d is waiting for the server at %s", client.client_id, where)
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)


def _converse(client: SiteClient, endpoint: Endpoint) -> bool:
    """Answers the server over one connection. Returns True if it says that the run is over."""
    options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not endpoint.loopback))]
    if endpoint.authority is None:
        channel = grpc.insecure_channel(endpoint.address, options)
    else:
        trust = grpc.ssl_channel_credentials(endpoint.authority, endpoint.key, endpoint.certificate)
        channel = grpc.secure_channel(endpoint.address, trust, options)
    replies: queue.SimpleQueue[ClientMessage | None] = queue.SimpleQueue()
    try:
        join = service.FlowerServiceStub(channel).Join
        for message in join(iter(replies.get, None), metadata=[(_PROOF, endpoint.proof)]):
            if message.HasField("reconnect_ins"):
                return True
            joined = client.verdict == ""
            replies.put(_answer(client, message))
            if client.verdict == "" and not joined:
                _log.info("Client %d has joined %s.", client.client_id, endpoint.address)
        return False
    finally:
        replies.put(None)
        channel.close()


def _answer(client: SiteClient, message: ServerMessage) -> ClientMessage:
    if message.HasField("fit_ins"):
        trained = client.fit(serde.fit_ins_from_proto(message.fit_ins))
        return ClientMessage(fit_res=serde.fit_res_to_proto(trained))
    if message.HasField("evaluate_ins"):
        scored = client.evaluate(serde.evaluate_ins_from_proto(message.evaluate_ins))
        return ClientMessage(evaluate_res=serde.evaluate_res_to_proto(scored))
    said = client.get_properties(serde.get_properties_ins_from_proto(message.get_properties_ins))
    return ClientMessage(get_properties_res=serde.get_properties_res_to_proto(said))
