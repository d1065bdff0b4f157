"""The search for the subset of models whose mean logits cost least, in bounded memory."""

from collections.abc import Callable
from itertools import combinations

import torch
from torch import Tensor

Cost = Callable[[Tensor, Tensor], Tensor]
Subset = tuple[int, ...]
# Ordered as the tie rule asks: the lower cost, then the larger subset, then the lower members.
Ranked = tuple[float, int, Subset]

_EXAMPLES_PER_BLOCK = 256
# On a CPU a block should stay in cache; a GPU wants few, large ones.
_VALUES_PER_BLOCK = {"cpu": 2**17, "cuda": 2**24}


def best_subset(logits: Tensor, labels: Tensor, cost: Cost, exhaustive_up_to: int) -> Subset:
    """Return the positions in `logits` (models × examples × classes) of the best subset.

    With more than `exhaustive_up_to` models, the result is a local optimum. It is no worse than all
    models together, or than the best model alone.
    """
    # Finite weights can still overflow, and one such model would poison every sum.
    usable = [i for i, own in enumerate(logits) if own.isfinite().all()]
    if not usable:
        return tuple(range(len(logits)))
    members = range(len(usable))
    labels = labels.to(logits.device)

    def best_of(subsets: list[Subset]) -> Ranked:
        costs = _costs(logits, usable, labels, subsets, cost)
        return min((c, -len(subset), subset) for c, subset in zip(costs, subsets, strict=True))

    if len(members) <= exhaustive_up_to:
        best = best_of([s for size in members for s in combinations(members, size + 1)])
    else:
        starts = best_of([tuple(members)]), best_of([(member,) for member in members])
        best = min(_climb(start, members, best_of) for start in starts)
    return tuple(usable[member] for member in best[2])


def _climb(best: Ranked, members: range, best_of: Callable[[list[Subset]], Ranked]) -> Ranked:
    """Add or drop the one model that helps most, until none does."""
    while True:
        neighbours = [tuple(sorted(set(best[2]) ^ {member})) for member in members]
        challenger = best_of([subset for subset in neighbours if subset])
        if challenger >= best:
            return best
        best = challenger


def _costs(
    logits: Tensor, usable: list[int], labels: Tensor, subsets: list[Subset], cost: Cost
) -> list[float]:
    _, examples, classes = logits.shape
    # In float64, sums of float32 logits are exact in practice, so equal models tie exactly.
    rows = [[member in subset for member in range(len(usable))] for subset in map(set, subsets)]
    membership = torch.tensor(rows, dtype=torch.float64, device=logits.device)
    sizes = membership.sum(dim=1, keepdim=True)
    totals = torch.zeros(len(subsets), dtype=torch.float64, device=logits.device)
    budget = _VALUES_PER_BLOCK.get(logits.device.type, _VALUES_PER_BLOCK["cpu"])
    step = max(budget // (classes * _EXAMPLES_PER_BLOCK), 1)
    for start in range(0, examples, _EXAMPLES_PER_BLOCK):
        block = slice(start, start + _EXAMPLES_PER_BLOCK)
        # Examples last, so that reductions over a few classes still vectorise.
        own = logits[usable, block].transpose(1, 2).double().flatten(1)
        for first in range(0, len(subsets), step):
            some = slice(first, first + step)
            means = (membership[some] @ own).div_(sizes[some])
            totals[some] += cost(means.view(len(means), classes, -1), labels[block])
    return totals.tolist()
