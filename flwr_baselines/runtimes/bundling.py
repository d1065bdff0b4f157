"""Bundles a cohort into jobs, because a call to a Ray worker costs as much as a few small steps."""

import heapq
from collections.abc import Sequence

# The most bytes that a job may return. It bounds the memory of results that wait their turn.
_JOB_BYTES = 16_000_000
_MOST_PER_JOB = 32


def turns_per_job(bytes_per_turn: int) -> int:
    return min(max(_JOB_BYTES // max(bytes_per_turn, 1), 1), _MOST_PER_JOB)


def bundle(costs: Sequence[int], workers: int, per_job: int) -> list[list[int]]:
    """Groups the positions in `costs` into jobs of similar total cost.

    Each window of `workers * per_job` positions is shared among the workers, the costliest first.
    """
    jobs = []
    for start in range(0, len(costs), workers * per_job):
        window = range(start, min(start + workers * per_job, len(costs)))
        loads: list[tuple[int, int, list[int]]] = [(0, worker, []) for worker in range(workers)]
        for position in sorted(window, key=lambda position: -costs[position]):
            load, worker, held = loads[0]
            heapq.heapreplace(loads, (load + costs[position], worker, [*held, position]))
        jobs += sorted(sorted(held) for _, _, held in loads if held)
    return jobs
