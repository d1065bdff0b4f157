"""Under privacy, the clients' logs have no noise, so nothing that makes the model may see them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from clients.protocol import Update
from clients.update_stack import UpdateStack
from strategies.base import RoundReport


class WithheldLogs:
    """Of one round."""

    def __init__(self, private: bool) -> None:
        self._private = private
        self._by_client: dict[int, tuple[dict[str, float], int]] = {}
        """Each client's logs, and its number of examples."""

    def taken_from(self, replies: Iterable[Any]) -> Iterable[Any]:
        """The replies as the strategy may see them."""
        return self._without_logs(replies) if self._private else replies

    def add_to(self, report: RoundReport) -> None:
        """After the server's step, they may go into the round's metrics."""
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
