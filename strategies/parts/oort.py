"""Oort (Lai et al. 2021, arXiv 2010.06081): draw clients whose loss is high and who are quick.

    U_k = n_k · √(mean loss²)                    in client k's last round, L_k
    score = (Û_k + √(0.1 · ln R / L_k)) · min(1, T / t_k)^penalty

in round R. t_k is its time for a round. Û is U cut at its 95th percentile, and scaled to run from
0 to 1, as in the authors' code. A share ε of the cohort is drawn from the untried clients, by
speed. The other j are drawn by score, from those within 95% of the j-th best. ε falls by 0.98 a
round. T is a percentile of t, which rises by 5 when 20 rounds have less U than the 20 before.

`as_in_code` takes two rules from the authors' code instead. Untried clients are drawn by
n_k · min(1, T / t_k)^penalty. T's percentile rises by 5 when the U of 20 rounds is within 10% of
the 20 before, and falls by 5 when it has changed by five times that U.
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
        as_in_code: bool = False,
    ) -> None:
        self.exploration, self.least_exploration = exploration, least_exploration
        self.penalty, self.percentile = penalty, percentile
        self.as_in_code = as_in_code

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
        known = self.utility[~np.isnan(self.utility)]
        scaled = np.zeros(len(self.utility))
        if len(known) and (spread := np.ptp(known)):
            utility = np.nan_to_num(self.utility, nan=known.mean())
            scaled = (np.minimum(utility, np.quantile(known, _CUT)) - known.min()) / spread
        unseen = np.sqrt(0.1 * math.log(server_round) / np.maximum(self.last, 1))
        found: NDArray[np.float64] = (scaled + unseen) * self._speed_penalty()
        return found

    def sample(self, server_round: int, count: int, rng: np.random.Generator) -> Iterable[int]:
        if (window := (server_round - 1) // _WINDOW) > self.window:
            self.percentile = self._paced(*self.earned)
            self.earned, self.window = [self.earned[1], 0.0], window
        there = (
            np.ones(len(self.last), bool)
            if self.available_clients is None
            else self.available_clients
        )
        tried, untried = (np.flatnonzero(there & ((self.last > 0) == t)) for t in (True, False))
        share = max(self.exploration * _DECAY ** (server_round - 1), self.least_exploration)
        known = min(max(int((1 - share) * count + rng.random()), count - len(untried)), len(tried))
        promise = 1 / self._seconds()
        if self.as_in_code:
            promise = self.federation.sizes * self._speed_penalty()
        drawn = _by_weight(untried, promise[untried], count - known, rng)
        if known:
            scores = self.scores(server_round)[tried]
            near = scores >= _CUT * np.sort(scores)[-known]
            drawn += _by_weight(tried[near], scores[near], known, rng)
        self.last[drawn] = server_round
        return drawn

    def estimates(self) -> NDArray[np.float64]:
        return np.nan_to_num(self.utility)

    def _paced(self, before: float, latest: float) -> float:
        """The next percentile, from the U of the last two windows."""
        relaxed = min(self.percentile + _PACE, 100)
        if not self.as_in_code:
            return relaxed if latest < before else self.percentile
        if not self.window:  # There has been only one window.
            return self.percentile
        if abs(latest - before) <= 0.1 * before:
            return relaxed
        is_sharp = abs(latest - before) >= 5 * before
        return max(self.percentile - _PACE, _PACE) if is_sharp else self.percentile

    def _speed_penalty(self) -> NDArray[np.float64]:
        seconds = self._seconds()
        in_time = np.minimum(np.percentile(seconds, self.percentile) / seconds, 1)
        factors: NDArray[np.float64] = in_time**self.penalty
        return factors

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
