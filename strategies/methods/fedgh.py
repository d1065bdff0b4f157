"""FedGH (Yi et al. 2023, arXiv 2303.13137).

    head ← SGD on the cross-entropy of (h_ck, c), the clients' mean features of each class

FedGH is for clients with different architectures, whose weights cannot be averaged. The clients
share only the last layer (the head). Each client k sends h_ck, the mean of its features over its
examples of class c. The server trains one head to predict c from h_ck, and the clients take that
head in place of their own.

The server follows the one in HtFLlib. As the authors' own loop is written, the shared head never
learns.
"""

from typing import Annotated, Any

from pydantic import Field
from torch import nn
from torch.nn import functional

from clients.features import linear_head_of
from clients.methods.fedgh import FedGhClient
from clients.protocol import Tensors, generator
from clients.settings import LocalTraining
from clients.steps.optimiser import LocalOptimiser
from strategies.base import RoundReport
from strategies.method import Method, Rate
from strategies.methods.fedproto import FedProto

Epochs = Annotated[
    int, Field(ge=0, le=10**4, description="The server's passes over the class means.")
]
Size = Annotated[int, Field(ge=1, le=10**6, description="Examples in a step of the server's.")]


class FedGh(FedProto):
    """The server of FedGH, which trains one shared head on the clients' mean features per class.

    Args:
        model: A network with a linear head. The shared head starts as a copy of it.
        lr: The learning rate of the server's SGD.
        server_epochs: The server's passes over the class means in each round.
        server_batch_size: The number of class means in one of the server's mini-batches.
        **options: Passed on to `ComposedStrategy`.

    Raises:
        TypeError: If it is given FedProto's `lam`.
        ValueError: If the clients' heads differ in shape, or if only some of them have a bias.
    """

    remembered = ("head",)

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: Rate = 0.01,
        server_epochs: Epochs = 1,
        server_batch_size: Size = 10,
        **options: Any,
    ) -> None:
        if "lam" in options:
            raise TypeError("FedGH takes no lam, since its clients are not pulled to prototypes")
        super().__init__(model, **options)
        self._training = LocalTraining(lr=lr, epochs=server_epochs, batch_size=server_batch_size)
        models = [each.model for each in self.client_networks]
        if len({linear_head_of(each)[1].bias is None for each in models}) > 1:
            raise ValueError("the networks' heads must all have a bias, or all have none")
        own = linear_head_of(model)[1].named_parameters()
        self.head = {name: parameter.detach().float().clone() for name, parameter in own}
        """The shared head's `weight`, and its `bias` if it has one."""

    def extras(self) -> Tensors:
        return {f"head/{name}": tensor for name, tensor in self.head.items()}

    def client_settings(self, server_round: int) -> Any:
        return None

    def end_of_round(self, server_round: int, report: RoundReport) -> None:
        if not self.received:
            return
        head = {name: t.cpu().clone().requires_grad_() for name, t in self.head.items()}
        optimiser = LocalOptimiser(self._training, self._training.lr)
        rng = generator(self.seed, "fedgh", server_round)
        for batch in self.received_examples().shuffled(self._training, rng):
            logits = functional.linear(batch.inputs, head["weight"], head.get("bias"))
            functional.cross_entropy(logits, batch.labels).backward()
            optimiser.step(head)
        self.head = {name: tensor.detach().to(self.device) for name, tensor in head.items()}


METHOD = Method(
    FedGh,
    FedGhClient,
    {"model.local": ["*"]},
    summary="The server trains one head on class means",
    keys=("lr", "server_epochs", "server_batch_size", "sampler", "terms"),
    paper="Yi et al. 2023, arXiv 2303.13137",
)
