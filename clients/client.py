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
    """The client of FedAvg, and the base class for the client of every other method.

    A method overrides some of the hooks, or all of `train`. A round calls them in this order::

        before_training
        train, which for each mini-batch calls
            fill_gradients, which calls loss
            adjust_gradients, followed by the optimiser's step
        after_training

    The object keeps nothing between rounds, and many clients may take turns with one model. Put
    whatever must last into `ctx.state`.

    The Boolean class attributes tell a run what the client needs and which features it can be
    combined with. A subclass does not inherit `stackable`, `replayable` or `uses_model_plainly`. It
    must set them again, because its new code may break their rules.

    Each argument is kept as an attribute of the same name.

    Args:
        model: The network to train. Its weights are overwritten at the start of each round.
        data: The client's training examples.
        holdout: The client's validation examples, if it has any.
        test: The client's share of the test set, on which its own model is scored.
        client_id: The client's id.
        settings: The hyperparameters of local training. The default is `LocalTraining()`.
        seed: The run's seed. Random draws depend on it, on the round and on the client's id.
        layout: The role of each of the model's tensors. The default is `Layout.of(model)`.
        store: Where `fit` saves the client's state. Under Flower's own runtimes, a client that
            keeps state needs a store.
        initial_local: The starting values of the local tensors, which never leave the client. The
            default is the values that `model` has.
        scoring: How the client scores a model. The default is `Scoring()`.

    Raises:
        ValueError: If the class sets `needs_classes` and the task has no classes, or if it sets
            `needs_sgd` and the optimiser is not SGD.
    """

    stackable = True
    """Whether the client can train in a stack, where one pass computes for several clients.

    Set it if `train` is not overridden, and `loss` and `adjust_gradients` read only the batch and
    the context's `model`, `parameters`, `constants`, `received`, `extras` and `config`. The hooks
    must also work when the batch, the parameters and the constants have a leading axis of clients.
    A stackable client can train in lanes too. Each subclass must set it again.
    """
    replayable = False
    """Whether the client can train in lanes, which record a step once and then replay it.

    Set it if `loss` and the two gradient hooks read only what `stackable` allows, `ctx.variables`
    and frozen copies, and never read a tensor's value into Python. The hooks need not handle a
    leading axis of clients, and `train` may be overridden. Each subclass must set it again.
    """
    uses_model_plainly = True
    """Whether the hooks use the model only in ways that cannot hide a change to a frozen tensor.

    Set it if they call the model as `model(inputs)` and never write to a frozen tensor through
    `.data`. That saves a comparison of the frozen tensors before each client's round. Each subclass
    must set it again.
    """
    has_own_model = False
    """Whether the client has a personal model, which `load_own_model` or `own_outputs` gives."""
    holds_all_data = False
    """Whether `data` should be the training examples of all clients together."""
    reads_data_in_loss_only = False
    """Whether `loss` is the only hook that reads the examples, as DP-SGD requires.

    The other hooks may use the number of examples, and what the client sends must come from one
    pass of `train`. To run under DP-SGD, each class that overrides another training hook,
    `run_round` or `fit` must set it.
    """
    needs_classes = False
    """Whether the client works class by class, and so needs one class for each example."""
    needs_features = False
    """Whether the client calls `features_and_logits`. A run then tries that before training."""
    needs_output_rows = False
    """Whether the client needs one row of outputs per example, not one per token or pixel.

    `needs_features` implies it.
    """
    needs_sgd = False
    """Whether the method's rule holds only if the local optimiser is SGD."""
    takes_terms = False
    """Whether the class's own `loss` and `train` still apply the strategy's terms (see `Term`).

    Set it if `loss` ends in `task_loss` and `train` takes the ordinary steps. To run with terms,
    each class that overrides either method must set it.
    """
    needs_public_set = False
    """Whether the client uses `public_set`."""

    public_set: Examples | None = None
    """The server's examples, which every client may see. A run sets it if `needs_public_set`."""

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
        """The object that takes the local steps. An engine replaces it with its own."""
        if self.needs_classes and not data.task.target_kind.has_classes:
            raise ValueError(self._conflict(Trait.NEEDS_CLASSES, Trait.NO_CLASSES, "this task"))
        if self.needs_sgd and (optimizer := self.settings.optimizer) != "sgd":
            raise ValueError(self._conflict(Trait.NEEDS_SGD, Trait.ADAPTIVE_STEPS, optimizer))

    def _conflict(self, own: Trait, other: Trait, name_of_other: str) -> str:
        return conflict_of(own, other).explain(type(self).__name__, name_of_other)

    # Hooks

    def before_training(self, ctx: Context) -> None:
        """Prepare for a round's local steps. By default it does nothing.

        The model holds the global weights. This is the place to read `ctx.state`, and to fill
        `ctx.constants` and `ctx.variables`.

        Args:
            ctx: The context of this round.
        """

    def loss(self, ctx: Context, batch: Batch) -> Tensor:
        """Compute the loss to minimise on one mini-batch.

        By default it runs the model and passes the outputs to `task_loss`.

        Args:
            ctx: The context of this round. Run `ctx.model`, not `self.model`.
            batch: The mini-batch.

        Returns:
            The mean loss as a scalar tensor. In a stack of K clients it has the shape (K,).
        """
        if any(term.needs_features for term in ctx.terms):
            features, outputs = features_and_logits(ctx.model, batch.inputs)
            return self.task_loss(ctx, outputs, batch, features)
        return self.task_loss(ctx, logits_of(ctx.model, batch.inputs), batch)

    def task_loss(
        self, ctx: Context, outputs: Tensor, batch: Batch, features: Tensor | None = None
    ) -> Tensor:
        """Compute the task's loss from the model's outputs, with the strategy's terms.

        Call it from a `loss` that runs the model itself. It also applies the re-weighted softmax
        (WSM) if `settings.wsm` is on.

        Args:
            ctx: The context of this round.
            outputs: The model's outputs. In classification, logits of shape (batch, classes).
            batch: The mini-batch that the outputs are for.
            features: The input of the model's head. Required if a term sets `needs_features`.

        Returns:
            The mean loss of the batch, plus each term's penalty.
        """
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
        """Compute one step's gradients, and leave them in the parameters' `grad`.

        By default it calls `backward(batch)` once. Override it for a step that needs several
        passes, or a gradient at other weights.

        Args:
            ctx: The context of this round.
            batch: The mini-batch.
            backward: A function that takes a batch, adds the gradients of `loss` to the parameters'
                `grad`, and returns the loss. It may be called many times.

        Returns:
            The loss to log for this step.
        """
        return backward(batch)

    def adjust_gradients(self, ctx: Context) -> None:
        """Change the gradients in place before the optimiser's step. By default it does nothing.

        It is called after gradient clipping, under `torch.no_grad()`.

        Args:
            ctx: The context of this round. `ctx.gradients()` gives the gradients.
        """

    def after_training(self, ctx: Context) -> None:
        """Finish a round after its local steps. By default it does nothing.

        The model holds the weights that will be sent. This is the place to fill `ctx.reply` and
        `ctx.state`. It is called under `torch.no_grad()`.

        Args:
            ctx: The context of this round.
        """

    def train(self, ctx: Context) -> None:
        """Take all the local steps of a round, one for each mini-batch of `ctx.data`.

        Override it for a method with several phases. `take_steps` runs one such phase.

        Args:
            ctx: The context of this round.
        """
        for _ in self.stepper.steps(self, ctx):
            pass

    def load_own_model(self, ctx: Context) -> None:
        """Load the client's personal model into `ctx.model`, before that model is scored.

        When it is called, the model holds the global weights and the client's local tensors. By
        default it does nothing. A class that overrides it should set `has_own_model`.

        Args:
            ctx: The context of the scoring. Changes to `ctx.state` are not stored.
        """

    def own_outputs(self, ctx: Context, batch: Batch) -> Tensor:
        """Compute the outputs of the client's personal model, from which its scores are taken.

        Override it if the prediction is not simply the output of `ctx.model`.

        Args:
            ctx: The context of the scoring, after `load_own_model`.
            batch: The examples to score.

        Returns:
            The outputs. In classification, logits of shape (batch, classes).
        """
        return logits_of(ctx.model, batch.inputs)

    def answer_question(self, ctx: Context) -> None:
        """Answer a strategy's `ask_clients` by putting tensors into `ctx.reply`.

        The model holds the weights that the question is about, by default the global ones. Nothing
        is trained or stored. By default the answer is empty.

        Args:
            ctx: The context of the question.
        """

    def personalise(self, ctx: Context) -> None:
        """Fine-tune the final global model on this client's data, for the personalised scores.

        By default it runs one round of ordinary local training, without a subclass's hooks.

        Args:
            ctx: The context of the scoring. Train `ctx.model` in place.
        """
        ordinary = Client(
            self.model, self.data, client_id=self.client_id, settings=self.settings, seed=self.seed
        )
        ordinary.train(ctx)

    # Helpers that the hooks may call

    def take_steps(self, ctx: Context, parameters: Tensors, **settings: Any) -> None:
        """Run ordinary local training on some of the parameters, and keep the others fixed.

        Args:
            ctx: The context of this round. The steps are added to `ctx.steps`.
            parameters: The parameters to train, by name.
            **settings: Fields of `LocalTraining` to change for these steps, such as `epochs=5`.
        """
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
        """Compute the gradient of `loss` on a batch, without taking a step.

        The parameters' `grad` and the round's logs stay as they were.

        Args:
            ctx: The context of this round.
            batch: The examples to take the gradient on.

        Returns:
            The gradient of each parameter that has one, by name.
        """
        return ctx.gradient_of(self.stepper.backward(self, ctx.with_own_logs()), batch)[1]

    def training_loss(self, ctx: Context) -> float:
        """Compute the task's mean loss of the current model on all of `ctx.data`.

        The model runs in evaluation mode, without augmentation, terms or WSM. A client reports the
        same loss when a sampler polls it.

        Args:
            ctx: The context of this round.

        Returns:
            The mean loss.
        """
        with evaluating(ctx.model):
            return score(self, ctx.data).loss

    # A round, on tensors

    def run_round(self, instruction: Instruction, state: Tensors) -> tuple[Update, Tensors]:
        """Run one round: load the instruction's model, call the hooks, and build the update.

        Args:
            instruction: The server's message.
            state: The state from the client's last round. It is empty in the first.

        Returns:
            The update to send, and the state to store.
        """
        local_round = LocalRound(self, instruction, state)
        self.before_training(local_round.ctx)
        self.train(local_round.ctx)
        return local_round.finish()

    def assess(self, instruction: Instruction, state: Tensors) -> dict[str, Tally]:
        """Score a model on the client's examples. By default, the global model on the hold-out.

        Keys of the instruction's config ask for other scores:

        - `own` scores the client's personal model, on its share of the test set too.
        - `personalise` scores on the hold-out once more, after calling `personalise`.
        - `poll` scores on the training examples instead.

        Args:
            instruction: The server's message, with the model.
            state: The client's stored state.

        Returns:
            A tally under each of "holdout", "test", "personalised" and "poll" that was asked for
            and for which the client has examples.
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

    # A round, on Flower's arrays

    def get_properties(self, config: dict[str, Scalar]) -> dict[str, Scalar]:
        """Tell Flower the client's id and its number of training examples.

        Args:
            config: Not used.

        Returns:
            A dictionary with the keys `client_id` and `examples`.
        """
        return {protocol.CLIENT_ID: self.client_id, protocol.EXAMPLES: len(self.data)}

    def get_parameters(self, config: dict[str, Scalar]) -> NDArrays:
        """Give Flower the model's shared tensors.

        Args:
            config: Not used.

        Returns:
            One array for each name in `layout.shared`, in that order.
        """
        return protocol.to_arrays(read_tensors(self.model, self.layout.shared))

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Run one round for Flower, and save the client's new state in `store`.

        If the config marks the message as a question, the client answers it and does not train.

        Args:
            parameters: The model's shared tensors, then any extras.
            config: The server's settings. `server_round` is the round, and `state_version` is the
                round whose stored state to start from.

        Returns:
            The update's arrays, its number of examples, and its metrics.

        Raises:
            ValueError: If the client keeps state but has no `store`, or if it has a learning-rate
                schedule but the config names no round.
        """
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
        """Score a model for Flower, as `assess` does.

        Args:
            parameters: The model's shared tensors, then any extras.
            config: The server's settings, as for `fit`.

        Returns:
            The loss, the number of examples, and the other scores. They are those of the hold-out,
            or of the training examples in a poll. Without such examples, the two numbers are 0. The
            metric `tallies` holds all tallies as JSON.

        Raises:
            ValueError: If the model has local tensors but the config has no `state_version`.
        """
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
        """Derive a round number from the weights, because Flower's strategies send none.

        The order of the batches depends on the round, and must differ from one round to the next.
        """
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
