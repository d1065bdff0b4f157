"""A Flower `ClientProxy` for a simulated client."""

from collections.abc import Callable
from functools import partialmethod
from typing import Any

from flwr.client import NumPyClient
from flwr.common import DisconnectRes
from flwr.server.client_proxy import ClientProxy


class VirtualProxy(ClientProxy):
    """Answers single calls in the server's process. Whole cohorts go to the workers instead."""

    def __init__(self, client_id: int, make_client: Callable[[int], NumPyClient]) -> None:
        super().__init__(str(client_id))
        self.node_id, self._make_client = client_id, make_client

    def _call(self, method: str, ins: Any, timeout: float | None, group_id: int | None) -> Any:
        return getattr(self._make_client(self.node_id).to_client(), method)(ins)

    get_properties: Any = partialmethod(_call, "get_properties")
    get_parameters: Any = partialmethod(_call, "get_parameters")
    fit: Any = partialmethod(_call, "fit")
    evaluate: Any = partialmethod(_call, "evaluate")

    def reconnect(self, ins: Any, timeout: float | None, group_id: int | None) -> DisconnectRes:
        return DisconnectRes("")
