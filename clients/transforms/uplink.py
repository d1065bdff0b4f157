"""Applying transforms, attack and compression to an update, and decoding it at the server."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from clients.faults import describe_error, is_machine_fault
from clients.protocol import TRANSFORM_STATE, Assignment, Failure, Instruction, Tensors, Update
from clients.transforms.base import Attack, Transform, TransformContext
from clients.transforms.codec import CODE, REST, Codec, own_extras, prefixed, under
from clients.transforms.flattener import Flattener
from clients.vector import to_device


@dataclass(frozen=True)
class Uplink:
    flattener: Flattener
    device: torch.device
    seed: int
    transforms: Sequence[Transform] = ()
    attack: Attack | None = None
    attackers: Collection[int] = ()
    codec: Codec | None = None

    def alters(self, client_id: int) -> bool:
        return bool(self.codec or self._steps(client_id))

    def send_cohort(
        self,
        assignments: Sequence[Assignment],
        trained: Iterable[tuple[Update | Failure, Tensors]],
        stored_state: Callable[[Assignment], Tensors],
    ) -> Iterator[tuple[Update | Failure, Tensors]]:
        """`send` for each client of a simulated cohort, in which attackers may see the others.

        Args:
            assignments: What the clients were asked to do.
            trained: In the same order, each client's reply and the state that it will store.
            stored_state: Gives the state that a client began with.

        Yields:
            Each reply as it is sent, and the client's state with that of the transforms.
        """
        honest, attackers = None, 0
        if self.attack is not None and self.attack.colludes:
            attackers = sum(each.client_id in self.attackers for each in assignments)
        if attackers:
            trained = list(trained)
            honest = self._honest_changes(assignments, [reply for reply, _ in trained])
        for each, (reply, state) in zip(assignments, trained, strict=True):
            if isinstance(reply, Update) and self.alters(each.client_id):
                stored = stored_state(each)
                try:
                    reply, further = self.send(each.instruction, reply, stored, honest, attackers)
                except Exception as error:
                    if is_machine_fault(error):
                        raise
                    reply, further = Failure(each.client_id, describe_error(error)), {}
                state = state | further
            yield reply, state

    def _honest_changes(
        self, assignments: Sequence[Assignment], replies: Sequence[Update | Failure]
    ) -> Tensor | None:
        """Stack the honest clients' changes, or the attackers' own if no client is honest."""
        both = zip(assignments, replies, strict=True)
        cohort = [(each.instruction, reply) for each, reply in both if isinstance(reply, Update)]
        honest = [each for each in cohort if each[1].client_id not in self.attackers]
        return torch.stack([self._change(*each) for each in honest or cohort]) if cohort else None

    @torch.no_grad()
    def send(
        self,
        instruction: Instruction,
        update: Update,
        stored: Tensors,
        honest: Tensor | None = None,
        attackers: int = 0,
    ) -> tuple[Update, Tensors]:
        """Return the update as it is sent, and the transforms' new state. `stored` is the old."""
        if not self.alters(client_id := update.client_id):
            return update, {}
        change, state = self._change(instruction, update), dict[str, Tensor]()

        @contextmanager
        def passing(name: str) -> Iterator[TransformContext]:
            prefix = f"{TRANSFORM_STATE}{name}/"
            passage = TransformContext.for_purpose(
                prefix,
                round=instruction.round,
                client_id=client_id,
                seed=self.seed,
                state=to_device(under(prefix, stored), self.device),
                honest=honest if name == "attack" else None,
                attackers=attackers,
            )
            yield passage
            state.update(prefixed(prefix, passage.state))

        for name, step in self._steps(client_id).items():
            with passing(name) as passage:
                change = step.apply(change, passage)
        rest = self.flattener.rest_of(update.tensors)
        if self.codec is None:
            start = to_device(instruction.tensors, self.device)
            update = replace(update, tensors=self.flattener.moved(start, change, rest))
        else:
            with passing("compression") as passage:
                code = prefixed(CODE, self.codec.encode(change, passage))
            update = replace(update, tensors={}, extras=code | prefixed(REST, rest) | update.extras)
        return replace(update, has_state=update.has_state or bool(state)), state

    def receive(self, instruction: Instruction, update: Update) -> Update | Failure:
        if self.codec is None:
            return update
        start = to_device(instruction.tensors, self.device)
        try:
            rest = self.codec.read_rest(update.extras, start)
            change = self.codec.read(under(CODE, update.extras), self.device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A user's decoder may fail in any way.
            return Failure(update.client_id, f"its compressed update is malformed: {error}")
        tensors = self.flattener.moved(start, change, rest)
        return replace(update, tensors=tensors, extras=own_extras(update.extras))

    def _steps(self, client_id: int) -> dict[str, Transform]:
        steps = {str(place): transform for place, transform in enumerate(self.transforms)}
        if self.attack is not None and type(self.attack).apply is not Attack.apply:
            steps |= {"attack": self.attack} if client_id in self.attackers else {}
        return steps

    def _change(self, instruction: Instruction, update: Update) -> Tensor:
        new, old = (
            self.flattener.read(to_device(each.tensors, self.device))
            for each in (update, instruction)
        )
        return new.sub_(old)
