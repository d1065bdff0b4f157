"""CCVR, classifier calibration with virtual representations (Luo et al. 2021, arXiv 2106.05001).

    n_c = Σ_k n_ck,   μ_c = Σ_k n_ck μ_ck / n_c                    over all clients
    Σ_c = (Σ_k (n_ck − 1)Σ_ck + Σ_k n_ck μ_ck μ_ckᵀ − n_c μ_c μ_cᵀ) / (n_c − 1)
    head ← SGD on the cross-entropy of `virtual` draws from each N(μ_c, Σ_c)

When the clients' classes are skewed, the model's last layer (the head) can become biased. CCVR
trains by FedAvg, and retrains the head of a copy of the model before each evaluation. The server
has no data for that, so it fits a normal distribution to the features of each class, and draws
`virtual` features from each distribution.

Client k has n_ck examples of class c, whose features have the mean μ_ck and the covariance Σ_ck.
The server pools these into the count n_c, the mean μ_c and the covariance Σ_c. Σ_k is a sum over
the clients, and N(μ_c, Σ_c) is the normal distribution.

The head's SGD uses mini-batches of 64, momentum 0.9 and weight decay 1e-5. No Tukey transform is
applied to the features.
"""

import logging
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from clients.examples import Examples
from clients.features import linear_head_of
from clients.methods.ccvr import CcvrClient
from clients.protocol import Tensors, Update, generator
from clients.settings import LocalTraining
from clients.steps.optimiser import LocalOptimiser
from clients.vector import Vector, copy_into
from clients.weights import Role, aliases, tensors_of
from strategies.method import Method, Positive
from strategies.methods.fedavg import FedAvg
from strategies.screening import find_odd_extra

_log = logging.getLogger(__name__)

Virtual = Annotated[int, Field(ge=1, le=10**5, description="CCVR's drawn features per class.")]
Epochs = Annotated[int, Field(ge=0, le=10**4, description="Passes that tune the head at the end.")]
Rate = Annotated[Positive, Field(description="The rate of CCVR's calibration.")]


class Ccvr(FedAvg):
    """The server of CCVR: FedAvg, with the head calibrated on drawn features for evaluation.

    Args:
        model: The network whose tensors are the first global weights.
        virtual: How many features are drawn for each class.
        tune_epochs: The number of epochs of calibration. 0 turns calibration off.
        tune_lr: The learning rate of the calibration.
        **options: Passed on to `FedAvg`.

    Raises:
        ValueError: If the model has local tensors, or if its head is not a plain, trainable linear
            layer.
    """

    polls = True

    def __init__(
        self,
        model: nn.Module,
        *,
        virtual: Virtual = 100,
        tune_epochs: Epochs = 10,
        tune_lr: Rate = 0.001,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        name, head = linear_head_of(model)
        self._head = [each for each, _ in head.named_parameters(name)]
        untied = [names[0] for names in aliases(tensors_of(model)) if len(names) == 1]
        plain = self._head[0] == f"{name}.weight" and set(self._head) <= set(untied)
        if self.layout.names(Role.LOCAL) or not (plain and head.weight.requires_grad):
            raise ValueError("CCVR needs a global model whose head is a plain, trainable layer")
        self.virtual, (self._classes, self._width) = virtual, head.weight.shape
        self._tuning = LocalTraining(
            lr=tune_lr, epochs=tune_epochs, batch_size=64, momentum=0.9, weight_decay=1e-5
        )

    def model_to_score(self, server_round: int) -> Tensors:
        rng = generator(self.seed, "ccvr", server_round)
        if not self._tuning.epochs or not (drawn := dict(self._draw(server_round, rng))):
            return self.weights
        labels = torch.tensor(list(drawn), device=self.device).repeat_interleave(self.virtual)
        head = {name: self.weights[name].float().clone().requires_grad_() for name in self._head}
        optimiser = LocalOptimiser(self._tuning, self._tuning.lr)
        for batch in Examples(torch.cat(list(drawn.values())), labels).shuffled(self._tuning, rng):
            logits = functional.linear(batch.inputs, *head.values())
            functional.cross_entropy(logits, batch.labels).backward()
            optimiser.step(head)
        copy_into(calibrated := Vector.clone_of(self.weights), head)
        return calibrated

    def _draw(self, server_round: int, rng: np.random.Generator) -> Iterator[tuple[int, Tensor]]:
        sums: dict[int, list[Tensor]] = {}
        for answer in self.ask_clients(server_round, range(self.clients)):
            for c, (n, mu, sigma) in self._statistics(answer):
                own = [n, n * mu, (n - 1) * sigma + n * mu.outer(mu)]
                sums[c] = list(map(torch.add, sums[c], own)) if c in sums else own
        for c, (n, first, second) in sorted(sums.items()):
            mu = first / n
            values, vectors = torch.linalg.eigh((second - n * mu.outer(mu)) / (n - 1).clamp(min=1))
            root = (vectors * values.clamp(min=0).sqrt()) @ vectors.T  # Σ_c is often singular.
            normal = torch.from_numpy(rng.standard_normal((self.virtual, self._width)))
            yield c, (mu + normal.to(root) @ root).float()

    def _statistics(self, answer: Update) -> Iterator[tuple[int, list[Tensor]]]:
        shapes = {"count": (), "mean": (self._width,), "covariance": (self._width,) * 2}
        held = [c for c in range(self._classes) if f"count/{c}" in answer.extras]
        wanted = {f"{kind}/{c}": shape for c in held for kind, shape in shapes.items()}
        fault = find_odd_extra(answer.extras, wanted)
        if fault or any(answer.extras[f"count/{c}"] < 1 for c in held):
            reason = fault or "it counts no example"
            _log.warning("Client %d is left out of the calibration: %s.", answer.client_id, reason)
            return
        for c in held:
            yield c, [answer.extras[f"{kind}/{c}"].double() for kind in shapes]


METHOD = Method(
    Ccvr,
    CcvrClient,
    summary="The head calibrated on drawn features",
    paper="Luo et al. 2021, arXiv 2106.05001",
)
