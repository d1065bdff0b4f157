"""Power-of-Choice (Cho, Wang and Joshi 2022, arXiv 2010.01243), in its form pow-d.

    draw d candidates by size, without replacement; each reports F_k(w)
    S = the m of them with the highest loss; ties go to who was drawn first
    w ← mean_S w_k

Power-of-Choice aims to speed up training by choosing the clients on which the global model w does
worst. The server draws d (`candidates`) clients in proportion to their numbers of examples, and
asks each for F_k(w), the loss on its training data. The m (`clients_per_round`) candidates with the
highest loss form the cohort S. Each of them trains, and returns its model w_k.

A candidate that does not report a loss is ranked last.
"""

import math
from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch import nn

from strategies.method import Method
from strategies.methods.fedavg import FedAvg
from strategies.parts import Federation, Sampler, Weighting
from strategies.parts.samplers import draw_by_size

_ABOUT = "Power-of-Choice's d, capped at the clients. By default 20, or twice a larger cohort."
Candidates = Annotated[int, Field(ge=1, le=10**7, description=_ABOUT)]


class HighestLoss(Sampler, name="power_of_choice"):
    """Power-of-Choice's sampler, which chooses the candidates with the highest training loss.

    It draws the candidates in proportion to their numbers of examples, without replacement, and
    asks each for the global model's loss.

    Args:
        candidates: The number d of candidates, capped at the number of clients. By default it is
            20, or twice the cohort's size if that is more.
    """

    polls = True

    def __init__(self, candidates: Candidates | None = None) -> None:
        self.largest_cohort = candidates

    def start(self, federation: Federation) -> None:
        super().start(federation)
        federation.total_examples()

    def sample(self, server_round: int, count: int, rng: np.random.Generator) -> Iterable[int]:
        d = self.largest_cohort or max(20, 2 * count)
        candidates = draw_by_size(self, max(d, count), rng).tolist()
        assert self.federation.poll_losses is not None
        losses = self.federation.poll_losses(server_round, candidates)
        ranks = {k: -loss for k, loss in losses.items() if not math.isnan(loss)}
        return sorted(candidates, key=lambda k: ranks.get(k, math.inf))[:count]


class PowerOfChoice(FedAvg):
    """Power-of-Choice: FedAvg with the sampler `HighestLoss`, which prefers poorly fit clients.

    Args:
        model: The network whose tensors are the first global weights.
        candidates: The number d of candidates, capped at the number of clients. By default it is
            20, or twice the cohort's size if that is more.
        weighting: How the clients' models are averaged, as a name or a `Weighting`.
        **options: Passed on to `FedAvg`. They may not include `sampler`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        candidates: Candidates | None = None,
        weighting: str | Weighting = "equal",
        **options: Any,
    ) -> None:
        super().__init__(model, sampler=HighestLoss(candidates), weighting=weighting, **options)


METHOD = Method(
    PowerOfChoice,
    summary="Draws the candidates with the highest loss",
    without=("sampler",),
    paper="Cho et al. 2022, arXiv 2010.01243",
)
