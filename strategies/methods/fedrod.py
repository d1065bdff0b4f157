"""FedRoD (Chen and Chao 2022, arXiv 2107.00778).

    w ← Σ n_k w_k / Σ n_k

FedRoD aims at a good global model and good personal models at once, by using two heads. The shared
head trains with a loss that corrects for the client's class imbalance. Each client adds a personal
head on top, which never leaves it. The server averages the shared model as FedAvg does.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples.
"""

from clients.methods.fedrod import FedRodClient
from strategies.method import Method

METHOD = Method(
    client=FedRodClient,
    defaults={"client.wsm": True},
    summary="A balanced global head, and an own one on top",
    paper="Chen and Chao 2022, arXiv 2107.00778",
)
