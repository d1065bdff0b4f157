"""The methods with a part at the client give one outcome on Ray, over gRPC and after a kill."""

import socket
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import sampled
import tiny
import yaml
from processes import ends, free_port, rounds_done, started, wait_until
from safetensors.torch import load_file

import flwr_baselines

METHODS = ["fedbn", "fedper", "ditto", "feddyn", "moon", "local_only", "centralised"]


@pytest.mark.slow
def test_ray_gives_the_local_outcome():
    base = {**tiny.CONFIG, "runtime": {"engine": "ray", "workers": 1, "device": "cpu"}}
    Path("s.yaml").write_text(yaml.safe_dump({"base": base, "grid": {"strategy": METHODS}}))
    flwr_baselines.sweep("s.yaml", "ray", progress=False)
    for method in METHODS:
        tiny.run(method, {"strategy": method})
        assert tiny.outcome(next(Path("ray").glob(f"*={method},*"))) == tiny.outcome(method)


@pytest.mark.parametrize("method", sampled.mostly_slow(METHODS))
def test_grpc_gives_it_too_although_the_server_is_killed(deploy, method):
    overrides = {"strategy": method, "rounds": 8, "checkpoint.every": 3}
    tiny.run("local", overrides)
    deployment = deploy(overrides)
    server, clients = deployment.server(), deployment.client("0-5")
    wait_until(lambda: rounds_done("out") >= 4, server)
    server.kill()
    server.wait()
    assert not Path("out/summary.json").exists()
    ends(deployment.server("--resume")), ends(clients)
    assert tiny.outcome("out") == tiny.outcome("local")


def relay(listener, port, streams):
    """Passes connections on to that port, and keeps every byte of both directions."""

    def copy(source, sink):
        streams.append(seen := bytearray())
        with suppress(OSError), source:
            while block := source.recv(2**16):
                seen += block
                sink.sendall(block)

    with suppress(OSError):
        while near := listener.accept()[0]:
            with suppress(ConnectionRefusedError):
                far = socket.create_connection(("127.0.0.1", port))
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=copy, args=pair, daemon=True).start()
                continue
            near.close()


def test_fedbns_norm_tensors_are_in_no_message():
    config, port, streams = tiny.write_config("c.yaml", {"strategy": "fedbn"}), free_port(), []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=(listener, port, streams), daemon=True).start()
        tapped = f"127.0.0.1:{listener.getsockname()[1]}"
        with (
            started("server", config, "--address", f"127.0.0.1:{port}", "--out", "out") as server,
            started(
                "client", config, "--address", tapped, "--id", "0-5", "--state", "state"
            ) as clients,
        ):
            ends(server), ends(clients)
    wire = b"".join(streams)
    assert load_file("out/model.safetensors")["head.bias"].numpy().tobytes() in wire
    norms = [
        t
        for path in Path("state").rglob("[0-9]*.safetensors")
        for t in load_file(path).values()
        if t.ndim
    ]
    assert len(norms) >= 16 and not any(tensor.numpy().tobytes() in wire for tensor in norms)
    assert b"'shape': (4,)" in wire and wire.count(b"'shape': (4,)") == wire.count(
        b"'shape': (10,)"
    )
