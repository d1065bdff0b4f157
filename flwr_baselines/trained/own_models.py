"""Saving and rebuilding a client's own model, the same model that the personal scores measure.

The client's state stays where the run stored it. own-models.safetensors holds the rest: the
server's instruction to each client, without the tensors that the global model already has.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor, nn

from clients import Batch, Client, Examples, Instruction, StateStore
from clients.batch import Inputs, tensors_in
from clients.context import Context
from clients.protocol import Assignment, Tensors, without_transforms
from clients.steps.local_round import LocalRound
from clients.vector import changing_bytes, to_device
from flwr_baselines.errors import InputError
from flwr_baselines.storage.checkpoints import serialise
from flwr_baselines.storage.folder import RunFolder

_INDEX = "index"
_BYTES_IN_A_FILE = 2**24


class NeedsExamples(InputError):
    """The method makes a client's own model from that client's examples."""

    def __init__(self) -> None:
        super().__init__(
            "this method makes a client's own model from that client's training examples, which "
            "only a simulated run can read again"
        )


class AbsentExamples(Examples):
    """A placeholder for a client's data that raises `NeedsExamples` when it is read.

    Without this error, a method that needs the data would silently build a wrong model.
    """

    def __getattribute__(self, name: str) -> Any:
        if name in ("indices", "own_labels"):
            raise NeedsExamples
        return super().__getattribute__(name)


@dataclass(frozen=True)
class OwnParts:
    instruction: Instruction
    state: Tensors
    initial_local: Tensors


def in_bounded_groups(
    model: Tensors, assignments: Sequence[Assignment]
) -> Iterator[list[Assignment]]:
    """Split the assignments into groups of limited size, one group for each file.

    This way, the models of all clients are never in memory at once.
    """
    by_instruction = defaultdict(list)
    for each in assignments:
        by_instruction[id(each.instruction)].append(each)
    group, size = list[Assignment](), 0
    for alike in by_instruction.values():
        if size > _BYTES_IN_A_FILE:
            yield group
            group, size = [], 0
        tensors = alike[0].instruction.tensors
        group, size = [*group, *alike], size + (0 if tensors is model else changing_bytes(tensors))
    yield group


def pack_own_models(
    model: Tensors, assignments: Sequence[Assignment], initial_local: Tensors, states: Path
) -> bytes:
    distinct = {id(each.instruction): each.instruction for each in assignments}
    numbers = {key: number for number, key in enumerate(distinct)}
    groups = {"start": initial_local}
    for number, instruction in enumerate(distinct.values()):
        own = (
            {}
            if instruction.tensors is model
            else to_device(instruction.tensors, torch.device("cpu"))
        )
        groups |= {f"{number} tensors": own, f"{number} extras": instruction.extras}
    index = {
        "states": states.as_posix(),
        "instructions": [
            {"round": i.round, "config": i.config, "network": i.network} for i in distinct.values()
        ],
        "clients": {
            a.client_id: [numbers[id(a.instruction)], a.state_version] for a in assignments
        },
    }
    tensors = {f"{g}/{name}": t.clone() for g, own in groups.items() for name, t in own.items()}
    tensors[_INDEX] = torch.frombuffer(bytearray(json.dumps(index).encode()), dtype=torch.uint8)
    return serialise(tensors)


def read_own_parts(folder: RunFolder, client_id: int, model: Tensors) -> OwnParts:
    for file in sorted(folder.path.glob(f"{folder.own_models_file.stem}*.safetensors")):
        try:
            stored = load(file.read_bytes())
            index = json.loads(stored.pop(_INDEX).numpy().tobytes())
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise InputError(f"{file} cannot be read: {error}") from None
        if str(client_id) in index["clients"]:
            number, version = index["clients"][str(client_id)]
            told, weights = index["instructions"][number], _group(stored, f"{number} tensors")
            extras = _group(stored, f"{number} extras")
            instruction = Instruction(
                told["round"], weights or model, extras, told["config"], told.get("network")
            )
            state = read_state(StateStore(folder.path / index["states"]), client_id, version)
            return OwnParts(instruction, state, _group(stored, "start"))
    raise InputError(f"{folder.path} has no model of a client {client_id}")


def read_state(store: StateStore, client_id: int, version: int) -> Tensors:
    try:
        return without_transforms(store.load(client_id, version))
    except OSError as error:
        raise InputError(f"the own model of client {client_id} is lost: {error}") from None


def _group(stored: Tensors, group: str) -> Tensors:
    prefix = f"{group}/"
    return {name.removeprefix(prefix): t for name, t in stored.items() if name.startswith(prefix)}


def own_model(client: Client, instruction: Instruction, state: Tensors) -> nn.Module:
    """Build a client's own model.

    The result is `client.model`, or a wrapper around it if the method overrides `own_outputs`.
    """
    # The WSM loss would read the data to count classes, and only training needs that loss.
    if isinstance(client.data, AbsentExamples):
        client.settings = replace(client.settings, wsm=False)
    ctx = LocalRound(client, instruction, state).ctx
    client.load_own_model(ctx)
    if type(client).own_outputs is Client.own_outputs:
        return client.model
    return _OwnOutputs(client, ctx)


class _OwnOutputs(nn.Module):
    def __init__(self, client: Client, ctx: Context) -> None:
        super().__init__()
        self.network, self._client, self._ctx = client.model, client, ctx

    def forward(self, inputs: Inputs) -> Tensor:
        first = tensors_in(inputs)[0]
        no_labels = first.new_zeros(first.shape[0], dtype=torch.int64)
        return self._client.own_outputs(self._ctx, Batch(inputs, no_labels))
