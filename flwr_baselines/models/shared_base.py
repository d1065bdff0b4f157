"""Shares one copy of a pretrained network among all of a run's models in this process."""

import copy
import hashlib
from collections.abc import Callable
from typing import Any

import torch

from clients.vector import bytes_of
from clients.weights import sharing
from flwr_baselines.models.pretrained import TensorAccount

Loaded = tuple[Any, TensorAccount | None]


class SharedBase:
    """Holds the pretrained network, loaded when the first model is built. Pickling empties it."""

    def __init__(self) -> None:
        self._loaded: Loaded | None = None
        self._device = torch.device("cpu")
        self.sha256 = ""
        """The hash of the tensors as they were loaded."""

    def __reduce__(self) -> Any:
        return SharedBase, ()

    def move_to(self, device: torch.device) -> None:
        """Models that are built from now on find their base on that device."""
        self._device = device
        if self._loaded is not None:
            self._loaded[0].to(device)

    def copy(self, load: Callable[[], Loaded]) -> Loaded:
        """Returns a copy of the network that shares its parameters' memory, loading it once.

        The random generator is always left in the state that `load` leaves it in.
        """
        if self._loaded is None:
            network, _ = self._loaded = load()
            digest = hashlib.sha256()
            for name, tensor in network.state_dict().items():
                digest.update(name.encode())
                digest.update(bytes_of(tensor))
            self.sha256, self._random_state = digest.hexdigest(), torch.get_rng_state()
            network.requires_grad_(False).to(self._device)
        torch.set_rng_state(self._random_state)
        return copy.deepcopy(self._loaded, sharing(self._loaded[0].parameters()))
