"""FedETF (Li, Shang, He, Lin and Wu 2023, arXiv 2303.10058): a fixed classifier for all clients.

    V = √(C/(C−1)) · U (I − 11ᵀ/C),   U is d×C with orthonormal columns
    logits = β · normalise(project(features)) V

The classifier V is a simplex equiangular tight frame (ETF): one unit vector in d dimensions for
each of the C classes, with equal angles between them. U is drawn at random, I is the identity
matrix, and 1 is a vector of ones. A linear layer projects the features to d dimensions, and the
result is normalised to length 1. β is a learnt temperature.

The local loss is the re-weighted softmax (WSM). The server averages everything but V.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.client import Client
from clients.context import Context
from clients.examples import Examples
from clients.settings import LocalTraining
from clients.steps.optimiser import LocalOptimiser

_ALTERNATIONS = 20


class EtfHead(nn.Module):
    """FedETF's last layer, whose classifier is a fixed simplex equiangular tight frame (ETF).

    Args:
        in_features: The number of features that the layer is given.
        classes: The number of classes.
        rng: The generator from which the frame is drawn.
        dim: The number of dimensions that the features are projected to. The default is `classes`.

    Attributes:
        projection: The trainable linear layer from `in_features` to `dim`.
        temperature: The trainable scalar that multiplies the logits. It starts at 1.
        frame: The frozen classifier, of shape (dim, classes).

    Raises:
        ValueError: If there are fewer than two classes, or more classes than `dim`.
    """

    def __init__(
        self, in_features: int, classes: int, rng: np.random.Generator, dim: int | None = None
    ) -> None:
        super().__init__()
        dim = classes if dim is None else dim
        if not 2 <= classes <= dim:
            raise ValueError(f"an ETF of {classes} classes cannot be built in {dim} dimensions")
        u = torch.linalg.qr(torch.from_numpy(rng.standard_normal((dim, classes)))).Q
        frame = math.sqrt(classes / (classes - 1)) * (u - u.mean(dim=1, keepdim=True))
        self.projection = nn.Linear(in_features, dim)
        self.temperature = nn.Parameter(torch.ones(()))
        self.frame = nn.Parameter(frame.float().contiguous(), requires_grad=False)

    def forward(self, features: Tensor) -> Tensor:
        """Map features of shape (batch, in_features) to logits of shape (batch, classes)."""
        unit = functional.normalize(self.projection(features), dim=-1)
        return self.temperature * (unit @ self.frame)


class FedEtfClient(Client):
    """The client of FedETF, which trains against a fixed classifier and tunes it to personalise.

    It takes the arguments of `Client`. The model needs a method `features(x)`, and an `EtfHead` as
    its `head`.

    Raises:
        ValueError: If the model's head is not an `EtfHead`.
    """

    stackable = True
    uses_model_plainly = True

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if not isinstance(getattr(self.model, "head", None), EtfHead):
            raise ValueError("FedETF needs the etf head")

    def personalise(self, ctx: Context) -> None:
        """Run an ordinary local update, then tune the frame and the projection in turn.

        The two are tuned 20 times each, while the rest of the model is frozen.
        """
        super().personalise(ctx)
        model: Any = ctx.model.eval()
        with torch.no_grad():
            batches = ctx.data.in_order(self.scoring.batch_size)
            features = torch.cat([model.features(batch.inputs) for batch in batches])
        # The backbone is frozen from here on, so its output is computed once.
        examples = Examples(features, ctx.data.own_labels)
        size = self.settings.batch_size
        on_frame = LocalTraining(lr=0.1, epochs=3, batch_size=size)
        on_projection = LocalTraining(
            lr=0.05, epochs=3, batch_size=size, momentum=0.9, weight_decay=5e-4
        )
        for _ in range(_ALTERNATIONS):
            _tune(model.head, "frame", examples, on_frame, ctx.generator)
            _tune(model.head, "projection", examples, on_projection, ctx.generator)


def _tune(
    head: EtfHead, part: str, examples: Examples, settings: LocalTraining, rng: np.random.Generator
) -> None:
    was_trainable = {parameter: parameter.requires_grad for parameter in head.parameters()}
    try:
        for name, parameter in head.named_parameters():
            parameter.requires_grad_(name.startswith(part))
        optimiser, parameters = LocalOptimiser(settings, settings.lr), dict(head.named_parameters())
        for batch in examples.shuffled(settings, rng):
            functional.cross_entropy(head(batch.inputs), batch.labels).backward()
            optimiser.step(parameters)
    finally:
        for parameter, trainable in was_trainable.items():
            parameter.requires_grad_(trainable)
