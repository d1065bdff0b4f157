"""Each method gives the local engine's outcome on Ray and over gRPC."""

import pytest
import sampled
import tiny
from golden import later
from processes import ends

SHORT = {"rounds": 3, "client.max_steps": 3}


def assert_as_local(overrides):
    tiny.run("local", overrides)
    assert tiny.outcome("out") == tiny.outcome("local")
    for found, expected in zip(tiny.timeless("out"), tiny.timeless("local"), strict=True):
        # Deployed clients score their hold-outs in batches of their own.
        assert found == {k: pytest.approx(v, rel=1e-5) for k, v in expected.items()}


@pytest.mark.parametrize("method", sampled.mostly_slow(later.METHODS))
def test_over_grpc(deploy, method):
    deployment = deploy(overrides := SHORT | {"strategy": method})
    server, clients = deployment.server(), deployment.client("0-5")
    ends(server), ends(clients)
    assert_as_local(overrides)


def test_a_question_over_grpc_leaves_compression_as_it_was(deploy):
    overrides = SHORT | {"strategy": "ccvr", "compression": {"up": "topk", "down": "topk"}}
    deployment = deploy(overrides := overrides | {"model.freeze": "norm"})
    server, clients = deployment.server(), deployment.client("0-5")
    ends(server)
    log = ends(clients)
    assert_as_local(overrides)
    # CCVR asks every client once, after the last round. That is not logged as training.
    assert log.count("has answered a question in round 3") == 6
    trained = sum(len(line["clients"]) for line in tiny.timeless("out"))
    assert log.count("has trained round") == trained


@pytest.mark.parametrize("method", [*sampled.mostly_slow(later.METHODS), "a user's term"])
def test_on_ray(warm_ray, method):
    own = {"terms": "own_code:SmallLogits"}
    overrides = SHORT | {"strategy": method if method in later.METHODS else own}
    tiny.run("out", overrides | {"runtime": {"engine": "ray", "workers": 1}})
    assert_as_local(overrides)
