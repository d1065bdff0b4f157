"""Losses as pure functions. Leading axes, one per stacked client, pass through unchanged."""

import torch
from torch import Tensor
from torch.nn import functional

from clients.batch import Batch, masked_mean


def weighted_by_class(logits: Tensor, class_counts: Tensor | None) -> Tensor:
    """Return the logits in at least float32, re-weighted by WSM if `class_counts` is given.

    WSM, the re-weighted softmax (Legate et al. 2023, arXiv 2304.05260), adds log π, where π is the
    client's class shares. An absent class has −inf there, so its probability and its gradient are
    exactly zero.
    """
    if logits.dtype != torch.float32:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if class_counts is None:
        return logits
    counts = functional.pad(class_counts, (0, logits.shape[-1] - class_counts.shape[-1]))
    shares = counts.to(logits.dtype) / counts.sum(-1, keepdim=True)
    return logits + shares.log().unsqueeze(-2)


def cross_entropy(logits: Tensor, batch: Batch, class_counts: Tensor | None = None) -> Tensor:
    """Compute the mean cross-entropy of a batch, for one client or for a stack of K clients.

    Args:
        logits: The model's outputs, of shape (batch, classes), or (K, batch, classes) in a stack.
        batch: Gives the labels, and the mask that leaves a stack's padding out of the mean.
        class_counts: The client's number of examples of each class, of shape (classes,) or (K,
            classes). If given, the loss is the re-weighted softmax (WSM), which first adds the
            logarithm of each class's share to its logit.

    Returns:
        A scalar tensor, or a tensor of shape (K,) in a stack.
    """
    logits = weighted_by_class(logits, class_counts)
    if logits.ndim == 2 and batch.mask is None:
        return functional.cross_entropy(logits, batch.labels)
    each = functional.cross_entropy(logits.flatten(0, -2), batch.labels.flatten(), reduction="none")
    return masked_mean(each.view_as(batch.labels), batch.mask)
