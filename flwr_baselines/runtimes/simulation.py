"""Simulates clients on a pool of workers, in this process or on Ray."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, Protocol

import torch
from flwr.server.client_proxy import ClientProxy
from torch import Tensor

from clients import StateStore, devices
from clients.engine.plain import Engine, Order, Start, Trained
from clients.engine.stacks import StackEngine
from clients.protocol import Assignment, Failure, Tensors, Update, without_transforms
from clients.scoring import Tally
from clients.transforms.uplink import Uplink
from clients.update_stack import StackReply
from clients.vector import Vector, frozen_in
from flwr_baselines.assembly.building.client_data import ClientData
from flwr_baselines.assembly.building.virtual_proxy import VirtualProxy
from flwr_baselines.runtimes.base import Runtime
from flwr_baselines.runtimes.bundling import bundle, turns_per_job
from flwr_baselines.runtimes.worker import Done, Job, Worker

_log = logging.getLogger(__name__)

# Evaluation is cut this finely, so that no worker waits long for the last piece.
_PIECES_PER_WORKER = 8

Planned = tuple[Job, Sequence[int]]
"""A job, and the positions of its clients among the assignments."""


class Pool(Protocol):
    size: int
    remote: bool

    def map(self, jobs: Sequence[Job]) -> Iterator[Done]:
        """What `Worker.do` returns for each job, in their order."""


class LocalPool:
    """A pool of one worker in this process. Tensors stay on their device and are not serialised."""

    size = 1
    remote = False

    def __init__(self, engine: Engine, data: ClientData) -> None:
        self._worker = Worker(engine, data)

    def map(self, jobs: Sequence[Job]) -> Iterator[Done]:
        for job in jobs:
            yield self._worker.do(job.method, job.shared, job.own())


class Simulation(Runtime):
    """The runtime that simulates clients by sending jobs to a pool of workers.

    Client state travels with each job, so workers need no disk and are interchangeable.
    """

    def __init__(
        self, engine: Engine, data: ClientData, uplink: Uplink | None, pool: Pool, store: StateStore
    ) -> None:
        """`engine` is this process's own engine. It trains only if the pool uses it too."""
        self._engine, self._uplink, self._pool, self._store = engine, uplink, pool, store
        self._shares, self._splits = data.partition.clients, data.splits()
        self._scoring, self._device = engine.factory.scoring, data.pool.labels.device
        self._told: set[str] = set()
        self._model_bytes = engine.factory.changing_bytes

    def meet(self) -> tuple[list[ClientProxy], list[int] | None]:
        make_client = partial(self._engine.client, store=self._store)
        everyone = range(len(self._shares))
        sizes = [len(make_client(client_id).data) for client_id in everyone]
        return [VirtualProxy(client_id, make_client) for client_id in everyone], sizes

    def train(self, assignments: Sequence[Assignment]) -> Iterator[Update | Failure]:
        size = self._engine.group_size(len(assignments), self._pool.size)
        results = self._visit("train", assignments, size)
        if (uplink := self._uplink) is not None:
            # Transforms run here, not on the workers, since attackers may need the whole cohort.
            results = uplink.send_cohort(assignments, results, self._stored_state)
            if devices.has_graphs(uplink.device):
                results = _fetched_together(results, size, uplink.device)
        for assignment, (reply, state) in zip(assignments, results, strict=True):
            if state:
                self._store.save(assignment.client_id, assignment.instruction.round, state)
            yield reply

    def can_stack(self, assignments: Sequence[Assignment]) -> bool:
        if not isinstance(self._engine, StackEngine) or self._uplink is not None:
            return False
        if len({id(each.instruction) for each in assignments}) != 1:
            return False
        has_state = any(each.state_version for each in assignments)
        return not has_state and self._engine.trains_as_matrix(assignments[0].instruction)

    def train_in_stacks(self, assignments: Sequence[Assignment]) -> Iterator[StackReply]:
        instruction = assignments[0].instruction
        size = self._engine.group_size(len(assignments), self._pool.size)
        groups = torch.tensor([each.client_id for each in assignments]).split(size)
        # Several small stacks share a call to a Ray worker, as long as no worker is left idle.
        per_job = turns_per_job(self._model_bytes * size) if self._pool.remote else 1
        per_job = min(per_job, math.ceil(len(groups) / self._pool.size))
        jobs = [
            Job("train_as_matrix", instruction, partial(tuple, groups[start : start + per_job]))
            for start in range(0, len(groups), per_job)
        ]
        return chain.from_iterable(self._results(jobs))

    def ask(self, assignments: Sequence[Assignment]) -> Iterator[Update | Failure]:
        return self._visit("answer", assignments, size=1)

    def assess(self, assignments: Sequence[Assignment]) -> dict[int, dict[str, Tally]]:
        results = self._visit("assess", assignments, size=1)
        return {a.client_id: found for a, found in zip(assignments, results, strict=True)}

    def score_holdouts(self, server_round: int, weights: Tensors) -> dict[int, Tally]:
        """Scores all hold-outs in large shared batches. Small ones would waste the device."""
        if not (holdouts := self._splits["holdout"]):
            return {}
        rows, sizes = self.predict([weights], "holdout")[0], [len(s.holdout) for s in self._shares]
        metrics = self._scoring.metrics
        return dict(
            enumerate(holdouts.task.tally_examples(rows, holdouts.own_labels, sizes, metrics))
        )

    def predict(self, models: Sequence[Tensors], split: str, network: int | None = None) -> Tensor:
        # Pieces are whole batches, so the batches are the same for any number of workers.
        examples, batch = len(self._splits[split]), self._scoring.batch_size
        pieces = math.ceil(_PIECES_PER_WORKER * self._pool.size / len(models))
        step = examples if self._pool.size == 1 else batch * math.ceil(examples / batch / pieces)
        jobs = [
            Job("predict", weights, partial(tuple, (split, start, start + step, network)))
            for weights in models
            for start in range(0, examples, step)
        ]
        logits = torch.cat([piece for piece, *_ in self._pool.map(jobs)]).to(self._device)
        return logits.view(len(models), -1, *logits.shape[1:])

    def state_hashes(self, versions: Mapping[int, int]) -> list[str | None]:
        return [self._store.sha256(*each) for each in versions.items()]

    def keep_states(self, client_id: int, versions: Collection[int]) -> None:
        self._store.prune(client_id, versions)

    def _visit(self, method: str, assignments: Sequence[Assignment], size: int) -> Iterator[Any]:
        """Runs a `Worker` method for each client, and yields the results in assignment order."""
        alike = defaultdict(list)
        for position, assignment in enumerate(assignments):
            alike[id(assignment.instruction)].append(position)
        if method == "train" and len(alike) > 1 and self._mixes(assignments):
            planned = list(self._mixed_jobs(assignments, size))
        else:
            each = (self._jobs(method, assignments, own, size) for own in alike.values())
            planned = list(chain.from_iterable(each))
        yield from self._in_order(sorted(planned, key=lambda job: min(job[1])))

    def _mixes(self, assignments: Sequence[Assignment]) -> bool:
        """Whether jobs should mix clients with different models, to fill lanes or save calls."""
        options, frozen = self._engine.options, (a.instruction.tensors for a in assignments)
        pays = turns_per_job(self._model_bytes) > 1 if self._pool.remote else options.lanes > 0
        return pays and options.batch_clients == 1 and len({id(frozen_in(t)) for t in frozen}) == 1

    def _mixed_jobs(self, assignments: Sequence[Assignment], size: int) -> Iterator[Planned]:
        frozen = frozen_in(assignments[0].instruction.tensors)
        shared = Vector.over(frozen or (), [], frozen)
        costs = [len(self._shares[each.client_id].train) for each in assignments]
        per_job = turns_per_job(self._model_bytes) if self._pool.remote else size
        for held in bundle(costs, self._pool.size, per_job):
            orders = partial(self._orders, [assignments[position] for position in held])
            yield Job("train_each", shared, orders, sum(costs[position] for position in held)), held

    def _jobs(
        self, method: str, assignments: Sequence[Assignment], alike: list[int], size: int
    ) -> Iterator[Planned]:
        """Plans the jobs for the positions in `alike`, whose assignments share an instruction."""
        # Group by id, not by which worker is free, so that stacks are the same for any number of
        # workers.
        places = [alike[start : start + size] for start in range(0, len(alike), size)]
        groups = [[assignments[position] for position in own] for own in places]
        costs = [sum(len(self._shares[a.client_id].train) for a in group) for group in groups]
        per_job = turns_per_job(self._model_bytes * len(groups[0])) if self._pool.remote else 1
        for held in bundle(costs, self._pool.size, per_job):
            starts = partial(self._starts, [groups[index] for index in held])
            job = Job(method, groups[0][0].instruction, starts, sum(costs[i] for i in held))
            yield job, [position for index in held for position in places[index]]

    def _in_order(self, planned: Sequence[Planned]) -> Iterator[Any]:
        done: dict[int, Any] = {}
        due = 0
        outcomes = self._results([job for job, _ in planned])
        for (_, positions), results in zip(planned, outcomes, strict=True):
            done.update(zip(positions, chain.from_iterable(results), strict=True))
            while due in done:
                yield done.pop(due)
                due += 1

    def _results(self, jobs: Sequence[Job]) -> Iterator[Any]:
        """Yields the jobs' results, logs the engines' setbacks and adds up the training time."""
        for job, (results, seconds, setbacks) in zip(jobs, self._pool.map(jobs), strict=True):
            for setback in setbacks:
                if (what := setback.partition(":")[0]) not in self._told:
                    self._told.add(what)
                    _log.warning("%s%s.", setback[0].upper(), setback[1:])
            if job.method.startswith("train"):
                self.training_seconds += seconds / self._pool.size
            yield results

    def _orders(self, assignments: Sequence[Assignment]) -> list[Order]:
        (starts,) = self._starts([list(assignments)])
        return [(a.instruction, start) for a, start in zip(assignments, starts, strict=True)]

    def _starts(self, groups: list[list[Assignment]]) -> list[list[Start]]:
        def start(each: Assignment) -> Start:
            return each.client_id, without_transforms(self._stored_state(each))

        return [list(map(start, own)) for own in groups]

    def _stored_state(self, assignment: Assignment) -> Tensors:
        return self._store.load(assignment.client_id, assignment.state_version)


def _fetched_together(
    results: Iterator[Trained], size: int, device: torch.device
) -> Iterator[Trained]:
    """Moves the transforms' states to the CPU, waiting for the GPU once per group of clients."""
    while group := list(islice(results, size)):
        fetched = [
            (reply, {name: tensor.to("cpu", non_blocking=True) for name, tensor in state.items()})
            for reply, state in group
        ]
        if any(state for _, state in fetched):
            torch.zeros((), device=device).item()
        yield from fetched
