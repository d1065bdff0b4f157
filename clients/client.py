"""The client of FedAvg, and the base of all others."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar
from torch import Tensor, nn

from clients import protocol
from clients.context import Context
from clients.examples import Batch, Examples
from clients.losses import cross_entropy
from clients.protocol import Instruction, Layout, Role, Tensors, Update
from clients.scoring import Scoring, Tally, predict
from clients.settings import LocalTraining
from clients.state import StateStore
from clients.step import Stepper

_LOCAL = "local/"


class Client(NumPyClient):
    """Trains `model` on `train` when told to. A method overrides the hooks, or all of `train`.

    The object keeps nothing between rounds, and many clients may take turns with one model.
    What must last goes into `ctx.state`; under Flower's own runtimes that needs a `store`.
    """

    stackable = True
    """That `train` is the ordinary one, and `loss` and `adjust_gradients` read only the batch and
    the context's model, parameters, constants, received, extras and config, whatever leading
    axes those have. Each subclass must state it again to train in a stack or a CUDA graph."""
    has_own_model = False
    """That `load_own_model` makes something other than the global model."""
    holds_all_data = False
    """That `data` should be the training examples of all clients together."""

    def __init__(
        self,
        model: nn.Module,
        data: Examples,
        holdout: Examples | None = None,
        test: Examples | None = None,
        *,
        client_id: int,
        settings: LocalTraining | None = None,
        seed: int = 0,
        layout: Layout | None = None,
        store: StateStore | None = None,
        initial_local: Tensors | None = None,
        scoring: Scoring | None = None,
    ) -> None:
        self.model = model
        self.data = data
        self.holdout = holdout
        self.test = test
        self.client_id = client_id
        self.settings = settings or LocalTraining()
        self.seed = seed
        self.layout = layout or Layout.of(model)
        self.store = store
        if initial_local is None:
            initial_local = protocol.read_tensors(model, self.layout.names(Role.LOCAL))
        self.initial_local = initial_local
        self.scoring = scoring or Scoring()
        self._stepper = Stepper()

    # Hooks

    def before_training(self, ctx: Context) -> None:
        """The model holds the global weights."""

    def loss(self, ctx: Context, batch: Batch) -> Tensor:
        """The mean loss of a batch."""
        return cross_entropy(ctx.model(batch.inputs), batch, ctx.constants.get("class_counts"))

    def adjust_gradients(self, ctx: Context) -> None:
        """Change `ctx.gradients()` in place, after clipping and before the optimiser's step."""

    def after_training(self, ctx: Context) -> None:
        """The model holds the weights that will be sent."""

    def train(self, ctx: Context) -> None:
        """All local steps of a round."""
        step = self._stepper.start(self, ctx)
        losses, sizes = [], []
        for batch in ctx.data.shuffled(self.settings, ctx.stream("batches")):
            losses.append(step(ctx, batch))
            sizes.append(len(batch.labels))
        # Read once, after the last step, so that a GPU never waits for the host.
        log_mean_loss(ctx, torch.stack(losses).tolist(), sizes)

    def load_own_model(self, ctx: Context) -> None:
        """Before personal scores. The model holds the global weights and the local tensors."""

    def personalise(self, ctx: Context) -> None:
        """Fit the final global model to this client: one ordinary local update."""
        ordinary = Client(
            self.model, self.data, client_id=self.client_id, settings=self.settings, seed=self.seed
        )
        ordinary.train(ctx)

    # A round, on tensors

    def run_round(self, instruction: Instruction, state: Tensors) -> tuple[Update, Tensors]:
        """Train from `state`; returns the update and the state to store."""
        ctx = self._begin(instruction, state)
        self.before_training(ctx)
        self.train(ctx)
        return self._finish(ctx)

    def assess(self, instruction: Instruction, state: Tensors) -> dict[str, Tally]:
        """Score the global model on the hold-out.

        If the instruction says `own`: this client's own model, on its test share too. If it
        says `personalise`: once more after that.
        """
        own = instruction.config.get("own")
        splits = {"holdout": self.holdout, "test": self.test if own else None}
        if not any(splits.values()):
            return {}
        ctx = self._begin(replace(instruction, config={}), state)
        if own:
            self.load_own_model(ctx)
        tallies = {name: self._score(examples) for name, examples in splits.items() if examples}
        if self.holdout and instruction.config.get("personalise"):
            self._enter_training_mode()
            self.personalise(ctx)
            tallies["personalised"] = self._score(self.holdout)
        return tallies

    def _begin(self, instruction: Instruction, state: Tensors) -> Context:
        parameters = dict(self.model.named_parameters())
        device = next(iter(parameters.values())).device
        ctx = Context(
            round=instruction.round,
            client_id=self.client_id,
            seed=self.seed,
            lr=self.settings.rate(instruction.round),
            model=self.model,
            parameters={name: p for name, p in parameters.items() if p.requires_grad},
            data=self.data,
            received=protocol.to_device(instruction.tensors, device),
            extras=protocol.to_device(instruction.extras, device),
            config=instruction.config,
            state={name: tensor.to(device, copy=True) for name, tensor in state.items()},
        )
        local = {n: ctx.state.pop(_LOCAL + n, first) for n, first in self.initial_local.items()}
        protocol.write_tensors(self.model, ctx.received | local)
        self._enter_training_mode()
        # The client before this one may have failed in the middle of a step.
        for parameter in parameters.values():
            parameter.grad = None
        protocol.seed_globals(ctx.stream("globals"), device)
        if self.settings.wsm:
            ctx.constants["class_counts"] = self.data.own_labels.cpu().bincount().to(device)
        return ctx

    def _enter_training_mode(self) -> None:
        self.model.train()
        for name in self.layout.names(Role.FROZEN):
            if name.endswith("running_mean"):
                self.model.get_submodule(name.rpartition(".")[0]).eval()

    def _finish(self, ctx: Context) -> tuple[Update, Tensors]:
        with torch.no_grad():
            self.after_training(ctx)
        shared = protocol.pack(self.model.state_dict(), self.layout)
        local = protocol.read_tensors(self.model, self.initial_local) if self.initial_local else {}
        state = _detached(ctx.state) | {_LOCAL + name: tensor for name, tensor in local.items()}
        if self.scoring.after_training and self.holdout:
            tally = self._score(self.holdout)
            ctx.reply[protocol.AFTER_TRAINING] = torch.tensor(
                np.stack([tally.examples, tally.correct])
            )
            ctx.log("after_training_accuracy", tally.accuracy)
        extras, logs = _detached(ctx.reply), ctx.logged()
        return Update(self.client_id, shared, len(self.data), extras, logs, bool(state)), state

    def _score(self, examples: Examples) -> Tally:
        logits = predict(self.model, examples, self.scoring.batch_size)
        return Tally.of(logits, examples.own_labels, self.scoring.metrics)

    # The same, at Flower's boundary

    def get_properties(self, config: dict[str, Scalar]) -> dict[str, Scalar]:
        return {protocol.CLIENT_ID: self.client_id, protocol.EXAMPLES: len(self.data)}

    def get_parameters(self, config: dict[str, Scalar]) -> NDArrays:
        return protocol.to_arrays(protocol.read_tensors(self.model, self.layout.shared))

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        instruction = Instruction.from_flower(parameters, config, self.layout)
        if protocol.ROUND not in config:
            instruction = replace(instruction, round=self._stand_in_round(parameters))
        update, state = self.run_round(instruction, self._stored_state(config))
        if state:
            self._require_store().save(self.client_id, instruction.round, state)
        return update.to_flower()

    def evaluate(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[float, int, dict[str, Scalar]]:
        instruction = Instruction.from_flower(parameters, config, self.layout)
        if protocol.STATE_VERSION not in config and self.initial_local:
            raise ValueError(f"local tensors are scored only given {protocol.STATE_VERSION!r}")
        tallies = self.assess(instruction, self._stored_state(config))
        plain = json.dumps({name: tally.to_plain() for name, tally in tallies.items()})
        if (own := tallies.get("holdout")) is None:
            return 0.0, 0, {"tallies": plain}
        return own.loss, own.count, {"accuracy": own.accuracy, "tallies": plain}

    def _stand_in_round(self, parameters: NDArrays) -> int:
        """Flower's strategies send no round; the weights then keep batch orders apart."""
        if self.settings.lr_schedule != "constant":
            raise ValueError(f"a learning-rate schedule needs {protocol.ROUND!r} in the config")
        return 1 + sum(zlib.crc32(array.tobytes()) for array in parameters)

    def _stored_state(self, config: Mapping[str, Scalar]) -> Tensors:
        version = int(config.get(protocol.STATE_VERSION, 0))
        return self._require_store().load(self.client_id, version) if version else {}

    def _require_store(self) -> StateStore:
        if self.store is None:
            raise ValueError(f"{type(self).__name__} keeps state: pass store=StateStore(folder)")
        return self.store


def log_mean_loss(ctx: Context, losses: list[float], sizes: list[int]) -> None:
    summed = sum(loss * size for loss, size in zip(losses, sizes, strict=True))
    ctx.log("train_loss", summed / sum(sizes))


def _detached(tensors: Tensors) -> Tensors:
    """Copies, since a hook may have stored a parameter that the next client will overwrite."""
    return {
        name: tensor.detach().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
