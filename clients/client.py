"""The client of FedAvg, and the base of all others."""

import copy
import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar
from torch import Tensor, nn

from clients import protocol
from clients.compatibility.table import conflict_of
from clients.compatibility.traits import Trait
from clients.context import Backward, Context
from clients.examples import Batch, Examples, with_labels_on
from clients.features import evaluating, features_and_logits
from clients.losses import weighted_by_class
from clients.outputs import logits_of
from clients.protocol import Instruction, Tensors, Update
from clients.scoring import Scoring, Tally
from clients.settings import LocalTraining
from clients.state import StateStore
from clients.steps.local_round import LocalRound, score
from clients.steps.step import Stepper
from clients.transforms.uplink import Uplink
from clients.vector import Vector
from clients.weights import Layout, Role, read_tensors


class Client(NumPyClient):
    """Trains `model` on `train` when told to. A method overrides the hooks, or all of `train`.

    The object keeps nothing between rounds, and many clients may take turns with one model.
    What must last goes into `ctx.state`; under Flower's own runtimes that needs a `store`.
    """

    stackable = True
    """Whether `train` is the ordinary one, and `loss` and `adjust_gradients` read only the batch
    and the context's model, parameters, constants, received, extras and config, whatever leading
    axes those have. Each subclass must state it again to train in a stack or in lanes."""
    replayable = False
    """The part of that promise that lanes need: the hooks read nothing else, apart from frozen
    copies. They need not take leading axes, and `train` may be the client's own."""
    uses_model_plainly = True
    """Whether its hooks call the model as `model(inputs)`, and never write to a frozen tensor
    through `.data`. Each subclass may state it again, which spares a comparison of the frozen
    tensors before each client's round."""
    has_own_model = False
    """Whether `load_own_model` makes something other than the global model."""
    holds_all_data = False
    """Whether `data` should be the training examples of all clients together."""
    reads_data_in_loss_only = False
    """Whether its other hooks use nothing of the examples but their number, and what it sends
    comes of one pass of `train`. DP-SGD needs it of each class that overrides such a hook."""
    needs_classes = False
    """Whether it works class by class, and so needs a task with one class for each example."""
    needs_features = False
    """Whether it calls `features_and_logits`, which is then tried before any training."""
    needs_output_rows = False
    """Whether it needs one row of outputs for each example, not one for each token or pixel.
    `needs_features` implies it."""
    needs_sgd = False
    """Whether its rule holds only for the local optimiser SGD."""
    takes_terms = False
    """Whether its own `loss` ends in `task_loss`, and its own `train` takes the ordinary steps.
    A strategy's terms need it of each class that overrides one of those."""
    needs_public_set = False
    """Whether it uses `public_set`."""

    public_set: Examples | None = None
    """The server's examples, which every client may see. A run puts them here if needed."""

    wire_uplink: Uplink | None = None
    """The transforms and the compression that `fit` applies. A run puts its own here."""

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
        # Batches are made where the labels are, so the inputs can stay on the host.
        device = next((parameter.device for parameter in model.parameters()), None)
        self.data = with_labels_on(device, data)
        self.holdout = with_labels_on(device, holdout)
        self.test = with_labels_on(device, test)
        self.client_id = client_id
        self.settings = settings or LocalTraining()
        self.seed = seed
        self.layout = layout or Layout.of(model)
        self.store = store
        if initial_local is None:
            initial_local = read_tensors(model, self.layout.names(Role.LOCAL))
        self.initial_local = initial_local
        self.scoring = scoring or Scoring()
        self.stepper = Stepper()
        """Takes the local steps. An engine puts its own here."""
        if self.needs_classes and not data.task.target_kind.has_classes:
            raise ValueError(self._conflict(Trait.NEEDS_CLASSES, Trait.NO_CLASSES, "this task"))
        if self.needs_sgd and (optimizer := self.settings.optimizer) != "sgd":
            raise ValueError(self._conflict(Trait.NEEDS_SGD, Trait.ADAPTIVE_STEPS, optimizer))

    def _conflict(self, own: Trait, other: Trait, name_of_other: str) -> str:
        return conflict_of(own, other).explain(type(self).__name__, name_of_other)

    # Hooks

    def before_training(self, ctx: Context) -> None:
        """The model holds the global weights."""

    def loss(self, ctx: Context, batch: Batch) -> Tensor:
        """The mean loss of a batch."""
        if any(term.needs_features for term in ctx.terms):
            features, outputs = features_and_logits(ctx.model, batch.inputs)
            return self.task_loss(ctx, outputs, batch, features)
        return self.task_loss(ctx, logits_of(ctx.model, batch.inputs), batch)

    def task_loss(
        self, ctx: Context, outputs: Tensor, batch: Batch, features: Tensor | None = None
    ) -> Tensor:
        """For a `loss` that runs the model itself: the task's, with WSM and the terms, if any."""
        calibrated = outputs = weighted_by_class(outputs, None)
        for term in ctx.terms:
            calibrated = term.calibrate(ctx, calibrated)
        weighted = weighted_by_class(calibrated, ctx.constants.get("class_counts"))
        if protocol.LOSS_SQUARE in ctx.config:
            ctx.log(protocol.LOSS_SQUARE, self.data.task.mean_square_loss(weighted.detach(), batch))
        loss = self.data.task.loss(weighted, batch)
        for term in ctx.terms:
            if (penalty := term.penalty(ctx, batch, outputs, features)) is not None:
                loss = loss + penalty
        return loss

    def fill_gradients(self, ctx: Context, batch: Batch, backward: Backward) -> Tensor:
        """Leave a step's gradients in the parameters, and return the loss to log.

        `backward(batch)` adds the gradients of `loss` to them, and may be called many times.
        """
        return backward(batch)

    def adjust_gradients(self, ctx: Context) -> None:
        """Change `ctx.gradients()` in place, after clipping and before the optimiser's step."""

    def after_training(self, ctx: Context) -> None:
        """The model holds the weights that will be sent."""

    def train(self, ctx: Context) -> None:
        """All local steps of a round."""
        for _ in self.stepper.steps(self, ctx):
            pass

    def load_own_model(self, ctx: Context) -> None:
        """Before personal scores. The model holds the global weights and the local tensors."""

    def own_outputs(self, ctx: Context, batch: Batch) -> Tensor:
        """What personal scores are of."""
        return logits_of(ctx.model, batch.inputs)

    def answer_question(self, ctx: Context) -> None:
        """To a strategy's `ask_clients`, in `ctx.reply`. The model holds the global weights."""

    def personalise(self, ctx: Context) -> None:
        """Fit the final global model to this client: one ordinary local update."""
        ordinary = Client(
            self.model, self.data, client_id=self.client_id, settings=self.settings, seed=self.seed
        )
        ordinary.train(ctx)

    # For the hooks

    def take_steps(self, ctx: Context, parameters: Tensors, **settings: Any) -> None:
        """Ordinary local steps on those parameters alone, with any other settings."""
        other = copy.copy(self)
        other.settings = replace(self.settings, **settings)
        learning = {each: each.requires_grad for each in ctx.model.parameters()}
        chosen = set(parameters.values())
        try:
            for parameter in learning:
                parameter.requires_grad_(parameter in chosen)
            Client.train(other, own := replace(ctx, parameters=parameters, trains_a_part=True))
            ctx.steps = own.steps
        finally:
            for parameter, before in learning.items():
                parameter.requires_grad_(before)

    def batch_gradient(self, ctx: Context, batch: Batch) -> Tensors:
        """Of `loss`, outside a step."""
        return ctx.gradient_of(self.stepper.backward(self, ctx.with_own_logs()), batch)[1]

    def training_loss(self, ctx: Context) -> float:
        """The task's mean loss on all training examples, as a poll gives it."""
        with evaluating(ctx.model):
            return score(self, ctx.data).loss

    # A round, on tensors

    def run_round(self, instruction: Instruction, state: Tensors) -> tuple[Update, Tensors]:
        """Train from `state`; returns the update and the state to store."""
        local_round = LocalRound(self, instruction, state)
        self.before_training(local_round.ctx)
        self.train(local_round.ctx)
        return local_round.finish()

    def assess(self, instruction: Instruction, state: Tensors) -> dict[str, Tally]:
        """Score the global model on the hold-out.

        If the instruction says `own`: this client's own model, on its test share too. If it
        says `personalise`: once more after that. A poll asks for the training examples instead.
        """
        own = instruction.config.get("own")
        splits = {"holdout": self.holdout, "test": self.test if own else None}
        if instruction.config.get(protocol.POLL):
            splits = {protocol.POLL: self.data}
        if not any(splits.values()):
            return {}
        config = {
            key.removeprefix(protocol.FOR_SCORES): value
            for key, value in instruction.config.items()
            if key.startswith(protocol.FOR_SCORES)
        }
        local_round, outputs = LocalRound(self, replace(instruction, config=config), state), None
        if own:
            self.load_own_model(local_round.ctx)
        if own and type(self).own_outputs is not Client.own_outputs:
            outputs = partial(self.own_outputs, local_round.ctx)
        tallies = {name: score(self, each, outputs) for name, each in splits.items() if each}
        if self.holdout and instruction.config.get("personalise"):
            local_round.loader.enter_training_mode()
            self.personalise(local_round.ctx)
            tallies["personalised"] = score(self, self.holdout, outputs)
        return tallies

    def reply_to_question(self, instruction: Instruction, state: Tensors) -> Update:
        local_round = LocalRound(self, instruction, state)
        self.answer_question(local_round.ctx)
        return Update(self.client_id, {}, len(self.data), Vector.copy_of(local_round.ctx.reply))

    # The same, at Flower's boundary

    def get_properties(self, config: dict[str, Scalar]) -> dict[str, Scalar]:
        return {protocol.CLIENT_ID: self.client_id, protocol.EXAMPLES: len(self.data)}

    def get_parameters(self, config: dict[str, Scalar]) -> NDArrays:
        return protocol.to_arrays(read_tensors(self.model, self.layout.shared))

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        instruction = Instruction.from_flower(parameters, config, self.layout)
        if protocol.ROUND not in config:
            instruction = replace(instruction, round=self._stand_in_round(parameters))
        stored = self._stored_state(config)
        if protocol.QUESTION in config:
            return self.reply_to_question(
                instruction, protocol.without_transforms(stored)
            ).to_flower()
        update, state = self.run_round(instruction, protocol.without_transforms(stored))
        if self.wire_uplink is not None:
            update, further = self.wire_uplink.send(instruction, update, stored)
            state = state | further
        if state:
            self._require_store().save(self.client_id, instruction.round, state)
        return protocol.reply_to_flower(update, self.layout, config)

    def evaluate(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[float, int, dict[str, Scalar]]:
        instruction = Instruction.from_flower(parameters, config, self.layout)
        if protocol.STATE_VERSION not in config and self.initial_local:
            raise ValueError(f"local tensors are scored only given {protocol.STATE_VERSION!r}")
        tallies = self.assess(instruction, protocol.without_transforms(self._stored_state(config)))
        plain = json.dumps({name: tally.to_plain() for name, tally in tallies.items()})
        if (own := tallies.get("holdout", tallies.get(protocol.POLL))) is None:
            return 0.0, 0, {"tallies": plain}
        scores = self.data.task.scores_of_tally(own)
        return scores.pop("loss"), own.count, {**scores, "tallies": plain}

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
