"""Keeps the clients' logs from the strategy in a private run.

The logs have no noise, so nothing that affects the model may see them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from clients.protocol import Update
from clients.update_stack import UpdateStack
from strategies.base import RoundReport


class WithheldLogs:
    """The clients' logs of one round, held back until the server has taken its step."""

    def __init__(self, private: bool) -> None:
        self._private = private
        self._by_client: dict[int, tuple[dict[str, float], int]] = {}
        """Each client's logs, and its number of examples."""

    def taken_from(self, replies: Iterable[Any]) -> Iterable[Any]:
        """Return the replies for the strategy, without their logs if the run is private."""
        return self._without_logs(replies) if self._private else replies

    def add_to(self, report: RoundReport) -> None:
        """Add the withheld logs to the round's metrics. Call it after the server's step."""
        for logs, examples in (self._by_client[k] for k in report.answered if self._private):
            for name, value in logs.items():
                report.log(name, value, examples)

    def _without_logs(self, replies: Iterable[Any]) -> Iterator[Any]:
        for reply in replies:
            if isinstance(reply, Update):
                self._by_client[reply.client_id] = reply.logs, reply.examples
                reply = replace(reply, logs={})
            elif isinstance(reply, UpdateStack):
                each = zip(reply.logs, reply.examples, strict=True)
                self._by_client.update(zip(reply.client_ids, each, strict=True))
                reply = replace(reply, logs=[{}] * len(reply))
            yield reply
