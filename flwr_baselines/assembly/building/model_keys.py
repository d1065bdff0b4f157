"""Separates our keys in the `model` section from the arguments of the user's own model."""

from typing import Any

from torch import nn

from flwr_baselines import registry
from flwr_baselines.config import plugins
from flwr_baselines.config.model import FOR_ANY_MODEL, ModelConfig
from flwr_baselines.config.values import read_as

WIDTH_SHARE = "width_share"
"""A model that takes this argument can be made narrow."""


def find_model(config: ModelConfig) -> Any:
    return plugins.resolve(registry.MODELS.get(config.name, config.name), "model.name")


def can_be_narrow(config: ModelConfig) -> bool:
    return WIDTH_SHARE in _parameters(config)[0]


def arguments_for_model(config: ModelConfig) -> dict[str, Any]:
    if not config.names_own_code:
        return {}
    return {key: value for key, value in config.further.items() if not _is_ours(config, key)}


def our_key(config: ModelConfig, key: str) -> Any:
    """Returns the validated value of one of our optional `model` keys.

    Returns None if the key is not given, or if it is an argument of the user's model.
    """
    value = getattr(config, key)
    if value is None or not config.names_own_code:
        return value
    if not _is_ours(config, key):
        return None
    with plugins.blamed_on(f"model.{key}"):
        return read_as(ModelConfig.model_fields[key].rebuild_annotation(), value)


def _is_ours(config: ModelConfig, key: str) -> bool:
    if key not in FOR_ANY_MODEL:
        return False
    named, takes_any = _parameters(config)
    if key == "widths":
        return WIDTH_SHARE in named or not (key in named or takes_any)
    return key not in named


def _parameters(config: ModelConfig) -> tuple[dict[str, Any], bool]:
    if config.name.startswith(registry.NOT_IMPORT_PATHS):
        return {}, False
    target = find_model(config)
    if isinstance(target, nn.Module) or not callable(target):
        return {}, False
    return plugins.parameters_of(target)
