"""The lower bound: every tensor stays with its client, so w_k ← argmin F_k(w_k) alone."""

from strategies.method import Method

METHOD = Method(defaults={"model.local": ["*"]}, summary="Each client trains alone", keys=())
