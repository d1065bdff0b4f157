"""The engine that trains one client at a time. The other engines must reproduce its results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

from clients.client import Client
from clients.engine.stack_batches import Shares
from clients.examples import Examples, has_known_pipeline
from clients.faults import describe_error, is_machine_fault
from clients.protocol import Failure, Instruction, Tensors, Update
from clients.scoring import Scoring
from clients.state import StateStore
from clients.steps.options import SpeedOptions
from clients.steps.step import GRADIENT_HOOKS, Stepper
from clients.terms import Term
from clients.weights import Layout, Role, write_tensors

Start = tuple[int, Tensors]
"""A client's id and the state that it starts from."""
Order = tuple[Instruction, Start]
Trained = tuple[Update | Failure, Tensors]
"""A client's reply and the state to store."""

_AROUND_THE_STEPS = ("__init__", "run_round", "before_training", "train", "after_training")


@dataclass(frozen=True)
class ClientFactory:
    """Makes any client of a run, on any copy of the model."""

    kind: type[Client]
    client: Callable[[int, nn.Module, StateStore | None], Client]
    model: nn.Module
    new_model: Callable[[], nn.Module]
    layout: Layout
    shares: Callable[[Sequence[int]], Shares | None]
    """Gives those clients' training examples, or None if one has a dataset of its own."""
    scoring: Scoring
    on_network: Callable[[int, int | None, StateStore | None], Client] | None = None
    """If clients have different networks, makes a client on the one that an instruction names."""

    @property
    def changing_bytes(self) -> int:
        """The size of the tensors that are not frozen. A client's round returns at least this."""
        entries = self.model.state_dict()
        return sum(entries[name].nbytes for name in self.layout.names(*set(Role) - {Role.FROZEN}))

    @property
    def own_hooks(self) -> list[str]:
        return [h for h in GRADIENT_HOOKS if getattr(self.kind, h) is not getattr(Client, h)]


class Engine:
    def __init__(
        self, factory: ClientFactory, options: SpeedOptions, stepper: Stepper | None = None
    ) -> None:
        self.factory, self.options = factory, options
        self.stepper = stepper or Stepper(options, factory.own_hooks)
        self.setbacks: list[str] = []
        """The reasons for falling back to a slower way. The code that reports them empties it."""

    def group_size(self, cohort: int, workers: int) -> int:
        """How many clients one call of `train` should be given."""
        return 1

    def train(self, instruction: Instruction, starts: Sequence[Start]) -> list[Trained]:
        """Train the clients, and return their results in the same order.

        An error in one client does not make any other client fail.
        """
        return self.train_each([(instruction, start) for start in starts])

    def train_each(self, orders: Sequence[Order]) -> list[Trained]:
        """Like `train`, but each client has an instruction of its own."""
        return [self.train_alone(*order) for order in orders]

    def train_alone(self, instruction: Instruction, start: Start) -> Trained:
        client_id, state = start
        try:
            client = self.client(client_id, network=instruction.network)
            return client.run_round(instruction, state)
        except Exception as error:
            if is_machine_fault(error):
                raise
            return Failure(client_id, describe_error(error)), {}

    def answer(self, instruction: Instruction, start: Start) -> Update | Failure:
        client_id, state = start
        try:
            client = self.client(client_id, network=instruction.network)
            return client.reply_to_question(instruction, state)
        except Exception as error:
            if is_machine_fault(error):
                raise
            return Failure(client_id, describe_error(error))

    def predict(self, weights: Tensors, examples: Examples, batch_size: int) -> Tensor:
        write_tensors(self.factory.model, weights)
        return self.stepper.predict(self.factory.model, examples, batch_size)

    def predict_with(
        self, network: int, weights: Tensors, examples: Examples, batch_size: int
    ) -> Tensor:
        """`predict`, with one of the clients' unlike networks in place of the global one."""
        write_tensors(model := self.client(0, network=network).model, weights)
        return self.stepper.predict(model, examples, batch_size)

    def client(
        self, client_id: int, store: StateStore | None = None, network: int | None = None
    ) -> Client:
        if self.factory.on_network is None:
            client = self.factory.client(client_id, self.factory.model, store)
        else:
            client = self.factory.on_network(client_id, network, store)
        client.stepper = self.stepper
        return client

    @contextmanager
    def hosting(
        self, client_id: int, store: StateStore, network: int | None = None
    ) -> Iterator[Client]:
        """Provide a client for a transport to call, with the speed-ups that suit a lone client."""
        yield self.client(client_id, store, network)

    def close(self) -> None:
        """Free resources that must not wait for the garbage collector. The engine stays usable."""


def only_takes_steps(client: Client, terms: Sequence[Term]) -> bool:
    """Whether such clients differ only in their rows of data, and do nothing but take steps."""
    kind = type(client)
    return (
        all(getattr(kind, hook) is getattr(Client, hook) for hook in _AROUND_THE_STEPS)
        and all(type(term).before_training is Term.before_training for term in terms)
        and not (client.initial_local or client.settings.wsm or client.scoring.after_training)
        and has_known_pipeline(client.data)
    )
