"""Defines `Runtime`, the interface through which the server loop reaches its clients."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence

from flwr.server.client_proxy import ClientProxy
from torch import Tensor

from clients.protocol import Assignment, Failure, Tensors, Update
from clients.scoring import Tally
from clients.update_stack import StackReply
from strategies.server import Server
from strategies.transforms.secure_sum import SecureSum


class Absence(Failure):
    """The client was not connected, or answered too late. Asking again may help."""


class Runtime(ABC):
    min_answers = 1
    training_seconds = 0.0
    """How long a worker has trained so far, on average. Zero where that is not known."""

    @abstractmethod
    def meet(self) -> tuple[list[ClientProxy], list[int] | None]:
        """Wait for every client. Returns their proxies and their sizes, by id."""

    @abstractmethod
    def train(self, assignments: Sequence[Assignment]) -> Iterator[Update | Failure]:
        """Trains the clients, and yields one reply for each assignment, in the same order."""

    def can_stack(self, assignments: Sequence[Assignment]) -> bool:
        """Whether `train_in_stacks` would give whole stacks for those assignments."""
        return False

    def train_in_stacks(self, assignments: Sequence[Assignment]) -> Iterator[StackReply]:
        """Like `train`, but with one reply for all the clients of a stack."""
        return self.train(assignments)

    def train_into_sum(
        self, assignments: Sequence[Assignment], total: SecureSum
    ) -> list[Update | Failure]:
        """Like `train`, but adds the updates to a secure sum. The replies have no tensors."""
        return total.add_unmasked(assignments, self.train(assignments))

    def unscored(self) -> list[int]:
        """The clients that are missing from the latest evaluation, in whole or in part."""
        return []

    def adapt(self, server: Server) -> Server:
        """Returns the server, changed if this runtime needs that, for example in its schedule."""
        return server

    @abstractmethod
    def ask(self, assignments: Sequence[Assignment]) -> Iterator[Update | Failure]:
        """Like `train`, but each reply holds only the answer to a question, in its extras."""

    @abstractmethod
    def assess(self, assignments: Sequence[Assignment]) -> dict[int, dict[str, Tally]]:
        """What `Client.assess` gives for each client that answers."""

    @abstractmethod
    def score_holdouts(self, server_round: int, weights: Tensors) -> dict[int, Tally]:
        """Scores one model on the hold-out of each client that answers, and returns the tallies."""

    @abstractmethod
    def predict(self, models: Sequence[Tensors], split: str, network: int | None = None) -> Tensor:
        """Returns logits (models × examples × classes) on the `server` or the `test` split.

        The models are weights for the global network or, if `network` is given, for the clients'
        network with that index.
        """

    @abstractmethod
    def state_hashes(self, versions: Mapping[int, int]) -> list[str | None]:
        """Returns the hash of each client's state, in order. None if a client does not answer."""

    @abstractmethod
    def keep_states(self, client_id: int, versions: Collection[int]) -> None:
        """Lets the client drop its past states except `versions`. No others will be requested."""

    def hand_over(self, assignments: Sequence[Assignment]) -> None:
        """Give each client the final model to keep, if it is another process."""
        return None

    def await_return(self, absent: Collection[int], since: float) -> bool:
        """Waits for an absent client. Returns whether one is back in time for the round.

        `since` is the time at which the round began.
        """
        return False
