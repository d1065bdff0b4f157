"""One client's round on a model: what comes before its hooks, and what after."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from clients import protocol
from clients.context import Context
from clients.examples import Batch, Examples, class_counts, predict_by_batch
from clients.generation import with_answers
from clients.promises import declares
from clients.protocol import Instruction, Tensors, Update
from clients.scoring import Scoring, Tally
from clients.settings import LocalTraining
from clients.steps.step import Stepper
from clients.steps.weight_loader import WeightLoader
from clients.terms import terms_in
from clients.vector import Vector, make_views, send, to_device
from clients.weights import Layout, doubt_frozen

_LOCAL = "local/"


class Participant(Protocol):
    """What a local round needs of a `Client`."""

    model: nn.Module
    data: Examples
    holdout: Examples | None
    client_id: int
    settings: LocalTraining
    seed: int
    layout: Layout
    initial_local: Tensors
    scoring: Scoring
    stepper: Stepper

    def after_training(self, ctx: Context) -> None: ...


def uses_model_plainly(client: Participant) -> bool:
    return declares(type(client), "uses_model_plainly")


class LocalRound:
    """The work before and after a client's hooks in one round.

    Creating it loads the client's weights into the model, seeds the global random generators, and
    builds the context.
    """

    def __init__(
        self,
        client: Participant,
        instruction: Instruction,
        state: Tensors,
        loader: WeightLoader | None = None,
    ) -> None:
        self.client = client
        self.loader = loader = loader or WeightLoader(client.model, client.layout)
        device = loader.device
        own = {name: tensor.clone() for name, tensor in to_device(state, device).items()}
        stored = {n: own.pop(_LOCAL + n) for n in client.initial_local if _LOCAL + n in own}
        # Stored values are loaded last, so they win if a tied tensor was stored under only one
        # name.
        local = {n: first for n, first in client.initial_local.items() if n not in stored} | stored
        self.ctx = Context(
            round=instruction.round,
            client_id=client.client_id,
            seed=client.seed,
            lr=client.settings.rate(instruction.round),
            model=client.model,
            parameters={name: p for name, p in loader.parameters.items() if p.requires_grad},
            data=client.data,
            received=loader.load(to_device(instruction.tensors, device), local),
            extras=make_views(to_device(instruction.extras, device)),
            config=protocol.with_settings_restored(instruction.config),
            state=own,
            buffers=loader.buffers,
            terms=terms_in(instruction.config),
        )
        if not uses_model_plainly(client):
            doubt_frozen(client.model)
        loader.enter_training_mode()
        # The client before this one may have failed in the middle of a step.
        for parameter in loader.parameters.values():
            parameter.grad = None
        loader.seed_globals(self.ctx.stream("globals"))
        if client.settings.wsm:
            self.ctx.constants["class_counts"] = send(class_counts(client.data), device)
        for term in self.ctx.terms:
            term.before_training(self.ctx)

    def finish(self) -> tuple[Update, Tensors]:
        """The update and the state to store."""
        update, state = self.finish_without_waiting()
        update.logs.update(self.ctx.logged())
        return update, state

    def finish_without_waiting(self) -> tuple[Update, Tensors]:
        """Like `finish`, but with empty logs, since a GPU may still be computing their values."""
        client, ctx = self.client, self.ctx
        with torch.no_grad():
            client.after_training(ctx)
        shared = self.loader.read_shared()
        own = client.model.state_dict() if client.initial_local else {}
        # Copies, since a hook may have stored a parameter that the next client will overwrite.
        state = Vector.copy_of({**ctx.state, **{_LOCAL + n: own[n] for n in client.initial_local}})
        if client.scoring.after_training and client.holdout:
            tally = score(client, client.holdout)
            ctx.reply[protocol.AFTER_TRAINING] = torch.tensor(
                np.stack([tally.examples, tally.correct])
            )
            ctx.log("after_training_accuracy", tally.accuracy)
        extras = Vector.copy_of(ctx.reply)
        examples = len(client.data) if ctx.counted_examples is None else ctx.counted_examples
        return Update(client.client_id, shared, int(examples), extras, {}, bool(state)), state


@torch.no_grad()
def score(
    client: Participant, examples: Examples, outputs: Callable[[Batch], Tensor] | None = None
) -> Tally:
    """Score the client's current model on the examples, or score what `outputs` returns."""
    scoring = client.scoring
    if outputs is None:
        logits = client.stepper.predict(client.model, examples, scoring.batch_size)
    else:
        client.model.eval()
        logits = predict_by_batch(examples, scoring.batch_size, outputs)
    if examples is not client.data:  # Of the training examples, only the loss is ever wanted.
        logits = with_answers(logits, client.model, examples, scoring)
    labels, sizes = examples.own_labels, [len(examples)]
    return examples.task.tally_examples(logits, labels, sizes, scoring.metrics)[0]
