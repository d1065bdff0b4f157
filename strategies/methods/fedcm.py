"""FedCM, the combinatorial bandit method (Kim, Bae, Lee and Yun 2020).

    ucb        μ_k + √(exploration · ln t / a_k)     μ_k is the mean of a_k rewards
    thompson   a draw from Beta(α_k, β_k)            α_k ← α_k + r,  β_k ← β_k + 1 − r

FedCM adds a bandit sampler to FedCA, whose filter averages only the best subset of each cohort. The
bandit learns which clients the filter tends to keep, and draws those more often. The paper is
"Accurate and Fast Federated Learning via Combinatorial Multi-Armed Bandits". This is not the
client-level momentum method of the same name.

A client that answered earns the reward r = 1 if the filter kept it, and r = 0 otherwise. In round
t, each client k gets one of the two scores above, and the `clients_per_round` clients with the
highest scores are drawn. Under `ucb`, `exploration` sets the bonus for clients with few rewards so
far. Under `thompson`, which is the default, α_k and β_k start at 1 and count how often client k was
kept and was left out.
"""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import nn

from clients.protocol import generator
from strategies.method import Method, NonNegative
from strategies.methods.fedca import FedCA
from strategies.parts import Federation, Sampler


class _Bandit(Sampler):
    needs_rewards = True

    @abstractmethod
    def scores(self, server_round: int, rng: np.random.Generator) -> NDArray[np.float64]:
        """Return each client's score for this round. The clients with the highest are drawn.

        Args:
            server_round: The number of the round, counted from 1.
            rng: A generator that is seeded for this round.
        """

    def sample(self, server_round: int, count: int, rng: np.random.Generator) -> Iterable[int]:
        scores = self.scores(server_round, rng)
        shuffled = rng.permutation(len(scores))  # breaks ties
        if self.available_clients is not None:
            shuffled = shuffled[self.available_clients[shuffled]]
        return shuffled[np.argsort(-scores[shuffled], kind="stable")[:count]]


class Ucb(_Bandit, name="ucb"):
    """FedCM's sampler that draws the clients with the highest upper confidence bound.

    It needs a filter. A client earns the reward 1 if the filter keeps its update, and otherwise 0.
    With μ_k for the mean of the a_k rewards of client k, its score in round t is::

        μ_k + √(exploration · ln t / a_k)

    Args:
        exploration: The weight of the bonus for rarely drawn clients. The default of 3/2 is the
            constant of CUCB (Chen et al. 2013).
        prior: The probability that μ_k starts at 1 and not at 0. a_k starts at 1.

    Raises:
        ValueError: If `exploration` is negative, or `prior` is not between 0 and 1.
    """

    remembered = ("a", "mu")

    def __init__(
        self, exploration: NonNegative = 1.5, prior: Annotated[float, Field(ge=0, le=1)] = 0.5
    ) -> None:
        if exploration < 0 or not 0 <= prior <= 1:
            raise ValueError("exploration must be at least 0, and prior from 0 to 1")
        self.exploration, self.prior = exploration, prior

    def start(self, federation: Federation) -> None:
        super().start(federation)
        self.a = np.ones(len(federation.sizes))
        """Each client's number of rewards a_k, including the initial one."""
        self.mu = (generator(federation.seed, "ucb").random(len(self.a)) < self.prior).astype(float)
        """Each client's mean reward μ_k."""

    def scores(self, server_round: int, rng: np.random.Generator) -> NDArray[np.float64]:
        return self.mu + np.sqrt(self.exploration * np.log(server_round) / self.a)

    def reward(self, client_id: int, kept: bool) -> None:
        a = self.a[client_id]
        self.mu[client_id] = (a * self.mu[client_id] + kept) / (a + 1)
        self.a[client_id] = a + 1

    def estimates(self) -> NDArray[np.float64]:
        return self.mu


class Thompson(_Bandit, name="thompson"):
    """FedCM's sampler that draws clients by Thompson sampling.

    It needs a filter. In each round, client k gets a score that is drawn from Beta(α_k, β_k), and
    the clients with the highest scores are chosen.
    """

    remembered = ("alpha", "beta")

    def start(self, federation: Federation) -> None:
        super().start(federation)
        self.alpha = np.ones(len(federation.sizes))
        """Each client's α_k, which is 1 plus the number of its updates that the filter kept."""
        self.beta = np.ones(len(federation.sizes))
        """Each client's β_k, which is 1 plus the number of its updates that were left out."""

    def scores(self, server_round: int, rng: np.random.Generator) -> NDArray[np.float64]:
        return rng.beta(self.alpha, self.beta)

    def reward(self, client_id: int, kept: bool) -> None:
        self.alpha[client_id] += kept
        self.beta[client_id] += 1 - kept

    def estimates(self) -> NDArray[np.float64]:
        return self.alpha / (self.alpha + self.beta)


class FedCM(FedCA):
    """FedCM: `FedCA` with a bandit sampler that learns which clients the filter keeps.

    Args:
        model: The network whose tensors are the first global weights.
        sampler: How the clients are drawn, as "thompson", "ucb" or a `Sampler`.
        **options: Passed on to `FedCA`.
    """

    def __init__(
        self, model: nn.Module, *, sampler: str | Sampler = "thompson", **options: Any
    ) -> None:
        super().__init__(model, sampler=sampler, **options)


METHOD = Method(FedCM, summary="FedCA with a bandit sampler", paper="Kim, Bae, Lee and Yun 2020")
