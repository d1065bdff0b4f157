"""Presents one client of a site to Flower's transports. Every reply goes through the outbox."""

import logging
import uuid
from collections.abc import Callable
from functools import partial

from flwr import common
from flwr.client import Client as FlowerClient
from flwr.common import Code, EvaluateRes, FitRes, GetPropertiesRes, Scalar, Status

from clients import Client, protocol
from clients.faults import describe_error
from flwr_baselines.deployment import handshake
from flwr_baselines.deployment.catching_up import BEHIND, Behind
from flwr_baselines.deployment.frozen import DELIVERY, WANTED, FrozenWanted
from flwr_baselines.deployment.handshake import Question, Terms
from flwr_baselines.deployment.masking import messages
from flwr_baselines.deployment.masking.messages import AskKeys, AskShares, AskUnmask, Keys, Shares
from flwr_baselines.deployment.outbox import Kind, Message, Outbox, Reply
from flwr_baselines.deployment.policy import Refusal
from flwr_baselines.deployment.site import Site

_log = logging.getLogger(__name__)

_OK = Status(Code.OK, "")


class SiteClient(FlowerClient):
    def __init__(self, site: Site, client_id: int, instance: str = "") -> None:
        self._site, self.client_id = site, client_id
        self._instance = instance or uuid.uuid4().hex
        self._run: str | None = None
        self.verdict: str | None = None
        """The server's reason for refusing this client; empty if it was let in."""
        self.fault: Exception | None = None
        """Why the site could not answer the handshake."""

    def hello(self, question: Question) -> GetPropertiesRes:
        hello = self._site.hello(self.client_id, self._instance, question)
        return GetPropertiesRes(_OK, {handshake.HELLO: hello.model_dump_json()})

    def get_properties(self, ins: common.GetPropertiesIns) -> GetPropertiesRes:
        if handshake.VERDICT in ins.config:
            self.verdict = handshake.printable(ins.config[handshake.VERDICT])
            return self._send(Message(Kind.RECEIPT, GetPropertiesRes(_OK, {})), None)
        try:
            question = Question.model_validate_json(str(ins.config.get(handshake.QUESTION, "{}")))
            self._run = question.run
            return self._send(Message(Kind.HELLO, self.hello(question)), None)
        except Exception as error:
            self.fault = error
            return DecliningClient(self._site.outbox, self.client_id, error).get_properties(ins)

    def fit(self, ins: common.FitIns) -> FitRes:
        def failed(cause: str) -> FitRes:
            return FitRes(Status(Code.FIT_NOT_IMPLEMENTED, cause), common.Parameters([], ""), 0, {})

        work = partial(self._site.act, self.client_id, ins.config, partial(self._site.fit, ins=ins))
        reply = self._attempt(ins.config, work, failed)
        if reply.status.code == Code.OK:
            spent = self._site.spending.epsilon(self.client_id, self._run)
            so_far = "" if spent is None else f" Its ε is now {spent:.3g}."
            done = "answered a question in" if protocol.QUESTION in ins.config else "trained"
            server_round = ins.config[protocol.ROUND]
            _log.info("Client %d has %s round %s.%s", self.client_id, done, server_round, so_far)
        return reply

    def evaluate(self, ins: common.EvaluateIns) -> EvaluateRes:
        def failed(cause: str) -> EvaluateRes:
            return EvaluateRes(Status(Code.EVALUATE_NOT_IMPLEMENTED, cause), 0.0, 0, {})

        return self._attempt(ins.config, partial(self._evaluate, ins), failed)

    def _evaluate(self, ins: common.EvaluateIns) -> Message[EvaluateRes]:
        """Handles Flower's `evaluate`, which carries all requests but handshakes and training."""
        if DELIVERY in ins.config:
            self._site.take_frozen(self.client_id, ins)
            return Message(Kind.RECEIPT, EvaluateRes(_OK, 0.0, 0, {}))
        if handshake.FINAL_MODEL in ins.config:
            self._site.act(self.client_id, ins.config, partial(self._site.keep_model, ins=ins))
            return Message(Kind.RECEIPT, EvaluateRes(_OK, 0.0, 0, {}))
        if messages.KEY in ins.config:
            return self._part_in_masking(str(ins.config[messages.KEY]))
        kind = Kind.POLL if ins.config.get(protocol.POLL) else Kind.SCORES
        kind = Kind.STATE_HASH if handshake.STATE_HASH in ins.config else kind
        self._site.outbox.require_allowed(kind)

        def answer(client: Client) -> EvaluateRes:
            if kind is not Kind.STATE_HASH:
                return client.to_client().evaluate(ins)
            assert client.store is not None
            found = client.store.sha256(self.client_id, int(ins.config[protocol.STATE_VERSION]))
            return EvaluateRes(_OK, 0.0, 0, {handshake.STATE_HASH: found})

        return Message(kind, self._site.act(self.client_id, ins.config, answer))

    def _part_in_masking(self, asked: str) -> Message[EvaluateRes]:
        assert self._run is not None
        masker = self._site.masker(self._run, self.client_id)
        answer: Keys | Shares
        match request := messages.REQUEST.validate_json(asked):
            case AskKeys():
                kind, answer = Kind.PUBLIC_KEYS, masker.keys(request)
            case AskShares():
                kind, answer = Kind.SEALED_SHARES, masker.shares(request)
            case AskUnmask():
                kind, answer = Kind.SHARES, masker.unmask(request)
            case _:
                raise Refusal("the server has asked for a masked update without a model")
        return Message(kind, EvaluateRes(_OK, 0.0, 0, {messages.KEY: answer.model_dump_json()}))

    def _attempt(
        self,
        config: dict[str, Scalar],
        work: Callable[[], Message[Reply]],
        failed: Callable[[str], Reply],
    ) -> Reply:
        """Sends the result of `work`, or a failure if it raises.

        Flower's only failure codes mean "not implemented", so the cause goes in the message.
        """
        server_round = number if isinstance(number := config.get(protocol.ROUND), int) else None
        try:
            self._run = Terms.model_validate_json(str(config[handshake.TERMS])).run
            return self._send(work(), server_round)
        except (FrozenWanted, Behind) as error:
            cause = BEHIND if isinstance(error, Behind) else WANTED
        except Refusal as error:
            _log.warning("Client %d refuses: %s.", self.client_id, error)
            cause = f"it refuses: {error.reason}"
        except Exception as error:
            _log.warning("Client %d has failed: %s", self.client_id, describe_error(error))
            cause = self._site.outbox.told_of(error)
        return self._site.outbox.send(
            Message(Kind.FAILURE, failed(cause)),
            self.client_id,
            server_round,
            self._known_epsilon(),
        )

    def _send(self, message: Message[Reply], server_round: int | None) -> Reply:
        return self._site.outbox.send(message, self.client_id, server_round, self._known_epsilon())

    def _known_epsilon(self) -> float | None:
        try:
            return self._site.spending.epsilon(self.client_id, self._run)
        except Refusal:  # The count is damaged, so the site will refuse to train.
            return None


class DecliningClient(FlowerClient):
    """Stands in for a site that cannot or will not take part, and tells the server so."""

    def __init__(self, outbox: Outbox, client_id: int, error: Exception) -> None:
        self._outbox, self._client_id, self._error = outbox, client_id, error

    def get_properties(self, ins: common.GetPropertiesIns) -> GetPropertiesRes:
        reason = f"client {self._client_id} declines: {self._outbox.told_of(self._error)}"
        reply = GetPropertiesRes(_OK, {handshake.DECLINES: reason})
        return self._outbox.send(Message(Kind.FAILURE, reply), self._client_id, None, None)
