"""What a server and its clients agree on: messages and seeding."""

import io
import json
import math
import random
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from flwr import common
from flwr.common import FitRes, NDArrays, Parameters, Scalar

from clients.vector import Frozen, Tensors, changing, changing_bytes, frozen_in, to_device
from clients.weights import Layout, pack

# Keys of Flower's property, config and metrics dictionaries.
CLIENT_ID = "client_id"
EXAMPLES = "examples"
ROUND = "server_round"
STATE_VERSION = "state_version"
AFTER_TRAINING = "after_training"  # an extra: examples and correct answers per class
POLL = "poll"
QUESTION = "only_a_question"  # in the config of a `fit` that trains nothing
FOR_SCORES = "for_scores/"  # begins the keys that the hooks see while a client is scored
LOSS_SQUARE = "train_loss_square"  # in the config it asks for, and in the logs it is, the mean
FROZEN = "frozen_sha256"
TRANSFORM_STATE = "__transform__/"  # begins the names of what transforms keep in a client's state
SETTINGS = "settings/"  # begins the names of a strategy's `client_settings` in the config
NETWORK = "client_network"  # in the config, an instruction's `network`
GLOBAL_NETWORK = -1
_EXTRAS = "extra_names"
_TIED_ONCE = "tied_once"  # in the config: the server can read a reply with `_REPEATED`
_REPEATED = "repeated_arrays"  # the places of arrays that are left out, each with its original's
_HAS_STATE = "has_state"
_BFLOAT16 = "bfloat16_arrays"


def generator(
    seed: int, purpose: str, server_round: int = 0, client_id: int = 0, child: int | None = None
) -> np.random.Generator:
    """The source of every random draw. Nothing is shared, so order of execution cannot matter.

    With `child`, it is the generator that `spawn` would give in that place, made in one go.
    """
    key: tuple[int, ...] = (zlib.crc32(purpose.encode()), server_round, client_id)
    if child is not None:
        key += (child,)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def seed_globals(rng: np.random.Generator, device: torch.device) -> None:
    """Seed the generators that take no argument: dropout's, and those of a user's code."""
    seed_host_generators(seed := draw_seed(rng))
    seed_gpu_generator(seed, device)


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**63))


def seed_host_generators(seed: int) -> None:
    # torch.manual_seed also visits every other backend, which costs as much as a small step.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_gpu_generator(seed: int, device: torch.device) -> None:
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@dataclass(frozen=True)
class Instruction:
    """Server to client. One object serves a whole cohort, so nobody may change its tensors."""

    round: int
    tensors: Tensors
    extras: Tensors = field(default_factory=dict)
    config: dict[str, Scalar] = field(default_factory=dict)
    network: int | None = None
    """Where clients have unlike networks, which of them the tensors are for: a place in the
    strategy's `client_networks`, or `GLOBAL_NETWORK`. By default it is the client's own."""

    def to_flower(self) -> tuple[NDArrays, dict[str, Scalar]]:
        return _instruction_to_flower(self, {})

    @classmethod
    def from_flower(
        cls, arrays: NDArrays, config: Mapping[str, Scalar], layout: Layout
    ) -> "Instruction":
        rest = dict(config)
        tensors, extras = _from_arrays(arrays, layout, rest)
        rest.pop(NETWORK, None)
        return cls(int(rest.pop(ROUND, 0)), tensors, extras, rest, network_in(config))


def network_in(config: Mapping[str, Scalar]) -> int | None:
    """The `network` of the instruction that has come with that config."""
    return int(config[NETWORK]) if NETWORK in config else None


@dataclass(frozen=True)
class Assignment:
    """An instruction for one client, and the round whose state it starts from (0 for none)."""

    client_id: int
    instruction: Instruction
    state_version: int = 0
    shortcut: Instruction | None = None
    """What travels in its place, if the client can work it out from a model that it has."""
    download_bytes: int | None = None
    """What the client must receive, if the strategy knows that to be less or more than the
    instruction's tensors."""

    def bytes_to_receive(self, layout: Layout) -> int:
        if self.download_bytes is not None:
            return self.download_bytes
        return bytes_in(self.shortcut or self.instruction, layout)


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
        return _update_to_flower(self, {})


@dataclass(frozen=True)
class Failure:
    """Stands in for the answer of a client that gave none that can be used."""

    client_id: int
    reason: str


def bytes_in(message: Instruction | Update, layout: Layout) -> int:
    """The size of a message's tensors. Frozen ones do not travel, and tied ones travel once."""
    return model_bytes(message.tensors, layout) + sum(t.nbytes for t in message.extras.values())


def model_bytes(tensors: Tensors, layout: Layout) -> int:
    moving = changing(tensors) if layout.copies else {}
    repeated = sum(moving[name].nbytes for name in layout.copies if name in moving)
    return changing_bytes(tensors) - repeated


def to_messages(
    assignments: Iterable[Assignment], for_sites: Layout | None = None
) -> Iterator[tuple[Parameters, dict[str, Scalar]]]:
    """Flower's form of each assignment. A shared instruction is serialised once.

    Args:
        assignments: What to send.
        for_sites: The model's layout, if the messages go to our own sites. Those get the frozen
            tensors by themselves, and a tied tensor under one of its names. Any other Flower
            client expects one array for each name.
    """
    instruction = None
    copies = for_sites.copies if for_sites else {}
    for assignment in assignments:
        if assignment.instruction is not instruction:
            instruction = assignment.instruction
            frozen = frozen_in(instruction.tensors) if for_sites else None
            sent = changing(instruction.tensors) if frozen else instruction.tensors
            arrays, config = _instruction_to_flower(replace(instruction, tensors=sent), copies)
            if frozen:
                config[FROZEN] = frozen.sha256
            if copies:
                config[_TIED_ONCE] = True
            parameters = common.ndarrays_to_parameters(arrays)
        yield parameters, {**config, STATE_VERSION: assignment.state_version}


def reply_to_flower(
    update: Update, layout: Layout, asked: Mapping[str, Scalar]
) -> tuple[NDArrays, int, dict[str, Scalar]]:
    """A client's reply to a message with that config, without what the server has already."""
    held = layout.held or ()
    sent = replace(update, tensors={n: t for n, t in update.tensors.items() if n not in held})
    return _update_to_flower(sent, layout.copies if _TIED_ONCE in asked else {})


def with_settings_restored(config: dict[str, Scalar]) -> dict[str, Scalar]:
    """The config, with each of the strategy's settings under its plain name.

    On the way, a key of the protocol may have had the same name as a setting.
    """
    own = {k.removeprefix(SETTINGS): v for k, v in config.items() if k.startswith(SETTINGS)}
    return config | own if own else config


def read_reply(client_id: int, result: FitRes, layout: Layout) -> Update | Failure:
    """The update in one of Flower's replies. Nothing in it is trusted, or unpickled."""
    if result.status.code != common.Code.OK:
        return Failure(client_id, result.status.message)
    metrics = dict(result.metrics)
    try:
        for raw in result.parameters.tensors:
            _require_as_large_as_stated(raw)
        arrays = common.parameters_to_ndarrays(result.parameters)
        tensors, extras = _from_arrays(arrays, layout, metrics)
    except Exception as error:  # Damaged bytes fail in NumPy's header parser in many ways.
        return Failure(client_id, f"its reply cannot be read: {error}")
    logs = {name: value for name, value in metrics.items() if isinstance(value, float)}
    has_state = bool(metrics.get(_HAS_STATE))
    return Update(client_id, tensors, result.num_examples, extras, logs, has_state)


def array_names(notes: Mapping[str, Scalar], layout: Layout) -> list[str]:
    """Of the arrays in a reply with those metrics, in their order."""
    repeated = {position for position, _ in json.loads(str(notes.get(_REPEATED, "[]")))}
    shared = (name for name in layout.shared if name not in (layout.held or ()))
    sent = [name for position, name in enumerate(shared) if position not in repeated]
    return [*sent, *json.loads(str(notes.get(_EXTRAS, "[]")))]


def _require_as_large_as_stated(raw: bytes) -> None:
    """NumPy would allocate whatever the header asks for."""
    npy, stream = np.lib.format, io.BytesIO(raw)
    first = npy.read_magic(stream) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)
    if math.prod(shape) * dtype.itemsize > len(raw) and not dtype.hasobject:
        raise ValueError(f"an array of the shape {list(shape)} comes in {len(raw):,} bytes")


def without_notes(config: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """Without what describes a message's arrays."""
    return {
        key: value for key, value in config.items() if key not in (_EXTRAS, _BFLOAT16, _REPEATED)
    }


def without_logs(metrics: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """Of a reply's metrics, only what the protocol itself needs."""
    needed = (CLIENT_ID, _HAS_STATE, _EXTRAS, _BFLOAT16, _REPEATED)
    return {key: value for key, value in metrics.items() if key in needed}


def without_transforms(state: Tensors) -> Tensors:
    """The part of a client's state that is its method's."""
    if not any(name.startswith(TRANSFORM_STATE) for name in state):
        return state
    return {name: t for name, t in state.items() if not name.startswith(TRANSFORM_STATE)}


def holding(layout: Layout, frozen: Frozen | None) -> Layout:
    """The layout by which to read messages that leave those tensors out."""
    return replace(layout, held=frozen)


def to_arrays(*groups: Tensors) -> NDArrays:
    """NumPy has no bfloat16; float32 holds it exactly."""
    tensors = (tensor.detach().cpu() for group in groups for tensor in group.values())
    return [(t.float() if t.dtype is torch.bfloat16 else t).numpy() for t in tensors]


def _instruction_to_flower(
    instruction: Instruction, copies: Mapping[str, str]
) -> tuple[NDArrays, dict[str, Scalar]]:
    arrays, notes = _to_arrays(instruction.tensors, instruction.extras, copies)
    if instruction.network is not None:
        notes[NETWORK] = instruction.network
    return arrays, {**instruction.config, ROUND: instruction.round, **notes}


def _update_to_flower(
    update: Update, copies: Mapping[str, str]
) -> tuple[NDArrays, int, dict[str, Scalar]]:
    arrays, notes = _to_arrays(update.tensors, update.extras, copies)
    own = {CLIENT_ID: update.client_id, _HAS_STATE: update.has_state}
    return arrays, update.examples, {**update.logs, **notes, **own}


def _to_arrays(
    tensors: Tensors, extras: Tensors, copies: Mapping[str, str]
) -> tuple[NDArrays, dict[str, Scalar]]:
    notes: dict[str, Scalar] = {_EXTRAS: json.dumps(list(extras))}
    each = enumerate([*tensors.values(), *extras.values()])
    if widened := [position for position, tensor in each if tensor.dtype is torch.bfloat16]:
        notes[_BFLOAT16] = json.dumps(widened)
    # A strategy that adds noise name by name has parted the two, and then both must travel.
    repeated = [
        name
        for name in tensors
        if copies.get(name) in tensors and torch.equal(tensors[name], tensors[copies[name]])
    ]
    if repeated:
        place = list(tensors).index
        notes[_REPEATED] = json.dumps([(place(name), place(copies[name])) for name in repeated])
    return to_arrays({n: t for n, t in tensors.items() if n not in repeated}, extras), notes


def _from_arrays(
    arrays: NDArrays, layout: Layout, notes: dict[str, Scalar]
) -> tuple[Tensors, Tensors]:
    """It takes its own keys out of `notes`."""
    extras, widened = (json.loads(str(notes.pop(key, "[]"))) for key in (_EXTRAS, _BFLOAT16))
    repeated = json.loads(str(notes.pop(_REPEATED, "[]")))
    shared = [name for name in layout.shared if name not in (layout.held or ())]
    if len(arrays) != (expected := len(shared) + len(extras) - len(repeated)):
        raise ValueError(f"{len(arrays)} arrays where {expected} were expected")
    tensors = [torch.as_tensor(array) for array in arrays]
    for position, original in repeated:
        if layout.copies.get(shared[position]) != shared[original]:
            raise ValueError(f"{shared[position]} is missing")
        tensors.insert(position, tensors[original].clone())
    for position in widened:
        tensors[position] = tensors[position].bfloat16()
    named = dict(zip(shared, tensors, strict=False))
    return (
        pack(named, layout, layout.held) if layout.held else named,
        dict(zip(map(str, extras), tensors[len(shared) :], strict=True)),
    )
