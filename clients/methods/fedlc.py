"""FedLC's calibration of the logits (Zhang et al. 2022, arXiv 2209.00189).

    loss = cross-entropy(z_c − τ·n_c^(−1/4))

z_c is the logit of class c, and n_c is the client's number of examples of that class. The rarer a
class is at the client, the more its logit is lowered during training. τ (`tau`) sets the size of
these margins. An absent class counts as 1e-8 examples. The true class stays in the softmax's
denominator.
"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor
from torch.nn import functional

from clients.context import Context
from clients.examples import counts_of_all_classes
from clients.terms import Term

Tau = Annotated[float, Field(ge=0, le=1e30, description="The size of FedLC's margins.")]


@dataclass(frozen=True)
class Calibration(Term):
    """FedLC's term, which lowers the logits of the classes that are rare at the client.

    The logit of a class with n examples is lowered by τ·n^(−1/4) in the training loss.
    """

    name = "fedlc"
    needs_classes = stackable = True
    tau: Tau = 1.0
    """The size τ of the margins."""

    def before_training(self, ctx: Context) -> None:
        ctx.constants["fedlc/counts"] = counts_of_all_classes(ctx.data)

    def calibrate(self, ctx: Context, logits: Tensor) -> Tensor:
        counts = ctx.constants["fedlc/counts"].to(logits.dtype)
        n = functional.pad(counts, (0, logits.shape[-1] - counts.shape[-1])).clamp(min=1e-8)
        return logits - self.tau * n.pow(-0.25).unsqueeze(-2)
