"""What a run gives a strategy: a way to reach the clients, and the parts that add privacy."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from flwr.server.client_proxy import ClientProxy
from numpy.typing import NDArray

from clients.protocol import Assignment, Failure, Update
from strategies.parts import Sampler, ServerSet, Weighting

Poll = Callable[[list[Assignment]], dict[int, float]]
Ask = Callable[[list[Assignment]], Iterable[Update | Failure]]


@dataclass(frozen=True)
class Connection:
    """How a strategy reaches the clients. Under Flower's own loop it uses Flower's proxies."""

    proxies: list[ClientProxy]
    sizes: Sequence[int] | None
    """Each client's number of training examples, where they are known."""
    poll: Poll
    ask: Ask
    server_set: ServerSet | None = None
    round_seconds: NDArray[np.float64] | None = None
    """Each client's simulated time for a round, if the run has a clock."""
    clients_count_for_themselves: bool = False
    """Whether a client may report any number of examples, as one written for Flower may."""
    scratch_folder: Path | None = None
    """The folder in which a strategy may keep unnamed temporary files while it runs."""


@dataclass(frozen=True)
class PrivateParts:
    """Under client-level privacy, these replace a strategy's own sampler and weighting."""

    sampler: Sampler
    weighting: Weighting
