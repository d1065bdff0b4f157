"""Federated learning on Flower, Ray and PyTorch: fast, and repeatable bit for bit.

The names in `__all__`, here and in `clients`, `partitions` and `strategies`, are the public
interface. They load on first use, so that the command line answers before torch is imported.
"""

import importlib as _importlib
import os as _os
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

# Flower reads these when it is imported.
_os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
_os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
_os.environ.setdefault("GRPC_VERBOSITY", "none")

if _TYPE_CHECKING:
    from clients import *  # noqa: F403
    from flwr_baselines.api import evaluate, report, resume, run, sweep  # noqa: F401
    from flwr_baselines.config.loader import load_config  # noqa: F401
    from flwr_baselines.config.schema import Config  # noqa: F401
    from flwr_baselines.deployment.flower_app import client_app, server_app  # noqa: F401
    from flwr_baselines.errors import InputError, RunError  # noqa: F401
    from flwr_baselines.registry import Method  # noqa: F401
    from partitions import *  # noqa: F403
    from strategies import *  # noqa: F403

__version__ = "0.1.0"

_HOMES = {
    "flwr_baselines.api": "evaluate report resume run sweep",
    "flwr_baselines.config.loader": "load_config",
    "flwr_baselines.config.schema": "Config",
    "flwr_baselines.deployment.flower_app": "client_app server_app",
    "flwr_baselines.errors": "InputError RunError",
    "flwr_baselines.registry": "Method",
    "clients": """
        Assignment Auroc BalancedAccuracy Batch CentralisedClient Client Context Crop CropFlip
        DittoClient EtfHead Examples Failure FedDynClient FedEtfClient FedNovaClient Instruction
        Layout LocalTraining MacroF1 Metric MoonClient Normalise Role ScaffoldClient Scoring
        StateStore Tally Tensors Update cross_entropy""",
    "partitions": "Partition Share corrupt_labels dirichlet dirichlet_per_class iid shards split",
    "strategies": """
        AccuracyFilter Adagrad Adam Centralised ComposedStrategy Ditto Equal FedAdagrad FedAdam
        FedAvg FedAvgM FedCA FedCM FedDyn FedNova FedPdp FedProx FedYogi Federation Filter
        LossFilter Median Momentum Moon Pdp RoundReport Sampler Samples Scaffold ServerOptimizer
        ServerSet Sgd Stale TensorStrategy Thompson TrimmedMean Ucb Uniform Weighted
        WeightedMean Weighting Yogi""",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> _Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from flwr_baselines.shadowing import require_own_packages

    require_own_packages()
    return getattr(_importlib.import_module(_HOME_OF[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
