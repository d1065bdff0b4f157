"""Local training only, the lower baseline for federated methods.

    w_k ← argmin F_k(w_k)

Each client k trains its own model w_k on its own loss F_k. Every tensor stays with its client, and
nothing is averaged. This shows what the clients achieve without working together.
"""

from strategies.method import Method

METHOD = Method(defaults={"model.local": ["*"]}, summary="Each client trains alone", keys=())
