"""The method that a config names, and the values that it gives to `auto`."""

from typing import Any

from flwr_baselines import plugins, registry
from flwr_baselines.config.loader import flatten, load_config
from flwr_baselines.config.schema import Config
from flwr_baselines.config.values import is_import_path
from flwr_baselines.registry import Method

_WITHOUT_A_METHOD = {
    "model.head": "linear",
    "model.local": [],
    "client.wsm": False,
    "evaluation.personalise": False,
}


def find_method(name: str) -> Method:
    """A bare strategy class is a method with the ordinary client."""
    found = registry.METHODS.get(name) or plugins.resolve(name, "strategy.name")
    return found if isinstance(found, Method) else Method(strategy=found)


def complete(config: Config, method: Method) -> Config:
    """The config with the method's defaults for the keys that it leaves out. `auto` stays."""
    flat, stated = flatten(config), flatten(config, exclude_unset=True)
    unstated = {
        k: v for k, v in method.defaults.items() if k not in stated and flat.get(k) != "auto"
    }
    return load_config(config, unstated)


def settle(config: Config, method: Method) -> Config:
    """The complete config, with the method's choices in place of `auto` too."""
    flat, choices = flatten(config), {**_WITHOUT_A_METHOD, **method.defaults}
    return load_config(
        complete(config, method), {k: v for k, v in choices.items() if flat.get(k) == "auto"}
    )


def import_paths(config: Config, method: Method) -> list[str]:
    """Every "module:Thing" that the run depends on."""
    strategy = config.strategy
    named: list[Any] = [
        *(config.data.name, config.data.augment, config.partition.kind, config.model.name),
        *(config.client.name, strategy.name, method.strategy, method.client),
        *(getattr(strategy, kind) for kind in registry.PARTS),
        *config.evaluation.metrics,
    ]
    names = [each["name"] if isinstance(each, dict) else each for each in named]
    return [
        name
        for name in names
        if is_import_path(name) and not name.startswith(registry.STOCK_MODELS)
    ]


def name_and_keys(spec: str | dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if isinstance(spec, str):
        return spec, {}
    return spec["name"], {key: value for key, value in spec.items() if key != "name"}
