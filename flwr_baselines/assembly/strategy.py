"""The strategy of a config: ours, a user's, or one of Flower's."""

import math
from typing import Any

from flwr.common import ndarrays_to_parameters
from flwr.server.strategy import Strategy
from torch import nn

from clients.protocol import Layout, read_tensors, to_arrays
from flwr_baselines import plugins
from flwr_baselines.assembly.method import name_and_keys
from flwr_baselines.config.schema import StrategyConfig
from flwr_baselines.errors import KeyProblem
from flwr_baselines.registry import Method
from strategies import Filter, Sampler, ServerOptimizer, TensorStrategy, Weighting
from strategies.parts import Part
from strategies.stock import StockStrategy

_KINDS: dict[str, type[Part]] = {
    "sampler": Sampler,
    "filter": Filter,
    "weighting": Weighting,
    "optimizer": ServerOptimizer,
}


def build_strategy(
    config: StrategyConfig,
    method: Method,
    model: nn.Module,
    layout: Layout,
    *,
    clients: int,
    clients_per_round: int,
    seed: int,
) -> TensorStrategy:
    target = plugins.resolve(method.strategy, "strategy.name")
    given = config.options
    for kind in _KINDS.keys() & given.keys():
        given[kind] = _build_part(kind, given[kind])
    facts: dict[str, Any] = {
        "clients": clients,
        "clients_per_round": clients_per_round,
        "seed": seed,
        "layout": layout,
    }
    for key in given.keys() & {*facts, "model"}:
        raise KeyProblem(f"strategy.{key}", "comes from the rest of the config; remove it here")
    offered = {"model": model, **facts, **_for_stock(model, layout, clients, clients_per_round)}
    if given.keys() & {"fraction_fit", "min_fit_clients"}:
        del offered["fraction_fit"], offered["min_fit_clients"]
    strategy = plugins.construct(target, "strategy", given, offered)
    if isinstance(strategy, TensorStrategy):
        return strategy
    if isinstance(strategy, Strategy):
        return StockStrategy(model, strategy, **facts)
    raise KeyProblem("strategy.name", f"{config.name} is neither a Method nor a Flower Strategy")


def _build_part(kind: str, spec: str | dict[str, Any]) -> Part | str:
    name, keys = name_and_keys(spec)
    if name == "none":
        return name
    key, base = f"strategy.{kind}", _KINDS[kind]
    part = plugins.construct(base.named.get(name) or plugins.resolve(name, key), key, keys)
    if not isinstance(part, base):
        raise KeyProblem(key, f"{name} is not a subclass of strategies.{base.__name__}")
    return part


def _for_stock(model: nn.Module, layout: Layout, clients: int, cohort: int) -> dict[str, Any]:
    """Our facts, under the names of Flower's constructors."""
    arrays = to_arrays(read_tensors(model, layout.shared))
    return {
        # Flower rounds the product down, then raises it to the minimum.
        "fraction_fit": math.nextafter(cohort / clients, 0),
        "min_fit_clients": cohort,
        "min_evaluate_clients": cohort,
        "min_available_clients": clients,
        "initial_parameters": ndarrays_to_parameters(arrays),
    }
