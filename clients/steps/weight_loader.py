"""Copying a client's tensors into the model that the clients share, and out again."""

import numpy as np
from torch import nn

from clients.protocol import seed_globals
from clients.vector import Frozen, Tensors, copy_into, frozen_in, make_views
from clients.weights import Layout, Role, pack, tensors_of, write_tensors


class WeightLoader:
    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self.model, self.layout = model, layout
        self.entries = tensors_of(model, live=True)
        # Use the `state_dict` names, as messages do. A wrapper's `named_parameters` may differ.
        first: dict[int, str] = {}
        self.parameters: Tensors = {
            name: tensor
            for name, tensor in self.entries.items()
            if isinstance(tensor, nn.Parameter) and first.setdefault(id(tensor), name) == name
        }
        self.buffers: Tensors = {
            name: self.entries[name]
            for name in layout.names(Role.BUFFER, Role.LOCAL)
            if name in self.entries and not self.entries[name].requires_grad
        }
        self.device = next(iter(self.parameters.values())).device
        self.frozen: Frozen | None = None

    def load(self, received: Tensors, local: Tensors) -> Tensors:
        """Returns the received tensors as the client's hooks are to see them."""
        self.frozen = frozen_in(received)
        write_tensors(self.model, make_views(received), self.entries)
        copy_into(self.entries, local)
        return received

    def seed_globals(self, rng: np.random.Generator) -> None:
        seed_globals(rng, self.device)

    def read_shared(self) -> Tensors:
        return pack(self.model.state_dict(keep_vars=True), self.layout, self.frozen)

    def enter_training_mode(self) -> None:
        self.model.train()
        for name in self.layout.names(Role.FROZEN):
            if name.endswith("running_mean"):
                self.model.get_submodule(name.rpartition(".")[0]).eval()
