"""A model's tensors: the role of each, and copying them out of it and into it."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from clients.vector import Frozen, Tensors, Vector, changing, copy_into, frozen_in


class Role(Enum):
    """How federated training treats one tensor of a model."""

    TRAINABLE = "trainable"
    """A parameter that the server averages, and then steps with the server optimiser."""
    BUFFER = "buffer"
    """A tensor that the server only averages, such as a batch-norm statistic."""
    FROZEN = "frozen"
    """A tensor that never changes."""
    LOCAL = "local"
    """A tensor that never leaves the client. Each client keeps its own values."""


_BASE = "_names_of_the_base"
_RANKS = {role: rank for rank, role in enumerate(Role)}


@dataclass(frozen=True)
class Layout:
    """The role of each tensor of a model, which decides what is sent, averaged and kept.

    Build a layout with `Layout.of`.
    """

    roles: dict[str, Role]
    """The role of each `state_dict` entry by name, in the order of the `state_dict`."""
    held: Frozen | None = field(default=None, compare=False, repr=False)
    """The frozen tensors that both ends of a connection have, and so leave out of messages."""
    twins: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The second and later names of tied tensors, which have several names.

    Skip these names when computing a norm, or a tied tensor counts more than once.
    """
    copies: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """Maps each twin that is an exact copy to its first name. Such a twin need not be sent."""

    @classmethod
    def of(
        cls, model: nn.Module, local: Collection[str] = (), frozen: Collection[str] = ()
    ) -> "Layout":
        """Find the role of each of a model's tensors.

        A parameter is trainable, or frozen if it needs no gradient. Any other tensor is a buffer. A
        tensor with several names has the same role under all of them.

        Args:
            model: The model.
            local: The exact `state_dict` names of the tensors that stay on the client.
            frozen: The exact names of further tensors that never change. A frozen tensor stays
                frozen even if it is also in `local`.

        Returns:
            The layout.
        """
        entries, roles = tensors_of(model, live=True), dict[str, Role]()
        for names in (groups := aliases(entries)):
            learning = [p.requires_grad for n in names if isinstance(p := entries[n], nn.Parameter)]
            if any(name in frozen for name in names) or (learning and not any(learning)):
                role = Role.FROZEN
            elif any(name in local for name in names):
                role = Role.LOCAL
            else:
                role = Role.TRAINABLE if learning else Role.BUFFER
            roles |= dict.fromkeys(names, role)
        twins = frozenset(name for names in groups for name in names[1:])
        copies = copies_among(entries)
        return cls({name: roles[name] for name in entries}, twins=twins, copies=copies)

    def names(self, *roles: Role) -> list[str]:
        """Return the names of the tensors that have any of these roles, in the model's order."""
        return [name for name, role in self.roles.items() if role in roles]

    @property
    def shared(self) -> list[str]:
        """The names of all tensors but the local ones, in the model's order."""
        return self.names(Role.TRAINABLE, Role.BUFFER, Role.FROZEN)


def tensors_of(model: nn.Module, live: bool = False) -> Tensors:
    """Return the model's `state_dict`, without the entries that are never sent or loaded.

    Those are extra state, sparse tensors, and a base model that is kept apart. Each copy of the
    model keeps them as it was built.
    """
    base = vars(model).get(_BASE, ())
    return {
        name: value
        for name, value in model.state_dict(keep_vars=live).items()
        if not name.endswith("_extra_state")
        and getattr(value, "layout", None) is torch.strided
        and name not in base
    }


def keep_base_apart(model: nn.Module, names: Iterable[str]) -> None:
    """Leave those frozen tensors out of all messages and checkpoints. Every process has its own."""
    vars(model)[_BASE] = frozenset(names)


def base_of(model: nn.Module) -> Tensors:
    """The model's own tensors that `keep_base_apart` has named."""
    if not (base := vars(model).get(_BASE)):
        return {}
    return {name: t for name, t in model.state_dict(keep_vars=True).items() if name in base}


def sharing(tensors: Iterable[Tensor]) -> dict[int, Any]:
    """Return a memo for `copy.deepcopy` that makes the copy share these tensors' memory."""
    return {
        id(tensor): nn.Parameter(tensor.data, False)
        if isinstance(tensor, nn.Parameter)
        else tensor.data
        for tensor in tensors
    }


def aliases(entries: Tensors) -> Iterable[list[str]]:
    """Group the names by tensor. Tensors that start at one address, as transposes do, are one."""
    names: dict[Hashable, list[str]] = {}
    for name, tensor in entries.items():
        names.setdefault((tensor.numel() and tensor.data_ptr()) or -id(tensor), []).append(name)
    return names.values()


def copies_among(entries: Tensors) -> dict[str, str]:
    """Map each later name of a tied tensor to its first name. Transposes are left out."""
    return {
        name: first
        for first, *others in aliases(entries)
        for name in others
        if (entries[name].shape, entries[name].stride())
        == (entries[first].shape, entries[first].stride())
    }


def pack(tensors: Mapping[str, Tensor], layout: Layout, frozen: Frozen | None = None) -> Vector:
    """Copy a model's shared tensors into a `Vector` in which each role's tensors are adjacent.

    The tensors in `frozen` are referred to, not copied.
    """
    own = {name: tensors[name] for name in layout.shared if name not in (frozen or ())}
    packed = Vector.copy_of(own, rank=lambda name: _RANKS[layout.roles[name]])
    return Vector.over(layout.shared, packed.parts, frozen) if frozen else packed


def pack_apart(tensors: Tensors, layout: Layout, known: Frozen | None = None) -> Vector:
    """Like `pack`, but with the frozen tensors in a `Frozen`. Reuses `known` if it is equal."""
    own = {name: tensors[name] for name in layout.names(Role.FROZEN)}
    if known is None or not all(t is known[n] or torch.equal(t, known[n]) for n, t in own.items()):
        known = frozen_in(tensors) or Frozen.copy_of(own)
    return pack(tensors, layout, known or None)


def read_tensors(model: nn.Module, names: Iterable[str]) -> Tensors:
    """Contiguous copies of those entries of the model."""
    own = model.state_dict()
    return {name: own[name].clone(memory_format=torch.contiguous_format) for name in names}


def write_tensors(model: nn.Module, tensors: Tensors, entries: Tensors | None = None) -> None:
    """Copy into the model in place, which keeps its device and memory format."""
    entries = model.state_dict() if entries is None else entries
    hold_frozen(model, entries, frozen_in(tensors))
    copy_into(entries, changing(tensors))


@dataclass
class _Held:
    frozen: Frozen
    versions: list[int]
    in_doubt: bool = False


_HELD: WeakKeyDictionary[nn.Module, _Held] = WeakKeyDictionary()


def hold_frozen(model: nn.Module, entries: Tensors, frozen: Frozen | None) -> None:
    """Copy the frozen tensors into the model, unless it still holds them unchanged."""
    if frozen is None:
        return
    own, held = [entries[name] for name in frozen], _HELD.get(model)
    intact = held and held.frozen is frozen and held.versions == [t._version for t in own]
    if not intact or (_HELD[model].in_doubt and not all(map(torch.equal, own, frozen.values()))):
        copy_into(entries, frozen)
    _HELD[model] = _Held(frozen, [tensor._version for tensor in own])


def doubt_frozen(model: nn.Module) -> None:
    """Make the next `hold_frozen` compare the values of the frozen tensors.

    Call it before code that may write through `.data`, which does not change a tensor's version.
    """
    if model in _HELD:
        _HELD[model].in_doubt = True
