"""The engine that trains one client at a time. The others must give its results."""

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
    """The clients of a run, any of which can be made around any copy of the model."""

    kind: type[Client]
    client: Callable[[int, nn.Module, StateStore | None], Client]
    model: nn.Module
    new_model: Callable[[], nn.Module]
    layout: Layout
    shares: Callable[[Sequence[int]], Shares | None]
    """Those clients' training examples, unless one of them has a dataset of its own."""
    scoring: Scoring
    on_network: Callable[[int, int | None, StateStore | None], Client] | None = None
    """Where networks are unlike, it makes a client around the one that an instruction names."""

    @property
    def changing_bytes(self) -> int:
        """What a client's round gives back, at the least."""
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
        """Why a faster way has given way to this one. Whoever tells the user empties it."""

    def group_size(self, cohort: int, workers: int) -> int:
        """How many clients one call of `train` should be given."""
        return 1

    def train(self, instruction: Instruction, starts: Sequence[Start]) -> list[Trained]:
        """In the order given. One client's fault costs no other its round."""
        return self.train_each([(instruction, start) for start in starts])

    def train_each(self, orders: Sequence[Order]) -> list[Trained]:
        """The same, where clients start from different models."""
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
        """A client for a transport to call, with as much of this engine's speed as one can have."""
        yield self.client(client_id, store, network)

    def close(self) -> None:
        """Let go of what must not wait for Python's collector. The engine stays usable."""


def only_takes_steps(client: Client, terms: Sequence[Term]) -> bool:
    """Whether clients like this one differ in nothing but their rows, and only take steps."""
    kind = type(client)
    return (
        all(getattr(kind, hook) is getattr(Client, hook) for hook in _AROUND_THE_STEPS)
        and all(type(term).before_training is Term.before_training for term in terms)
        and not (client.initial_local or client.settings.wsm or client.scoring.after_training)
        and has_known_pipeline(client.data)
    )
