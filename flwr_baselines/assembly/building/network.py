"""Holds a process's copy of the model, together with the role of each of its tensors."""

from dataclasses import dataclass, field, replace

import torch
from torch import nn

from clients import Layout, Role
from clients.protocol import GLOBAL_NETWORK, Tensors
from clients.weights import read_tensors
from flwr_baselines.assembly.building.model import ModelSpec


@dataclass(frozen=True)
class Network:
    spec: ModelSpec
    device: torch.device
    model: nn.Module
    """All clients in the process take turns using this model."""
    layout: Layout
    of_clients: tuple["Network", ...] = ()
    """The networks that are assigned to the clients in turn. Empty if all train this network."""
    initial_local: Tensors = field(default_factory=dict)
    """The initial local tensors, set only for a network in `of_clients`.

    The global network's initial tensors may come from a file instead.
    """

    @classmethod
    def build(cls, spec: ModelSpec, device: torch.device) -> "Network":
        model = spec.build(device)
        network = cls(spec, device, model, spec.layout(model))
        built = {spec.variant.name: network}
        for own in spec.of_clients:
            if (name := own.variant.name) not in built:
                built[name] = cls.build(replace(own, base=spec.base), device)
        for name, each in built.items() if spec.of_clients else ():
            local = read_tensors(each.model, each.layout.names(Role.LOCAL))
            built[name] = replace(each, initial_local=local)
        return replace(
            network, of_clients=tuple(built[own.variant.name] for own in spec.of_clients)
        )

    def new_model(self) -> nn.Module:
        """Builds another copy of the model, with its freshly initialised weights."""
        return self.spec.build(self.device)

    def named_by(self, client_id: int, network: int | None) -> "Network":
        """Returns the network that an instruction names, or by default the client's own."""
        if network == GLOBAL_NETWORK or not self.of_clients:
            return self
        return self.of_clients[(client_id if network is None else network) % len(self.of_clients)]
