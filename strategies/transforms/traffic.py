"""The bytes that go from the server to its clients."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from clients.protocol import Assignment, Tensors, bytes_in
from clients.vector import changing_bytes, frozen_in
from strategies.parts import Federation, Part


class Traffic(Part):
    """Counts the bytes that are sent to the clients.

    Every client begins with the frozen tensors, so these count only if a strategy changes them. All
    frozen tensors then go to each client once more, the next time that it is asked to train.
    """

    def start(self, federation: Federation) -> None:
        super().start(federation)
        self._lacks_frozen: set[int] = set()

    def size_of(self, sent: Sequence[Assignment]) -> int:
        """The bytes of those messages, without any frozen tensors."""
        stated = [each.download_bytes for each in sent if each.download_bytes is not None]
        messages = [a.shortcut or a.instruction for a in sent if a.download_bytes is None]
        counts, distinct = Counter(map(id, messages)), {id(each): each for each in messages}
        layout = self.federation.layout
        sizes = (counts[key] * bytes_in(message, layout) for key, message in distinct.items())
        return sum(stated) + sum(sizes)

    def count(self, sent: Sequence[Assignment]) -> int:
        """The bytes of a round's assignments, with the frozen tensors for those who lack them."""
        total = self.size_of(sent)
        for each in sent if self._lacks_frozen else ():
            if each.client_id in self._lacks_frozen and each.download_bytes is None:
                self._lacks_frozen.remove(each.client_id)
                total += changing_bytes(frozen_in(each.instruction.tensors) or {})
        return total

    def note_step(self, old: Tensors, new: Tensors) -> None:
        if frozen_in(new) is not frozen_in(old):
            self._lacks_frozen = set(range(len(self.federation.sizes)))

    def state_dict(self) -> dict[str, Any]:
        lacking = sorted(self._lacks_frozen)
        return {"lacks_frozen": np.array(lacking, np.int64)} if lacking else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lacks_frozen = set(map(int, state.get("lacks_frozen", ())))
