"""FedCA (Kim, Bae, Lee and Yun 2020).

    K = argmin over subsets of S of cost(mean_K logits_k)
    w ← Σ_K n_k w_k / Σ_K n_k

FedCA averages only the best subset K of the round's cohort S, so that clients whose models would
harm the average are left out. The server needs labelled examples of its own to judge the models. w
is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples.

Each returned model runs once on the server's examples, which gives logits_k. The cost of a subset
comes from the mean of its members' logits. It is either the number of errors (the filter
`accuracy`, which is the paper's "Dirac delta") or the cross-entropy (the filter `loss`). The paper
writes argmax for both scores, but the lowest cross-entropy is meant. Ties go to the larger subset,
and then to the lower client ids.

The paper averages the subset with the weighting `pdp`. The default here is `samples`, which is the
same for clients of equal size, and does not rescale the model when sizes differ.
"""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn

from clients.protocol import Update
from clients.tasks.base import Task
from strategies.method import Method
from strategies.methods.fedavg import FedAvg
from strategies.parts import Filter
from strategies.parts.subset_search import best_subset

_log = logging.getLogger(__name__)


class _SubsetFilter(Filter):
    needs_output_rows = True
    only_reads_updates = True
    """Whether this class never changes an update's tensors in place. It is not inherited."""

    def __init__(self, exhaustive_up_to: Annotated[int, Field(ge=1, le=20)] = 12) -> None:
        if not 1 <= exhaustive_up_to <= 20:
            raise ValueError(f"exhaustive_up_to must be from 1 to 20, not {exhaustive_up_to}")
        self.exhaustive_up_to = exhaustive_up_to
        self._announced = False

    @staticmethod
    @abstractmethod
    def cost(logits: Tensor, labels: Tensor) -> Tensor:
        """Return the cost of each subset of clients, summed over the examples. Lower is better.

        Args:
            logits: The mean logits of each subset, of shape subsets × classes × examples.
            labels: The class of each example.
        """

    def select(self, updates: Sequence[Update]) -> Sequence[Update]:
        server_set = self.federation.server_set
        assert server_set is not None
        if len(updates) > self.exhaustive_up_to and not self._announced:
            self._announced = True
            _log.info(
                "The filter tries every subset of up to %d clients; with %d it searches locally.",
                self.exhaustive_up_to,
                len(updates),
            )
        logits = server_set.logits([update.tensors for update in updates])
        cost = self.cost if server_set.task is None else partial(_task_cost, server_set.task)
        chosen = best_subset(logits, server_set.labels, cost, self.exhaustive_up_to)
        return [updates[member] for member in chosen]


def _task_cost(task: Task, outputs: Tensor, labels: Tensor) -> Tensor:
    """The loss filter's cost for a task that is not classification: the task's own loss."""
    return task.losses(outputs.mT, labels.double().expand(len(outputs), *labels.shape)).sum(dim=1)


class LossFilter(_SubsetFilter, name="loss"):
    """FedCA's filter that keeps the subset of clients whose mean logits have the lowest loss.

    The loss is measured on the server's examples. It is the cross-entropy, or the task's own loss
    if the task is not classification.

    Args:
        exhaustive_up_to: The largest number of clients for which every subset is tried. With more,
            a local search finds a subset that is no worse than the whole cohort or the best single
            client.

    Raises:
        ValueError: If `exhaustive_up_to` is not between 1 and 20.
    """

    @staticmethod
    def cost(logits: Tensor, labels: Tensor) -> Tensor:
        shifted = logits - logits.amax(dim=1, keepdim=True)
        true = shifted.gather(1, labels.expand(len(logits), 1, -1)).squeeze(1)
        return (shifted.exp_().sum(dim=1).log_() - true).sum(dim=1)


class AccuracyFilter(_SubsetFilter, name="accuracy"):
    """FedCA's filter that keeps the subset of clients whose mean logits are most accurate.

    The accuracy is measured on the server's examples.

    Args:
        exhaustive_up_to: The largest number of clients for which every subset is tried. With more,
            a local search finds a subset that is no worse than the whole cohort or the best single
            client.

    Raises:
        ValueError: If `exhaustive_up_to` is not between 1 and 20.
    """

    needs_classes = True

    @staticmethod
    def cost(logits: Tensor, labels: Tensor) -> Tensor:
        return (logits.max(dim=1).indices != labels).sum(dim=1)


class FedCA(FedAvg):
    """FedCA, which averages only the subset of the cohort that does best on the server's data.

    Args:
        model: The network whose tensors are the first global weights.
        filter: How the subset is chosen, as "loss", "accuracy" or a `Filter`.
        **options: Passed on to `FedAvg`.
    """

    def __init__(
        self, model: nn.Module, *, filter: str | Filter | None = "loss", **options: Any
    ) -> None:
        super().__init__(model, filter=filter, **options)


METHOD = Method(FedCA, summary="Average the best subset only", paper="Kim, Bae, Lee and Yun 2020")
