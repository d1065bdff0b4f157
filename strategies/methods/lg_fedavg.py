"""LG-FedAvg, local and global federated averaging (Liang et al. 2020, arXiv 2001.01523).

    w ← Σ n_k w_k / Σ n_k            for the head

LG-FedAvg personalises a model, and sends little data. Each client keeps its own representation,
which is all layers but the last. The server averages only the last layer (the head).

w is the global head, w_k is the head that client k returns, and n_k is that client's number of
training examples.
"""

from strategies.method import Method

METHOD = Method(
    defaults={"model.local": ["all_but_head"]},
    summary="Only the head is shared",
    paper="Liang et al. 2020, arXiv 2001.01523",
)
