"""The networks of a run whose clients do not all train the global one."""

from dataclasses import dataclass
from functools import cached_property

from torch import nn

from clients.vector import Vector
from clients.weights import Layout, pack_apart


@dataclass(frozen=True, eq=False)
class ClientNetwork:
    """A network that some clients train, in a run where the clients' networks differ.

    It stands for one width, one LoRA rank or one architecture.

    Attributes:
        name: The name under which its scores are reported, such as "width_0.5" or "lenet".
        model: The network. Simulated clients take turns with this object, so copy it to train it.
        layout: The roles of its tensors.
        cost: The time that an example takes on the simulated clock, relative to the most expensive
            network, which has 1.
    """

    name: str
    model: nn.Module
    layout: Layout
    cost: float = 1.0

    @cached_property
    def start(self) -> Vector:
        """The network's shared tensors, as they were when a strategy first took the network."""
        return pack_apart(self.model.state_dict(), self.layout)
