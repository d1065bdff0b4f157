"""Moving a client's tensors into the model that plays it, and out again."""

from torch import nn

from clients import protocol
from clients.protocol import Layout, Role, Tensors


class Holder:
    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self.model, self.layout = model, layout
        self.parameters = dict(model.named_parameters())
        self.device = next(iter(self.parameters.values())).device

    def load(self, received: Tensors, local: Tensors) -> Tensors:
        """Returns the received tensors as the client's hooks are to see them."""
        protocol.write_tensors(self.model, received | local if local else received)
        return received

    def read_shared(self) -> Tensors:
        return protocol.pack(self.model.state_dict(), self.layout)

    def enter_training_mode(self) -> None:
        self.model.train()
        for name in self.layout.names(Role.FROZEN):
            if name.endswith("running_mean"):
                self.model.get_submodule(name.rpartition(".")[0]).eval()
