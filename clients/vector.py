"""Named tensors as views of one flat vector per dtype, so that a whole model is one operation.

A `Vector` can be used as an ordinary dictionary. The functions here take any dictionary, and work
tensor by tensor if it is not packed into flat vectors. Both ways give the same bits.

Frozen tensors are kept separately, in one `Frozen` that all of a process's vectors refer to.
"""

import hashlib
import operator
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor

from clients.packing import Packing, packing_of

T = TypeVar("T")
Tensors = dict[str, Tensor]
"""A dictionary of tensors by name, such as a model's `state_dict`."""
Rule = Callable[..., Sequence[Tensor]]

# A CPU is limited by memory, not by kernel launches, so it works in blocks that fit its cache.
_CPU_BLOCK = 2**16


Part = tuple[Packing, Tensor]


class StoredParts(Sequence[Part]):
    """Flat vectors that are read from storage at each use, so a waiting message takes no memory."""

    def __init__(self, read: Callable[[], list[Part]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Part]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def __getitem__(self, index: Any) -> Any:
        return self._read()[index]


class Vector(dict[str, Tensor]):
    def __init__(
        self, views: Mapping[str, Tensor], parts: Sequence[Part], frozen: "Frozen | None" = None
    ) -> None:
        super().__init__(views)
        self.frozen = frozen
        self._parts = parts if type(parts) is StoredParts else list(parts)
        self._names, self._views = list(views), list(views.values())
        self._finite_at: list[int] | None = None

    def __reduce__(self) -> Any:
        """Pickle or deep-copy the vector as a plain dictionary, which `torch.load` accepts."""
        return OrderedDict, (), None, None, iter(self.items())

    @classmethod
    def over(
        cls, names: Iterable[str], parts: Sequence[Part], frozen: "Frozen | None" = None
    ) -> Self:
        """Make a vector whose entries are views of the flat vectors `parts`, or from `frozen`."""
        if cls is Vector:
            return cast(Self, _WithoutViews(dict.fromkeys(names, _NO_VIEW), parts, frozen))
        return cls(_views(names, parts, frozen), parts, frozen)

    @classmethod
    def copy_of(
        cls, tensors: Mapping[str, Tensor], rank: Callable[[str], int] | None = None
    ) -> Self:
        """Pack a copy of the tensors. Tensors with the same `rank` are adjacent in memory."""
        if rank is None and (packed := as_vector(tensors)) is not None and not packed.frozen:
            return cls.over(packed, [(packing, flat.clone()) for packing, flat in packed.parts])
        kinds = defaultdict(list)
        for name in tensors if rank is None else sorted(tensors, key=rank):
            tensor = tensors[name]
            kinds[tensor.dtype, tensor.device].append((name, tuple(tensor.shape)))
        parts = []
        for (dtype, device), shapes in kinds.items():
            packing = packing_of(tuple(shapes))
            parts.append((packing, torch.zeros(packing.size, dtype=dtype, device=device)))
        vector = cls.over(tensors, parts)
        copy_into(vector, tensors)
        return vector

    @classmethod
    def clone_of(cls, tensors: Mapping[str, Tensor]) -> "Vector":
        """Return a copy that may be written to. Only the frozen tensors are shared."""
        packed = as_vector(tensors)
        return cls.copy_of(tensors) if packed is None else packed.map(torch.clone)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Vector":
        """Return `tensors` itself if it is packed and has no frozen part, or else a packed copy."""
        packed = as_vector(tensors)
        return cls.copy_of(tensors) if packed is None or packed.frozen else packed

    @property
    def parts(self) -> Sequence[Part]:
        return self._parts

    def map(self, change: Callable[[Tensor], Tensor]) -> "Vector":
        """Apply `change` to each flat vector, keeping the names. Frozen tensors stay unchanged."""
        parts = [(packing, change(flat)) for packing, flat in self._parts]
        return Vector.over(self, parts, self.frozen)

    def zeros(self, at_least: torch.dtype = torch.bool) -> "Vector":
        return self.map(lambda t: torch.zeros_like(t, dtype=torch.promote_types(t.dtype, at_least)))

    def only(self, names: Collection[str]) -> "Vector":
        """Select the named tensors, except frozen ones, without copying them."""
        wanted = set(names).difference(self.frozen or ())
        parts = [
            (run, flat if run is packing else flat[packing.range_of(run)])
            for packing, flat in self._parts
            for run in packing.runs_of(wanted)
        ]
        return Vector.over(filter(wanted.__contains__, self), parts)

    def inexact_names(self) -> set[str]:
        """Return the names of the floating-point and complex tensors that are not frozen."""
        return {name for packing, flat in self._parts if is_inexact(flat) for name in packing.slots}

    def note_finite(self) -> None:
        """Record that all values are finite, so that the next check need not wait for the device.

        Writing to a value cancels the record.
        """
        self._finite_at = [flat._version for _, flat in self._parts]

    @property
    def known_finite(self) -> bool:
        return self._finite_at == [flat._version for _, flat in self._parts]


_NO_VIEW: Any = None
_MAKING_VIEWS = threading.RLock()  # The thread that writes checkpoints reads vectors too.


def _after_making_views(method: Callable[..., Any]) -> Any:
    def call(vector: Vector, *arguments: Any, **keywords: Any) -> Any:
        for each in (vector, *arguments):
            make_views(each)
        return method(vector, *arguments, **keywords)

    return call


class _WithoutViews(Vector):
    """A `Vector` that has only its names so far, and becomes an ordinary one when a tensor is used.

    Most vectors of a round are only ever used whole. Making a view for each of their tensors
    would be a third of the host's work in a round on a GPU.
    """

    def __iter__(self) -> Iterator[str]:
        """Overriding this makes `dict(vector)` call `__getitem__`, which creates the views."""
        return dict.__iter__(self)


for _name in """
    __getitem__ __setitem__ __delitem__ __eq__ __ne__ __or__ __ror__ __ior__ __repr__
    clear copy get items pop popitem setdefault update values""".split():  # noqa: SIM905
    setattr(_WithoutViews, _name, _after_making_views(getattr(dict, _name)))


def make_views(tensors: T) -> T:
    """Create a vector's views if it has none yet, and return the vector.

    Call it before code that torch traces or transforms reads one of the tensors.
    """
    vector: Any = tensors
    if isinstance(vector, _WithoutViews):
        with _MAKING_VIEWS:
            vector._parts = [*iter(vector._parts)]  # From here on, stored ones stay in memory.
            views = _views(vector._names, vector.parts, vector.frozen)
            if isinstance(vector, _WithoutViews):  # Unless another thread was quicker.
                dict.update(vector, views)
                vector._views = list(views.values())
                cast(Any, vector).__class__ = Vector
    return tensors


def _views(names: Iterable[str], parts: Sequence[Part], frozen: "Frozen | None") -> Tensors:
    views: Tensors = dict(frozen or {})
    for packing, flat in parts:
        views |= packing.views(flat)
    return {name: views[name] for name in names}


class Frozen(Vector):
    """Tensors that nobody writes to, so a process that has them need not be sent them again."""

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for name, tensor in self.items():
            digest.update(f"{name}{tensor.shape}{tensor.dtype}".encode())
            digest.update(bytes_of(tensor))
        return digest.hexdigest()


class Unchanging(dict[str, Any]):
    """State that nobody writes to, so that a round's snapshot need not copy it."""


def frozen_in(tensors: Mapping[str, Tensor]) -> Frozen | None:
    packed = as_vector(tensors) if getattr(tensors, "frozen", None) else None
    return None if packed is None else packed.frozen


def changing(tensors: Tensors) -> Tensors:
    """Return the tensors that are not frozen, which are the ones that have to be sent."""
    if not isinstance(tensors, Vector) or (frozen := frozen_in(tensors)) is None:
        return tensors
    return Vector.over([name for name in tensors if name not in frozen], tensors.parts)


def changing_bytes(tensors: Tensors) -> int:
    """Count the bytes of the tensors that are not frozen."""
    if (packed := as_vector(tensors)) is None:
        return sum(tensor.nbytes for tensor in tensors.values())
    return sum(packing.values * flat.element_size() for packing, flat in packed.parts)


def bytes_of(tensor: Tensor) -> memoryview:
    return bytes_on_host(tensor.detach().cpu())


def bytes_on_host(tensor: Tensor) -> memoryview:
    """Return a CPU tensor's bytes in contiguous order. This works for dtypes that NumPy lacks."""
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def as_vector(tensors: Mapping[str, Tensor]) -> Vector | None:
    """Return `tensors` if it is a `Vector` whose entries nobody has replaced, or else None."""
    if type(tensors) is _WithoutViews:
        return tensors
    if not isinstance(tensors, Vector) or list(tensors) != tensors._names:
        return None
    return tensors if all(map(operator.is_, tensors.values(), tensors._views)) else None


def float_sums(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """Sum the floating-point values, as the quickest check that all of them are finite.

    Finite sums prove that. An infinite sum proves nothing, because a sum can overflow.
    """
    return [real(t).sum() for t in _wholes(tensors, as_vector(tensors)) if is_inexact(t)]


def norm(flat: Tensor) -> Tensor:
    """Compute the L2 norm in float64, where the square of a float32 cannot overflow."""
    each = [torch.linalg.vector_norm(block, dtype=torch.float64) for block in blocks(flat)]
    found: Tensor = torch.linalg.vector_norm(torch.stack(each))
    return found


def squared_distance(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> Tensor:
    """Compute the squared L2 distance over the tensors that `first` has, in float64."""
    each = [(real(a).double() - real(b)).square().sum() for a, b in pairs(first, second)]
    return torch.stack(each).sum() if each else torch.zeros((), dtype=torch.float64)


def pairs(
    first: Mapping[str, Tensor], second: Mapping[str, Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield all of `first` in as few pieces as possible, each with the same piece of `second`."""
    packed, other = as_vector(first), as_vector(second)
    if packed is None or other is None:
        yield from ((tensor, second[name]) for name, tensor in first.items())
        return
    for packing, flat in packed.parts:
        if (matching := _range(other, packing)) is None:
            yield from ((first[name], second[name]) for name in packing.slots)
        else:
            yield from zip(blocks(flat), blocks(matching), strict=True)
    yield from ((first[name], second[name]) for name in packed.frozen or ())


@torch.no_grad()
def copy_into(target: Mapping[str, Tensor], source: Mapping[str, Tensor]) -> None:
    """Copy each tensor of `source` into the tensor of that name in `target`, in its dtype."""
    if source:
        given, into = zip(*pairs(source, target), strict=True)
        torch._foreach_copy_(into, given)


def elementwise(
    rule: Rule, first: Mapping[str, Tensor], *others: Mapping[str, Tensor]
) -> Iterator[Vector]:
    """Apply an elementwise rule to whole models. Each of its results is a vector like `first`."""
    packed, results = Vector.of(first), []
    for packing, flat in packed.parts:
        operands = [flat, *(_flat(other, packing) for other in others)]
        found = _by_blocks(rule, [real(operand) for operand in operands])
        results.append([(packing, torch.view_as_complex(t) if t.ndim > 1 else t) for t in found])
    # Without any tensor, only the rule can tell how many results it has.
    count = len(results[0] if results else rule(*[torch.zeros(0)] * (1 + len(others))))
    return (Vector.over(packed, [each[i] for each in results]) for i in range(count))


def to_device(tensors: Mapping[str, Tensor], device: torch.device) -> Tensors:
    """A new dictionary. Tensors that are on that device already are not copied."""
    if not tensors and not isinstance(tensors, Vector):
        return {}
    packed = as_vector(tensors)
    if packed is not None and all(f.device == device for _, f in _parts(packed.frozen)):
        if all(flat.device == device for _, flat in packed.parts):
            if type(packed) is _WithoutViews:
                return Vector.over(packed, packed.parts, packed.frozen)
            return Vector(packed, packed.parts, packed.frozen)
        return packed.map(lambda flat: send(flat, device))
    if all(tensor.device == device for tensor in tensors.values()):
        return dict(tensors)
    return Vector.of(tensors).map(lambda flat: send(flat, device))


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device. A copy to a GPU uses pinned memory, so the host need not wait."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def same_form(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    """True only if both are packed alike, and so have the same names, shapes and dtypes."""
    ours, theirs = (
        (packed := as_vector(each)) and [(packing, flat.dtype) for packing, flat in packed.parts]
        for each in (first, second)
    )
    return bool(ours) and ours == theirs and frozen_in(first) is frozen_in(second)


def _parts(vector: Vector | None) -> Sequence[Part]:
    return [] if vector is None else vector.parts


def real(tensor: Tensor) -> Tensor:
    """View a complex tensor as pairs of real numbers, which is how `torch.optim` steps it."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _wholes(tensors: Mapping[str, Tensor], packed: Vector | None) -> Iterable[Tensor]:
    return tensors.values() if packed is None else [flat for _, flat in packed.parts]


def _range(vector: Vector, wanted: Packing) -> Tensor | None:
    for packing, flat in vector.parts:
        if packing is wanted:
            return flat
        if (found := packing.range_of(wanted)) is not None:
            return flat[found]
    return None


def _flat(tensors: Mapping[str, Tensor], packing: Packing) -> Tensor:
    if (packed := as_vector(tensors)) is not None and (flat := _range(packed, packing)) is not None:
        return flat
    own = {name: tensors[name] for name in packing.slots}
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in own.values()))
    flat = next(iter(own.values())).new_zeros(packing.size, dtype=dtype)
    copy_into(packing.views(flat), own)
    return flat


def blocks(flat: Tensor) -> Sequence[Tensor]:
    return flat.split(_CPU_BLOCK) if flat.is_cpu and len(flat) > _CPU_BLOCK else [flat]


def _by_blocks(rule: Rule, operands: list[Tensor]) -> Sequence[Tensor]:
    pieces = list(zip(*map(blocks, operands), strict=True))
    if len(pieces) == 1:
        return rule(*operands)
    wholes: list[Tensor] = []
    for index, block in enumerate(pieces):
        results = rule(*block)
        wholes = wholes or [result.new_empty(operands[0].shape) for result in results]
        for whole, result in zip(wholes, results, strict=True):
            whole[index * _CPU_BLOCK :][: len(result)] = result
    return wholes
