"""Federated learning on Flower, Ray and PyTorch: fast, and repeatable bit for bit.

The names in `__all__`, here and in `clients`, `partitions` and `strategies`, are the public
interface. They load on first use, so that the command line answers before torch is imported.
"""

import os as _os
from importlib import import_module as _import
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING
from typing import Any as _Any

from flwr_baselines.version import VERSION as _VERSION

# Flower reads these when it is imported.
_os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
_os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
_os.environ.setdefault("GRPC_VERBOSITY", "none")

if TYPE_CHECKING:
    from clients import *  # noqa: F403
    from flwr_baselines.api import (  # noqa: F401
        evaluate,
        export,
        inspect,
        load,
        predict,
        report,
        resume,
        run,
        sweep,
    )
    from flwr_baselines.config.loader import load_config  # noqa: F401
    from flwr_baselines.config.schema import Config  # noqa: F401
    from flwr_baselines.deployment.flower_app import client_app, server_app  # noqa: F401
    from flwr_baselines.errors import Diverged, InputError, RunError  # noqa: F401
    from flwr_baselines.trained.model import TrainedModel  # noqa: F401
    from partitions import *  # noqa: F403
    from strategies import *  # noqa: F403

__version__ = _VERSION

_HOMES = {
    **dict.fromkeys(("evaluate", "inspect", "report", "resume", "run", "sweep"), "api"),
    **dict.fromkeys(("export", "load", "predict"), "api"),
    "TrainedModel": "trained.model",
    **dict.fromkeys(("client_app", "server_app"), "deployment.flower_app"),
    **dict.fromkeys(("Diverged", "InputError", "RunError"), "errors"),
    "load_config": "config.loader",
    "Config": "config.schema",
}


def __getattr__(name: str) -> _Any:
    from flwr_baselines.host.shadowing import OWN_PACKAGES, require_own_packages

    # Python asks for a submodule here too, before it imports one.
    if name == "__all__" or (name.isidentifier() and not (name[0] == "_" or _is_module(name))):
        require_own_packages()
        if name in _HOMES:
            return getattr(_import(f"{__name__}.{_HOMES[name]}"), name)
        homes = {each: home for home in map(_import, OWN_PACKAGES) for each in home.__all__}
        if name == "__all__" or name in homes:
            return sorted([*_HOMES, *homes]) if name == "__all__" else getattr(homes[name], name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _is_module(name: str) -> bool:
    return _find_spec(f"{__name__}.{name}") is not None


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]
