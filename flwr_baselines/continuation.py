"""Which changes of config a stored run can go on under."""

import logging

from flwr_baselines.config.loader import flatten
from flwr_baselines.config.schema import Config
from flwr_baselines.errors import InputError
from flwr_baselines.storage.folder import RunFolder

_log = logging.getLogger(__name__)

# Moved data is recognised by its hash.
_FREE = ("rounds", "runtime.", "checkpoint.", "deployment.", "tracking.", "data.root")
_CHANGE_THE_BITS = ("runtime.threads",)


def differences(saved: Config, wanted: Config) -> dict[str, tuple[object, object]]:
    before, after = flatten(saved), flatten(wanted)
    if wanted.partition.data_decides_clients:
        after["partition.clients"] = before["partition.clients"]
    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


def require_continuable(folder: RunFolder, wanted: Config, *, complete: bool) -> None:
    """Until it is `complete` with its method's defaults, only the keys that it states count."""
    saved = folder.config()
    changed = differences(saved, wanted)
    if not complete:
        stated = flatten(wanted, exclude_unset=True)
        changed = {key: pair for key, pair in changed.items() if key in stated}
    if fixed := [key for key in changed if not key.startswith(_FREE)]:
        listed = "; ".join(f"{key} is {changed[key][0]}, not {changed[key][1]}" for key in fixed)
        raise InputError(
            f"{folder.path} holds another run: its {listed}. Only rounds and the runtime, "
            "checkpoint, deployment and tracking keys may change; else choose another --out"
        )
    if "rounds" in changed and saved.client.lr_schedule == "cosine":
        raise InputError(
            f"rounds: the cosine schedule of {folder.path} was laid out for {saved.rounds} "
            "rounds, so that number cannot change; start a new run"
        )
    for key in changed.keys() & _CHANGE_THE_BITS if complete else ():
        _log.warning("%s was %s and is now %s. The last bits may differ.", key, *changed[key])
