"""An update's way from the end of training to the wire, and from there back to named tensors."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from clients.protocol import TRANSFORM_STATE, Failure, Instruction, Tensors, Update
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

    def colluding(self, cohort: Collection[int]) -> int:
        """How many of them have to see the others' changes."""
        colludes = self.attack is not None and self.attack.colludes
        return sum(client_id in self.attackers for client_id in cohort) if colludes else 0

    def honest_changes(self, cohort: Sequence[tuple[Instruction, Update]]) -> Tensor:
        """Among attackers alone, their own."""
        honest = [each for each in cohort if each[1].client_id not in self.attackers]
        return torch.stack([self._change(*each) for each in honest or cohort])

    @torch.no_grad()
    def send(
        self,
        instruction: Instruction,
        update: Update,
        stored: Tensors,
        honest: Tensor | None = None,
        attackers: int = 0,
    ) -> tuple[Update, Tensors]:
        """The update as it is sent; and the transforms' new state, given the client's old one."""
        if not self.alters(client_id := update.client_id):
            return update, {}
        change, state = self._change(instruction, update), dict[str, Tensor]()

        @contextmanager
        def passing(name: str) -> Iterator[TransformContext]:
            prefix = f"{TRANSFORM_STATE}{name}/"
            passage = TransformContext(
                round=instruction.round,
                client_id=client_id,
                seed=self.seed,
                state=to_device(under(prefix, stored), self.device),
                honest=honest if name == "attack" else None,
                attackers=attackers,
                _purpose=prefix,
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
            self.flattener.read(each.tensors).to(self.device) for each in (update, instruction)
        )
        return new.sub_(old)
