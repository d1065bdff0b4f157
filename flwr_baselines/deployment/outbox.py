"""Checks every message that leaves a site against the site's policy, and records it."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import StrEnum
from functools import cache, partial
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import numpy as np
from flwr.common import Code, EvaluateRes, FitRes, GetPropertiesRes, Scalar

from clients import protocol
from clients.faults import describe_error
from clients.tasks.base import TASK_SUM
from flwr_baselines.config.schema import Config
from flwr_baselines.deployment.handshake import WITHHELD
from flwr_baselines.deployment.policy import Policy, Refusal
from flwr_baselines.storage.files import to_json

_log = logging.getLogger(__name__)

Reply = TypeVar("Reply", GetPropertiesRes, FitRes, EvaluateRes)


class Kind(StrEnum):
    HELLO = "hello"
    RECEIPT = "receipt"
    FAILURE = "failure"
    UPDATE = "update"
    ANSWER = "answer to a question"
    POLL = "answer to a poll"
    SCORES = "scores"
    STATE_HASH = "hash of the state"
    PUBLIC_KEYS = "public keys"
    SEALED_SHARES = "sealed shares"
    MASKED_UPDATE = "masked update"
    SHARES = "shares for unmasking"


@dataclass(frozen=True)
class Message(Generic[Reply]):
    kind: Kind
    reply: Reply
    tensor_names: Sequence[str] = ()


class Outbox:
    def __init__(self, folder: Path, policy: Policy, config: Config) -> None:
        self.file, self._policy = folder / "sent.jsonl", policy
        self._privacy, self._masks = config.privacy, config.secure_aggregation
        self._sends_statistics = policy.send_statistics is not False
        self._tell_once = cache(_log.warning)

    def require_allowed(self, kind: Kind) -> None:
        """Raises `Refusal` if the site may not send this kind of message.

        A site also calls this before it does the work, so that it spends no budget in vain.
        """
        if kind is Kind.UPDATE and (self._masks or self._policy.require_secure_aggregation):
            raise Refusal("this site sends its update only under secure aggregation")
        if kind in (Kind.POLL, Kind.ANSWER) and self._privacy.protects_examples:
            raise Refusal("this site is under DP-SGD, and an answer about its data has no noise")
        if kind in (Kind.POLL, Kind.ANSWER) and self._masks:
            raise Refusal("this site answers no question about its data under secure aggregation")
        if kind in (Kind.POLL, Kind.ANSWER, Kind.STATE_HASH) and not self._sends_statistics:
            raise Refusal("this site's policy lets it send no statistics")

    def told_of(self, error: Exception) -> str:
        """Returns what the server may be told about an error, whose text might quote the data."""
        if isinstance(error, Refusal):
            return error.reason
        if self._policy.is_stated:
            return f"{type(error).__name__}, which the site's own log describes"
        return describe_error(error)

    def send(
        self,
        message: Message[Reply],
        client_id: int,
        server_round: int | None,
        epsilon: float | None,
    ) -> Reply:
        """Returns the reply without what must be withheld, after recording it on disk."""
        self.require_allowed(message.kind)
        reply: Any = message.reply
        if isinstance(reply, FitRes) and (
            self._privacy.protects_examples or not self._sends_statistics
        ):
            reply = replace(reply, metrics=protocol.without_logs(reply.metrics))
        if isinstance(reply, EvaluateRes) and message.kind in (Kind.SCORES, Kind.POLL):
            reply = self._allowed_scores(reply)
        tensors = reply.parameters.tensors if isinstance(reply, FitRes) else []
        names = message.tensor_names
        if len(names) != len(tensors):  # A user's client may return anything.
            names = [f"array {number}" for number in range(len(tensors))]
        sizes = dict(zip(names, map(len, tensors), strict=True))
        self._record(
            {
                "time": datetime.now(UTC).isoformat(timespec="seconds"),
                "client": client_id,
                "round": server_round,
                "kind": message.kind,
                "tensor_bytes": sizes,
                "values": values_in(reply),
                "epsilon": epsilon,
            }
        )
        return cast(Reply, reply)

    def _allowed_scores(self, reply: EvaluateRes) -> EvaluateRes:
        """Removes the tallies and statistics that the site must withhold.

        A tally holds the examples and correct answers by class, the summed loss, and statistics.
        """
        tallies = json.loads(str(reply.metrics["tallies"]))
        allowed = {
            name: [examples, correct, loss, self._allowed_statistics(statistics)]
            for name, (examples, correct, loss, statistics) in tallies.items()
            if self._sends_statistics and self._rests_on_enough(examples)
        }
        if allowed.keys() == tallies.keys():
            return replace(reply, metrics={**reply.metrics, "tallies": json.dumps(allowed)})
        if self._sends_statistics:
            self._tell_once("Scores are withheld: a class in them has fewer rows than min_count.")
        return EvaluateRes(reply.status, 0.0, 0, {"tallies": json.dumps(allowed), WITHHELD: True})

    def _allowed_statistics(self, statistics: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the statistics that may be sent.

        The statistics for `evaluation.metrics` may be so detailed that they reveal single examples.
        """
        sends_metrics = not self._privacy.is_on or self._policy.send_statistics is True
        allowed = {
            name: values
            for name, values in statistics.items()
            if name.startswith(TASK_SUM) or (sends_metrics and self._rests_on_enough(values))
        }
        for name in statistics.keys() - allowed.keys():
            cause = (
                "min_count" if sends_metrics else "privacy; a policy's send_statistics allows them"
            )
            self._tell_once(f"The counts behind {name} are withheld, because of {cause}.")
        return allowed

    def _rests_on_enough(self, counts: Any) -> bool:
        if self._policy.min_count == 1:
            return True
        if isinstance(counts, list):
            return all(map(self._rests_on_enough, counts))
        return bool(counts == 0 or counts >= self._policy.min_count)

    def _record(self, line: dict[str, Any]) -> None:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        # One write, so that the lines of several processes do not mix.
        with open(self.file, "ab", 0, opener=partial(os.open, mode=0o600)) as file:
            file.write(to_json(line).encode())
            os.fsync(file.fileno())


def values_in(reply: GetPropertiesRes | FitRes | EvaluateRes) -> dict[str, Any]:
    """Returns everything in a reply except its tensors."""
    values: dict[str, Any]
    if isinstance(reply, GetPropertiesRes):
        values = _unpacked(reply.properties)
    else:
        values = {**_unpacked(reply.metrics), "num_examples": reply.num_examples}
    if isinstance(reply, EvaluateRes):
        values["loss"] = float(np.float32(reply.loss))  # Rounded to float32, as Flower sends it.
    if reply.status.code != Code.OK:
        values["error"] = reply.status.message
    return values


def _unpacked(values: Mapping[str, Scalar]) -> dict[str, Any]:
    """Makes values readable: JSON strings are parsed, and bytes are shown in hexadecimal."""
    shown: dict[str, Any] = dict(values)
    for name, value in values.items():
        if isinstance(value, bytes):
            shown[name] = value.hex()
        elif isinstance(value, str) and value.startswith(("{", "[")):
            with suppress(ValueError):
                shown[name] = json.loads(value)
    return shown
