"""What a server and its clients agree on: tensor roles, messages and seeding."""

import json
import random
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

import numpy as np
import torch
from flwr import common
from flwr.common import FitRes, NDArrays, Parameters, Scalar
from torch import Tensor, nn

from clients.vector import Tensors, Vector, copy_into, to_device

# Keys of Flower's property, config and metrics dictionaries.
CLIENT_ID = "client_id"
EXAMPLES = "examples"
ROUND = "server_round"
STATE_VERSION = "state_version"
AFTER_TRAINING = "after_training"  # an extra: examples and correct answers per class
POLL = "poll"
_EXTRAS = "extra_names"
_HAS_STATE = "has_state"


def generator(
    seed: int, purpose: str, server_round: int = 0, client_id: int = 0
) -> np.random.Generator:
    """The source of every random draw. Nothing is shared, so order of execution cannot matter."""
    key = (zlib.crc32(purpose.encode()), server_round, client_id)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def seed_globals(rng: np.random.Generator, device: torch.device) -> None:
    """Seed the generators that take no argument: dropout's, and those of a user's code."""
    seed = int(rng.integers(2**63))
    # torch.manual_seed also visits every other backend, which costs as much as a small step.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


class Role(Enum):
    TRAINABLE = "trainable"  # averaged, then stepped by the server optimiser
    BUFFER = "buffer"  # averaged only
    FROZEN = "frozen"  # never changes
    LOCAL = "local"  # never leaves the client


_ROLES = list(Role)


@dataclass(frozen=True)
class Layout:
    """The role of each `state_dict` entry of a model, in order."""

    roles: dict[str, Role]

    @classmethod
    def of(
        cls, model: nn.Module, local: Collection[str] = (), frozen: Collection[str] = ()
    ) -> "Layout":
        """A tensor with two names has one role. A parameter that needs no gradient is frozen."""
        entries, roles = model.state_dict(keep_vars=True), {}
        kept, fixed = ({id(entries[n]) for n in names if n in entries} for names in (local, frozen))
        for name, tensor in entries.items():
            is_parameter = isinstance(tensor, nn.Parameter)
            if id(tensor) in fixed or (is_parameter and not tensor.requires_grad):
                roles[name] = Role.FROZEN
            elif id(tensor) in kept:
                roles[name] = Role.LOCAL
            else:
                roles[name] = Role.TRAINABLE if is_parameter else Role.BUFFER
        return cls(roles)

    def names(self, *roles: Role) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    @property
    def shared(self) -> list[str]:
        return self.names(Role.TRAINABLE, Role.BUFFER, Role.FROZEN)


def pack(tensors: Mapping[str, Tensor], layout: Layout) -> Vector:
    """A copy of a model's shared tensors, in which each role is a range."""
    shared = {name: tensors[name] for name in layout.shared}
    return Vector.copy_of(shared, rank=lambda name: _ROLES.index(layout.roles[name]))


def read_tensors(model: nn.Module, names: Iterable[str]) -> Tensors:
    """Contiguous copies of those entries of the model."""
    own = model.state_dict()
    return {name: own[name].clone(memory_format=torch.contiguous_format) for name in names}


def write_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Copy into the model in place, which keeps its device and memory format."""
    copy_into(model.state_dict(), tensors)


@dataclass(frozen=True)
class Instruction:
    """Server to client. One object serves a whole cohort, so nobody may change its tensors."""

    round: int
    tensors: Tensors
    extras: Tensors = field(default_factory=dict)
    config: dict[str, Scalar] = field(default_factory=dict)

    def to_flower(self) -> tuple[NDArrays, dict[str, Scalar]]:
        config = {**self.config, ROUND: self.round, _EXTRAS: json.dumps(list(self.extras))}
        return to_arrays(self.tensors, self.extras), config

    @classmethod
    def from_flower(
        cls, arrays: NDArrays, config: Mapping[str, Scalar], layout: Layout
    ) -> "Instruction":
        rest = dict(config)
        tensors, extras = _from_arrays(arrays, layout, rest.pop(_EXTRAS, "[]"))
        return cls(int(rest.pop(ROUND, 0)), tensors, extras, rest)


@dataclass(frozen=True)
class Assignment:
    """An instruction for one client, and the round whose state it starts from (0 for none)."""

    client_id: int
    instruction: Instruction
    state_version: int = 0


@dataclass(frozen=True)
class Update:
    """Client to server."""

    client_id: int
    tensors: Tensors
    examples: int
    extras: Tensors = field(default_factory=dict)
    logs: dict[str, float] = field(default_factory=dict)
    has_state: bool = False

    def to(self, device: torch.device) -> "Update":
        return replace(
            self, tensors=to_device(self.tensors, device), extras=to_device(self.extras, device)
        )

    def to_flower(self) -> tuple[NDArrays, int, dict[str, Scalar]]:
        metrics: dict[str, Scalar] = {
            **self.logs,
            CLIENT_ID: self.client_id,
            _EXTRAS: json.dumps(list(self.extras)),
            _HAS_STATE: self.has_state,
        }
        return to_arrays(self.tensors, self.extras), self.examples, metrics


@dataclass(frozen=True)
class Failure:
    """Stands in for the answer of a client that gave none that can be used."""

    client_id: int
    reason: str


def to_messages(
    assignments: Iterable[Assignment],
) -> Iterator[tuple[Parameters, dict[str, Scalar]]]:
    """Flower's form of each assignment. A shared instruction is serialised once."""
    instruction = None
    for assignment in assignments:
        if assignment.instruction is not instruction:
            instruction = assignment.instruction
            arrays, config = instruction.to_flower()
            parameters = common.ndarrays_to_parameters(arrays)
        yield parameters, {**config, STATE_VERSION: assignment.state_version}


def read_reply(client_id: int, result: FitRes, layout: Layout) -> Update | Failure:
    """The update in one of Flower's replies. Nothing in it is trusted, or unpickled."""
    if result.status.code != common.Code.OK:
        return Failure(client_id, result.status.message)
    metrics = result.metrics
    try:
        arrays = common.parameters_to_ndarrays(result.parameters)
        tensors, extras = _from_arrays(arrays, layout, metrics.get(_EXTRAS, "[]"))
    except Exception as error:  # Damaged bytes fail in NumPy's header parser in many ways.
        return Failure(client_id, f"its reply cannot be read: {error}")
    logs = {name: value for name, value in metrics.items() if isinstance(value, float)}
    has_state = bool(metrics.get(_HAS_STATE))
    return Update(client_id, tensors, result.num_examples, extras, logs, has_state)


def to_arrays(*groups: Tensors) -> NDArrays:
    return [tensor.detach().cpu().numpy() for group in groups for tensor in group.values()]


def _from_arrays(arrays: NDArrays, layout: Layout, extra_names: Scalar) -> tuple[Tensors, Tensors]:
    shared, extras = layout.shared, [str(name) for name in json.loads(str(extra_names))]
    if len(arrays) != len(shared) + len(extras):
        raise ValueError(f"{len(arrays)} arrays where {len(shared) + len(extras)} were expected")
    tensors = [torch.as_tensor(array) for array in arrays]
    return (
        dict(zip(shared, tensors[: len(shared)], strict=True)),
        dict(zip(extras, tensors[len(shared) :], strict=True)),
    )
