"""FedNTD's not-true distillation (Lee et al. 2022, arXiv 2106.03097).

    loss = F_k + β·τ²·KL(q_global ‖ q_local)

The term keeps the local model's predictions for the wrong classes close to the global model's. q =
softmax(z/τ), where z are an example's logits for all classes but the true one. q_global comes from
the global model, which is in evaluation mode, and q_local from the model in training. F_k is the
client's ordinary loss, KL is the Kullback-Leibler divergence, τ (`tau`) is the temperature, and β
(`beta`) is the weight of the term.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from clients.batch import Batch
from clients.context import Context
from clients.outputs import logits_of
from clients.terms import Term

Beta = Annotated[float, Field(ge=0, le=1e30, description="The weight of FedNTD's distillation.")]
Tau = Annotated[float, Field(gt=0, le=1e30, description="FedNTD's temperature.")]


@dataclass(frozen=True)
class Distillation(Term):
    """FedNTD's term, which distils the global model's predictions for all but the true class."""

    name = "fedntd"
    needs_classes = per_example = True
    beta: Beta = 1.0
    """The weight β of the distillation loss."""
    tau: Tau = 1.0
    """The temperature τ of the softmax."""

    def before_training(self, ctx: Context) -> None:
        ctx.frozen_copy("fedntd", ctx.received)

    def penalty(
        self, ctx: Context, batch: Batch, logits: Tensor, features: Tensor | None
    ) -> Tensor:
        teacher = logits_of(ctx.frozen_copy("fedntd"), batch.inputs).to(logits.dtype)
        places = torch.arange(logits.shape[1] - 1, device=logits.device)
        not_true = places + (places >= batch.labels.unsqueeze(1))
        ours, theirs = (
            (z.gather(1, not_true) / self.tau).log_softmax(1) for z in (logits, teacher)
        )
        return self.beta * self.tau**2 * (theirs.exp() * (theirs - ours)).sum(1).mean()
