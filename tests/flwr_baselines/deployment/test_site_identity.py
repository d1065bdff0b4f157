"""Each site has its own certificate, and can take only its own id."""

import tiny
from processes import ends, forked, says

SMALL = {"partition.clients": 3, "clients_per_round": 3, "rounds": 1}


def identity(name, keys="keys"):
    return "--ca", "keys/ca.pem", "--cert", f"{keys}/{name}.pem", "--key", f"{keys}/{name}.key"


def test_a_site_needs_its_own_certificate_and_can_be_shut_out(deploy):
    for keys in ("keys", "other"):
        with forked("credentials", "--out", keys, "--sites", 3) as making:
            ends(making)
    deployment = deploy(SMALL | {"deployment.retry_seconds": 20})
    server = deployment.server(*identity("server"))
    says(server, "with TLS and a certificate for each site")
    brief = "--set", "deployment.retry_seconds=1"
    strangers = [
        deployment.client(0, *brief, "--ca", "keys/ca.pem"),
        deployment.client(0, *brief, *identity("site-0", "other")),
    ]
    assert "is that of site-1, not site-0" in ends(deployment.client(0, *identity("site-1")), 2)
    for stranger in strangers:
        assert stranger.wait(60) in (1, 2) and "--cert" in (said := stranger.log.read_text()), said
        assert "has joined" not in said
    for process in [server, *(deployment.client(k, *identity(f"site-{k}")) for k in range(3))]:
        ends(process)
    assert tiny.summary("out")["weights_sha256"] == tiny.weights_hash("simulated", SMALL)

    server = deployment.server(
        *identity("server"), "--resume", "--set", "rounds=2", "--shut-out", 2
    )
    assert "the server has shut it out" in ends(deployment.client(2, *identity("site-2")), 2)
    for process in [server, *(deployment.client(k, *identity(f"site-{k}")) for k in range(2))]:
        ends(process)
    assert tiny.lines("out")[-1]["failed"] == tiny.summary("out")["unscored_clients"] == [2]
    assert "do not cover the clients 2" in tiny.summary("out")["warnings"][-1]
