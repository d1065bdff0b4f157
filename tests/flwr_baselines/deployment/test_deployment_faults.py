"""Clients and servers that die, stall or talk nonsense."""

import json
import os
import queue
import socket
from pathlib import Path

import grpc
import pytest
import tiny
from flwr.proto.transport_pb2_grpc import FlowerServiceStub
from processes import command, ends, rounds_done, says, wait_until

from flwr_baselines.deployment.credentials import make_credentials

STALLING = {
    "strategy": "scaffold",
    "client": "own_code:StallingScaffold",
    "clients_per_round": 6,
    "rounds": 8,
    "checkpoint.every": 3,
}


def stall_in(server_round):
    Path("stalled").unlink(missing_ok=True)
    Path("stall").write_text(str(server_round))


def stalled(server):
    wait_until(Path("stalled").exists, server)


def test_a_killed_client_rejoins_and_a_killed_server_resumes_to_the_same_hash(deploy):
    expected = tiny.weights_hash("simulated", STALLING)
    deployment = deploy({**STALLING, "deployment.rejoin_seconds": 120})
    stall_in(2)
    server, others, victim = deployment.server(), deployment.client("0,2-5"), deployment.client(1)
    stalled(server)
    victim.kill()
    says(server, "Client 1 is gone")
    stall_in(6)
    victim = deployment.client(1)
    stalled(server)
    server.kill()
    server.wait()
    Path("stall").unlink()
    assert "continue it with `server" in command("resume", "out").stderr
    server = deployment.server("--resume")
    output = ends(server)
    ends(others), ends(victim)
    assert "after round 3" in output and expected in output
    assert [line.get("failed") for line in tiny.lines("out")] == [None] * 8
    run = json.loads(Path("out/sites.json").read_text())["terms"]["run"]
    kept = Path(os.environ["XDG_STATE_HOME"], "flwr-baselines", run, "0").iterdir()
    assert {int(path.stem) for path in kept} <= {6, 7, 8, 3}
    assert not Path("out/checkpoint/clients").exists()


def test_a_late_client_is_listed_and_rejoins_and_with_all_gone_the_server_exits_1(deploy):
    timing = {"round_seconds": 6, "rejoin_seconds": 1, "min_answers": 2}
    deployment = deploy({**STALLING, "rounds": 10**6, "deployment": timing})
    stall_in(2)
    others, late = deployment.client("0,2-5"), deployment.client(1)
    says(others, "is waiting"), says(late, "is waiting")
    server = deployment.server("--set", "deployment.wait_seconds=12")
    says(server, "client 1 is left out: it missed the deadline of 6 s")
    Path("stall").unlink()
    wait_until(lambda: rounds_done("out") > 2 and "failed" not in tiny.lines("out")[-1], server)
    assert tiny.lines("out")[1]["failed"] == [1]
    others.kill(), late.kill()
    assert "repeat the command with --resume" in ends(server, 1)

    rounds = rounds_done("out") + 2
    assert Path(f"out/checkpoint/manifest-{rounds - 2:08d}.json").exists()
    server = deployment.server("--resume", "--set", f"rounds={rounds}")
    clients = deployment.client("0-5")
    ends(server), ends(clients)
    assert [line["round"] for line in tiny.lines("out")] == list(range(1, rounds + 1))


def test_unsound_replies_are_dropped_and_named_and_strangers_get_nothing(deploy):
    make_credentials(Path("keys"), [])
    deployment = deploy({"client": "own_code:Unsound", "clients_per_round": 6, "rounds": 1})
    server = deployment.server("--token-file", "keys/token")
    says(server, "Listening")
    host, port = deployment.address.split(":")
    silent = queue.SimpleQueue()
    options = [("grpc.enable_http_proxy", 0)]
    with (
        socket.create_connection((host, port)),
        grpc.insecure_channel(deployment.address, options) as channel,
    ):
        with pytest.raises(grpc.RpcError) as refusal:
            next(FlowerServiceStub(channel).Join(iter(silent.get, None)))
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        clients = deployment.client("0-5", "--token-file", "keys/token")
        output = ends(server)
        silent.put(None)
    ends(clients)
    assert tiny.lines("out")[0]["failed"] == [0, 1, 2, 3, 4]
    reasons = [
        "has shape",
        "not finite",
        "claims 1000000000",
        "cannot be read",
        "the disk [2J is gone",
    ]
    for client_id, reason in enumerate(reasons):
        assert any(
            f"client {client_id} is left out" in line and reason in line
            for line in output.splitlines()
        )


def test_nobody_waits_for_ever(deploy):
    timing = {"deployment": {"wait_seconds": 0.5, "retry_seconds": 0.5}}
    lonely_server, lonely_client = deploy(timing).server(), deploy(timing).client(0)
    assert "clients 0-5 did not join within 0.5 s" in ends(lonely_server, 1)
    assert "no server at 127.0.0.1" in ends(lonely_client, 1)
