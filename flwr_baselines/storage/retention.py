"""Deletes the client states that neither the run nor a checkpoint refers to any more."""

from collections.abc import Callable, Collection, Iterable

import numpy as np

from flwr_baselines.storage.checkpoints import Checkpoints, Progress


class StateRetention:
    """Decides which versions of each client's state are still needed.

    `keep(client_id, versions)` drops that client's other versions, wherever they are stored.
    """

    def __init__(
        self, checkpoints: Checkpoints, keep: Callable[[int, Collection[int]], None]
    ) -> None:
        self._checkpoints, self._keep = checkpoints, keep
        self._stored = checkpoints.state_versions()

    def release(self, trained: Iterable[int], progress: Progress) -> None:
        """Drops the states that are no longer needed.

        It visits only the clients that have trained, or whose state was older in a checkpoint that
        has since been dropped.
        """
        stored = self._checkpoints.state_versions()
        needed = [*stored, progress.state_versions]
        clients = set(trained)
        for dropped in self._stored:
            if not any(dropped is versions for versions in stored):
                clients.update(np.flatnonzero(dropped != stored[0]).tolist())
        self._stored = stored
        for client_id in clients:
            if versions := {int(each[client_id]) for each in needed} - {0}:
                self._keep(client_id, versions)
