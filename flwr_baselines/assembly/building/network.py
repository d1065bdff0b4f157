"""A process's copy of the model, with the roles of its tensors."""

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
    """All clients of the process take turns with it."""
    layout: Layout
    of_clients: tuple["Network", ...] = ()
    """The networks that are dealt over the clients, unless they all train this one."""
    initial_local: Tensors = field(default_factory=dict)
    """Of one of those. The global network's may come from a file."""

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
        """A further copy, as it was built."""
        return self.spec.build(self.device)

    def named_by(self, client_id: int, network: int | None) -> "Network":
        """The one that an instruction to that client is for."""
        if network == GLOBAL_NETWORK or not self.of_clients:
            return self
        return self.of_clients[(client_id if network is None else network) % len(self.of_clients)]
