"""The local step as a CUDA graph: one launch in place of hundreds.

A graph replays kernels on fixed addresses. So each client's tensors are copied into seats that
never move, and only clients whose hooks are pure functions of those tensors can use it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from clients.context import Context
from clients.examples import Batch
from clients.optimiser import LocalOptimiser
from clients.protocol import Tensors
from clients.step import Objective, Step, Stepper

Replay = Callable[[], Tensor]
Recorder = Callable[[Replay, torch.device], Replay]

_SEATED = ("constants", "received", "extras")


class CudaRecorder:
    """Its graphs share one memory pool, so a result must be copied before the next replay."""

    def __init__(self) -> None:
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def __call__(self, function: Replay, device: torch.device) -> Replay:
        with torch.cuda.device(device), torch.random.fork_rng([device]):
            # Libraries pick their kernels and workspaces on first use, which capture forbids.
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):
                    function()
            torch.cuda.current_stream().wait_stream(side)
            graph, pool = torch.cuda.CUDAGraph(), self._graphs[0].pool() if self._graphs else None
            # The checkpoint thread may be copying weights to the host meanwhile.
            with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                result = function()
        self._graphs.append(graph)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@dataclass
class _Seat:
    ctx: Context
    graphs: dict[Hashable, tuple[Batch, Replay]] = field(default_factory=dict)


class GraphedStepper(Stepper):
    """For SGD. A graph has its learning rate built in, so a new rate records them all anew."""

    def __init__(
        self, make_recorder: Callable[[], Recorder] = CudaRecorder, **options: Any
    ) -> None:
        super().__init__(**options)
        self._make_recorder = make_recorder
        self._recorded_for: Hashable = None
        self._optimisers: dict[Hashable, LocalOptimiser] = {}
        self._seats: dict[Hashable, _Seat] = {}

    def start(self, objective: Objective, ctx: Context) -> Step:
        fixed = type(objective), objective.settings, ctx.lr, tuple(ctx.config.items())
        if fixed != self._recorded_for:
            self._recorded_for, self._optimisers, self._seats = fixed, {}, {}
            self._record = self._make_recorder()
        whose = _addresses(ctx.parameters)
        optimiser = self._optimisers.setdefault(whose, LocalOptimiser(objective.settings, ctx.lr))
        for velocity in optimiser.velocities(ctx.parameters):
            velocity.zero_()
        seated: list[Any] = [None, None]

        def step(ctx: Context, batch: Batch) -> Tensor:
            if seated[0] is not ctx:
                seated[:] = ctx, self._seat(whose, ctx)
            seat: _Seat = seated[1]
            form = batch.inputs.shape, batch.mask is None
            if form not in seat.graphs:
                seat.graphs[form] = self._graph(objective, seat.ctx, batch, optimiser)
            fixed_batch, replay = seat.graphs[form]
            for name, tensor in vars(batch).items():
                if tensor is not None:
                    getattr(fixed_batch, name).copy_(tensor)
            ctx.steps += 1
            return replay().clone()

        return step

    def _seat(self, whose: Hashable, ctx: Context) -> _Seat:
        shapes = tuple((n, t.shape) for kind in _SEATED for n, t in getattr(ctx, kind).items())
        key = whose, _addresses(ctx.parameters), shapes
        if key not in self._seats:
            copies: Any = {k: {n: t.clone() for n, t in getattr(ctx, k).items()} for k in _SEATED}
            self._seats[key] = _Seat(replace(ctx, **copies, state={}, _logs={}))
        for kind in _SEATED:
            if given := getattr(ctx, kind):
                fixed = getattr(self._seats[key].ctx, kind)
                torch._foreach_copy_([fixed[name] for name in given], list(given.values()))
        return self._seats[key]

    def _graph(
        self, objective: Objective, ctx: Context, batch: Batch, optimiser: LocalOptimiser
    ) -> tuple[Batch, Replay]:
        fixed = Batch(
            batch.inputs.clone(),
            batch.labels.clone(),
            None if batch.mask is None else batch.mask.clone(),
        )
        changing = [*ctx.model.state_dict().values(), *optimiser.velocities(ctx.parameters)]
        before = [tensor.clone() for tensor in changing]
        replay = self._record(
            lambda: self.step(objective, optimiser, ctx, fixed), fixed.labels.device
        )
        torch._foreach_copy_(changing, before)  # Warming up has taken real steps.
        if ctx._logs:
            raise ValueError("a step that logs values cannot be replayed")
        return fixed, replay


def _addresses(parameters: Tensors) -> Hashable:
    return tuple((tensor.data_ptr(), tensor.shape) for tensor in parameters.values())
