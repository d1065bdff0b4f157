"""Privacy, compression and attacks around every method, and in every runtime: one hash."""

import json
import shutil
import socket
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import sampled
import tiny
import torch
import updates
from processes import ROOT, ends, free_port
from safetensors.torch import load_file

import flwr_baselines
from flwr_baselines import InputError

BOTH_WAYS = {"up": {"name": "topk", "share": 0.1}, "down": {"name": "quantise", "bits": 5}}
SECTIONS = {"compression": BOTH_WAYS, "attack": {"name": "sign_flip", "share": 0.34}}
_ALWAYS = {"local_only", "centralised", "fedproto", "fedgh", "fedtgp", "fedmd", "dfedavg"}
_NO_STEPS_DOWN = {
    *("fedbuff", "fedasync", "ifca", "flora", "flexlora"),
    *("heterofl", "fedrolex", "feddf", "dfedavg", "hierfavg"),
}
REFUSED = {
    "none": _ALWAYS,
    "example": {
        *(*_ALWAYS, "fedetf", "fedsam", "fedlc", "fedrs", "feddecorr", "mimelite", "qffl"),
        *("power_of_choice", "ccvr", "ifca", "fedrep", "apfl", "pfedme", "per_fedavg", "fedrod"),
        *("heterofl", "fedrolex"),
    },
    "client": updates.NOT_PRIVATE_BY_CLIENT,
}


def at_level(level):
    return updates.GROUPED if level == "none" else updates.PRIVATE | {"privacy.level": level}


@pytest.mark.parametrize("level", REFUSED)
@pytest.mark.parametrize("method", sampled.METHODS)
def test_every_method_resumes_to_one_hash_or_is_refused(method, level):
    overrides = (
        SECTIONS | at_level(level) | tiny.choosing(method, "updates:GroupNet") | {"rounds": 2}
    )
    overrides |= {"client.max_steps": 2, "evaluation": {"every": 0, "personalise": False}}
    overrides |= {"compression.down": "none"} if method in _NO_STEPS_DOWN else {}
    if method in REFUSED[level]:
        with pytest.raises(
            InputError,
            match=r"would not cover|sends none|one client only|fixed probability|no neighbour",
        ):
            tiny.run("out", overrides)
        assert not Path("out/metrics.jsonl").exists()
        return
    assert tiny.run("whole", overrides)["left_out"] == 0
    tiny.run("out", overrides | {"rounds": 1})
    tiny.resume("out", rounds=2)
    assert tiny.timeless("out") == tiny.timeless("whole")
    assert tiny.outcome("out") == tiny.outcome("whole")


@pytest.mark.parametrize("level", REFUSED)
def test_an_odd_model_takes_them_and_its_twins_stay_one(level):
    overrides = at_level(level) | SECTIONS | {"model.name": "updates:Odd", "client.max_steps": 1}
    assert tiny.run("out", overrides | {"rounds": 2})["left_out"] == 0
    found = load_file("out/model.safetensors")
    assert torch.equal(found["mix.weight"], found["mix_again.weight"])
    assert found["mask"].tolist() == [0, -torch.inf] and found["gain"].dtype is torch.bfloat16


def test_ray_gives_the_same_hash_with_the_manuals_own_compressor():
    manual = (ROOT / "docs/how-to/extending.md").read_text("utf-8")
    (example,) = (code for code in manual.split("```") if "class LargeSigns" in code)
    Path("mine.py").write_text(example.removeprefix("python"))
    own = {"compression.up": "mine:LargeSigns", "transforms": [updates.Smoothed]}
    backdoor = {"attack": {"name": "backdoor", "share": 0.5}, "strategy": "scaffold"}
    overrides = at_level("example") | own | backdoor | {"client.max_steps": 2}
    tiny.run("local", overrides)
    tiny.run("ray", overrides | {"runtime": {"engine": "ray", "workers": 2}})
    assert tiny.timeless("ray") == tiny.timeless("local")
    assert len({line["bytes_up"] for line in tiny.lines("ray")}) > 1


@pytest.mark.parametrize("attack", ["alie", "label_flip", "backdoor"])
def test_lanes_change_no_bit_and_stacks_come_close(gpu, attack):
    overrides = updates.GROUPED if attack == "alie" else updates.PRIVATE
    overrides = overrides | {"attack": {"name": attack, "share": 0.5}, "compression": "float16"}
    overrides |= {"compression.error_feedback": True}
    overrides |= {"runtime.device": gpu, "model.dropout": 0, "rounds": 2}
    tiny.run("plain", overrides)
    assert tiny.run("lanes", overrides | {"runtime.lanes": 2})["tuning"]["lanes"] == 2
    assert tiny.timeless("lanes") == tiny.timeless("plain")
    stacked = tiny.run("stacks", overrides | {"runtime.batch_clients": 2})
    assert stacked["tuning"]["batch_clients"] == 2
    assert torch.allclose(updates.final("stacks"), updates.final("plain"), atol=2e-3)


def test_dp_sgd_says_why_the_speed_options_stay_off(caplog):
    plain = tiny.weights_hash("plain", at_level("example") | {"rounds": 1})
    speed = {"runtime": {"lanes": 2, "precision": "bf16"}, "rounds": 1}
    assert tiny.weights_hash("quick", at_level("example") | speed) == plain
    assert caplog.text.count("stays off: DP-SGD takes its own steps") == 2


@contextmanager
def counting_relay(address):
    """Yields its own address, and the bytes that have passed it each way."""
    counts, port = {"bytes_up": 0, "bytes_down": 0}, free_port()
    lock, target = threading.Lock(), ("127.0.0.1", int(address.split(":")[1]))

    def pump(source, sink, way):
        with suppress(OSError), source, sink:
            while data := source.recv(2**20):
                with lock:
                    counts[way] += len(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def serve(listener):
        with suppress(OSError):
            while client := listener.accept()[0]:
                try:
                    server = socket.create_connection(target)
                except OSError:
                    client.close()
                    continue
                for ends_ in ((client, server, "bytes_up"), (server, client, "bytes_down")):
                    threading.Thread(target=pump, args=ends_, daemon=True).start()

    with socket.create_server(("127.0.0.1", port)) as listener:
        threading.Thread(target=serve, args=[listener], daemon=True).start()
        yield f"127.0.0.1:{port}", counts


def test_over_grpc_the_reported_bytes_are_those_on_the_socket(deploy):
    overrides = {"model": "cnn", "compression": {"up": "topk", "down": "topk"}, "rounds": 8}
    overrides |= {"clients_per_round": 2, "partition.clients": 3, "client.max_steps": 1}
    deployment = deploy(overrides | {"evaluation.every": 0})
    server = deployment.server()
    with counting_relay(deployment.address) as (deployment.address, counts):
        sites = deployment.client("0-2")
        expected = tiny.run("simulated", overrides | {"evaluation.every": 0})
        assert expected["weights_sha256"] in ends(server)
        ends(sites)
    model = sum(tensor.nbytes for tensor in load_file("out/model.safetensors").values())
    up, down = (sum(line[way] for line in tiny.lines("out")) for way in counts)
    # The final model also goes to each site, once to be scored and once to be kept.
    assert counts["bytes_down"] - 2 * 3 * model == pytest.approx(down, rel=0.05)
    assert counts["bytes_up"] == pytest.approx(up, rel=0.05)
    assert up < 0.03 * 16 * model and down < 4 * model


def test_a_site_that_has_lost_its_last_model_gets_it_whole(deploy):
    overrides = {"compression": BOTH_WAYS, "strategy": "scaffold", "model.freeze": "head"}
    deployment = deploy(overrides | {"transforms": "updates:Smoothed"})
    for options in (["--set", "rounds=2"], ["--resume"]):
        server, sites = deployment.server(*options), deployment.client("0-5", "--state", "state")
        ends(server), ends(sites)
        (received,) = Path("state").glob("*/received")
        shutil.rmtree(received)
    flwr_baselines.run(deployment.config, "simulated", progress=False)
    assert tiny.outcome("out") == tiny.outcome("simulated")


@pytest.mark.parametrize("level", ["client", "example"])
def test_deployed_noise_is_secret_and_repeats_after_a_resume(deploy, level):
    deployment, printed = deploy(overrides := at_level(level) | {"client.max_steps": 1}), ""

    def sitting(*options):
        server, sites = deployment.server(*options), deployment.client("0-5", "--state", "state")
        return ends(server) + ends(sites)

    printed += sitting("--set", "rounds=2")
    shutil.copytree("out", "halfway")
    printed += sitting("--resume")
    Path("out").rename("first")
    Path("halfway").rename("out")
    printed += sitting("--resume")
    assert tiny.timeless("out") == tiny.timeless("first")
    simulated = tiny.run("simulated", overrides)
    found = json.loads(Path("out/summary.json").read_text())
    assert found["epsilon"] == simulated["epsilon"]
    assert found["weights_sha256"] != simulated["weights_sha256"]
    cohorts = ([line["clients"] for line in tiny.lines(out)] for out in ("out", "simulated"))
    assert (next(cohorts) == next(cohorts)) == (level == "example")
    keys = list(Path("out" if level == "client" else "state").rglob("key"))
    files = [f for f in Path().rglob("*") if f.is_file() and f.name != "key"]
    everything = printed.encode() + b"".join(file.read_bytes() for file in files)
    assert keys
    for key in keys:
        assert key.parent.stat().st_mode & 0o077 == 0
        assert (
            key.read_bytes() not in everything and key.read_bytes().hex().encode() not in everything
        )


@pytest.mark.parametrize(
    "keys", [{"attack": "noise"}, updates.PRIVATE | {"privacy.population": 99}]
)
def test_what_is_for_simulation_is_refused_in_deployment(deploy, keys):
    deployment = deploy(keys)
    for process in (deployment.server(), deployment.client(0)):
        assert "is for simulation" in ends(process, 2)
