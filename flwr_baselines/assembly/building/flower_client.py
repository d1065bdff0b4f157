"""Adapts a client written for Flower to our `Client`. Its `fit` does all local training."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from flwr import common
from flwr.app import Context as FlowerContext
from flwr.app import RecordDict
from flwr.client import Client as FlowerClient
from flwr.client import NumPyClient
from flwr.common import serde
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, Dataset

from clients import Client, Context, Examples, Instruction, LocalTraining, Tensors, Update, protocol
from clients.batch import for_each, rows_of
from clients.steps.local_round import LocalRound
from clients.steps.swap import swapped
from clients.weights import tensors_of, write_tensors
from flwr_baselines.config import plugins
from flwr_baselines.errors import KeyProblem

_log = logging.getLogger(__name__)

_STATE = "flower_context"
# Each value that we can pass to a Flower client, and the argument names that Flower's examples use
# for it, in lower case and without "_".
_OFFERS = {
    "model": "model net",
    "train loader": "trainloader traindataloader loader dataloader",
    "val loader": "valloader valdataloader testloader testdataloader",
    "train set": "trainset traindataset traindata dataset",
    "val set": "valset valdataset valdata testset testdataset testdata",
    "epochs": "epochs localepochs numepochs",
    "lr": "lr learningrate",
    "batch_size": "batchsize",
    "momentum": "momentum",
    "weight_decay": "weightdecay",
    "id": "cid clientid partitionid",
    "device": "device",
    "context": "context",
}


class _Example(NamedTuple):
    """An (inputs, labels) pair that can also be indexed by Flower Datasets' keys, like "img"."""

    inputs: Tensor
    labels: Tensor

    def __getitem__(self, key: Any) -> Any:
        keys = {"img": 0, "image": 0, "x": 0, "label": 1, "y": 1}
        return tuple(self)[keys[key] if isinstance(key, str) else key]


class _Rows(Dataset[_Example]):
    def __init__(self, examples: Examples, rng: np.random.Generator | None) -> None:
        self._examples, self._rng = examples, rng

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> _Example:
        return self.__getitems__([index])[0]

    def __getitems__(self, positions: list[int]) -> list[_Example]:
        assert self._examples.indices is not None
        batch = self._examples.batch_of_rows(self._examples.indices[positions], self._rng)
        # As in any Flower app, a dataset yields tensors on the host.
        inputs, labels = for_each(batch.inputs, Tensor.cpu), batch.labels.cpu()
        return [_Example(rows_of(inputs, k), label) for k, label in enumerate(labels)]


class Maker:
    """Calls a `NumPyClient` class or a `client_fn`, passing the arguments in its signature."""

    def __init__(self, target: Callable[..., Any], given: Mapping[str, Any], clients: int) -> None:
        self.name, self._clients = getattr(target, "__name__", "it"), clients
        taken = plugins.parameters_of(target)[0]
        meanings = {name: offer for offer, names in _OFFERS.items() for name in names.split()}
        found = {name: meanings.get(name.lower().replace("_", "")) for name in taken}
        self._wanted = {name: offer for name, offer in found.items() if offer and name not in given}
        # A function that takes a context reads the extra config keys from its `run_config`.
        self._run_config = dict(given) if "context" in self._wanted.values() else {}
        own = {k: v for k, v in given.items() if k in taken or k not in self._run_config}
        self._make = partial(target, **plugins.arguments(target, "client", own))
        for name, parameter in taken.items():
            if parameter.default is parameter.empty and name not in (*own, *self._wanted):
                offered = "model, trainloader, valloader, local_epochs, lr, partition_id, context"
                problem = f"{self.name} needs `{name}`; set client.{name}, or take {offered}"
                raise KeyProblem("client.name", problem)

    def warn_of_unused(self, settings: LocalTraining) -> None:
        used = {"rounds", *self._wanted.values()}
        used |= {"batch_size"} if "train loader" in used else set()
        used |= {"lr_schedule", "lr_decay", "lr_step", "lr_min"} if "lr" in used else set()
        stated = (f.name for f in fields(settings) if getattr(settings, f.name) != f.default)
        if unused := ", ".join(f"client.{key}" for key in stated if key not in used):
            _log.warning(
                "%s takes its own steps, so these keys have no effect: %s.", self.name, unused
            )

    def __call__(self, client: Client, ctx: Context, state: RecordDict) -> Any:
        settings = client.settings
        train, val = _Rows(ctx.data, ctx.stream("batches")), _Rows(client.holdout or ctx.data, None)
        node: Any = {"partition-id": ctx.client_id, "num-partitions": self._clients}
        offers = {
            **vars(settings),
            **{"model": ctx.model, "lr": ctx.lr, "id": ctx.client_id},
            **{"train set": train, "val set": val, "device": ctx.data.labels.device},
            "train loader": DataLoader(train, settings.batch_size, shuffle=True),
            "val loader": DataLoader(val, settings.batch_size),
            "context": FlowerContext(0, ctx.client_id, node, state, self._run_config),
        }
        return self._make(**{name: offers[offer] for name, offer in self._wanted.items()})


class FlowerClientAdapter(Client):
    """Runs a Flower client as a `Client`.

    The Flower client receives and returns the whole model. The adapter decides which tensors are
    exchanged with the server.
    """

    def __init__(self, *args: Any, maker: Maker, **options: Any) -> None:
        super().__init__(*args, **options)
        self.maker, self._examples = maker, 0

    def run_round(self, instruction: Instruction, state: Tensors) -> tuple[Update, Tensors]:
        update, state = super().run_round(instruction, state)
        return replace(update, examples=self._examples), state

    def train(self, ctx: Context) -> None:
        stored = ctx.state[_STATE].cpu().numpy().tobytes() if _STATE in ctx.state else b""
        state = serde.recorddict_from_proto(RecordDictProto.FromString(stored))
        arrays = common.ndarrays_to_parameters(protocol.to_arrays(tensors_of(ctx.model)))
        order = common.FitIns(arrays, {**ctx.config, protocol.ROUND: ctx.round})
        with _taking_host_batches(ctx.model):
            result = self.maker(self, ctx, state).to_client().fit(order)
        if result.status.code != common.Code.OK:
            raise ValueError(result.status.message)
        write_tensors(ctx.model, self._named(result.parameters))
        self._examples = result.num_examples
        for name, value in result.metrics.items():
            if isinstance(value, int | float):
                ctx.log(name, value)
        ctx.state.pop(_STATE, None)
        if raw := serde.recorddict_to_proto(state).SerializeToString(deterministic=True):
            ctx.state[_STATE] = torch.frombuffer(bytearray(raw), dtype=torch.uint8)

    def try_out(self) -> None:
        """Checks that the Flower client can be created, and that it has the config's model."""
        with _taking_host_batches(self.model):
            made = self.maker(self, LocalRound(self, Instruction(1, {}), {}).ctx, RecordDict())
        if not hasattr(made, "to_client"):
            raise ValueError(f"{self.maker.name} makes neither a clients.Client nor a NumPyClient")
        said = made.to_client().get_parameters(common.GetParametersIns({}))
        if said.status.code == common.Code.OK:
            self._named(said.parameters)

    def _named(self, parameters: common.Parameters) -> Tensors:
        own, arrays = tensors_of(self.model), common.parameters_to_ndarrays(parameters)
        if [array.size for array in arrays] != [tensor.numel() for tensor in own.values()]:
            raise ValueError(
                f"{self.maker.name} gives {len(arrays)} arrays that are not the {len(own)} of the "
                "config's model; set `model` to the one that it trains"
            )
        named = zip(own, map(torch.as_tensor, arrays), strict=True)
        return {name: tensor.reshape(own[name].shape) for name, tensor in named}


@contextmanager
def _taking_host_batches(model: nn.Module) -> Iterator[None]:
    """Lets the model accept CPU batches, so a client that ignores devices also works on a GPU.

    Afterwards the model is back on its device, wherever the client has moved it.
    """
    device = next(model.parameters()).device
    try:
        with swapped({} if device.type == "cpu" else {model: _forward_from_anywhere}):
            yield
    finally:
        model.to(device)


def _forward_from_anywhere(model: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    """Runs the model on its own device, and returns the outputs on the inputs' device."""
    given = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, Tensor)]
    device = next(model.parameters()).device
    arguments, keywords = tree_map_only(Tensor, lambda t: t.to(device), (arguments, keywords))
    outputs = type(model).forward(model, *arguments, **keywords)
    return tree_map_only(Tensor, lambda t: t.to(given[0].device if given else device), outputs)


def is_flower_client(target: Any) -> bool:
    if isinstance(target, type):
        return issubclass(target, NumPyClient | FlowerClient) and not issubclass(target, Client)
    return callable(target)
