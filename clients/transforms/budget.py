"""The privacy budget ε of Gaussian steps on Poisson samples, by Google's dp-accounting.

Two datasets are neighbours if they differ by the presence of one client, or of one example.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from clients.settings import LocalTraining


class Exposure(NamedTuple):
    """`steps` steps, each of which takes somebody's data with the probability `rate`."""

    rate: float
    steps: int

    @classmethod
    def of_example(cls, size: int, settings: LocalTraining, rounds: int = 1) -> "Exposure":
        """The exposure of one example of a client with `size` examples, over `rounds` rounds.

        The client takes as many steps as it would without privacy.
        """
        steps = settings.epochs * math.ceil(size / settings.batch_size)
        rate = min(settings.batch_size / max(size, 1), 1)
        return cls(rate, rounds * min(steps, settings.max_steps or steps))


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The privacy settings: either a noise multiplier, or a target `epsilon` to derive it from."""

    noise_multiplier: float | None = None
    epsilon: float | None = None
    delta: float = 1e-5
    accountant: str = "rdp"

    def spent(self, multiplier: float, exposure: Exposure) -> float:
        if not exposure.steps or not multiplier:
            return math.inf if exposure.steps else 0.0
        return _epsilon(self.accountant, multiplier, *exposure, self.delta)

    def spent_in_all(self, each: Sequence[tuple[float, Exposure]]) -> float:
        """Return the ε of several periods of training, each with its own multiplier and rate."""
        steps = Counter[tuple[float, float]]()
        for multiplier, exposure in each:
            steps[multiplier, exposure.rate] += exposure.steps
        if len(steps) < 2:
            return sum(self.spent(z, Exposure(rate, count)) for (z, rate), count in steps.items())
        if not all(multiplier for multiplier, _ in steps):
            return math.inf
        from dp_accounting import rdp

        curves = {kind: _one_step("rdp", *kind) for kind in steps}
        summed = sum(count * curves[kind].rdp for kind, count in steps.items())
        with _quietly():
            return float(
                rdp.compute_epsilon(next(iter(curves.values())).orders, summed, self.delta)[0]
            )

    def multiplier(self, exposures: Iterable[Exposure]) -> float:
        """Return the stated multiplier, or the least that keeps every exposure within `epsilon`."""
        if self.epsilon is None:
            assert self.noise_multiplier is not None
            return self.noise_multiplier
        least = 0.0
        # The highest rate nearly always decides, and the others are then only checked.
        for exposure in sorted(set(exposures), reverse=True):
            if self.spent(least, exposure) > self.epsilon:
                least = _calibrated(self, exposure)
        return least


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence absl, which warns of each Rényi order it leaves out and sets up the root logger."""
    logger, handler = logging.getLogger("absl"), logging.NullHandler()
    logger.addFilter(severe := lambda record: record.levelno > logging.WARNING)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        logger.removeFilter(severe)


@lru_cache(maxsize=64)
def _calibrated(budget: Budget, exposure: Exposure) -> float:
    import dp_accounting

    assert budget.epsilon is not None
    kinds = {"rdp": dp_accounting.rdp.RdpAccountant, "pld": dp_accounting.pld.PLDAccountant}

    def event(multiplier: float) -> Any:
        return dp_accounting.SelfComposedDpEvent(_step(multiplier, exposure.rate), exposure.steps)

    # A little under the target, since `spent` sums the same terms in another order.
    target, low = budget.epsilon * (1 - 1e-6), 1.0
    while budget.spent(low, exposure) <= target:
        low /= 2
    try:
        start = dp_accounting.LowerEndpointAndGuess(low, 2 * low)
        with _quietly():
            found = dp_accounting.calibrate_dp_mechanism(
                kinds[budget.accountant], event, target, budget.delta, start, tol=1e-4
            )
    except dp_accounting.mechanism_calibration.NoBracketIntervalFoundError:
        raise ValueError(f"no noise gives an ε as small as {budget.epsilon:g}") from None
    return float(found)


@lru_cache(maxsize=2**16)
def _epsilon(kind: str, multiplier: float, rate: float, steps: int, delta: float) -> float:
    from dp_accounting import rdp

    one = _one_step(kind, multiplier, rate)
    if kind == "pld":
        return float(one.self_compose(steps).get_epsilon_for_delta(delta))
    with _quietly():
        return float(rdp.compute_epsilon(one.orders, steps * one.rdp, delta)[0])


@lru_cache(maxsize=2**12)
def _one_step(kind: str, multiplier: float, rate: float) -> Any:
    from dp_accounting import rdp
    from dp_accounting.pld import privacy_loss_distribution

    if kind == "pld":
        return privacy_loss_distribution.from_gaussian_mechanism(multiplier, sampling_prob=rate)
    with _quietly():
        return rdp.RdpAccountant().compose(_step(multiplier, rate))


def _step(multiplier: float, rate: float) -> Any:
    import dp_accounting

    return dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier))
