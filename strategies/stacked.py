"""The server's half of a round on stacks of updates, with no tensor operation for each client.

A stack holds many clients' updates, as one row for each client. The result is the same as that of
`ComposedStrategy.aggregate`. If a strategy or a part has a hook that looks at single updates, this
path is not used, and the strategy gets its updates one by one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from clients.protocol import Failure, Tensors, Update
from clients.update_stack import (
    StackReply,
    UpdateStack,
    as_stack,
    rows_by_id,
    select_rows,
    single_updates,
)
from clients.vector import changing, frozen_in, to_device
from strategies.asynchronous import AsyncStrategy
from strategies.base import RoundReport, TensorStrategy
from strategies.composed import ComposedStrategy
from strategies.parts import Weighting
from strategies.screening import first_not_finite

_SEE_SINGLE_UPDATES = ("aggregate", "combine", "find_fault", "observe", "client_view")


def takes_stacks(strategy: TensorStrategy) -> bool:
    """Whether `aggregate_stacks` gives the result of this strategy's own `aggregate`."""
    if not isinstance(strategy, ComposedStrategy) or isinstance(strategy, AsyncStrategy):
        return False
    for hook in _SEE_SINGLE_UPDATES:
        if getattr(getattr(strategy, hook), "__func__", None) is not getattr(
            ComposedStrategy, hook
        ):
            return False
    if strategy.filter is not None or strategy.sampler.needs_losses or strategy.expected_extras():
        return False
    return _averages_stacks(strategy.weighting)


def _averages_stacks(weighting: Weighting) -> bool:
    """Whether the weighting has an `average_stacks` that matches its `average`.

    An inherited `average_stacks` does not count if a subclass overrides `average` or `weight`.
    """
    for kind in type(weighting).__mro__:
        if "average_stacks" in vars(kind):
            return kind is not Weighting
        if "average" in vars(kind) or "weight" in vars(kind):
            break
    return False


def aggregate_stacks(
    strategy: TensorStrategy, server_round: int, replies: Iterable[StackReply]
) -> RoundReport:
    """Advance a strategy for which `takes_stacks` holds. The replies come in client id order."""
    assert isinstance(strategy, ComposedStrategy)

    def combine(server_round: int, stacks: Iterator[UpdateStack], report: RoundReport) -> Tensors:
        def mean(floats: Tensors, largest: Tensors) -> Tensors:
            counted = _counted(stacks, Counter(strategy.cohort), largest)
            return strategy.weighting.average_stacks(counted, floats)

        return strategy.weights_from_mean(mean, report)

    report = RoundReport()
    sound = _screened(strategy, server_round, replies, report)
    return strategy.take_server_step(server_round, sound, combine, report)


def _screened(
    strategy: ComposedStrategy,
    server_round: int,
    replies: Iterable[StackReply],
    report: RoundReport,
) -> Iterator[UpdateStack]:
    """Yield the valid stacks. A faulty stack is checked client by client, to name who failed."""
    for reply in replies:
        singles: Iterable[Update | Failure]
        if not isinstance(reply, UpdateStack):
            singles = [reply]
        elif _is_sound(reply, strategy):
            for row in rows_by_id(reply):
                report.answered.append(reply.client_ids[row])
                for name, value in reply.logs[row].items():
                    report.log(name, value, reply.examples[row])
            yield replace(reply, tensors=to_device(reply.tensors, strategy.device))
            continue
        else:
            singles = single_updates(reply, strategy.layout, frozen_in(strategy.weights))
        yield from map(as_stack, strategy.screen_replies(server_round, singles, report))


def _is_sound(stack: UpdateStack, strategy: ComposedStrategy) -> bool:
    if strategy.sizes is not None and (strategy.sizes[stack.client_ids] < stack.examples).any():
        return False
    wanted = [(name, t.shape, t.dtype) for name, t in changing(strategy.weights).items()]
    given = [(name, t.shape[1:], t.dtype) for name, t in stack.tensors.items()]
    return given == wanted and first_not_finite(stack.tensors) is None


def _counted(
    stacks: Iterable[UpdateStack], draws: Counter[int], largest: Tensors
) -> Iterator[UpdateStack]:
    """Repeat each row once per draw, and put the integer buffers' maxima in `largest`."""
    drawn_twice = {client_id for client_id, count in draws.items() if count > 1}
    for position, stack in enumerate(stacks):
        for name, most in largest.items():
            value = stack.tensors[name].amax(0)
            most.copy_(torch.maximum(most, value) if position else value)
        if drawn_twice.isdisjoint(stack.client_ids):
            yield stack
        else:
            counts = [max(draws[client_id], 1) for client_id in stack.client_ids]
            yield select_rows(
                stack, [row for row, count in enumerate(counts) for _ in range(count)]
            )
