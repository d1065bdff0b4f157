"""How many examples each client gets. Quantity skew follows Li et al. 2022, arXiv 2102.02079."""

from fractions import Fraction
from functools import cache

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@cache
def exact(share: float) -> Fraction:
    """Return a share as the exact decimal that was typed.

    Then ⌊90·(1 − 0.3)⌋ is 63, where binary floats give 62.
    """
    return Fraction(str(share))


def require_floor(examples: int, clients: int, floor: int) -> None:
    if clients < 1:
        raise ValueError(f"there must be at least one client, not {clients}")
    if clients * floor > examples:
        raise ValueError(
            f"{clients:,} clients of at least {floor:,} example{'s' * (floor != 1)} need "
            f"{clients * floor:,}, but there are {examples:,}; use fewer clients"
            + (" or a lower min_samples" if floor > 1 else "")
        )


def apportion(total: int, shares: NDArray[np.float64]) -> Indices:
    """Whole numbers in proportion to `shares` that sum to `total`, by largest remainder."""
    quotas = shares / shares.sum() * total
    counts = np.floor(quotas).astype(np.int64)
    counts[np.argsort(counts - quotas, kind="stable")[: total - counts.sum()]] += 1
    return counts


def client_sizes(
    total: int, clients: int, rng: np.random.Generator, beta: float | None, floor: int
) -> Indices:
    """Return how many of `total` items each client gets.

    Without `beta`, each gets ⌊total/clients⌋. With `beta`, each gets `floor`, and the rest are
    shared in proportions drawn from Dir(β).
    """
    if beta is None:
        require_floor(total, clients, 1)
        return np.full(clients, total // clients)
    require_floor(total, clients, floor)
    return floor + apportion(total - clients * floor, rng.dirichlet(np.full(clients, beta)))
