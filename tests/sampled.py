"""`make test` takes a sample of the costly cases, and `make slow` takes the rest."""

import pytest

from flwr_baselines import registry

# One method of each kind: they keep state, ask questions, or send each client its own model.
LEAST_ALIKE = {
    *("fedavg", "scaffold", "moon", "ditto", "fedsam", "ccvr", "fedproto", "fedbuff"),
    *("flora", "heterofl", "dfedavg"),
}


def mostly_slow(cases, in_ci=LEAST_ALIKE):
    return [pytest.param(case, marks=() if case in in_ci else pytest.mark.slow) for case in cases]


METHODS = mostly_slow(registry.METHODS)
