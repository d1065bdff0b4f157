"""FedDF, ensemble distillation (Lin et al. 2020, arXiv 2006.07242).

    w^j ← Σ n_k w_k / Σ n_k        over the clients of network j; without any, it stays
    w^j ← Adam on KL(softmax(mean_k logits_k(x)) ‖ softmax(logits of w^j at x)),   x at the server

FedDF lets clients with different architectures learn from each other, although their weights cannot
be averaged together. The server keeps one model w^j for each network j, and first averages the
clients that train that network. Then it distils the whole cohort into each w^j, by training w^j to
predict what the cohort's models predict together on the server's examples.

w_k is the model that client k returns, and n_k is its number of training examples. logits_k(x) is
the output of w_k on an example x, and KL is the Kullback-Leibler divergence.

Adam's learning rate falls along a cosine over `distil_steps` steps. With `early_stopping`, the
server measures the cross-entropy of w^j on its examples before the first step and after every ten.
It stops after three such checks without a gain, and keeps the best w^j, which may be the plain
average. Only those checks use the examples' labels. The global model is the model of the first
network.
"""

import copy
import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from clients.examples import Examples, own_rows
from clients.outputs import logits_of
from clients.protocol import Tensors, Update, generator
from clients.settings import LocalTraining
from clients.steps.optimiser import LocalOptimiser
from clients.steps.step import Stepper
from clients.steps.weight_loader import WeightLoader
from clients.weights import base_of, sharing
from strategies.base import RoundReport
from strategies.method import Method, Rate
from strategies.methods.fedgh import Size
from strategies.networks import ClientNetwork
from strategies.own_mean import OwnMeanStrategy, RunningMean

Steps = Annotated[int, Field(ge=0, le=10**6, description="FedDF's distillation steps in a round.")]
Stopping = Annotated[
    bool, Field(description="Whether FedDF stops distilling when its loss no longer falls.")
]
_STEPS_PER_CHECK, _CHECKS_WITHOUT_GAIN = 10, 3


class FedDf(OwnMeanStrategy):
    """FedDF, whose server distils the cohort's models into one model for each architecture.

    It needs a `server_set` with examples.

    Args:
        model: The network whose tensors are the first global weights.
        distil_steps: The most distillation steps in a round. With 0, it only averages.
        early_stopping: Whether to keep the model with the lowest loss on the server's examples.
            Without it no label is used, but distilling from clients that have hardly learned yet
            can keep a network at chance.
        lr: The learning rate of Adam at the start of each round's distillation.
        server_batch_size: The mini-batch size of the distillation.
        **options: Passed on to `ComposedStrategy`. A filter and a server optimiser are refused.

    Raises:
        ValueError: If the first client's network does not have the shapes of `model`, or if the
            weighting is neither "equal" nor "samples".

    Attributes:
        batch_size: The value of `server_batch_size`.
    """

    remembered = ("others",)
    takes_unlike_networks = needs_server_set = needs_classes = True
    only_reads_updates = True

    def __init__(
        self,
        model: nn.Module,
        *,
        distil_steps: Steps = 100,
        early_stopping: Stopping = True,
        lr: Rate = 0.001,
        server_batch_size: Size = 128,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.distil_steps, self.lr, self.batch_size = distil_steps, lr, server_batch_size
        self.early_stopping = early_stopping
        networks = self.distinct_networks or {0: ClientNetwork("", model, self.layout)}
        if [t.shape for t in self.update_form(0).values()] != [
            t.shape for t in self.weights.values()
        ]:
            raise ValueError(
                "FedDF's global model is the first client's, so that must be the widest"
            )
        self._students = {place: _own_copy(each) for place, each in networks.items()}
        self.others: dict[int, Tensors] = {p: each.start for p, each in networks.items() if p}
        """The model of each network but the first, under its key in `distinct_networks`."""

    @property
    def clients_have_own_models(self) -> bool:
        return bool(self.others)

    def client_view(self, server_round: int, client_id: int) -> Tensors:
        return self.others.get(self.place_of_network(client_id), self.weights)

    def network_models(self, server_round: int, model: Tensors) -> Mapping[int, Tensors]:
        return {0: model, **self.others} if self.others else {}

    def further_models(self) -> dict[str, Tensors]:
        return {self.client_networks[place].name: model for place, model in self.others.items()}

    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        means = {p: RunningMean(model) for p, model in {0: self.weights, **self.others}.items()}
        summed_logits: Any = 0
        for update in updates:
            means[place := self.place_of_network(update.client_id)].add(
                update.tensors, self.weight_of(update)
            )
            if self.distil_steps:
                summed_logits = summed_logits + self._logits(place, update.tensors).double()
        models: dict[int, Tensors] = {place: mean.result() for place, mean in means.items()}
        if self.distil_steps:
            teacher = (summed_logits / len(report.answered)).softmax(1).float()
            models = {p: self._distilled(server_round, p, m, teacher) for p, m in models.items()}
        first, self.others = models.pop(0), models
        return first

    @property
    def _examples(self) -> Examples:
        if self.server_set is None or self.server_set.examples is None:
            raise ValueError("FedDF needs a server_set with its examples")
        return self.server_set.examples

    def _logits(self, place: int, tensors: Tensors) -> Tensor:
        (student := self._students[place]).load(tensors, {})
        return Stepper().predict(student.model, self._examples, self.batch_size)

    def _distilled(self, server_round: int, place: int, start: Tensors, teacher: Tensor) -> Tensors:
        stages = self._stages(server_round, place, start, teacher)
        if not self.early_stopping:
            return deque(stages, maxlen=1).pop()
        best, lowest, stale = start, self._loss(place, start), 0
        for stage in stages:
            stale += 1
            if (loss := self._loss(place, stage)) < lowest:
                best, lowest, stale = stage, loss, 0
            if stale == _CHECKS_WITHOUT_GAIN:
                break
        return best

    def _loss(self, place: int, tensors: Tensors) -> float:
        assert self.server_set is not None
        logits = self._logits(place, tensors).float()
        return float(functional.cross_entropy(logits, self.server_set.labels.to(logits.device)))

    def _stages(
        self, server_round: int, place: int, start: Tensors, teacher: Tensor
    ) -> Iterator[Tensors]:
        """Distil, and yield the student's tensors whenever a check is due."""
        student, rows = self._students[place], own_rows(self._examples)
        rng = generator(self.seed, "feddf", server_round, place)
        student.load(start, {})
        student.enter_training_mode()
        student.model.zero_grad()
        student.seed_globals(generator(self.seed, "feddf dropout", server_round, place))
        optimiser = LocalOptimiser(LocalTraining(optimizer="adam"), self.lr)
        for step in range(self.distil_steps):
            cosine = (1 + math.cos(math.pi * step / self.distil_steps)) / 2
            optimiser.lr = self.lr * cosine
            drawn = rng.permutation(len(rows))[: self.batch_size]
            logits = logits_of(
                student.model, self._examples.batch_of_rows(rows[drawn], None).inputs
            )
            wanted = teacher[torch.from_numpy(drawn).to(teacher.device)]
            functional.kl_div(
                logits.float().log_softmax(1), wanted, reduction="batchmean"
            ).backward()
            optimiser.step(student.parameters)
            if (step + 1) % _STEPS_PER_CHECK == 0 or step + 1 == self.distil_steps:
                yield student.read_shared()
                student.enter_training_mode()


def _own_copy(network: ClientNetwork) -> WeightLoader:
    model = copy.deepcopy(network.model, sharing(base_of(network.model).values()))
    return WeightLoader(model, network.layout)


METHOD = Method(
    FedDf,
    summary="The server distils the cohort into each network",
    keys=(
        *("distil_steps", "early_stopping", "lr", "server_batch_size"),
        *("sampler", "weighting", "mu", "terms"),
    ),
    paper="Lin et al. 2020, arXiv 2006.07242",
)
