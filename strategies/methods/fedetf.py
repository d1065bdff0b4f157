"""FedETF (Li, Shang, He, Lin and Wu 2023, arXiv 2303.10058).

    w ← Σ n_k w_k / Σ n_k            for all but the fixed classifier V

Clients with skewed classes learn classifiers that are biased in different ways. FedETF avoids this
by giving all clients the same fixed classifier V, a simplex equiangular tight frame (ETF), whose
class vectors have equal lengths and equal angles between them. The server averages everything else.
After the last round, each client fine-tunes its own copy of the model.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples.
"""

from clients.methods.fedetf import FedEtfClient
from strategies.method import Method

METHOD = Method(
    client=FedEtfClient,
    defaults={"model.head": "etf", "client.wsm": True, "evaluation.personalise": True},
    summary="A fixed simplex classifier, then personalisation",
    paper="Li et al. 2023, arXiv 2303.10058",
)
