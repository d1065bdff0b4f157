"""Some of a model's tensors as one real vector without gaps, and back."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from clients.vector import Tensors, Vector, copy_into, is_inexact, real
from clients.weights import Layout, Role, copies_among, tensors_of


class Flattener:
    """Converts between some of a model's tensors and one real vector.

    Args:
        like: Tensors with the names and shapes that go into the vector.
        twins: Maps each later name of a tied tensor to its first name.
        rest: The names of the other tensors that change, such as batch-norm statistics.
    """

    def __init__(
        self, like: Tensors, twins: Mapping[str, str] | None = None, rest: Iterable[str] = ()
    ) -> None:
        self._twins, self.rest = dict(twins or {}), list(rest)
        self._shapes = {n: real(t).shape for n, t in like.items() if n not in self._twins}
        self._sizes = [shape.numel() for shape in self._shapes.values()]
        self.size = sum(self._sizes)
        self.nbytes = sum(like[name].nbytes for name in self._shapes)
        wide = any(real(tensor).dtype is torch.float64 for tensor in like.values())
        self.dtype = torch.float64 if wide else torch.float32

    @classmethod
    def trainable(cls, model: nn.Module, layout: Layout) -> "Flattener":
        entries = tensors_of(model)
        own = {n: entries[n] for n in layout.names(Role.TRAINABLE) if is_inexact(entries[n])}
        rest = (name for name in layout.names(Role.TRAINABLE, Role.BUFFER) if name not in own)
        return cls(own, copies_among(own), rest)

    def read(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Copy the tensors into a new vector."""
        return torch.cat([real(tensors[name]).flatten() for name in self._shapes]).to(self.dtype)

    def read_rows(self, stacked: Mapping[str, Tensor]) -> Tensor:
        """Copy tensors with a leading axis of clients into a matrix with one row per client."""
        rows = [real(stacked[name]).reshape(len(stacked[name]), -1) for name in self._shapes]
        return torch.cat(rows, dim=1).to(self.dtype)

    def moved(self, start: Tensors, change: Tensor, rest: Tensors | None = None) -> Vector:
        """Return a copy of `start` with the change added, and with the tensors in `rest` put in."""
        new = Vector.clone_of(start)
        pieces = map(Tensor.view, change.split(self._sizes), self._shapes.values())
        torch._foreach_add_([real(new[name]) for name in self._shapes], list(pieces))
        copy_into(new, {name: new[first] for name, first in self._twins.items()} | (rest or {}))
        return new

    def rest_of(self, tensors: Mapping[str, Tensor]) -> Tensors:
        return {name: tensors[name] for name in self.rest}
