"""Oort (Lai et al. 2021, arXiv 2010.06081): draw clients whose loss is high and who are quick.

    U_k = n_k · √(mean loss²)                    in client k's last round, L_k
    score = (Û_k + √(0.1 · ln R / L_k)) · min(1, T / t_k)^penalty

in round R. t_k is its time for a round. Û is U cut at its 95th percentile, and scaled to run from
0 to 1, as in the authors' code. A share ε of the cohort is drawn from the untried clients, by
speed. The other j are drawn by score, from those within 95% of the j-th best. ε falls by 0.98 a
round. T is a percentile of t, which rises by 5 when 20 rounds have less U than the 20 before.
"""

import math
from collections.abc import Iterable
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from clients.protocol import LOSS_SQUARE, Update
from strategies.parts import Federation, Sampler

Share = Annotated[float, Field(ge=0, le=1)]
_DECAY, _CUT, _WINDOW, _PACE = 0.98, 0.95, 20, 5


class Oort(Sampler, name="oort"):
    remembered = ("utility", "last", "percentile", "earned", "window")
    needs_losses = True

    def __init__(
        self,
        exploration: Share = 0.9,
        least_exploration: Share = 0.2,
        penalty: Annotated[float, Field(ge=0, le=100)] = 2.0,
        percentile: Annotated[float, Field(ge=0, le=100)] = 30.0,
    ) -> None:
        self.exploration, self.least_exploration = exploration, least_exploration
        self.penalty, self.percentile = penalty, percentile

    def start(self, federation: Federation) -> None:
        super().start(federation)
        self.utility = np.full(len(federation.sizes), np.nan)
        self.last = np.zeros(len(federation.sizes), np.int64)
        self.earned, self.window = [0.0, 0.0], 0
        """The U of the window before, and of this one."""

    def observe(self, update: Update) -> None:
        # A client with a loss of its own may have logged only its mean.
        square = update.logs.get(LOSS_SQUARE, update.logs.get("train_loss", 0) ** 2)
        if 0 <= square < math.inf:
            self.utility[update.client_id] = update.examples * math.sqrt(square)
            self.earned[1] += float(self.utility[update.client_id])

    def scores(self, server_round: int) -> NDArray[np.float64]:
        """One who was drawn and never heard has the mean U."""
        known, seconds = self.utility[~np.isnan(self.utility)], self._seconds()
        scaled = np.zeros(len(self.utility))
        if len(known) and (spread := np.ptp(known)):
            utility = np.nan_to_num(self.utility, nan=known.mean())
            scaled = (np.minimum(utility, np.quantile(known, _CUT)) - known.min()) / spread
        unseen = np.sqrt(0.1 * math.log(server_round) / np.maximum(self.last, 1))
        in_time = np.minimum(np.percentile(seconds, self.percentile) / seconds, 1)
        found: NDArray[np.float64] = (scaled + unseen) * in_time**self.penalty
        return found

    def sample(self, server_round: int, count: int, rng: np.random.Generator) -> Iterable[int]:
        if (window := (server_round - 1) // _WINDOW) > self.window:
            relaxed = self.earned[1] < self.earned[0]
            self.percentile = min(self.percentile + _PACE * relaxed, 100)
            self.earned, self.window = [self.earned[1], 0.0], window
        there = (
            np.ones(len(self.last), bool)
            if self.available_clients is None
            else self.available_clients
        )
        tried, untried = (np.flatnonzero(there & ((self.last > 0) == t)) for t in (True, False))
        share = max(self.exploration * _DECAY ** (server_round - 1), self.least_exploration)
        known = min(max(int((1 - share) * count + rng.random()), count - len(untried)), len(tried))
        drawn = _by_weight(untried, 1 / self._seconds()[untried], count - known, rng)
        if known:
            scores = self.scores(server_round)[tried]
            near = scores >= _CUT * np.sort(scores)[-known]
            drawn += _by_weight(tried[near], scores[near], known, rng)
        self.last[drawn] = server_round
        return drawn

    def estimates(self) -> NDArray[np.float64]:
        return np.nan_to_num(self.utility)

    def _seconds(self) -> NDArray[np.float64]:
        seconds = self.federation.round_seconds
        return np.ones(len(self.last)) if seconds is None else seconds


def _by_weight(
    ids: NDArray[np.int64], weights: NDArray[np.float64], count: int, rng: np.random.Generator
) -> list[int]:
    """Without replacement: the first to ring among clocks that run at those rates."""
    rings = rng.exponential(size=len(ids)) / np.maximum(weights, 1e-300)
    drawn: list[int] = ids[np.argsort(rings)[:count]].tolist()
    return drawn
