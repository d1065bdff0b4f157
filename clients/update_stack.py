"""The updates of many clients as one object, so that the server need not loop over them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from clients.protocol import Failure, Update
from clients.vector import Frozen, Tensors, changing, real, send
from clients.weights import Layout, pack


@dataclass(frozen=True)
class UpdateStack:
    """The updates of K clients that trained together, held as one object.

    Row k of each tensor and entry k of each list belong to the same client. The clients are in no
    special order. They send no extras and keep no state. `len(stack)` is K.
    """

    client_ids: list[int]
    """The id of each client."""
    tensors: Tensors
    """The trained models' tensors, except the frozen ones, each of shape (K, ...)."""
    examples: list[int]
    """Each client's number of training examples."""
    logs: list[dict[str, float]]
    """Each client's logs, as in `Update.logs`."""

    def __len__(self) -> int:
        return len(self.client_ids)


StackReply = UpdateStack | Update | Failure
"""A reply when clients train in stacks. A client that had to train alone has its own reply."""


def as_stack(update: Update) -> UpdateStack:
    """A stack with one row."""
    tensors = {name: tensor.unsqueeze(0) for name, tensor in changing(update.tensors).items()}
    return UpdateStack([update.client_id], tensors, [update.examples], [update.logs])


def select_rows(stack: UpdateStack, rows: Sequence[int]) -> UpdateStack:
    """A copy of those rows. A row may be named more than once."""
    index = torch.tensor(rows, dtype=torch.int64)
    return UpdateStack(
        [stack.client_ids[row] for row in rows],
        {name: t.index_select(0, send(index, t.device)) for name, t in stack.tensors.items()},
        [stack.examples[row] for row in rows],
        [stack.logs[row] for row in rows],
    )


def rows_by_id(stack: UpdateStack) -> list[int]:
    return sorted(range(len(stack)), key=stack.client_ids.__getitem__)


def single_updates(stack: UpdateStack, layout: Layout, frozen: Frozen | None) -> Iterator[Update]:
    """Each client's own update, in id order."""
    for row in rows_by_id(stack):
        own = pack({name: tensor[row] for name, tensor in stack.tensors.items()}, layout, frozen)
        yield Update(stack.client_ids[row], own, stack.examples[row], {}, stack.logs[row])


def add_weighted_rows(total: Tensor, rows: Tensor, weights: Tensor) -> None:
    """total += Σ_k weights[k] · rows[k], where `total` and `weights` have double precision."""
    # Always a fresh copy, since the last bits of a matrix product depend on its alignment.
    matrix = real(rows).reshape(len(rows), -1).to(torch.float64, copy=True)
    real(total).view(-1).addmv_(matrix.T, weights)
