"""Adapters that give a strategy written for Flower, such as its Krum, our tensor interface.

Both of Flower's strategy APIs are supported. The wrapped strategy gets seeded draws, and gets its
results in id order, which makes it repeatable.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from flwr import common
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, NDArrays, Parameters, Status
from flwr.server import SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.criterion import Criterion
from flwr.server.strategy import Strategy
from flwr.serverapp.strategy import Strategy as MessageStrategy
from flwr.supercore.task_identity import TaskIdentity
from torch import nn

from clients import protocol
from clients.protocol import Assignment, Instruction, Tensors, Update, generator
from clients.vector import frozen_in
from clients.weights import Role, pack_apart
from strategies.base import RoundReport, TensorStrategy

FLOWER_KINDS = Strategy, MessageStrategy
_BYTES, _RECORD = "flower_parameters", "flower_arrays"

Outcome = tuple[NDArrays | None, Mapping[str, Any]]


class _SeededManager(SimpleClientManager):
    """A client manager with seeded draws.

    Flower's own manager draws from the global generator, over clients in their order of arrival.
    """

    def __init__(self, proxies: list[ClientProxy], rng: np.random.Generator) -> None:
        super().__init__()
        self.clients = {proxy.cid: proxy for proxy in proxies}
        self._rng = rng

    def sample(
        self,
        num_clients: int,
        min_num_clients: int | None = None,
        criterion: Criterion | None = None,
    ) -> list[ClientProxy]:
        eligible = [p for p in self.clients.values() if criterion is None or criterion.select(p)]
        if num_clients > len(eligible):
            raise ValueError(f"the strategy asks for {num_clients} of {len(eligible)} clients")
        return [eligible[i] for i in self._rng.choice(len(eligible), num_clients, replace=False)]


class FlowerAdapter(TensorStrategy):
    """The adapter for a strategy from `flwr.server.strategy`."""

    only_reads_updates = True

    def __init__(self, model: nn.Module, inner: Any, **options: Any) -> None:
        super().__init__(model, **options)
        self.inner = inner

    def plan(self, server_round: int) -> list[Assignment]:
        protocol.seed_globals(generator(self.seed, "configure", server_round), self.device)
        instructions: dict[int, Instruction] = {}
        orders = dict(self._configure(server_round))
        for order in orders.values():
            if id(order) not in instructions:
                arrays, config = self._read(order)
                config[protocol.ROUND] = server_round
                for key in config.keys() & {"proximal_mu", "proximal-mu"}:
                    config["mu"] = config[key]
                read = Instruction.from_flower(arrays, config, self.layout)
                own = {name: read.tensors[name].to(old) for name, old in self.weights.items()}
                tensors = pack_apart(own, self.layout, frozen_in(self.weights))
                instructions[id(order)] = replace(read, tensors=tensors)
        self.cohort = sorted(orders)
        return [self.assign(k, instructions[id(orders[k])]) for k in self.cohort]

    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        results = [self._result(update) for update in updates]
        protocol.seed_globals(generator(self.seed, "aggregate", server_round), self.device)
        arrays, metrics = self._aggregate(server_round, results, report)
        for name, value in metrics.items():
            if isinstance(value, int | float):
                report.log(name, value)
        if arrays is None:
            return self.weights
        return {
            name: old if self.layout.roles[name] is Role.FROZEN else _in_place_of(old, new)
            for (name, old), new in zip(self.weights.items(), arrays, strict=True)
        }

    def state_dict(self) -> dict[str, Any]:
        # Stored runs have it under this key.
        return {**super().state_dict(), "stock": _capture(self.inner)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        _restore(self.inner, state["stock"])

    def _configure(self, server_round: int) -> Iterator[tuple[int, Any]]:
        manager = _SeededManager(self.proxies, generator(self.seed, "cohort", server_round))
        ids = {proxy.cid: client_id for client_id, proxy in enumerate(self.proxies)}
        parameters = self.initialize_parameters(manager)
        for proxy, order in self.inner.configure_fit(server_round, parameters, manager):
            yield ids[proxy.cid], order

    def _read(self, order: Any) -> tuple[NDArrays, dict[str, Any]]:
        return common.parameters_to_ndarrays(order.parameters), dict(order.config)

    def _result(self, update: Update) -> Any:
        arrays, examples, metrics = update.to_flower()
        parameters = common.ndarrays_to_parameters(arrays)
        reply = FitRes(Status(Code.OK, ""), parameters, examples, metrics)
        return self.proxies[update.client_id], reply

    def _aggregate(self, server_round: int, results: list[Any], report: RoundReport) -> Outcome:
        failures = [RuntimeError(failure.reason) for failure in report.failed]
        parameters, metrics = self.inner.aggregate_fit(server_round, results, failures)
        return parameters and common.parameters_to_ndarrays(parameters), metrics


class MessageAdapter(FlowerAdapter):
    """The adapter for a strategy from `flwr.serverapp.strategy`. Client k is node k + 1."""

    def _configure(self, server_round: int) -> Iterator[tuple[int, Any]]:
        for name in ("_run_id", "_node_id", "_task_id"):  # Without them no message can be made.
            setattr(TaskIdentity, name, getattr(TaskIdentity, name) or 0)
        grid = SimpleNamespace(get_node_ids=lambda: range(1, self.clients + 1))
        orders = self.inner.configure_train(
            server_round, _record(self.weights), ConfigRecord(), grid
        )
        self._orders = {order.metadata.dst_node_id - 1: order for order in orders}
        return ((client_id, order.content) for client_id, order in self._orders.items())

    def _read(self, order: Any) -> tuple[NDArrays, dict[str, Any]]:
        (arrays,), configs = order.array_records.values(), order.config_records.values()
        config = {key: value for record in configs for key, value in record.items()}
        return [arrays[name].numpy() for name in self.weights], config

    def _result(self, update: Update) -> Any:
        metrics = MetricRecord({**update.logs, "num-examples": update.examples})
        content = RecordDict({"arrays": _record(update.tensors), "metrics": metrics})
        return Message(content, reply_to=self._orders[update.client_id])

    def _aggregate(self, server_round: int, results: list[Any], report: RoundReport) -> Outcome:
        errors = [
            Message(Error(0, f.reason), reply_to=self._orders[f.client_id]) for f in report.failed
        ]
        arrays, metrics = self.inner.aggregate_train(server_round, results + errors)
        # The means of the clients' own values are in the report already.
        own = {name: value for name, value in (metrics or {}).items() if name not in report.logs}
        return [arrays[name].numpy() for name in self.weights] if arrays else None, own


def _in_place_of(old: torch.Tensor, array: Any) -> torch.Tensor:
    """Convert an array into the tensor that replaces `old`, keeping infinities that became NaN.

    Flower's optimisers step buffers too, which turns a mask's −inf into NaN.
    """
    new = torch.as_tensor(array).to(old)
    return torch.where(new.isnan() & old.isinf(), old, new)


def _record(tensors: Tensors) -> ArrayRecord:
    return ArrayRecord(dict(zip(tensors, map(Array, protocol.to_arrays(tensors)), strict=True)))


def _capture(strategy: Any) -> dict[str, Any]:
    """Return a strategy's state. Without a `state_dict`, that is its arrays and plain values."""
    if hasattr(strategy, "state_dict"):
        return dict(strategy.state_dict())
    state: dict[str, Any] = {}
    for name, value in vars(strategy).items():
        if isinstance(value, Parameters):
            state[name] = {_BYTES: common.parameters_to_ndarrays(value)}
        elif isinstance(value, ArrayRecord):
            state[name] = {_RECORD: {key: array.numpy() for key, array in value.items()}}
        elif isinstance(value, FLOWER_KINDS):
            state[name] = _capture(value)
        elif _is_plain(value):
            state[name] = value
    return state


def _restore(strategy: Any, state: dict[str, Any]) -> None:
    if hasattr(strategy, "state_dict"):
        strategy.load_state_dict(state)
        return
    for name, value in state.items():
        if isinstance(inner := getattr(strategy, name, None), FLOWER_KINDS):
            _restore(inner, value)
        elif isinstance(value, dict) and _BYTES in value:
            setattr(strategy, name, common.ndarrays_to_parameters(value[_BYTES]))
        elif isinstance(value, dict) and _RECORD in value:
            setattr(strategy, name, ArrayRecord({k: Array(v) for k, v in value[_RECORD].items()}))
        else:
            setattr(strategy, name, value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str | int) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, None | int | float | str | np.ndarray | np.generic | torch.Tensor)
