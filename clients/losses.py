"""Losses as pure functions. Leading axes, one per stacked client, pass through unchanged."""

import torch
from torch import Tensor
from torch.nn import functional

from clients.examples import Batch


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean over each client's real examples."""
    if mask is None:
        return values.mean(-1)
    return torch.where(mask, values, 0).sum(-1) / mask.sum(-1).clamp(min=1)


def cross_entropy(logits: Tensor, batch: Batch, class_counts: Tensor | None = None) -> Tensor:
    """Mean cross-entropy; with `class_counts`, WSM (Legate et al. 2023, arXiv 2304.05260).

    WSM adds log π to the logits, where π is the client's class shares. An absent class has
    −inf there, so its probability and its gradient are exactly zero.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if class_counts is not None:
        counts = functional.pad(class_counts, (0, logits.shape[-1] - class_counts.shape[-1]))
        shares = counts.to(logits.dtype) / counts.sum(-1, keepdim=True)
        logits = logits + shares.log().unsqueeze(-2)
    if logits.ndim == 2 and batch.mask is None:
        return functional.cross_entropy(logits, batch.labels)
    each = functional.cross_entropy(logits.flatten(0, -2), batch.labels.flatten(), reduction="none")
    return masked_mean(each.view_as(batch.labels), batch.mask)
