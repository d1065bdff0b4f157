"""FedTGP, trainable global prototypes (Zhang et al. 2024, arXiv 2401.03230).

    P_c = linear(ReLU(linear(embedding_c))),   all as wide as the features
    loss = the cross-entropy of −(‖h − P_c‖ + δ · [c is the class of h]) over the clients' means h
    δ = min(τ, the largest distance from a class's centre to its nearest other centre)

FedTGP is for clients with different architectures. As in FedProto, a client shares only h, the mean
of its features for each of its classes. Plain averages of those means may lie close together. So
the server instead trains a global prototype P_c for each class c, to be near the means of its own
class and further from the other means by a margin δ.

P_c is the output of a small network on a trainable vector, embedding_c. The bracket is 1 if its
condition holds, and otherwise 0. A class's centre is the average of the means that the clients sent
for it in this round, and τ (`max_margin`) caps the margin. This definition of δ is the one in the
authors' code.
"""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from clients.methods.fedtgp import FedTgpClient
from clients.protocol import Tensors, generator
from clients.settings import LocalTraining
from clients.steps.optimiser import LocalOptimiser
from strategies.base import RoundReport
from strategies.method import Method, NonNegative, Rate
from strategies.methods.fedgh import Epochs, Size
from strategies.methods.fedproto import FedProto, Lambda

Margin = Annotated[NonNegative, Field(description="FedTGP's τ, the most that its margin can be.")]


class FedTgp(FedProto):
    """The server of FedTGP, which trains the global prototypes to lie a margin apart.

    The margin of each round is logged as `margin`.

    Args:
        model: A network with a linear head, whose shape gives the numbers of classes and features.
        lam: The weight λ of the loss that pulls a client's features towards the prototypes.
        max_margin: The upper limit τ of the margin.
        lr: The learning rate of the server's SGD.
        server_epochs: The server's passes over the clients' class means in each round.
        server_batch_size: The number of class means in one of the server's mini-batches.
        **options: Passed on to `FedProto`.
    """

    remembered = (*FedProto.remembered, "generator")

    def __init__(
        self,
        model: nn.Module,
        *,
        lam: Lambda = 10.0,
        max_margin: Margin = 100.0,
        lr: Rate = 0.01,
        server_epochs: Epochs = 100,
        server_batch_size: Size = 10,
        **options: Any,
    ) -> None:
        super().__init__(model, lam=lam, **options)
        self.max_margin = max_margin
        self._training = LocalTraining(lr=lr, epochs=server_epochs, batch_size=server_batch_size)
        (classes, width), rng = self.prototypes.shape, generator(self.seed, "fedtgp")
        drawn = {"embedding": rng.standard_normal((classes, width))}
        for layer in ("first", "second"):  # As PyTorch starts a linear layer.
            for kind, shape in (("weight", (width, width)), ("bias", (width,))):
                drawn[f"{layer}.{kind}"] = rng.uniform(-1, 1, shape) / width**0.5
        self.generator = {name: torch.from_numpy(values).float() for name, values in drawn.items()}
        """The parameters of the small network that produces the prototypes."""

    def end_of_round(self, server_round: int, report: RoundReport) -> None:
        if not self.received:
            return
        centres = torch.stack([torch.stack(each).mean(0) for each in self.received.values()])
        margin = min(largest_gap(centres.cpu()), self.max_margin)
        trained = {name: t.cpu().clone().requires_grad_() for name, t in self.generator.items()}
        optimiser = LocalOptimiser(self._training, self._training.lr)
        rng = generator(self.seed, "fedtgp", server_round)
        for batch in self.received_examples().shuffled(self._training, rng):
            distances = (batch.inputs[:, None] - _prototypes(trained)).norm(dim=2)
            is_own = functional.one_hot(batch.labels, len(self.known))
            functional.cross_entropy(-distances - margin * is_own, batch.labels).backward()
            optimiser.step(trained)
        self.generator = {name: tensor.detach() for name, tensor in trained.items()}
        self.prototypes = _prototypes(self.generator).to(self.device)
        self.known = torch.ones_like(self.known)
        report.log("margin", margin)


def largest_gap(centres: Tensor) -> float:
    """The largest distance from a centre to its nearest other one. 0 if there is no other."""
    distances = torch.cdist(centres, centres).fill_diagonal_(torch.inf)
    return float(distances.amin(1).max()) if len(centres) > 1 else 0.0


def _prototypes(own: Tensors) -> Tensor:
    hidden = functional.linear(own["embedding"], own["first.weight"], own["first.bias"]).relu()
    return functional.linear(hidden, own["second.weight"], own["second.bias"])


METHOD = Method(
    FedTgp,
    FedTgpClient,
    {"model.local": ["*"]},
    summary="The server trains prototypes with a margin",
    keys=("lam", "max_margin", "lr", "server_epochs", "server_batch_size", "sampler", "terms"),
    paper="Zhang et al. 2024, arXiv 2401.03230",
)
