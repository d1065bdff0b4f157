"""CCVR's client (Luo et al. 2021, arXiv 2106.05001). It trains as FedAvg's.

When asked, it sends this of the global model's features z, for each class c that it has:

    n_ck,   μ_ck = mean z,   Σ_ck = Σ (z − μ_ck)(z − μ_ck)ᵀ / (n_ck − 1),   or 0 for one example
"""

import torch

from clients.client import Client
from clients.context import Context
from clients.features import features_by_class


class CcvrClient(Client):
    stackable = needs_features = True
    uses_model_plainly = True
    needs_classes = True

    def answer_question(self, ctx: Context) -> None:
        for c, z in features_by_class(ctx.model, ctx.data, self.scoring.batch_size).items():
            centred = z - (mean := z.mean(0))
            ctx.reply[f"count/{c}"] = torch.tensor(len(z))
            ctx.reply[f"mean/{c}"] = mean.float()
            ctx.reply[f"covariance/{c}"] = (centred.T @ centred / max(len(z) - 1, 1)).float()
