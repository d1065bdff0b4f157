"""FedRS's restricted softmax (Li and Zhan, KDD 2021).

    loss = cross-entropy(s_c·z_c)        s_c = 1 for a class that the client has, and else α

z_c is the logit of class c, and s_c is its scale. During training, the logits of the classes that
the client lacks are multiplied by α (`alpha`), which is between 0 and 1. That limits how far the
client changes the last layer's weights for those classes.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from clients.context import Context
from clients.examples import counts_of_all_classes
from clients.terms import Term

Alpha = Annotated[float, Field(ge=0, le=1, description="FedRS's scale for absent classes.")]


@dataclass(frozen=True)
class Restriction(Term):
    """FedRS's term, which scales down the logits of the classes that the client lacks."""

    name = "fedrs"
    needs_classes = stackable = True
    alpha: Alpha = 0.5
    """The factor α on those logits, from 0 to 1. With 1 the loss is unchanged."""

    def before_training(self, ctx: Context) -> None:
        ctx.constants["fedrs/counts"] = counts_of_all_classes(ctx.data)

    def calibrate(self, ctx: Context, logits: Tensor) -> Tensor:
        counts = ctx.constants["fedrs/counts"]
        present = functional.pad(counts, (0, logits.shape[-1] - counts.shape[-1])) > 0
        return torch.where(present.unsqueeze(-2), logits, self.alpha * logits)
