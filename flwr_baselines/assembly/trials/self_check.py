"""Checks that a fast path computes the same as the plain path on this machine.

A few small clients are trained both ways, using the method's real first instruction.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from clients import Assignment, Client, Failure, Update, protocol
from clients.engine.plain import Start
from clients.steps.dp_sgd import DpSgd
from clients.steps.options import SpeedOptions
from clients.steps.swap import skipped, swapped
from clients.vector import bytes_of, changing
from clients.weights import read_tensors, write_tensors
from flwr_baselines.assembly.building.client_data import server_set_of
from flwr_baselines.assembly.building.clients import ClientMaker
from flwr_baselines.assembly.building.engine import build_engine
from flwr_baselines.assembly.building.virtual_proxy import VirtualProxy
from partitions import Partition, Share
from strategies import TensorStrategy
from strategies.connection import Connection

# The largest allowed distance between an option's result and the plain result, relative to the
# plain result's norm.
_TOLERANCE = 0.05
_TOLERANCE_BF16 = 0.5
TRIAL_LANES = 2


class _Broken(Exception):
    """The engine caught an error during the trial."""


@dataclass(frozen=True)
class _Found:
    moves: Tensor
    """How the parameters have changed, local ones too."""
    logits: Tensor
    everything: list[Tensor]


class SelfCheck:
    def __init__(
        self, maker: ClientMaker, dp_sgd: DpSgd | None, new_strategy: Callable[[], TensorStrategy]
    ) -> None:
        self._whole, self._dp_sgd, self._new_strategy = maker, dp_sgd, new_strategy

    @cached_property
    def _maker(self) -> ClientMaker:
        """The maker of the trial's clients.

        If the clients' networks differ, only the network of the first instruction is tried.
        """
        whole = self._whole
        if not whole.network.of_clients:
            return whole
        return whole.restricted_to(whole.network.named_by(self._first.client_id, None))

    def fault(self, options: SpeedOptions) -> str | None:
        """Returns why the plain path itself fails under these options, or None if it works."""
        try:
            self._train_small(options, briefly=True)
        except Exception as error:
            return _first_line(error)
        return None

    def disagreement(self, plain: SpeedOptions, trial: SpeedOptions) -> str | None:
        """Returns how the `trial` options fail or differ from `plain`, or None if they agree.

        Lanes must match bit for bit wherever the plain path is deterministic. Other options must be
        within a tolerance.
        """
        briefly = not trial.lanes
        if trial.lanes:
            trial = replace(trial, lanes=TRIAL_LANES)
        try:
            with self._dropout(kept=not briefly):
                expected, found = (self._train_small(each, briefly) for each in (plain, trial))
        except Exception as error:  # Whatever the cause, the run can go on without the option.
            return _first_line(error)
        if trial.lanes and trial.deterministic:
            pairs = zip(found.everything, expected.everything, strict=True)
            alike = len(found.everything) == len(expected.everything) and all(
                bytes_of(ours) == bytes_of(theirs) for ours, theirs in pairs
            )
            return None if alike else "their results differ from the plain path's"
        for what, key in (("update lies", "moves"), ("scores lie", "logits")):
            ours, theirs = getattr(found, key), getattr(expected, key)
            distance = float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))
            if not distance <= (_TOLERANCE_BF16 if trial.precision == "bf16" else _TOLERANCE):
                return f"its {what} {distance:.0%} from the plain one"
        return None

    @cached_property
    def _first(self) -> Assignment:
        """The run's first assignment. A second strategy plans it, as planning changes state."""
        strategy, maker = self._new_strategy(), self._whole
        make_client = partial(maker.on_network, network=None, store=None)
        connection = Connection(
            proxies=[VirtualProxy(k, make_client) for k in range(strategy.clients)],
            # Other sites' sizes are not known here.
            sizes=[max(len(share.train), 1) for share in maker.data.partition.clients],
            poll=lambda asked: {each.client_id: 0.0 for each in asked},
            ask=partial(_ask_in_turn, make_client),
            server_set=server_set_of(maker.data.splits()["server"], maker.data.pool.task),
        )
        strategy.start_with(connection)
        # A sampler may draw nobody.
        return next(each for number in range(1, 100) for each in strategy.plan(number))

    def _train_small(self, options: SpeedOptions, briefly: bool) -> _Found:
        """Trains a few small clients under `options`, and returns the results to compare.

        With `briefly`, two clients take one step each. Otherwise there are enough steps to replay
        each of a lane's CUDA graphs.
        """
        model, size = self._maker.network.model, self._maker.settings.batch_size
        short = max(size - 1, 1)
        sizes = [size, short] if briefly else [2 * size + short, size, short]
        maker = self._small_clients(sizes, briefly)
        if maker is None:
            return _Found(torch.zeros(1), torch.zeros(1), [])
        instruction = self._first.instruction
        before = read_tensors(model, maker.network.layout.roles)
        starts: list[Start] = [(client_id, {}) for client_id in range(len(sizes))]
        everything, moves = [], []
        try:
            with closing(build_engine(maker, options, self._dp_sgd, on_trial=True)) as engine:
                for server_round in (1,) if briefly else (1, 2):
                    trained = engine.train(replace(instruction, round=server_round), starts)
                    for reply, state in trained:
                        if isinstance(reply, Failure) or engine.setbacks:
                            raise _Broken(getattr(reply, "reason", None) or engine.setbacks[0])
                        logs = torch.tensor([*reply.logs.values()], dtype=torch.float64)
                        everything += [*changing(reply.tensors).values(), *reply.extras.values()]
                        everything += [*state.values(), logs]
                        moves += _moves(model, before, reply.tensors, state)
                    starts = [(reply.client_id, state) for reply, state in trained]
                write_tensors(model, before)
                shown = replace(maker.data.pool, indices=maker.data.partition.clients[0].train)
                logits = engine.predict(before, shown, max(len(shown) // 3, 1))
        finally:
            write_tensors(model, before)
        return _Found(torch.cat(moves), logits.double(), [*everything, logits])

    def _small_clients(self, sizes: list[int], briefly: bool) -> ClientMaker | None:
        """Returns a maker of trial clients that have `sizes` examples.

        A server without training data uses its test examples. With neither, it runs no model, and
        the result is None.
        """
        data, rng = self._maker.data, np.random.default_rng(0)
        own = next((share.train for share in data.partition.clients if len(share.train)), None)
        rows = np.arange(len(data.test)) if own is None else own
        if not len(rows):
            return None
        partition = Partition([Share(rng.choice(rows, size), rows[:0]) for size in sizes], rows[:2])
        pool = data.test if own is None else data.pool
        # Under WSM a client of one class would not move at all.
        wsm = self._maker.settings.wsm and not briefly
        return replace(
            self._maker,
            data=replace(data, pool=pool, partition=partition, poisoned={}),
            settings=replace(self._maker.settings, epochs=1, wsm=wsm),
        )

    @contextmanager
    def _dropout(self, kept: bool) -> Iterator[None]:
        """Switches dropout off unless `kept`, because inexact fast paths draw other masks."""
        layers = self._maker.network.model.modules()
        dropping = [m for m in layers if isinstance(m, nn.modules.dropout._DropoutNd) and not kept]
        with swapped(dict.fromkeys(dropping, skipped)):
            yield


def _ask_in_turn(make_client: Callable[[int], Client], asked: list[Assignment]) -> list[Update]:
    return [make_client(each.client_id).reply_to_question(each.instruction, {}) for each in asked]


def _moves(model: nn.Module, before: protocol.Tensors, *after: protocol.Tensors) -> list[Tensor]:
    """Returns the change of each parameter, flattened.

    Local tensors come back in the client's state, under their names with the prefix `local/`.
    """
    found = {name.removeprefix("local/"): t for each in after[::-1] for name, t in each.items()}
    names = [name for name, _ in model.named_parameters() if name in found]
    return [(found[name].to(before[name]) - before[name]).flatten() for name in names]


def _first_line(error: Exception) -> str:
    return str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
