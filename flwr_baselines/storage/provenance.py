"""Records what a run's result depends on besides its config, and checks that on a resume."""

import logging
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from clients.steps.options import CHANGE_NO_BIT
from flwr_baselines.config import plugins
from flwr_baselines.errors import InputError
from flwr_baselines.storage.folder import FORMAT
from flwr_baselines.version import VERSION

_log = logging.getLogger(__name__)


def record(
    facts: dict[str, Any], code: dict[str, Path], hardware: dict[str, Any]
) -> dict[str, Any]:
    own = {m: {"path": str(p), "sha256": plugins.file_sha256(p)} for m, p in sorted(code.items())}
    return {"format": FORMAT, **facts, "code": own, "versions": _versions(), "hardware": hardware}


def code_folders(saved: dict[str, Any]) -> list[Path]:
    """Where the user's modules were, so that a run resumes from any working directory."""
    return [plugins.import_root(name, Path(file["path"])) for name, file in saved["code"].items()]


def changed_code(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    def hashes(provenance: dict[str, Any]) -> set[tuple[str, str]]:
        return {(module, file["sha256"]) for module, file in provenance["code"].items()}

    return sorted({module for module, _ in hashes(saved) ^ hashes(now)})


def require_same(saved: dict[str, Any], now: dict[str, Any], run: Path, any_code: bool) -> None:
    if saved["data_sha256"] != now["data_sha256"]:
        raise InputError(
            f"the data is not what the run in {run} began on; restore it, or start anew"
        )
    if saved["partition_sha256"] != now["partition_sha256"]:
        raise InputError(f"{run}/partition.json has changed since the run began; restore it")
    if saved.get("devices_sha256") != now.get("devices_sha256"):
        raise InputError(f"the devices' file has changed since the run in {run} began; restore it")
    for key, what in (("base_sha256", "base model"), ("graph_sha256", "topology")):
        if saved.get(key) != now.get(key):
            raise InputError(f"the {what} has changed since the run in {run} began; restore it")
    if (changed := changed_code(saved, now)) and not any_code:
        raise InputError(
            f"your module {', '.join(changed)} has changed since the run in {run} began; "
            "restore it, or pass --allow-changed-code to go on all the same"
        )
    before = (
        saved["versions"]
        | {key: value for key, value in saved["tuning"].items() if key not in CHANGE_NO_BIT}
        | {key: saved["hardware"][key] for key in ("cpu", "gpu")}
    )
    after = now["versions"] | now["tuning"] | now["hardware"]
    if moved := [f"{k} {v}, now {after.get(k)}" for k, v in before.items() if after.get(k) != v]:
        _log.warning("The run began with %s. The last bits may differ.", "; ".join(moved))


def _versions() -> dict[str, str]:
    found = {"flwr-baselines": VERSION, "python": platform.python_version()}
    for library in ("flwr", "numpy", "ray", "torch", "torchvision"):
        # Ray may be absent where only the local engine is used.
        if installed := next(iter(metadata.distributions(name=library)), None):
            found[library] = installed.version
    return found
