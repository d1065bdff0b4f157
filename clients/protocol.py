"""The messages between a server and its clients, their Flower form, and the seeding of draws."""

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
LOSS_SQUARE = "train_loss_square"  # config: asks for the mean squared loss; logs: holds it
FROZEN = "frozen_sha256"
TRANSFORM_STATE = "__transform__/"  # begins the names of what transforms keep in a client's state
SETTINGS = "settings/"  # begins the names of a strategy's `client_settings` in the config
NETWORK = "client_network"  # in the config, an instruction's `network`
GLOBAL_NETWORK = -1
_EXTRAS = "extra_names"
_TIED_ONCE = "tied_once"  # in the config: the server can read a reply with `_REPEATED`
_REPEATED = "repeated_arrays"  # pairs of positions: a left-out tied array, and its original
_HAS_STATE = "has_state"
_BFLOAT16 = "bfloat16_arrays"


def generator(
    seed: int, purpose: str, server_round: int = 0, client_id: int = 0, child: int | None = None
) -> np.random.Generator:
    """Return the random generator for a seed, a purpose, a round and a client.

    Every random draw starts here. No generator is shared, so the order of execution cannot change a
    result. With `child`, the result equals the generator that `spawn` would give at that index,
    without making the parent first.
    """
    key: tuple[int, ...] = (zlib.crc32(purpose.encode()), server_round, client_id)
    if child is not None:
        key += (child,)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def seed_globals(rng: np.random.Generator, device: torch.device) -> None:
    """Seed the global random generators, which dropout and a user's code draw from."""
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
    """The message that the server sends to a client: a model, further tensors and settings.

    One object may serve a whole cohort (the clients of a round), so nobody may change its tensors.
    """

    round: int
    """The number of the round. The first round is 1."""
    tensors: Tensors
    """The model's shared tensors, with the names and shapes of its `state_dict`.

    The client's hooks see them as `ctx.received`.
    """
    extras: Tensors = field(default_factory=dict)
    """Further named tensors of any shape, such as SCAFFOLD's control variate.

    The client's hooks see them as `ctx.extras`.
    """
    config: dict[str, Scalar] = field(default_factory=dict)
    """Plain values, such as hyperparameters. The client's hooks see them as `ctx.config`."""
    network: int | None = None
    """The network that the tensors are for, in a run whose clients have different networks.

    It is an index into the strategy's `client_networks`, or `GLOBAL_NETWORK` (-1) for the global
    network. None means the client's own network.
    """

    def to_flower(self) -> tuple[NDArrays, dict[str, Scalar]]:
        """Convert the instruction to the arguments of Flower's `NumPyClient.fit`.

        Returns:
            The arrays (the model's tensors, then the extras) and the config. The config also holds
            the round and the names of the extras.
        """
        return _instruction_to_flower(self, {})

    @classmethod
    def from_flower(
        cls, arrays: NDArrays, config: Mapping[str, Scalar], layout: Layout
    ) -> "Instruction":
        """Build an instruction from the arguments of Flower's `NumPyClient.fit`.

        Args:
            arrays: The model's shared tensors in the order of `layout`, then the extras.
            config: Flower's config. If it names no round, the instruction's round is 0.
            layout: The model's layout, which gives the arrays their names.

        Returns:
            The instruction.

        Raises:
            ValueError: If there are too many or too few arrays.
        """
        rest = dict(config)
        tensors, extras = _from_arrays(arrays, layout, rest)
        rest.pop(NETWORK, None)
        return cls(int(rest.pop(ROUND, 0)), tensors, extras, rest, network_in(config))


def network_in(config: Mapping[str, Scalar]) -> int | None:
    """The `network` of the instruction that has come with that config."""
    return int(config[NETWORK]) if NETWORK in config else None


@dataclass(frozen=True)
class Assignment:
    """An instruction addressed to one client, with the stored state that the client starts from."""

    client_id: int
    """The id of the client that gets the instruction."""
    instruction: Instruction
    """The message for the client. Many assignments may share one instruction."""
    state_version: int = 0
    """The round whose stored state the client starts from, or 0 for an empty state."""
    shortcut: Instruction | None = None
    """A smaller message that is sent in place of `instruction`, or None.

    Downlink compression sets it when the client can rebuild the instruction from a model that it
    already has.
    """
    download_bytes: int | None = None
    """The number of bytes that the client must receive, or None to count the message's tensors.

    A strategy sets it when it knows the download to be smaller or larger than those tensors.
    """

    def bytes_to_receive(self, layout: Layout) -> int:
        if self.download_bytes is not None:
            return self.download_bytes
        return bytes_in(self.shortcut or self.instruction, layout)


@dataclass(frozen=True)
class Update:
    """The message that a client sends to the server after local training."""

    client_id: int
    """The id of the client that sent the update."""
    tensors: Tensors
    """The client's trained model, with the names and shapes of its `state_dict`.

    These are the weights themselves, not their change. Local tensors are left out. In the answer to
    a question (`ask_clients`), the dictionary is empty.
    """
    examples: int
    """The number of the client's training examples, or `ctx.counted_examples` if a hook set it.

    This is the update's weight when the server averages by size.
    """
    extras: Tensors = field(default_factory=dict)
    """Further named tensors of any shape, which the client's hooks put into `ctx.reply`."""
    logs: dict[str, float] = field(default_factory=dict)
    """The mean of the values that the client logged under each name, such as `train_loss`."""
    has_state: bool = False
    """Whether the client has state from this round, which its next round must start from."""

    def to(self, device: torch.device) -> "Update":
        """Return an update whose tensors and extras are on `device`.

        Tensors that are already there are not copied.
        """
        return replace(
            self, tensors=to_device(self.tensors, device), extras=to_device(self.extras, device)
        )

    def to_flower(self) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Convert the update to what Flower's `NumPyClient.fit` returns.

        Returns:
            The arrays (the model's tensors, then the extras), the number of examples, and the
            metrics. The metrics hold the logs, the client's id and the names of the extras.
        """
        return _update_to_flower(self, {})


@dataclass(frozen=True)
class Failure:
    """A record that a client gave no usable answer. It takes the place of the client's `Update`."""

    client_id: int
    """The id of the client that failed."""
    reason: str
    """A description of what went wrong, for the user to read."""


def bytes_in(message: Instruction | Update, layout: Layout) -> int:
    """Count a message's bytes. Frozen tensors are not sent, and tied tensors are sent once."""
    return model_bytes(message.tensors, layout) + sum(t.nbytes for t in message.extras.values())


def model_bytes(tensors: Tensors, layout: Layout) -> int:
    moving = changing(tensors) if layout.copies else {}
    repeated = sum(moving[name].nbytes for name in layout.copies if name in moving)
    return changing_bytes(tensors) - repeated


def to_messages(
    assignments: Iterable[Assignment], for_sites: Layout | None = None
) -> Iterator[tuple[Parameters, dict[str, Scalar]]]:
    """Convert each assignment to Flower's form. A shared instruction is serialised once.

    Args:
        assignments: What to send.
        for_sites: The model's layout, if the messages go to our own sites. A site gets the frozen
            tensors separately, and a tied tensor under only one of its names. Any other Flower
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
    """Convert a reply to Flower's form, leaving out the tensors that the server already has.

    `asked` is the config of the message that the client is answering.
    """
    held = layout.held or ()
    sent = replace(update, tensors={n: t for n, t in update.tensors.items() if n not in held})
    return _update_to_flower(sent, layout.copies if _TIED_ONCE in asked else {})


def with_settings_restored(config: dict[str, Scalar]) -> dict[str, Scalar]:
    """Return the config with each of the strategy's settings under its plain name.

    The settings also travel under a prefix, because a key of the protocol with the same name may
    overwrite a setting on the way.
    """
    own = {k.removeprefix(SETTINGS): v for k, v in config.items() if k.startswith(SETTINGS)}
    return config | own if own else config


def read_reply(client_id: int, result: FitRes, layout: Layout) -> Update | Failure:
    """Read the update in a Flower reply. The reply is not trusted, and nothing is unpickled."""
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
    """Return the names of a reply's arrays, in order. `notes` is the reply's metrics."""
    repeated = {position for position, _ in json.loads(str(notes.get(_REPEATED, "[]")))}
    shared = (name for name in layout.shared if name not in (layout.held or ()))
    sent = [name for position, name in enumerate(shared) if position not in repeated]
    return [*sent, *json.loads(str(notes.get(_EXTRAS, "[]")))]


def _require_as_large_as_stated(raw: bytes) -> None:
    """Refuse an array whose header claims more bytes than it has. NumPy would allocate them."""
    npy, stream = np.lib.format, io.BytesIO(raw)
    first = npy.read_magic(stream) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)
    if math.prod(shape) * dtype.itemsize > len(raw) and not dtype.hasobject:
        raise ValueError(f"an array of the shape {list(shape)} comes in {len(raw):,} bytes")


def without_notes(config: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """Return the config without the keys that describe a message's arrays."""
    return {
        key: value for key, value in config.items() if key not in (_EXTRAS, _BFLOAT16, _REPEATED)
    }


def without_logs(metrics: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """Return only the metrics of a reply that the protocol itself needs."""
    needed = (CLIENT_ID, _HAS_STATE, _EXTRAS, _BFLOAT16, _REPEATED)
    return {key: value for key, value in metrics.items() if key in needed}


def without_transforms(state: Tensors) -> Tensors:
    """Return a client's state without the tensors that transforms keep in it."""
    if not any(name.startswith(TRANSFORM_STATE) for name in state):
        return state
    return {name: t for name, t in state.items() if not name.startswith(TRANSFORM_STATE)}


def holding(layout: Layout, frozen: Frozen | None) -> Layout:
    """Return the layout for reading messages that leave out the tensors in `frozen`."""
    return replace(layout, held=frozen)


def to_arrays(*groups: Tensors) -> NDArrays:
    """Convert tensors to arrays. NumPy has no bfloat16, so that becomes float32, which is exact."""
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
    # A tied tensor is left out only if it still equals its original. A strategy that adds noise
    # name by name makes the two differ, and then both must be sent.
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
    """Split arrays into the model's tensors and the extras. Removes the keys used from `notes`."""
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
