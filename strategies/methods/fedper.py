"""FedPer (Arivazhagan et al., arXiv 1912.00818).

    w ← Σ n_k w_k / Σ n_k            for the body

FedPer personalises a model for clients with different data. Each client keeps its own last layer
(the head), which never leaves it. The server averages only the layers before the head (the body).

w is the global body, w_k is the body that client k returns, and n_k is that client's number of
training examples.
"""

from strategies.method import Method

METHOD = Method(
    defaults={"model.local": ["head"]},
    summary="The head stays with the client",
    paper="Arivazhagan et al., arXiv 1912.00818",
)
