"""Delivers frozen tensors to a site once, or never if the site has built the same tensors.

A message names the tensors by their hash. A site that lacks them says so, receives them, and is
sent the message again.
"""

import re
import shutil
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock
from flwr import common
from flwr.common import Parameters, Scalar

from clients import Role, StateStore, protocol
from clients.vector import Frozen
from clients.weights import read_tensors
from flwr_baselines.assembly.building.network import Network

WANTED, DELIVERY = "it lacks the frozen tensors", "frozen_delivery"
_DELIVERY_SECONDS = 60


class FrozenWanted(Exception):
    def __init__(self) -> None:
        super().__init__(WANTED)


def as_parameters(frozen: Frozen) -> Parameters:
    return common.ndarrays_to_parameters(protocol.to_arrays(frozen))


class FrozenShelf:
    """A site's store of frozen tensors.

    It also keeps them on disk, for a restart and for a SuperNode's next process.
    """

    def __init__(self) -> None:
        self._held: Frozen | None = None
        self._asked, self._arrived = threading.Lock(), threading.Event()

    def fetch(self, config: Mapping[str, Scalar], network: Network, folder: Path) -> Frozen:
        names = network.layout.names(Role.FROZEN)
        self._held = self._held or Frozen.copy_of(read_tensors(network.model, names))
        if self._held.sha256 != config[protocol.FROZEN]:
            with suppress(OSError):
                stored = _store(config, folder).load(0, 1)
                self._held = Frozen.copy_of({n: stored[n].to(network.device) for n in names})
        if self._held.sha256 != config[protocol.FROZEN]:
            raise FrozenWanted
        return self._held

    def take(self, ins: common.EvaluateIns, network: Network, folder: Path) -> None:
        own, arrays = network.model.state_dict(), common.parameters_to_ndarrays(ins.parameters)
        named = zip(network.layout.names(Role.FROZEN), arrays, strict=True)
        tensors = {name: torch.as_tensor(array).to(own[name]) for name, array in named}
        self._held, store = Frozen.copy_of(tensors), _store(ins.config, folder)
        with FileLock(folder / ".frozen.lock"):  # Several processes may share the folder.
            store.save(0, 1, tensors)
            for older in set(folder.glob("frozen-*")) - {store.folder}:
                shutil.rmtree(older, ignore_errors=True)  # Some methods change them in every round.
        self._arrived.set()

    def another_fetches(self) -> bool:
        """Waits for the tensors if another client in this process has already requested them.

        Returns whether they have arrived. The first client gets False at once, and must request
        them.
        """
        return not self._asked.acquire(blocking=False) and self._arrived.wait(_DELIVERY_SECONDS)


def _store(config: Mapping[str, Scalar], folder: Path) -> StateStore:
    if not re.fullmatch("[0-9a-f]{64}", sha256 := str(config[protocol.FROZEN])):
        raise ValueError("the server has sent an invalid hash for the frozen tensors")
    return StateStore(folder / f"frozen-{sha256[:16]}")
