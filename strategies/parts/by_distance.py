"""Robust averages that use the distances between the models of n clients, of which f may attack.

Every client counts equally. Float buffers count in the distances, as the weights do.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from clients.protocol import Tensors, Update
from clients.transforms.flattener import Flattener
from clients.vector import real
from strategies.parts.weightings import Equal

Attackers = Annotated[int, Field(ge=0, description="f. By default, the most that n allows.")]
_COLUMNS = 2**18


class Krum(Equal, name="krum"):
    """A robust average that keeps the models closest to their neighbours (Blanchard et al. 2017).

    Suppose that f of n clients may attack. Each model's score is the sum of its squared distances
    to the n − f − 2 nearest other models. The result is the plain mean of the `keep` models with
    the lowest scores. It needs n ≥ 2f + 3.

    Args:
        attackers: The number f of attackers to resist. By default it is the most that n allows. If
            too few clients answer, f falls to what their number allows.
        keep: How many models are averaged. A value above 1 gives multi-Krum.
    """

    streams = False
    only_reads_updates = True

    def __init__(
        self, attackers: Attackers | None = None, keep: Annotated[int, Field(ge=1)] = 1
    ) -> None:
        self.attackers, self.keep = attackers, keep
        self.smallest_cohort = max(2 * (attackers or 0) + 3, keep)

    def average(self, updates: Iterable[Update], current: Tensors) -> Tensors:
        held = list(updates)
        scores = _krum_scores(_distances(held, current), _resisted(self.attackers, len(held), 2))
        chosen = [held[i] for i in sorted(np.argsort(scores, kind="stable")[: self.keep])]
        self.kept_clients = [update.client_id for update in chosen]
        return super().average(chosen, current)


class Bulyan(Equal, name="bulyan"):
    """A robust average that combines Krum with a trimmed mean (El Mhamdi et al. 2018).

    Suppose that f of n clients may attack. `Krum` picks n − 2f models, one after another. For each
    coordinate, the result is then the mean of the n − 4f values among those models that are nearest
    to their median. It needs n ≥ 4f + 3.

    Args:
        attackers: The number f of attackers to resist. By default it is the most that n allows. If
            too few clients answer, f falls to what their number allows.
    """

    streams = False
    only_reads_updates = True

    def __init__(self, attackers: Attackers | None = None) -> None:
        self.attackers, self.smallest_cohort = attackers, 4 * (attackers or 0) + 3

    def average(self, updates: Iterable[Update], current: Tensors) -> Tensors:
        held = list(updates)
        distances, left = _distances(held, current), list(range(len(held)))
        f = _resisted(self.attackers, len(held), 4)
        while len(left) > 2 * f:
            del left[int(_krum_scores(distances[np.ix_(left, left)], f).argmin())]
        chosen = [update for place, update in enumerate(held) if place not in left]
        self.kept_clients, count, average = [update.client_id for update in chosen], len(chosen), {}
        for name, like in current.items():
            values = torch.stack([real(update.tensors[name]) for update in chosen]).double()
            ordered = values.sort(dim=0).values
            median = ordered[(count - 1) // 2 : count // 2 + 1].mean(dim=0)
            nearest = (ordered - median).abs().argsort(dim=0, stable=True)[: count - 2 * f]
            mean = ordered.gather(0, nearest).mean(dim=0)
            average[name] = torch.view_as_complex(mean) if like.is_complex() else mean
        return average


class GeometricMedian(Equal, name="geometric_median"):
    """A robust average: the point z with the least sum of distances to the clients' models w_k.

    It is found by the smoothed Weiszfeld algorithm of Pillutla et al. (2022). z starts as the plain
    mean, and each iteration is::

        z ← Σ β_k w_k / Σ β_k        β_k = 1 / max(‖w_k − z‖, smoothing)

    Args:
        iterations: The number of iterations.
        smoothing: A lower limit on the distances, which avoids a division by 0.
    """

    streams = False
    only_reads_updates = True

    def __init__(
        self,
        iterations: Annotated[int, Field(ge=1, le=10**5)] = 100,
        smoothing: Annotated[float, Field(gt=0, le=1e30)] = 1e-6,
    ) -> None:
        self.iterations, self.smoothing = iterations, smoothing
        self._shares: dict[int, float] = {}

    def weight(self, update: Update) -> float:
        return self._shares[update.client_id]

    def average(self, updates: Iterable[Update], current: Tensors) -> Tensors:
        held = list(updates)
        # z is a mix of the models, so their inner products tell its distance from each.
        products, shares = _products(held, current), np.full(len(held), 1 / len(held))
        for _ in range(self.iterations):
            with_z = products @ shares
            squares = (products.diagonal() - 2 * with_z + shares @ with_z).clip(min=0)
            shares = 1 / np.sqrt(squares).clip(min=self.smoothing)
            shares /= shares.sum()
        self._shares = {u.client_id: float(share) for u, share in zip(held, shares, strict=True)}
        return super().average(held, current)


def _resisted(stated: int | None, count: int, factor: int) -> int:
    """When fewer clients answer than were drawn, f falls to what their number allows."""
    most = max((count - 3) // factor, 0)
    return most if stated is None else min(stated, most)


def _krum_scores(distances: NDArray[np.float64], attackers: int) -> NDArray[np.float64]:
    nearest = np.sort(distances, axis=1)[:, 1 : 1 + max(len(distances) - attackers - 2, 1)]
    scores: NDArray[np.float64] = nearest.sum(axis=1)
    return scores


def _distances(updates: Sequence[Update], current: Tensors) -> NDArray[np.float64]:
    """Return the squared distance between each pair of the clients' models."""
    squares = (products := _products(updates, current)).diagonal()
    found: NDArray[np.float64] = (squares[:, None] + squares - 2 * products).clip(min=0)
    return found


def _products(updates: Sequence[Update], current: Tensors) -> NDArray[np.float64]:
    """Return the inner products between the clients' changes to the global model.

    The changes are small, so distances computed from them lose little to cancellation. A mask's
    −inf counts as unchanged.
    """
    start = (flattener := Flattener(current)).read(current)
    changes = [flattener.read(update.tensors).sub_(start).nan_to_num_() for update in updates]
    products = start.new_zeros((len(updates), len(updates)), dtype=torch.float64)
    for pieces in zip(*(change.split(_COLUMNS) for change in changes), strict=True):
        products.addmm_(block := torch.stack(pieces).double(), block.T)
    return ((products + products.T) / 2).cpu().numpy()
