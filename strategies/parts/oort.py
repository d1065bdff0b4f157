"""Oort (Lai et al. 2021, arXiv 2010.06081), a sampler that prefers fast clients with a high loss.

    U_k = n_k · √(mean loss²)                    in client k's last round, L_k
    score = (Û_k + √(0.1 · ln R / L_k)) · min(1, T / t_k)^penalty

The utility U_k of client k comes from its n_k examples and their losses in L_k, the last round in
which it was drawn. R is the current round, and t_k is the time that the client needs for a round. Û
is U clipped at its 95th percentile and scaled to run from 0 to 1, as in the authors' code.

A share ε of the cohort is drawn from the clients that have not been tried yet, in proportion to
their speed. ε is multiplied by 0.98 in each round. The other j clients are drawn in proportion to
their scores, from the clients that reach 95% of the j-th best score.

The preferred time T is a percentile of the clients' times. That percentile rises by 5 when 20
rounds have gathered less utility than the 20 rounds before them.

`as_in_code` replaces two rules by those of the authors' code. Untried clients are then drawn in
proportion to n_k · min(1, T / t_k)^penalty. The percentile rises by 5 when the utility of 20 rounds
is within 10% of that of the 20 before, and falls by 5 when the change is at least five times that
earlier utility.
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
    """Oort, a sampler that prefers fast clients with a high loss (Lai et al. 2021).

    A part of each cohort explores clients that have not been tried yet. The rest is drawn by a
    score that grows with a client's size and training loss (its utility), and shrinks if the client
    is slower than a preferred time. Without a simulated clock, all clients count as equally fast.

    Args:
        exploration: The share of the first cohort that is set aside for untried clients. It is
            multiplied by 0.98 in each round.
        least_exploration: The lower limit of that share.
        penalty: The exponent of the penalty on clients that are slower than the preferred time.
        percentile: The percentile of the clients' times that is the preferred time at first. It is
            adjusted every 20 rounds.
        as_in_code: Whether to explore clients and adjust the percentile as the authors' code does,
            and not as their paper does.

    Attributes:
        utility: Each client's latest utility, or NaN if it has reported none.
        last: The last round in which each client was drawn, or 0.
        earned: The total utility of the previous window of 20 rounds, and of the current window.
        window: The number of the current window, counted from 0.
    """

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

    def observe(self, update: Update) -> None:
        # A client with a loss of its own may have logged only its mean.
        square = update.logs.get(LOSS_SQUARE, update.logs.get("train_loss", 0) ** 2)
        if 0 <= square < math.inf:
            self.utility[update.client_id] = update.examples * math.sqrt(square)
            self.earned[1] += float(self.utility[update.client_id])

    def scores(self, server_round: int) -> NDArray[np.float64]:
        """Return each client's score in that round, by id.

        A client that has never reported a loss is given the mean utility of the clients that have.
        """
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
    """Draw `count` ids without replacement, in proportion to their weights.

    Each id gets an exponential waiting time whose rate is its weight, and the shortest times win.
    """
    rings = rng.exponential(size=len(ids)) / np.maximum(weights, 1e-300)
    drawn: list[int] = ids[np.argsort(rings)[:count]].tolist()
    return drawn
