"""A compressor applied to one model, with error feedback and with checks of incoming codes.

    send C(x + e), then e ← x + e − C(x + e)

That is error feedback (Seide et al. 2014). C is the compressor, x is the change, and e is the error
that earlier rounds have left unsent.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from clients import devices
from clients.promises import declares
from clients.transforms.base import Compressor, TransformContext
from clients.transforms.flattener import Flattener
from clients.vector import Tensors, send

# An encoded message has an empty `tensors`. Its extras hold the code, and the uncompressed rest
# (such as buffers), under names with these prefixes.
CODE, REST = "__code__/", "__rest__/"
_OWED = "__owed__"
# A code may be at most this many times the model's size: enough for every value with its index.
_MOST_MODELS = 3


class Codec:
    def __init__(
        self, compressor: Compressor, flattener: Flattener, feedback: bool | None = None
    ) -> None:
        self.feedback = compressor.biased if feedback is None else feedback
        self._compressor = compressor.with_feedback() if self.feedback else compressor
        self.flattener = flattener
        sample = self._compressor.encode(
            torch.linspace(-1, 1, flattener.size).to(flattener.dtype), TransformContext()
        )
        self._form = {name: (tensor.dtype, tensor.shape) for name, tensor in sample.items()}
        self._fixed_size = declares(type(compressor), "fixed_size")
        self.nbytes = nbytes(sample)
        self._most_bytes = max(_MOST_MODELS * flattener.nbytes, self.nbytes)
        self.read(sample, torch.device("cpu"))

    def encode(self, change: Tensor, passage: TransformContext) -> Tensors:
        if not self.feedback:
            return self._compressor.encode(change, passage)
        if _OWED in passage.state:
            change = change + passage.state[_OWED]
        code = self._compressor.encode(change.clone(), passage)
        passage.state[_OWED] = change - self.decode(code)
        return code

    def decode(self, code: Tensors) -> Tensor:
        change = self._compressor.decode(code, self.flattener.size)
        if change.shape != (self.flattener.size,):
            wanted = self.flattener.size
            raise ValueError(f"it decodes to the shape {list(change.shape)}, not {wanted}")
        return change.to(self.flattener.dtype)

    def read(self, code: Tensors, device: torch.device) -> Tensor:
        """Check and decode a code from elsewhere. The size comes from the model, not the code."""
        if code.keys() != self._form.keys():
            raise ValueError(f"the compressed update's parts are not {', '.join(self._form)}")
        for name, (dtype, shape) in self._form.items():
            found = code[name]
            fits = found.shape == shape if self._fixed_size else found.ndim == len(shape)
            if found.dtype != dtype or not fits:
                wanted = f"{dtype} {list(shape)}"
                raise ValueError(f"{name} is {found.dtype} {list(found.shape)}, not {wanted}")
        if nbytes(code) > self._most_bytes:
            raise ValueError(
                f"it has {nbytes(code):,} bytes, over {_MOST_MODELS} times the model's"
            )
        # A code on a GPU was made in this process, and checking it would make the host wait.
        if not devices.has_graphs(device) or any(t.device != device for t in code.values()):
            self._compressor.check(code, self.flattener.size)
        return self.decode({name: send(tensor, device) for name, tensor in code.items()})

    def read_rest(self, extras: Tensors, like: Tensors) -> Tensors:
        rest = under(REST, extras)
        if _forms(rest) != _forms(self.flattener.rest_of(like)):
            raise ValueError("its buffers are not the model's")
        return rest


def nbytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}


def own_extras(extras: Tensors) -> Tensors:
    """Return the method's own extras, without those that carry a compressed model."""
    return {name: t for name, t in extras.items() if not name.startswith((CODE, REST))}


def _forms(tensors: Tensors) -> dict[str, tuple[torch.dtype, torch.Size]]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
