"""What is asked of a run, checked against its folder before torch is imported."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flwr_baselines.config import objects
from flwr_baselines.config.fields import Rule
from flwr_baselines.config.loader import flatten
from flwr_baselines.config.schema import Config, rule_of
from flwr_baselines.errors import InputError
from flwr_baselines.storage.folder import RunFolder

_log = logging.getLogger(__name__)

Location = str | os.PathLike[str]
Listener = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Request:
    config: Config
    folder: RunFolder | None
    """None asks for a new folder under runs/."""
    continues: bool = False
    allow_changed_code: bool = False
    progress: bool = True
    on_round: Listener | None = None

    @classmethod
    def of(cls, config: Config, out: Location | None, resume: bool, *further: Any) -> "Request":
        """Make a request.

        With `resume`, it continues `out` if that folder already holds this run.
        """
        if out is None and resume:
            raise InputError("--resume needs --out, the folder to continue")
        folder = None if out is None else RunFolder(out)
        if folder and resume and folder.holds_run():
            require_continuable(folder, config, complete=False, any_code=any(further[:1]))
            return cls(config, folder, True, *further)
        if folder:
            folder.require_unused()
        return cls(config, folder, False, *further)


def differences(saved: Config, wanted: Config) -> dict[str, tuple[object, object]]:
    before, after = flatten(saved), flatten(wanted)
    if wanted.partition.data_decides_clients:
        after["partition.clients"] = before["partition.clients"]
    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


def require_continuable(
    folder: RunFolder, wanted: Config, *, complete: bool, any_code: bool
) -> None:
    """Raise `InputError` unless the run in `folder` can continue under the config `wanted`.

    `complete` says whether `wanted` has its method's defaults filled in. If not, only the keys that
    it states are compared. `any_code` allows the code of given Python objects to differ.
    """
    saved = folder.config()
    changed = differences(saved, wanted)
    if not complete:
        stated = flatten(wanted, exclude_unset=True)
        changed = {key: pair for key, pair in changed.items() if key in stated}
    for key, (old, new) in list(changed.items()):
        if objects.without_digests(old) == objects.without_digests(new):
            del changed[key]
            if repr(old) == objects.as_named_earlier(new):
                continue
            if not (any_code or objects.HOLDS_DATA.fullmatch(key)):  # Data has its own hash.
                raise InputError(
                    f"{key}: the code or the content of {objects.without_digests(new)} is not "
                    f"what the run in {folder.path} began with. Make it in the same way, under "
                    "the same seed; or pass allow_changed_code=True to go on all the same"
                )
    if fixed := [key for key in changed if Rule.MAY_CHANGE not in rule_of(key)]:
        listed = "; ".join(f"{key} is {changed[key][0]}, not {changed[key][1]}" for key in fixed)
        raise InputError(
            f"{folder.path} holds another run: its {listed}. Only keys that the config reference "
            'marks "may change" can differ, such as rounds and runtime; else choose another --out'
        )
    if "rounds" in changed and (laid_out := saved.laid_out_for_rounds):
        raise InputError(
            f"rounds: {laid_out} of {folder.path} was laid out for {saved.rounds} "
            "rounds, so that number cannot change; start a new run"
        )
    for key in (key for key in changed if complete and Rule.SPEED_ONLY in rule_of(key)):
        _log.warning("%s was %s and is now %s. The last bits may differ.", key, *changed[key])
