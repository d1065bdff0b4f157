"""The server's list of clients. A connection enters it only through the handshake."""

import logging
import threading
import time
from collections.abc import Callable, Collection

from flwr.common import GetPropertiesIns, Properties, Scalar
from flwr.server import SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from pydantic import ValidationError

from flwr_baselines.deployment.handshake import (
    DECLINES,
    HELLO,
    IN_USE,
    QUESTION,
    VERDICT,
    Hello,
    Question,
    printable,
)
from flwr_baselines.deployment.id_ranges import format_ids
from flwr_baselines.deployment.security import site_name

_log = logging.getLogger(__name__)

_REPORT_SECONDS = 2


class Roster(SimpleClientManager):
    """Tracks the server's connections, and admits those that pass the handshake.

    Flower registers every connection here. `members` holds the admitted connections by client id.
    """

    def __init__(self, handshake_seconds: float, shut_out: Collection[int] = ()) -> None:
        super().__init__()
        self.shut_out = shut_out
        self.members: dict[int, ClientProxy] = {}
        self.hellos: dict[int, Hello] = {}
        self.changed = threading.Condition()
        self._handshake_seconds = handshake_seconds
        self._objection: Callable[[Hello], str | None] = lambda hello: "the server is not ready"
        self._open = threading.Event()
        self.question = Question()
        self._last_refusal: dict[str, str | None] = {}
        self._lost: dict[int, float] = {}
        self._announcing = False

    def open(self, objection: Callable[[Hello], str | None]) -> None:
        """Starts admitting clients. `objection` returns a reason to refuse a client, or None."""
        self._objection = objection
        self._open.set()

    def register(self, client: ClientProxy) -> bool:
        if registered := super().register(client):
            # Greet in a separate thread, so that a silent peer delays nobody else.
            threading.Thread(target=self._greet, args=(client,), daemon=True).start()
        return registered

    def unregister(self, client: ClientProxy) -> None:
        with self.changed:
            super().unregister(client)
            for client_id in [k for k, member in self.members.items() if member is client]:
                del self.members[client_id]
                self._lost[client_id] = time.monotonic()
                if self._announcing:
                    _log.warning("Client %d is gone.", client_id)
            self.changed.notify_all()

    def drop(self, client: ClientProxy) -> None:
        """End a connection. The client is free to join again."""
        self.unregister(client)
        if hang_up := getattr(client, "hang_up", None):
            hang_up()

    def dismiss(self) -> list[ClientProxy]:
        """Returns the members, and stops logging when they join or leave."""
        with self.changed:
            self._announcing = False
            return list(self.members.values())

    def member(self, client_id: int, grace: float, deadline: float) -> ClientProxy | None:
        """Returns the client's connection, waiting up to `grace` seconds after it was lost."""
        with self.changed:
            until = min(self._lost.get(client_id, -grace) + grace, deadline)
            self.changed.wait_for(lambda: client_id in self.members, until - time.monotonic())
            return self.members.get(client_id)

    def wait_until_joined(self, wanted: Collection[int], enough: int, deadline: float) -> bool:
        """Waits for `enough` of the wanted clients, logging who is missing. False on timeout."""
        told, told_at = None, -_REPORT_SECONDS - 1.0
        while True:
            self.num_available()  # Inside a ServerApp, this is what looks for new nodes.
            with self.changed:
                missing = [k for k in wanted if k not in self.members]
                now = time.monotonic()
                if (done := len(wanted) - len(missing) >= enough) or now >= deadline:
                    self._announcing = True
                    return done
                if missing != told and now - told_at > _REPORT_SECONDS:
                    told, told_at = missing, now
                    joined = format_ids(self.members) or "nobody"
                    _log.info("Joined: %s. Waiting for: %s.", joined, format_ids(missing))
                self.changed.wait(0.2)

    def ask_again(self, client_id: int, question: Question, deadline: float) -> Hello | None:
        """Asks a member for a new hello. If its connection is lost, waits until `deadline`."""
        while (left := deadline - time.monotonic()) > 0:
            if (client := self.member(client_id, left, deadline)) is None:
                break
            try:
                return Hello.model_validate_json(str(self._put(question, client, left)[HELLO]))
            except Exception:  # A connection can fail in any way.
                self.drop(client)
        return None

    def _greet(self, client: ClientProxy) -> None:
        self._open.wait()
        try:
            who, refusal, hello = self._judge(self._put(self.question, client), client)
            # A client that waits for its id to be free retries often, so log that only once.
            if refusal and not (IN_USE in refusal and self._last_refusal.get(who) == refusal):
                _log.warning("Refused %s: %s.", who, printable(refusal))
            if refusal is None or IN_USE in refusal:
                self._last_refusal[who] = refusal
            self._ask(client, {VERDICT: refusal or ""})
            if hello is not None and self._admit(client, hello):
                return
        except Exception:  # A connection can fail in any way; the client then tries again.
            _log.debug("A handshake broke off.", exc_info=True)
        self.drop(client)

    def _put(self, question: Question, client: ClientProxy, seconds: float = 0) -> Properties:
        return self._ask(client, {QUESTION: question.model_dump_json()}, seconds)

    def _ask(
        self, client: ClientProxy, config: dict[str, Scalar], seconds: float = 0
    ) -> Properties:
        ins = GetPropertiesIns(config)
        return client.get_properties(ins, seconds or self._handshake_seconds, group_id=0).properties

    def _judge(
        self, properties: Properties, client: ClientProxy
    ) -> tuple[str, str | None, Hello | None]:
        if DECLINES in properties:
            return "a site", printable(properties[DECLINES]), None
        try:
            hello = Hello.model_validate_json(str(properties.get(HELLO, "")))
        except ValidationError as error:
            fault = ".".join(map(str, error.errors()[0]["loc"])) or "greeting"
            problem = f"its {fault} is not that of a flwr-baselines client of this version"
            return "a peer", problem, None
        who = f"client {hello.client_id}"
        with self.changed:
            refusal = (
                self._not_its_id(hello, client) or self._objection(hello) or self._taken(hello)
            )
        return who, refusal, None if refusal else hello

    def _not_its_id(self, hello: Hello, client: ClientProxy) -> str | None:
        """Returns why the connection may not use the id that it claims, or None.

        Under `server --ca`, the name in the connection's certificate must match the id.
        """
        name = getattr(client, "certified_name", None)
        if name is not None and name != site_name(hello.client_id):
            return f"its certificate is that of {printable(name)}, not {site_name(hello.client_id)}"
        return "the server has shut it out" if hello.client_id in self.shut_out else None

    def _taken(self, hello: Hello) -> str | None:
        if (k := hello.client_id) in self.members and self.hellos[k].instance != hello.instance:
            return f"the id {k} {IN_USE}"
        return None

    def _admit(self, client: ClientProxy, hello: Hello) -> bool:
        with self.changed:
            # Another process may have taken the id meanwhile. This client then reconnects and is
            # told so.
            if self._taken(hello) or client.cid not in self.clients:
                return False
            stale = self.members.get(hello.client_id)
            self.members[hello.client_id], self.hellos[hello.client_id] = client, hello
            self.changed.notify_all()
            if self._announcing:
                _log.info("Client %d has joined.", hello.client_id)
        if stale is not None:
            self.drop(stale)
        return True
