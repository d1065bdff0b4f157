"""A process's copy of the model, with the roles of its tensors."""

from dataclasses import dataclass

import torch
from torch import nn

from clients import Layout
from flwr_baselines.assembly.building.model import ModelSpec


@dataclass(frozen=True)
class Network:
    spec: ModelSpec
    device: torch.device
    model: nn.Module
    """All clients of the process take turns with it."""
    layout: Layout

    @classmethod
    def build(cls, spec: ModelSpec, device: torch.device) -> "Network":
        model = spec.build(device)
        return cls(spec, device, model, spec.layout(model))

    def new_model(self) -> nn.Module:
        """A further copy, as it was built."""
        return self.spec.build(self.device)
