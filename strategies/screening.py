"""The checks that decide whether a client's update may enter the average."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

import torch

from clients.protocol import Failure, Tensors, Update
from clients.vector import Vector, as_vector, changing, changing_bytes, float_sums, same_form

_GROUP_BYTES = 2**30


class NotFinite(str):
    """The reason for leaving out a client whose training has diverged."""


def find_fault(update: Update, tensors: Tensors, extras: Tensors, size: int | None) -> str | None:
    """Return what is wrong with an update, or None.

    `tensors` and `extras` have the names, shapes and dtypes that the update must have. `size` is
    the client's number of examples, if it is known.
    """
    if update.examples < 1 or (size is not None and update.examples > size):
        expected = "" if size is None else f", but has {size}"
        return f"it claims {update.examples} examples{expected}"
    if misfit := find_misfit(update, tensors, extras):
        return misfit
    culprit = first_not_finite(update.tensors, tensors) or first_not_finite(update.extras)
    return NotFinite(f"{culprit} is not finite") if culprit else None


def find_misfit(update: Update, tensors: Tensors, extras: Tensors) -> str | None:
    if list(update.tensors) != list(tensors):
        return "its tensors are not the model's"
    for given, wanted in ((update.tensors, tensors), (update.extras, extras)):
        for name, model in () if same_form(given, wanted) else wanted.items():
            if name not in given:
                return f"it did not send {name}"
            if given[name].shape != model.shape:
                return f"{name} has shape {list(given[name].shape)}, not {list(model.shape)}"
            if given[name].dtype != model.dtype:
                return f"{name} is {given[name].dtype}, not {model.dtype}"
    return None


def find_odd_extra(extras: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    """Return what is wrong with extras whose names differ between clients, or None.

    The extras must have exactly the names and shapes in `shapes`, and be real and finite.
    """
    for name in sorted(extras.keys() | shapes.keys()):
        if (
            name not in extras
            or extras[name].is_complex()
            or extras[name].shape != shapes.get(name)
        ):
            return f"its {name!r:.60} is not as this method needs it"
    return NotFinite(f"{culprit} is not finite") if (culprit := first_not_finite(extras)) else None


def first_not_finite(tensors: Tensors, before: Tensors | None = None) -> str | None:
    """Return the name of the first tensor with a value that is not finite, or None.

    A value that was the same in `before`, such as a mask's −inf, belongs to the model and passes.
    """
    if (packed := as_vector(tensors)) is not None and packed.known_finite:
        return None
    sums = float_sums(tensors)
    if not sums or math.isfinite(sum((each.to(sums[0].device) for each in sums[1:]), sums[0])):
        return None
    for name, tensor in changing(tensors).items():
        odd = ~tensor.isfinite()
        if before and name in before and odd.any():
            odd &= ~tensor.isclose(before[name].to(tensor), equal_nan=True)
        if odd.any():
            return name
    return None


def checked_in_groups(
    replies: Iterable[Update | Failure], weights: Tensors, device: torch.device
) -> Iterator[Update | Failure]:
    """Move the replies to a GPU, and mark the updates that are finite.

    This waits for the GPU once for each group of updates. Screening would wait for each update.
    """
    size, remaining = max(_GROUP_BYTES // max(changing_bytes(weights), 1), 1), iter(replies)
    while group := list(islice(remaining, size)):
        moved = [each.to(device) if isinstance(each, Update) else each for each in group]
        models = (each.tensors for each in moved if isinstance(each, Update))
        packed = [model for model in models if isinstance(model, Vector) and model.parts]
        sums = [torch.stack(float_sums(each)).sum() for each in packed]
        for vector, total in zip(packed, torch.stack(sums).tolist() if sums else [], strict=True):
            if math.isfinite(total):
                vector.note_finite()
        yield from moved
