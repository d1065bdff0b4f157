"""The networks of a run whose clients do not all train the global one."""

from dataclasses import dataclass
from functools import cached_property

from torch import nn

from clients.vector import Vector
from clients.weights import Layout, pack_apart


@dataclass(frozen=True, eq=False)
class ClientNetwork:
    """One width, one LoRA rank or one architecture.

    Attributes:
        name: What its scores are called, such as "width_0.5" or "lenet".
        model: The network. Simulated clients take turns with this object, so copy it to train it.
        layout: The roles of its tensors.
        cost: What an example costs it on the simulated clock. The dearest network has 1.
    """

    name: str
    model: nn.Module
    layout: Layout
    cost: float = 1.0

    @cached_property
    def start(self) -> Vector:
        """Its shared tensors, as they were when a strategy first took the network."""
        return pack_apart(self.model.state_dict(), self.layout)
