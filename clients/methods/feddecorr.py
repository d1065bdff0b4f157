"""FedDecorr's term (Shi et al. 2023, arXiv 2210.00226), as in its authors' code.

    H = (Z − mean) / √(variance + 1e-8)
    loss = F_k + β · mean over i ≠ j of (HᵀH)_ij² / B

The term penalises correlations between the features, which are the input of the last layer. Z is
the B × d matrix of the d features of a mini-batch's B examples. H is Z with each column
standardised by its mean and its unbiased variance over the batch. i and j run over the features,
F_k is the client's ordinary loss, and β (`beta`) is the weight of the penalty.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from clients.batch import Batch
from clients.context import Context
from clients.terms import Term

Beta = Annotated[float, Field(ge=0, le=1e30, description="The weight of FedDecorr's term.")]


@dataclass(frozen=True)
class Decorrelation(Term):
    """FedDecorr's term, which penalises correlations between the features of a mini-batch.

    A batch of one example, or a model with one feature, gets no penalty.
    """

    name = "feddecorr"
    needs_features = True
    beta: Beta = 0.1
    """The weight β of the penalty."""

    def penalty(
        self, ctx: Context, batch: Batch, logits: Tensor, features: Tensor | None
    ) -> Tensor | None:
        if features is None:
            raise ValueError("FedDecorr needs the features; give them to task_loss")
        z = features.flatten(1).to(logits.dtype)
        count, width = z.shape
        if count == 1 or width == 1:
            return None
        h = (z - z.mean(0)) / (z.var(0) + 1e-8).sqrt()
        above = torch.triu((h.T @ h).to(z.dtype), diagonal=1)
        return self.beta * 2 * above.square().sum() / (width * (width - 1) * count)
