"""Flower's handle on a simulated client."""

from collections.abc import Callable

from flwr import common
from flwr.client import NumPyClient
from flwr.common import Code, Status
from flwr.server.client_proxy import ClientProxy


class VirtualProxy(ClientProxy):
    """Answers single calls in the server's process; whole cohorts go to the workers instead."""

    def __init__(self, client_id: int, make_client: Callable[[int], NumPyClient]) -> None:
        super().__init__(str(client_id))
        self.node_id = client_id
        self._make_client = make_client

    def get_properties(
        self, ins: common.GetPropertiesIns, timeout: float | None, group_id: int | None
    ) -> common.GetPropertiesRes:
        properties = self._make_client(self.node_id).get_properties(ins.config)
        return common.GetPropertiesRes(Status(Code.OK, ""), properties)

    def get_parameters(
        self, ins: common.GetParametersIns, timeout: float | None, group_id: int | None
    ) -> common.GetParametersRes:
        return self._make_client(self.node_id).to_client().get_parameters(ins)

    def fit(self, ins: common.FitIns, timeout: float | None, group_id: int | None) -> common.FitRes:
        return self._make_client(self.node_id).to_client().fit(ins)

    def evaluate(
        self, ins: common.EvaluateIns, timeout: float | None, group_id: int | None
    ) -> common.EvaluateRes:
        return self._make_client(self.node_id).to_client().evaluate(ins)

    def reconnect(
        self, ins: common.ReconnectIns, timeout: float | None, group_id: int | None
    ) -> common.DisconnectRes:
        return common.DisconnectRes("")
