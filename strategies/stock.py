"""One of Flower's stock strategies, such as Krum, behind our tensor interface."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from flwr import common
from flwr.common import Code, FitRes, Parameters, Status
from flwr.server import SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.criterion import Criterion
from flwr.server.strategy import Strategy
from torch import nn

from clients import protocol
from clients.protocol import Assignment, Instruction, Role, Tensors, Update, generator
from strategies.base import RoundReport, TensorStrategy

_BYTES = "flower_parameters"


class _SeededManager(SimpleClientManager):
    """Flower's own draws from the global generator, in order of arrival."""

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


class StockStrategy(TensorStrategy):
    """It is given seeded draws and results in id order, which makes it repeatable."""

    def __init__(self, model: nn.Module, stock: Strategy, **options: Any) -> None:
        super().__init__(model, **options)
        self.stock = stock

    def plan(self, server_round: int) -> list[Assignment]:
        manager = _SeededManager(self.proxies, generator(self.seed, "cohort", server_round))
        protocol.seed_globals(generator(self.seed, "configure", server_round), self.device)
        parameters = self.initialize_parameters(manager)
        ids = {proxy.cid: client_id for client_id, proxy in enumerate(self.proxies)}
        instructions: dict[int, Instruction] = {}
        assignments = {}
        for proxy, ins in self.stock.configure_fit(server_round, parameters, manager):
            if id(ins) not in instructions:
                arrays = common.parameters_to_ndarrays(ins.parameters)
                config = {**ins.config, protocol.ROUND: server_round}
                if hasattr(self.stock, "proximal_mu"):
                    config["mu"] = config["proximal_mu"]
                instructions[id(ins)] = Instruction.from_flower(arrays, config, self.layout)
            assignments[ids[proxy.cid]] = self.assign(ids[proxy.cid], instructions[id(ins)])
        self.cohort = sorted(assignments)
        return [assignments[client_id] for client_id in self.cohort]

    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        results = []
        for update in updates:
            arrays, examples, metrics = update.to_flower()
            reply = FitRes(
                Status(Code.OK, ""), common.ndarrays_to_parameters(arrays), examples, metrics
            )
            results.append((self.proxies[update.client_id], reply))
        protocol.seed_globals(generator(self.seed, "aggregate", server_round), self.device)
        failures: list[Any] = [RuntimeError(failure.reason) for failure in report.failed]
        parameters, metrics = self.stock.aggregate_fit(server_round, results, failures)
        for name, value in metrics.items():
            if isinstance(value, int | float):
                report.log(name, value)
        if parameters is None:
            return self.weights
        arrays = common.parameters_to_ndarrays(parameters)
        return {
            name: old if self.layout.roles[name] is Role.FROZEN else torch.as_tensor(new).to(old)
            for (name, old), new in zip(self.weights.items(), arrays, strict=True)
        }

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "stock": _capture(self.stock)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        _restore(self.stock, state["stock"])


def _capture(strategy: Any) -> dict[str, Any]:
    """Flower's strategies have no `state_dict`; their arrays and plain values stand in for it."""
    if hasattr(strategy, "state_dict"):
        return dict(strategy.state_dict())
    state = {}
    for name, value in vars(strategy).items():
        if isinstance(value, Parameters):
            state[name] = {_BYTES: common.parameters_to_ndarrays(value)}
        elif isinstance(value, Strategy):
            state[name] = _capture(value)
        elif _is_plain(value):
            state[name] = value
    return state


def _restore(strategy: Any, state: dict[str, Any]) -> None:
    if hasattr(strategy, "state_dict"):
        strategy.load_state_dict(state)
        return
    for name, value in state.items():
        if isinstance(inner := getattr(strategy, name, None), Strategy):
            _restore(inner, value)
        elif isinstance(value, dict) and _BYTES in value:
            setattr(strategy, name, common.ndarrays_to_parameters(value[_BYTES]))
        else:
            setattr(strategy, name, value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str | int) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, None | int | float | str | np.ndarray | np.generic | torch.Tensor)
