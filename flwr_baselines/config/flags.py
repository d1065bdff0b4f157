"""Configs from the command-line flags of FederatedLearningBaselines, with that tool's defaults."""

import logging
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Annotated, Any

from flwr_baselines import registry
from flwr_baselines.config import catalogue, fields, values
from flwr_baselines.config.loader import Layers
from flwr_baselines.config.schema import SECTIONS, Config
from flwr_baselines.config.yaml_reader import parse_scalar
from flwr_baselines.errors import InputError, suggest

_log = logging.getLogger(__name__)

# Flags that map to one config key each, with that tool's default where it has one.
_KEYS: dict[str, tuple[str, Any]] = {
    "fed_type": ("strategy", "fedavg"),
    "epochs": ("rounds", 4000),
    "num_clients": ("partition.clients", 100),
    "local_ep": ("client.epochs", 3),
    "local_bs": ("client.batch_size", 64),
    "client_lr": ("client.lr", 0.1),
    "local_iters": ("client.max_steps", None),
    "accu_split": ("client.micro_batches", None),
    "wsm": ("client.wsm", None),
    "alpha": ("partition.alpha", 0.1),
    "quantity_min_samples": ("partition.min_samples", 10),
    "frac_client_samples": ("partition.keep", None),
    "dataset": ("data.name", "cifar10"),
    "model": ("model.name", "resnet18"),
    "width": ("model.width", 2),
    "device": ("runtime.device", None),
    "wandb": ("tracking.wandb", None),
    "wandb_project": ("tracking.project", None),
    "wandb_entity": ("tracking.entity", None),
    "wandb_run_name": ("tracking.run_name", None),
    "offline": ("tracking.offline", None),
    "num_classes": ("data.classes", None),
    "num_channels": ("data.channels", None),
}
_SERVER_KEYS = {
    "server_lr": "lr",
    "momentum": "momentum",
    "beta1": "beta1",
    "beta2": "beta2",
    "adam_eps": "eps",
}
# That tool's server defaults, where they differ from this package's.
_SERVER_DEFAULTS = {"fedadam": {"strategy.lr": 1.0, "strategy.weight_decay": 1e-5}}
_FIXED = {"client.weight_decay": 1e-5, "evaluation.every": 1}
# Flags that decide a config key together with other flags, or that have no effect.
_OTHERS: dict[str, tuple[Any, Any]] = {
    "frac": (fields.Fraction, 0.1),
    "iid": (bool, False),
    "dirichlet": (bool, True),
    "quantity_skew": (bool, False),
    "quantity_beta": (fields.Positive, 0.5),
    "norm": (fields.Text, "group"),
    "num_workers": (fields.Whole, 0),
    "print_every": (fields.Whole, 0),
}
FLAGS = [*_KEYS, *_SERVER_KEYS, *_OTHERS]

_INSTEAD = {"lr": "client.lr", "gpu": "runtime.device", "data_dir": "data.root"}


def config_from_flags(arguments: Sequence[str], overrides: Mapping[str, Any]) -> Config:
    given = _parse(arguments)

    def read(flag: str, kind: Any, default: Any) -> Any:
        try:
            return values.read_as(kind, given.get(flag, default))
        except ValueError as error:
            raise InputError(f"--{flag}: {error}") from None

    other = {flag: read(flag, kind, default) for flag, (kind, default) in _OTHERS.items()}
    clients = read("num_clients", fields.Count, _KEYS["num_clients"][1])
    method = read(
        "fed_type", Annotated[str, fields.one_of(*registry.METHODS, or_import=True)], "fedavg"
    )
    kind = "iid" if other["iid"] else "dirichlet" if other["dirichlet"] else "shards"

    settings = {flag: (key, given.get(flag, default)) for flag, (key, default) in _KEYS.items()}
    settings |= {
        "frac": ("clients_per_round", max(int(Fraction(str(other["frac"])) * clients), 1)),
        "iid": ("partition.kind", kind),
        "norm": (
            "model.norm",
            other["norm"].lower().removesuffix("_norm") if "norm" in given else None,
        ),
    }
    if other["quantity_skew"]:
        settings["quantity_beta"] = ("partition.quantity_beta", other["quantity_beta"])
    elif "quantity_beta" in given:
        _log.warning("--quantity_beta has no effect without --quantity_skew=1.")

    layers = Layers()
    for flag, (key, value) in settings.items():
        _add_flag(layers, flag, key, value)
    layers.add(_FIXED | _SERVER_DEFAULTS.get(method, {}), lambda path: "the flag form")
    taken = catalogue.METHODS[method]["keys"] if method in registry.METHODS else None
    for flag in sorted(_SERVER_KEYS.keys() & given.keys()):
        if taken is None or _SERVER_KEYS[flag] in taken:
            _add_flag(layers, flag, f"strategy.{_SERVER_KEYS[flag]}", given[flag])
        else:
            # That tool's scripts pass every server flag to every method, so this is no error.
            _log.warning("--%s has no effect on %s.", flag, method)
    layers.add(overrides, lambda path: "--set")
    return layers.validate()


def _add_flag(layers: Layers, flag: str, key: str, value: Any) -> None:
    if value is not None:
        layers.add({key: value}, lambda path: f"--{flag}")


def _parse(arguments: Sequence[str]) -> dict[str, Any]:
    given = {}
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        if not argument.startswith("--"):
            raise InputError(f"{argument}: a config and flags cannot be mixed; use --set KEY=VALUE")
        name, equals, text = argument[2:].partition("=")
        flag = name.replace("-", "_")
        if flag not in FLAGS:
            raise InputError(f"--{name}: unknown flag; {alternative(flag)}")
        if not equals:
            text = rest.pop(0) if rest and not rest[0].startswith("--") else ""
        if not text and not equals and flag in ("wandb", "offline"):
            text = "true"
        if not text:
            raise InputError(f"--{name}: needs a value")
        given[flag] = parse_scalar(text)
    return given


def alternative(flag: str) -> str:
    """What to type in place of a flag that is not allowed."""
    keys = [f"{name}.{flag}" for name, section in SECTIONS.items() if flag in section.model_fields]
    if flag in Config.model_fields or flag.partition(".")[0] in SECTIONS:
        keys = [flag]
    if flag in _KEYS or flag in _INSTEAD:
        keys = [_INSTEAD.get(flag) or _KEYS[flag][0]]
    if keys:
        return "use " + " or ".join(f"--set {key}=VALUE" for key in keys)
    return suggest(f"--{flag}", (f"--{known}" for known in FLAGS))
