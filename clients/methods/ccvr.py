"""CCVR's client (Luo et al. 2021, arXiv 2106.05001). It reports statistics of its features.

    n_ck,   μ_ck = mean z,   Σ_ck = Σ (z − μ_ck)(z − μ_ck)ᵀ / (n_ck − 1),   or 0 for one example

The client trains as in FedAvg. When the server asks, client k computes the features z (the input of
the last layer) of its examples under the global model. For each class c that it has, it sends the
number of examples n_ck, the mean μ_ck of their features, and their covariance Σ_ck. The mean and
the sum run over the client's examples of class c.
"""

import torch

from clients.client import Client
from clients.context import Context
from clients.features import features_by_class


class CcvrClient(Client):
    """The client of CCVR, which trains as in FedAvg and reports its features' statistics.

    It takes the arguments of `Client`. When the server asks, it sends `count/C`, `mean/C` and
    `covariance/C` for each class C that it has.
    """

    stackable = needs_features = True
    uses_model_plainly = True
    needs_classes = True

    def answer_question(self, ctx: Context) -> None:
        for c, z in features_by_class(ctx.model, ctx.data, self.scoring.batch_size).items():
            centred = z - (mean := z.mean(0))
            ctx.reply[f"count/{c}"] = torch.tensor(len(z))
            ctx.reply[f"mean/{c}"] = mean.float()
            ctx.reply[f"covariance/{c}"] = (centred.T @ centred / max(len(z) - 1, 1)).float()
