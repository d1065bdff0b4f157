"""Builds the strategy that a config names: a built-in one, a user's, or one of Flower's."""

import inspect
import math
import re
from collections.abc import Sequence
from typing import Any

from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from torch import nn

from clients.protocol import Instruction, to_arrays
from clients.terms import Term
from clients.weights import Layout, read_tensors, write_tensors
from flwr_baselines import registry
from flwr_baselines.assembly.building.method import listed, name_and_keys
from flwr_baselines.config import plugins
from flwr_baselines.config.schema import StrategyConfig
from flwr_baselines.errors import KeyProblem
from strategies import ClientNetwork, ComposedStrategy, Method, TensorStrategy, Topology
from strategies.adapters import FLOWER_KINDS, FlowerAdapter, MessageAdapter
from strategies.connection import PrivateParts

# The arguments that set a Flower strategy's cohort size, with Flower's defaults.
_COHORT_KEYS = {"fraction_fit": 1, "min_fit_clients": 2, "fraction_train": 1, "min_train_nodes": 2}


def build_strategy(
    config: StrategyConfig,
    method: Method,
    model: nn.Module,
    private_parts: PrivateParts | None = None,
    client_networks: Sequence[ClientNetwork] = (),
    topology: Topology | None = None,
    **facts: Any,
) -> TensorStrategy:
    """Builds the strategy, and wraps it in an adapter if it was written for Flower.

    `facts` are the other keyword arguments of `TensorStrategy`.
    """
    given = config.options
    for key in given.keys() & {*facts, "model", "private_parts"}:
        raise KeyProblem(f"strategy.{key}", "comes from the rest of the config; remove it here")
    for key in given.keys() & method.without:
        raise KeyProblem(f"strategy.{key}", f"{config.name} decides this itself; remove it")
    for kind in registry.PART_KINDS.keys() & given.keys():
        given[kind] = _build_part(kind, given[kind])
    if "terms" in given and _takes_our_terms(method.strategy):
        given["terms"] = list(map(_build_term, listed(given["terms"])))
    offered = {"model": model, **facts, **_as_flower_names_them(model, **facts)}
    if private_parts is not None:
        offered["private_parts"] = private_parts
    if client_networks:
        offered["client_networks"] = client_networks
    if topology is not None:
        offered["topology"] = topology
    made = isinstance(method.strategy, FLOWER_KINDS)
    strategy = _construct(method.strategy, "strategy", given, offered)
    if isinstance(strategy, TensorStrategy):
        strategy = _fitted(strategy, model, facts) if made else strategy
        if private_parts is not None and strategy.private_parts is not private_parts:
            strategy.use_private_parts(private_parts)
        return strategy
    if made and (start := getattr(strategy, "initial_parameters", None)):
        # The strategy's moments refer to these initial parameters, so the run starts from them, as
        # under Flower's own loop.
        with plugins.blamed_on("strategy"):
            arrays = parameters_to_ndarrays(start)
            write_tensors(model, Instruction.from_flower(arrays, {}, facts["layout"]).tensors)
    if not isinstance(strategy, FLOWER_KINDS):
        raise KeyProblem(
            "strategy.name", f"{config.name} is neither a Method nor a Flower Strategy"
        )
    adapter = FlowerAdapter if isinstance(strategy, FLOWER_KINDS[0]) else MessageAdapter
    return adapter(model, strategy, **facts)


def _fitted(strategy: TensorStrategy, model: nn.Module, facts: dict[str, Any]) -> TensorStrategy:
    """Gives an already built strategy the run's model and seed. It keeps its other settings."""
    stated = {"clients": strategy.clients}
    if strategy.clients_per_round != strategy.clients:
        stated["clients_per_round"] = strategy.clients_per_round
    for name, value in stated.items():
        if value != facts[name]:
            raise KeyProblem("strategy", f"was made with {name}={value}, not {facts[name]}")
    if strategy.layout != facts["layout"]:
        raise KeyProblem("strategy", "this object was built for another model; give its class")
    TensorStrategy.__init__(strategy, model, **facts)
    return strategy


def _construct(name: Any, key: str, given: dict[str, Any], offered: dict[str, Any]) -> Any:
    """Constructs a strategy. For a Flower wrapper, the key `strategy` names the inner strategy."""
    target = plugins.resolve(name, f"{key}.name")
    kind = type(target) if isinstance(target, FLOWER_KINDS) else target
    bases = set(getattr(kind, "__mro__", ()))
    if TensorStrategy in bases or bases.isdisjoint(FLOWER_KINDS):
        return plugins.construct(target, key, given, offered)
    if re.match(r"flwr\..*(ClientSide|DPFedAvg)", f"{kind.__module__}.{kind.__name__}"):
        raise KeyProblem(
            f"{key}.name",
            "our clients do not clip their updates for it; use its ServerSide variant",
        )
    if "strategy" in given:
        inner, keys = name_and_keys(given["strategy"])
        given = given | {"strategy": _construct(inner, f"{key}.strategy", keys, offered)}
    stated = given.keys() & _COHORT_KEYS if kind is target else _has_own_cohort(target)
    cohort = {} if stated else {name: offered[name] for name in _COHORT_KEYS}
    rest = {name: value for name, value in offered.items() if name not in _COHORT_KEYS}
    strategy = plugins.construct(target, key, given, rest | cohort)
    # Set the cohort sizes directly, since a subclass's constructor may not pass them on.
    drawing = vars(strategy if kind is target else getattr(strategy, "strategy", strategy))
    drawing.update({name: cohort[name] for name in cohort.keys() & drawing.keys()})
    for least in ("min_train_nodes", "min_available_nodes"):  # Flower would wait for ever.
        if getattr(strategy, least, 0) > offered["clients"]:
            raise KeyProblem(f"{key}.{least}", f"is more than the {offered['clients']} clients")
    return strategy


def _has_own_cohort(made: Any) -> bool:
    drawing = getattr(made, "strategy", made)
    return any(getattr(drawing, name, usual) != usual for name, usual in _COHORT_KEYS.items())


def _build_part(kind: str, given: str | dict[str, Any]) -> Any:
    name, keys = name_and_keys(given)
    if name == "none":
        return name
    key, base = f"strategy.{kind}", plugins.resolve(registry.PART_KINDS[kind], kind)
    part = plugins.construct(base.named.get(name) or plugins.resolve(name, key), key, keys)
    if not isinstance(part, base):
        raise KeyProblem(key, f"{name} is not a subclass of strategies.{base.__name__}")
    return part


def _takes_our_terms(strategy: Any) -> bool:
    """Whether the strategy's `terms` argument means our loss terms.

    A user's class may have an argument of that name with another meaning.
    """
    for kind in getattr(plugins.resolve(strategy, "strategy.name"), "__mro__", ()):
        if "__init__" in vars(kind) and "terms" in inspect.signature(kind.__init__).parameters:
            return kind is ComposedStrategy
    return False


def _build_term(given: str | dict[str, Any]) -> Term:
    with plugins.blamed_on(key := "strategy.terms"):
        name, keys = name_and_keys(given)
        term = plugins.construct(plugins.resolve(registry.TERMS.get(name, name), key), key, keys)
    if not isinstance(term, Term):
        raise KeyProblem(key, f"{name} is not a subclass of clients.Term")
    return term


def _as_flower_names_them(
    model: nn.Module, layout: Layout, clients: int, clients_per_round: int, seed: int
) -> dict[str, Any]:
    # Flower rounds the product down, then raises it to the minimum.
    fraction = math.nextafter(clients_per_round / clients, 0)
    sizes = "min_fit_clients", "min_train_nodes", "min_evaluate_clients", "num_sampled_clients"
    return {
        **dict.fromkeys(("fraction_fit", "fraction_train"), fraction),
        **dict.fromkeys(sizes, clients_per_round),
        **dict.fromkeys(("min_available_clients", "min_available_nodes"), clients),
        "initial_parameters": ndarrays_to_parameters(to_arrays(read_tensors(model, layout.shared))),
    }
