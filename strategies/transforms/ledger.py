"""The privacy budget ε that a run has spent so far, at the client or the example level."""

from dataclasses import replace
from typing import Any

import numpy as np

from clients.protocol import Assignment
from clients.settings import LocalTraining
from clients.steps.dp_sgd import MULTIPLIER, DpSgd
from clients.transforms.budget import Budget, Exposure
from strategies.parts import Federation, Part
from strategies.transforms.dp_fedavg import PrivateMean

Entered = tuple[list[Assignment], dict[str, Any]]


class Ledger(Part):
    """The ledger of a run without privacy, which counts nothing."""

    level: str | None = None
    budget: Budget
    multiplier: float
    simulated = False
    """Whether ε is computed for a larger cohort or population than the run has."""

    def enter(self, server_round: int, assignments: list[Assignment]) -> Entered:
        """Count a round in which these clients are about to train.

        Returns:
            The assignments, with what the clients must know about the noise, and the values to add
            to the round's line of metrics.
        """
        return assignments, {}

    def facts(self) -> dict[str, Any]:
        return {
            "level": self.level,
            "delta": self.budget.delta,
            "noise_multiplier": self.multiplier,
            "accountant": self.budget.accountant,
            "simulated": self.simulated,
        }


class ClientLedger(Ledger):
    level = "client"

    def __init__(
        self, budget: Budget, multiplier: float, rate: float, mean: PrivateMean, simulated: bool
    ) -> None:
        self.budget, self.multiplier, self.simulated = budget, multiplier, simulated
        self._rate, self._mean = rate, mean

    def enter(self, server_round: int, assignments: list[Assignment]) -> Entered:
        spent = self.budget.spent(self.multiplier, Exposure(self._rate, server_round))
        label = {"epsilon_simulated": True} if self.simulated else {}
        return assignments, {"epsilon": spent, **label, "clip": self._mean.clip}


class ExampleLedger(Ledger):
    """The ledger of example-level privacy, which keeps an ε for each client.

    A client spends budget in each round that it is asked to train, even if its answer is lost.
    """

    level = "example"
    remembered = ("rounds", "largest")

    def __init__(self, privacy: DpSgd, settings: LocalTraining) -> None:
        self.budget, self._most_rounds = privacy.budget, privacy.most_rounds
        self._settings = settings

    def start(self, federation: Federation) -> None:
        super().start(federation)
        self.rounds, self.largest = np.zeros(len(federation.sizes), np.int64), 0.0
        sizes, most = np.unique(federation.sizes).tolist(), self._most_rounds
        exposures = (Exposure.of_example(size, self._settings, most) for size in sizes)
        self.multiplier = self.budget.multiplier(exposures)

    def _with_multiplier(self, assignments: list[Assignment]) -> list[Assignment]:
        if self.budget.epsilon is None:
            return assignments
        each = {id(a.instruction): a.instruction for a in assignments}
        told = {
            key: replace(one, config={**one.config, MULTIPLIER: self.multiplier})
            for key, one in each.items()
        }
        return [replace(a, instruction=told[id(a.instruction)]) for a in assignments]

    def enter(self, server_round: int, assignments: list[Assignment]) -> Entered:
        asked = [each.client_id for each in assignments]
        np.add.at(self.rounds, np.array(asked, int), 1)
        self.largest = max([self.largest, *map(self.spent_by, asked)])
        return self._with_multiplier(assignments), {"epsilon": self.largest}

    def spent_by(self, client_id: int) -> float:
        size, rounds = int(self.federation.sizes[client_id]), int(self.rounds[client_id])
        return self.budget.spent(self.multiplier, Exposure.of_example(size, self._settings, rounds))
