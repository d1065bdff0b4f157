"""The method that a config names, and the values that it gives to `auto`."""

from typing import Any

from flwr_baselines import plugins, registry
from flwr_baselines.config.loader import flatten, load_config
from flwr_baselines.config.schema import Config
from flwr_baselines.config.values import is_import_path
from flwr_baselines.registry import Method

_WITHOUT_A_METHOD = {"model.head": "linear", "client.wsm": False, "evaluation.personalise": False}


def find_method(name: str) -> Method:
    """A bare strategy class is a method with the ordinary client."""
    found = registry.METHODS.get(name) or plugins.resolve(name, "strategy.name")
    return found if isinstance(found, Method) else Method(strategy=found)


def settle(config: Config, method: Method) -> Config:
    """The config with the method's choices in place of `auto` and of absent keys."""
    flat = flatten(config)
    choices = {**_WITHOUT_A_METHOD, **method.defaults}
    return load_config(config, {k: v for k, v in choices.items() if flat.get(k, "auto") == "auto"})


def import_paths(config: Config, method: Method) -> list[str]:
    """Every "module:Thing" that the run depends on."""
    strategy = config.strategy
    named: list[Any] = [
        *(config.data.name, config.data.augment, config.partition.kind, config.model.name),
        *(config.client.name, strategy.name, method.strategy, method.client),
        *(getattr(strategy, kind) for kind in registry.PARTS),
    ]
    names = [each["name"] if isinstance(each, dict) else each for each in named]
    return [name for name in names if is_import_path(name)]


def name_and_keys(spec: str | dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if isinstance(spec, str):
        return spec, {}
    return spec["name"], {key: value for key, value in spec.items() if key != "name"}
