"""What the server loop asks of a runtime."""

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
    """The client was not there, or not in time. Asking again may help."""


class Runtime(ABC):
    min_answers = 1
    training_seconds = 0.0
    """How long a worker has trained so far, on average. Zero where that is not known."""

    @abstractmethod
    def meet(self) -> tuple[list[ClientProxy], list[int] | None]:
        """Wait for every client. Returns their proxies and their sizes, by id."""

    @abstractmethod
    def train(self, assignments: Sequence[Assignment]) -> Iterator[Update | Failure]:
        """One reply for each assignment, in their order."""

    def can_stack(self, assignments: Sequence[Assignment]) -> bool:
        """Whether `train_in_stacks` would give whole stacks for those assignments."""
        return False

    def train_in_stacks(self, assignments: Sequence[Assignment]) -> Iterator[StackReply]:
        """`train`, with one reply for all clients of a stack."""
        return self.train(assignments)

    def train_into_sum(
        self, assignments: Sequence[Assignment], total: SecureSum
    ) -> list[Update | Failure]:
        """`train` under secure aggregation. The replies have no tensors."""
        return total.add_unmasked(assignments, self.train(assignments))

    def unscored(self) -> list[int]:
        """The clients that are missing from the latest evaluation, in whole or in part."""
        return []

    def adapt(self, server: Server) -> Server:
        """The server as it is to run with these clients."""
        return server

    @abstractmethod
    def ask(self, assignments: Sequence[Assignment]) -> Iterator[Update | Failure]:
        """Likewise, but with only a client's answer to a question, as extras."""

    @abstractmethod
    def assess(self, assignments: Sequence[Assignment]) -> dict[int, dict[str, Tally]]:
        """What `Client.assess` gives for each client that answers."""

    @abstractmethod
    def score_holdouts(self, server_round: int, weights: Tensors) -> dict[int, Tally]:
        """One model's tally on the hold-out of each client that answers."""

    @abstractmethod
    def predict(self, models: Sequence[Tensors], split: str, network: int | None = None) -> Tensor:
        """Logits, models × examples × classes, on the `server` or the `test` split.

        The models are for the global network, or else for that one of the clients' networks.
        """

    @abstractmethod
    def state_hashes(self, versions: Mapping[int, int]) -> list[str | None]:
        """Of those clients' states, in their order. None for a client that does not answer."""

    @abstractmethod
    def keep_states(self, client_id: int, versions: Collection[int]) -> None:
        """The server will never again ask that client for any other past version."""

    def hand_over(self, assignments: Sequence[Assignment]) -> None:
        """Give each client the final model to keep, if it is another process."""
        return None

    def await_return(self, absent: Collection[int], since: float) -> bool:
        """Whether one of those clients is back in time for a round that began at `since`."""
        return False
