"""A lane's local steps. They equal the plain engine's, but each is one replay of a CUDA graph.

Where it can, the graph also builds its own batch.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from clients.batch import Inputs, tensors_in
from clients.context import Context, logs_of
from clients.engine.device_batcher import DeviceBatcher, can_batch_on_device
from clients.engine.graphs import Graphs, StaticTensors, Unreplayable, versions
from clients.examples import Batch, Examples, class_count, own_rows, predict_by_batch
from clients.steps.options import SpeedOptions
from clients.steps.step import Objective, Stepper
from clients.vector import Tensors, copy_into

Logs = dict[str, list[Tensor]]
Names = tuple[str, ...] | None
"""The keys of a batch's inputs, if those are a dictionary."""

# The most `Form`s that a lane keeps between clients. Ditto needs two. A method whose config changes
# every round needs a new one each round.
MOST_FORMS = 4
_STATIC_KINDS = ("received", "extras", "constants")


def _frozen(name: str) -> Any:
    def refuse(ctx: Context) -> NoReturn:
        raise Unreplayable(f"a step reads ctx.{name}, which a graph would freeze")

    return property(refuse, lambda ctx, value: None)


class _StaticContext(Context):
    """What the hooks of a recorded step may see."""

    round, client_id, lr, steps = map(_frozen, ("round", "client_id", "lr", "steps"))
    data, state, reply = map(_frozen, ("data", "state", "reply"))


class _Step(NamedTuple):
    key: Hashable
    is_unusual: bool
    """Whether the batch is smaller than a full one, or its sequences are shorter."""
    work: Callable[..., Logs]
    inputs: tuple[Tensor, ...]


class Form:
    """The static tensors and the optimiser that a recorded step works on.

    Rounds share a form, and so its graphs, if their steps differ only in those tensors' values.
    """

    def __init__(
        self, stepper: Stepper, objective: Objective, ctx: Context, **static_tensors: Any
    ) -> None:
        settings, labels = objective.settings, ctx.data.labels
        self.stepper, self.objective = stepper, objective
        self.logs: Logs = {}
        self.ctx = ctx
        if static_tensors:
            apart = ctx.with_own_logs(**static_tensors)
            self.ctx = _StaticContext(**{f.name: getattr(apart, f.name) for f in fields(apart)})
            self.logs = logs_of(self.ctx)
        self.batcher = DeviceBatcher(ctx.data, settings) if can_batch_on_device(ctx.data) else None
        self.totals = labels.new_zeros(2, dtype=torch.float64)
        """The loss summed over examples, and their number."""
        changes = bool(static_tensors) and settings.lr_schedule != "constant"
        self.rate = labels.new_zeros((), dtype=torch.float64) if changes else None
        lr = ctx.lr if self.rate is None else self.rate
        self.optimiser = stepper.optimiser(settings, ctx, lr)

    def start(self) -> None:
        self.optimiser.start()
        self.totals.zero_()

    def own_cuts(
        self,
        rows: NDArray[np.int64],
        order_rng: np.random.Generator,
        augment_rng: np.random.Generator,
    ) -> Iterator[_Step]:
        """The steps of a client with those rows of the dataset. Each cuts its own batch."""
        assert self.batcher is not None
        full = self.objective.settings.batch_size
        for size in self.batcher.sizes(rows, order_rng, augment_rng):
            yield _Step(size, size < full, partial(self._cut_and_step, self.batcher, size), ())

    def _cut_and_step(self, batcher: DeviceBatcher, size: int) -> Logs:
        return self._step(batcher.cut(size))

    def step_on(self, names: Names, labels: Tensor, *inputs: Tensor) -> Logs:
        return self._step(Batch(_named(names, inputs), labels))

    def _step(self, batch: Batch) -> Logs:
        """Take one step, and return what the hooks have logged in a static context."""
        static = [
            getattr(self.ctx, kind) for kind in _STATIC_KINDS if type(self.ctx) is _StaticContext
        ]
        before = versions(static)
        self.logs.clear()
        loss = self.stepper.step(self.objective, self.optimiser, self.ctx, batch)
        if versions(static) != before:
            raise Unreplayable("a step writes to the context's constants, extras or received")
        self.totals[0].add_(loss, alpha=len(batch.labels))
        self.totals[1].add_(len(batch.labels))
        return dict(self.logs)


class LaneStepper(Stepper):
    def __init__(
        self, options: SpeedOptions, own_hooks: list[str], model: nn.Module, graphs: Graphs
    ) -> None:
        super().__init__(options, own_hooks)
        self._model, self._layers, self._graphs = model, list(model.modules()), graphs
        self.static = StaticTensors()
        self._forms: dict[Hashable, Form] = {}
        self.last_form: Form | None = None

    def make_room(self) -> None:
        """Drop all forms if there are too many. Call it between clients, when none is in use."""
        if len(self._forms) > MOST_FORMS:
            self.release()

    def release(self) -> None:
        self._graphs.release()
        self.static, self._forms, self.last_form = StaticTensors(), {}, None

    def steps(self, objective: Objective, ctx: Context) -> Iterator[None]:
        form = (
            self._make_static(objective, ctx)
            if self._graphs.enabled
            else Form(self, objective, ctx)
        )
        self.last_form = form
        for _ in self.replay(form, ctx.lr, self._steps_of(form, ctx), logs_of(ctx)):
            ctx.steps += 1
            yield
        if form.ctx is not ctx:
            copy_into(ctx.variables, form.ctx.variables)

    def replay(self, form: Form, lr: float, steps: Iterator[_Step], logs: Logs) -> Iterator[None]:
        """A round's steps, once the client's tensors are loaded. It pauses after each step."""
        if form.rate is not None:
            form.rate.fill_(lr)
        self._graphs.run((form, "start", form.optimiser.moments_held), form.start)
        for key, is_unusual, work, inputs in steps:
            logged = self._graphs.run((form, key), work, *inputs, optional=is_unusual)
            for name, values in logged.items():
                logs.setdefault(name, []).extend(value.clone() for value in values)
            yield
        logs.setdefault("train_loss", []).append(torch.div(*form.totals.unbind()))

    @torch.no_grad()
    def predict(self, model: nn.Module, examples: Examples, batch_size: int) -> Tensor:
        def logits(names: Names, *inputs: Tensor) -> Tensor:
            return self.logits(model, Batch(_named(names, inputs), examples.labels))

        def replayed(batch: Batch) -> Tensor:
            names, inputs = _names_in(batch.inputs), tensors_in(batch.inputs)
            if not _is_full(batch, examples, batch_size):
                self._graphs.before_python()
                return logits(names, *inputs)
            return self._graphs.run((key, names), partial(logits, names), *inputs).clone()

        model.eval()
        key = "predict", self._modes()
        return predict_by_batch(examples, batch_size, replayed)

    def _modes(self) -> Hashable:
        return tuple([layer.training for layer in self._layers])

    def _steps_of(self, form: Form, ctx: Context) -> Iterator[_Step]:
        rng, settings = ctx.stream("batches"), form.objective.settings
        if form.batcher is not None:
            yield from form.own_cuts(own_rows(ctx.data), *rng.spawn(2))
            return
        self._graphs.before_python()
        for batch in ctx.data.shuffled(settings, rng):
            names, full = _names_in(batch.inputs), _is_full(batch, ctx.data, settings.batch_size)
            tensors = batch.labels, *tensors_in(batch.inputs)
            yield _Step(names, not full, partial(form.step_on, names), tensors)
            self._graphs.before_python()

    def _make_static(self, objective: Objective, ctx: Context) -> Form:
        """Copy this client's tensors into the static tensors of the form that fits it."""
        settings, data = objective.settings, ctx.data
        if ctx.model is not self._model:
            raise Unreplayable("a hook has replaced ctx.model")
        if any(tensor.device != data.labels.device for tensor in ctx.constants.values()):
            raise Unreplayable("ctx.constants has a tensor on the host, which a graph would freeze")
        given = {kind: getattr(ctx, kind) for kind in _STATIC_KINDS} | {
            "constants": _one_length(ctx)
        }
        given["variables"] = ctx.variables
        taken = {kind: self.static.take(kind, tensors) for kind, tensors in given.items()}
        for name, target in taken["variables"][1].items():
            target.requires_grad_(ctx.variables[name].requires_grad)
        key = (
            (type(objective), settings, settings.lr_schedule == "constant" and ctx.lr),
            (repr(ctx.terms), *ctx.config.items(), *(form for form, _ in taken.values())),
            tuple([(name, id(p), p.requires_grad) for name, p in ctx.parameters.items()]),
            self._modes(),
            can_batch_on_device(data)
            and tuple(map(id, (data.inputs, data.labels, data.prepare, data.augment))),
        )
        if (form := self._forms.get(key)) is None:
            static_tensors = {kind: static for kind, (_, static) in taken.items()}
            form = self._forms[key] = Form(self, objective, ctx, **static_tensors)
        form.objective = objective
        return form


def _is_full(batch: Batch, examples: Examples, batch_size: int) -> bool:
    """Whether the batch has the full size and, for sequences, the full length.

    A batch of sequences is cut to its longest sequence, which nearly always fills the window.
    """
    if len(batch.labels) < batch_size:
        return False
    given, stored = tensors_in(batch.inputs)[0], tensors_in(examples.inputs)[0]
    return examples.lengths is None or given.shape[1] == stored.shape[1]


def _names_in(inputs: Inputs) -> Names:
    return None if isinstance(inputs, Tensor) else tuple(inputs)


def _named(names: Names, tensors: tuple[Tensor, ...]) -> Inputs:
    return tensors[0] if names is None else dict(zip(names, tensors, strict=True))


def _one_length(ctx: Context) -> Tensors:
    """Return the constants with the class counts padded by zeros, so all clients share a form."""
    if (counts := ctx.constants.get("class_counts")) is None:
        return ctx.constants
    missing = max(class_count(ctx.data) - counts.shape[-1], 0)
    return ctx.constants | {"class_counts": functional.pad(counts, (0, missing))}
