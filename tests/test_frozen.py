"""Only what changes travels."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch
from flwr.common import EvaluateIns
from processes import ends, says
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import flwr_baselines
from clients import Role
from clients.protocol import FROZEN
from clients.vector import Frozen
from flwr_baselines import Client, ComposedStrategy, Method, StateStore
from flwr_baselines.assembly.experiment import assemble
from flwr_baselines.deployment.frozen import FrozenShelf, as_parameters

BODY = {"model.freeze": "body.0"}


def test_of_a_frozen_resnet18_only_the_head_travels_and_is_checkpointed():
    frozen = {"model": {"name": "resnet18", "norm": "batch", "freeze": "body"}}
    few = {"partition.keep": 0.02, "checkpoint.every": 1, "evaluation.every": 0}
    images = {"data": {"train": [(torch.ones(1, 16, 16) * k, k % 10) for k in range(60)]}}
    sizes = {}

    def note(line):
        sizes.update(
            {path.name: path.stat().st_size for path in Path("out/checkpoint").glob("[!.]*")}
        )

    tiny.run("out", frozen | few | images | {"strategy": "fedadam", "rounds": 3}, on_round=note)
    note(None)
    head, model = 4 * (512 * 10 + 10), Path("out/model.safetensors").stat().st_size
    assert model > 44e6 and {(m["bytes_up"], m["bytes_down"]) for m in tiny.lines("out")} == {
        (4 * head, 4 * head)
    }
    assert len([name for name in sizes if name.startswith("frozen-")]) == 1
    assert head < sum(size for name, size in sizes.items() if "00000003" in name) < model / 100


@pytest.mark.parametrize("method", ["ditto", "moon", "scaffold", "feddyn"])
def test_a_clients_state_has_none_and_a_resume_keeps_the_start_weights(method):
    save_file(
        {
            n: (t + 0.01 * t).contiguous().to(t.dtype)
            for n, t in tiny.start_model().state_dict().items()
        },
        "w.st",
    )
    overrides = BODY | {"strategy": method, "model.weights": "w.st"}
    tiny.run("whole", overrides)
    tiny.run("cut", overrides | {"rounds": 1})
    start = load_file("w.st")["body.0.weight"].clone()
    Path("w.st").unlink()
    tiny.resume("cut", rounds=4)
    assert tiny.outcome("cut") == tiny.outcome("whole")
    assert load_file("cut/model.safetensors")["body.0.weight"].equal(start)
    assert "body.0.weight" not in load_file(next(Path("cut/checkpoint/clients").glob("*/4.*")))


class Copies(TorchDispatchMode):
    """Counts the operations that copy a tensor of the frozen one's shape."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if "copy" in str(function) or "clone" in str(function):
            targets = arguments[0] if isinstance(arguments[0], list | tuple) else arguments[:1]
            self.count += sum(tensor.shape == (4, 1, 8, 8) for tensor in targets)
        return function(*arguments, **options or {})


class Mine(Client):
    pass


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"runtime.lanes": 2},
        {"runtime.batch_clients": 2},
        {"strategy": "moon"},
        {"client": Mine},
    ],
)
def test_no_round_after_the_first_copies_them(overrides):
    counts = []
    with Copies() as copies:
        changes = BODY | overrides | {"evaluation.every": 0}
        tiny.run("out", changes, on_round=lambda line: counts.append(copies.count))
    assert 0 < counts[0] == counts[2]


class Scribbler(Client):
    def before_training(self, ctx):
        assert ctx.model.body[0].weight.equal(ctx.received["body.0.weight"])

    def after_training(self, ctx):
        ctx.model.body[0].weight.data.add_(1)


class Shrinking(ComposedStrategy):
    def observe(self, update):
        update.tensors["body.0.weight"].zero_()

    def end_of_round(self, server_round, report):
        self.weights = {**self.weights, "body.0.weight": self.weights["body.0.weight"] / 2}


def test_own_code_still_sees_them_and_only_the_server_can_change_them():
    overrides = BODY | {"strategy": Method(Shrinking, Scribbler)}
    tiny.run("local", overrides)
    tiny.run("ray", overrides | {"rounds": 2})
    tiny.resume("ray", rounds=4, runtime={"engine": "ray", "workers": 1})
    assert tiny.outcome("ray") == tiny.outcome("local")
    assert not any("failed" in line for line in tiny.lines("local"))
    found = load_file("local/model.safetensors")["body.0.weight"]
    assert found.equal(tiny.start_model().body[0].weight / 16)


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_site_gets_them_once_and_only_if_it_has_others(deploy, pretrained):
    save_file(
        {n: (t * 2).contiguous().to(t.dtype) for n, t in tiny.start_model().state_dict().items()},
        "w.st",
    )
    overrides = BODY | {"model.weights": "w.st" if pretrained else None, "strategy": "scaffold"}
    deployment = deploy(overrides)
    processes = deployment.server(), deployment.client("0-5", "--state", "site")
    says(processes[1], "has trained round 1")
    written = [path.stat().st_mtime_ns for path in Path("site").glob("*/frozen-*/*/*")]
    tiny.run("simulated", overrides)
    assert not any("failed" in ends(process) for process in processes)
    assert tiny.timeless("out")[0] == tiny.timeless("simulated")[0]
    assert tiny.outcome("out") == tiny.outcome("simulated")
    assert [path.stat().st_mtime_ns for path in Path("site").glob("*/frozen-*/*/*")] == written
    held = [StateStore(folder).load(0, 1).keys() for folder in Path("site").glob("*/frozen-*")]
    assert held == [{"body.0.weight", "body.0.bias"}] * pretrained


def test_processes_that_share_a_state_folder_can_take_them_at_the_same_moment():
    """Each thread stands for one process, with a shelf of its own."""
    network = assemble(flwr_baselines.load_config(tiny.CONFIG, BODY), torch.device("cpu")).network
    start = network.model.state_dict()

    def take_many(first):
        shelf = FrozenShelf()
        for step in range(first, first + 60):
            sent = Frozen.copy_of({n: start[n] + step for n in network.layout.names(Role.FROZEN)})
            config = {FROZEN: sent.sha256}
            shelf.take(EvaluateIns(as_parameters(sent), config), network, Path("state"))
            assert shelf.fetch(config, network, Path("state")).sha256 == sent.sha256

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(take_many, [1, 1, 2, 2]))
    assert len(list(Path("state").glob("frozen-*"))) == 1
