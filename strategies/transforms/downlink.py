"""Compression from the server to its clients (as in Sattler et al. 2019).

    w ← w + C(the server's step)

The global model w moves by the step as it is after compression by C. A client gets the compressed
steps (codes) since the model that it last had, or the whole model if that is smaller. Either way,
the client then has exactly the server's model.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import numpy as np

from clients.protocol import Assignment, Instruction, Tensors
from clients.transforms.base import TransformContext
from clients.transforms.codec import CODE, REST, Codec, nbytes, own_extras, prefixed, under
from clients.vector import Vector, copy_into, frozen_in
from strategies.parts import Federation, Part

_STEPS = "compressed_steps"


class Downlink(Part):
    """Without compression: each client gets the whole model."""

    def encode(self, assignments: list[Assignment], weights: Tensors) -> list[Assignment]:
        """The assignments as they travel. `weights` is the global model."""
        return assignments

    def step(self, server_round: int, old: Tensors, new: Tensors, had: Iterable[int]) -> Tensors:
        """Return the global weights to use in place of `new`.

        `had` lists the clients that are known to have the `old` weights.
        """
        return new


class CompressedDownlink(Downlink):
    remembered = ("codes", "steps", "held", "state")

    def __init__(self, codec: Codec) -> None:
        self._codec, self.steps = codec, 0
        self.codes: list[Tensors] = []
        """The codes of the latest steps, as many as together are smaller than a model."""
        self.state: Tensors = {}

    def start(self, federation: Federation) -> None:
        super().start(federation)
        self.held = np.full(len(federation.sizes), -1)
        """For each client, the number of steps in the model it last got, or −1 for none."""

    def encode(self, assignments: list[Assignment], weights: Tensors) -> list[Assignment]:
        instructions = {id(each.instruction): each.instruction for each in assignments}

        @cache
        def shortcut(key: int, held: int) -> Instruction | None:
            whole, behind = instructions[key], self.steps - held
            if held < 0 or behind > len(self.codes) or whole.tensors is not weights:
                return None
            extras = prefixed(REST, self._codec.flattener.rest_of(weights)) | whole.extras
            for place, code in enumerate(self.codes[len(self.codes) - behind :]):
                extras |= prefixed(f"{CODE}{place}/", code)
            return Instruction(whole.round, {}, extras, {**whole.config, _STEPS: behind})

        return [
            replace(each, shortcut=shortcut(id(each.instruction), int(self.held[each.client_id])))
            for each in assignments
        ]

    def step(self, server_round: int, old: Tensors, new: Tensors, had: Iterable[int]) -> Tensors:
        self.held[list(had)] = self.steps
        if new is old:
            return old
        flattener, seed = self._codec.flattener, self.federation.seed
        passage = TransformContext.for_purpose(
            "downlink", round=server_round, seed=seed, state=self.state
        )
        code = self._codec.encode(flattener.read(new).sub_(flattener.read(old)), passage)
        self.codes, self.steps, self.state = [*self.codes, code], self.steps + 1, passage.state
        while sum(map(nbytes, self.codes)) >= flattener.nbytes:
            del self.codes[0]
        moved = flattener.moved(old, self._codec.decode(code), flattener.rest_of(new))
        # The strategy may have changed the frozen tensors, which travel by themselves.
        return Vector.over(moved, moved.parts, frozen_in(new)) if moved.frozen else moved


def follow(codec: Codec, held: Tensors, shortcut: Instruction) -> Instruction:
    """On a client, rebuild the whole instruction from the codes and the model it last had."""
    config, tensors = dict(shortcut.config), Vector.copy_of(held)
    for place in range(int(config.pop(_STEPS))):
        tensors = codec.flattener.moved(
            tensors, codec.decode(under(f"{CODE}{place}/", shortcut.extras))
        )
    copy_into(tensors, under(REST, shortcut.extras))
    return Instruction(shortcut.round, tensors, own_extras(shortcut.extras), config)
