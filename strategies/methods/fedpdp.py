"""FedPdp (Li et al., arXiv 1907.02189).

    w ← (N/|K|) Σ_K p_k w_k          p_k = n_k / Σn over all N clients

FedPdp is a form of FedAvg for rounds in which only some clients take part. Clients are drawn
uniformly, and each is weighted by its share p_k of the examples of all N clients, not of the
cohort's examples. The result is an unbiased estimate of the average over all clients.

w is the global model, and K is the set of clients that are averaged. Client k returns w_k and has
n_k examples. The weights sum to 1 only in expectation, so with clients of unequal size a round can
rescale the whole model.
"""

from typing import Any

from torch import nn

from strategies.method import Method
from strategies.methods.fedavg import FedAvg
from strategies.parts import Weighting


class FedPdp(FedAvg):
    """FedPdp: FedAvg with the weighting `Pdp`, which goes by shares of the whole population.

    Args:
        model: The network whose tensors are the first global weights.
        weighting: How the clients' models are averaged, as a name or a `Weighting`.
        **options: Passed on to `FedAvg`.
    """

    def __init__(
        self, model: nn.Module, *, weighting: str | Weighting = "pdp", **options: Any
    ) -> None:
        super().__init__(model, weighting=weighting, **options)


METHOD = Method(FedPdp, summary="Weights by population share", paper="Li et al., arXiv 1907.02189")
