"""FedBN (Li et al., arXiv 2102.07623).

    w ← Σ n_k w_k / Σ n_k            for all other tensors

FedBN is for clients whose inputs are distributed differently, such as images from different
scanners. Each client keeps its own normalisation layers, which are batch norms by default. The
server averages all other tensors as FedAvg does.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples.
"""

from strategies.method import Method

_DEFAULTS = {"model.local": ["norm"], "model.norm": "batch"}
METHOD = Method(
    defaults=_DEFAULTS,
    summary="Norm layers stay with the client",
    paper="Li et al., arXiv 2102.07623",
)
