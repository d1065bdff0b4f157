"""Finds the method that a config names, and fills in its defaults and the `auto` values."""

from typing import Any

from flwr_baselines import registry
from flwr_baselines.config import objects, plugins
from flwr_baselines.config.loader import flatten, load_config
from flwr_baselines.config.schema import Config
from flwr_baselines.config.values import is_import_path
from strategies import Method

_WITHOUT_A_METHOD = {
    "model.head": "linear",
    "model.local": [],
    "client.wsm": False,
    "evaluation.personalise": False,
}


def find_method(name: str) -> Method:
    """Returns the `Method` with this name or import path.

    A bare strategy is paired with the client of the nearest built-in strategy that it extends.
    """
    found = plugins.resolve(registry.METHODS.get(name, name), "strategy.name")
    if isinstance(found, Method):
        return found
    clients: dict[Any, Any] = {m.strategy: m.client for m in map(find_method, registry.METHODS)}
    bases = getattr(found, "__mro__", type(found).__mro__)
    return Method(found, next((clients[base] for base in bases if base in clients), Method.client))


def is_declared(name: str) -> bool:
    return isinstance(plugins.resolve(registry.METHODS.get(name, name), "strategy.name"), Method)


def complete(config: Config, method: Method) -> Config:
    """Fills in the method's defaults for the keys that the config omits. `auto` stays `auto`."""
    flat, stated = flatten(config), flatten(config, exclude_unset=True)
    unstated = [key for key in method.defaults if key not in stated and flat.get(key) != "auto"]
    return load_config(config, {key: method.defaults[key] for key in unstated})


def settle(config: Config, method: Method) -> Config:
    """Completes the config, and also replaces `auto` with the method's choices."""
    flat, choices = flatten(config), {**_WITHOUT_A_METHOD, **method.defaults}
    chosen = {key: value for key, value in choices.items() if flat.get(key) == "auto"}
    settled = load_config(complete(config, method), chosen)
    model = settled.model
    if model.name.startswith(registry.HUB) and model.global_lora and not model.lora:
        settled = load_config(settled, {"model.lora": True})
    if settled.model.head == "frozen" and "head" not in settled.model.freeze:
        return load_config(settled, {"model.freeze": [*settled.model.freeze, "head"]})
    return settled


def import_paths(config: Config, with_data: bool = True) -> list[str]:
    """Returns every "module:Thing" import path that the run depends on.

    Only a process that reads the data needs the data's code, so others pass `with_data=False`.
    """
    strategy, method = config.strategy, find_method(config.strategy.name)
    named: list[Any] = [
        *[config.data.name] * with_data,
        *(config.task, config.data.augment, config.partition.kind, config.model.name),
        *(config.client.name, strategy.name, method.strategy, method.client),
        *(strategy.options.get(key) for key in (*registry.PART_KINDS, "strategy")),
        *(config.attack.name, config.compression.up, config.compression.down),
        *config.transforms,
        *listed(config.model.per_client),
        *listed(strategy.options.get("terms")),
        *config.evaluation.metrics,
    ]
    for key, value in flatten(config).items():
        if with_data or not objects.HOLDS_DATA.fullmatch(key):
            named += objects.names_in(value)
    names: list[Any] = [each.get("name") if isinstance(each, dict) else each for each in named]
    return [n for n in names if is_import_path(n) and not n.startswith(registry.NOT_IMPORT_PATHS)]


def listed(given: Any) -> list[Any]:
    return [*given] if isinstance(given, list | tuple) else [given]


def name_and_keys(given: str | dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if isinstance(given, str):
        return given, {}
    return given["name"], {key: value for key, value in given.items() if key != "name"}
