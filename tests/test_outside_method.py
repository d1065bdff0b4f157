"""A method from outside the package gets all that a built-in one has."""

import copy
import re
from pathlib import Path

import pytest
import tiny
import torch
from by_hand import blobs, instruction_for, linear, reply, started
from flwr.server import SimpleClientManager
from outside_method import SamClient, SamServer
from processes import ends
from torch.nn import functional

import flwr_baselines
from flwr_baselines import Client, Diverged, FedAvg, InputError, LocalTraining, RunError, Sampler
from flwr_baselines.assembly.building.virtual_proxy import VirtualProxy

SAM = {"strategy": {"name": "outside_method:SAM", "rho": "1e-1"}, "client.log": "second"}


def test_it_gives_one_result_on_ray_over_grpc_in_lanes_and_after_a_resume(deploy):
    whole = tiny.run("whole", SAM)
    tiny.run("resumed", SAM | {"rounds": 2})
    tiny.resume("resumed", rounds=4, runtime={"engine": "ray", "workers": 2})
    assert tiny.run("lanes", SAM | {"runtime.lanes": 2})["tuning"]["lanes"]
    deployment = deploy(SAM)
    server, clients = deployment.server(), deployment.client("0-5")
    ends(server), ends(clients)
    for out in ("resumed", "lanes", "out"):
        assert tiny.outcome(out) == tiny.outcome("whole")
    last = tiny.lines("whole")[-1]
    assert whole["logged"] == {key: last[key] for key in ("train_loss", "smoothed_norm")}
    assert last["bytes_down"] == last["bytes_up"] // 4 * (4 + 5)  # Five are polled, four train.


def test_further_passes_are_replayed_and_meet_the_gpu_kernels(gpu, caplog):
    for n in (0, 2):
        runtime = {"device": gpu, "lanes": n, "gpu_kernels": True}
        assert tiny.run(f"{n}", SAM | {"runtime": runtime})["tuning"]["lanes"] == n
    assert tiny.outcome("0") == tiny.outcome("2") and "stays off" not in caplog.text


def test_the_further_pass_is_sams():
    model, data = linear(), blobs(6)
    plain = copy.deepcopy(model)
    client = SamClient(model, data, client_id=0, settings=LocalTraining(lr=0.5, micro_batches=2))
    update, _ = client.run_round(instruction_for(model, radius=0.3), {})

    def gradient(at):
        logits = torch.func.functional_call(plain, at, data.inputs)
        found = torch.autograd.grad(functional.cross_entropy(logits, data.labels), at.values())
        return dict(zip(at, found, strict=True))

    w = dict(plain.named_parameters())
    g = gradient(w)
    length = sum(each.square().sum() for each in g.values()).sqrt()
    at_top = gradient({name: w[name] + 0.3 * g[name] / length for name in w})
    torch.testing.assert_close(dict(update.tensors), {n: w[n] - 0.5 * at_top[n] for n in w})


def test_a_poll_finds_the_highest_losses_under_flowers_own_loop_too():
    model, manager = linear(), SimpleClientManager()
    shares = [blobs(5, seed=k) for k in range(5)]
    losses = [functional.cross_entropy(model(d.inputs), d.labels).item() for d in shares]
    for k in range(5):
        manager.register(VirtualProxy(k, lambda k: Client(linear(), shares[k], client_id=k)))
    named = torch.nn.ModuleDict({"head": model})
    strategy = SamServer(named, clients=5, clients_per_round=2)
    strategy.configure_fit(1, strategy.initialize_parameters(manager), manager)
    assert strategy.cohort == sorted(sorted(range(5), key=losses.__getitem__)[-2:])
    assert strategy.poll_losses(1, [3, 0]) == pytest.approx({0: losses[0], 3: losses[3]})


def test_the_end_of_a_round_comes_after_the_step_and_also_without_an_answer():
    strategy = started(SamServer, torch.nn.ModuleDict({"head": linear()}), [1] * 5)
    first = strategy.weights["head.bias"]
    strategy.aggregate(1, [reply(strategy, 0, **{"head.bias": first + 2})])
    torch.testing.assert_close(strategy.weights["head.bias"], first + 1)
    assert strategy.aggregate(2, []).logs == {"smoothed_norm": pytest.approx((first + 1).norm())}


def fault_of(text):
    Path("c.yaml").write_text(f"extends: {tiny.write_config('base.yaml')}\n{text}")
    with pytest.raises(InputError) as caught:
        flwr_baselines.run("c.yaml", "out", progress=False)
    assert not Path("out").exists()
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("strategy.rho: 2", "strategy.rho: must be at least 0 and at most 1, but is 2"),
        ("strategy.rho: 0,1", "strategy.rho: expected a number, but found '0,1'; write 0.1"),
        ("strategy.candidates: 2.5", "strategy.candidates: expected a whole number, but found 2.5"),
        ("strategy.smooth: maybe", "strategy.smooth: expected true or false, but found 'maybe'"),
        ("strategy.rh: 0.1", "strategy.rh: SamServer takes no such key; did you mean rho?"),
        ("strategy.lr: 0", "strategy.lr: must be above 0, but is 0"),
        ("strategy.sampler: uniform", "strategy.sampler: outside_method:SAM decides this itself"),
        ("client.floor: 1", "client.floor: must be above 0 and below 1, but is 1"),
        ("client.log: third", "client.log: expected first or second, but found 'third'"),
        ("client.flor: 0.1", "client.flor: SamClient takes no such key; did you mean floor?"),
    ],
)
def test_a_wrong_setting_is_named_with_its_line(line, message):
    assert fault_of(f"strategy: outside_method:SAM\n{line}").startswith(f"c.yaml:3: {message}")


@pytest.mark.parametrize("value", ["-1", "high", "true", "0,5", "1e999", "[1]"])
def test_its_message_is_a_built_in_methods(value):
    ours = fault_of(f"strategy: fedavg\nstrategy.lr: {value}")
    assert fault_of(f"strategy: outside_method:SAM\nstrategy.lr: {value}") == ours


class Loose(FedAvg):
    def __init__(self, model, *, alpha: float = 1, limit: int = None, **options):  # noqa: RUF013
        super().__init__(model, mu=abs(alpha) * (limit == "auto"), **options)


def test_plain_annotations_and_another_methods_limits_bind_nobody():
    strategy = {"name": "test_outside_method:Loose", "alpha": -0.5, "limit": "auto"}
    expected = tiny.weights_hash("ours", {"strategy.mu": 0.5})
    assert tiny.weights_hash("loose", {"strategy": strategy}) == expected


class Plain(Client):
    pass


class MyMoon(flwr_baselines.Moon):
    pass


@pytest.mark.parametrize("method", ["moon", "ditto", "feddyn", "fedetf", "centralised"])
def test_a_client_that_would_drop_the_method_is_refused(method):
    with pytest.raises(InputError, match=r"client\.name: Plain must extend \w+Client"):
        tiny.run("out", {"strategy": method, "client": "test_outside_method:Plain"})


def test_a_stored_run_with_such_a_client_still_resumes(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(
            "flwr_baselines.assembly.refusals.checks.require_methods_client", lambda *_: None
        )
        tiny.run("out", {"strategy": "moon", "client": "test_outside_method:Plain", "rounds": 2})
    assert tiny.resume("out", rounds=3)["rounds"] == 3 and "must extend MoonClient" in caplog.text


def test_a_bare_subclass_keeps_its_methods_client():
    found = tiny.weights_hash("mine", {"strategy": "test_outside_method:MyMoon"})
    assert found == tiny.weights_hash("moon", {"strategy": "moon"}) != tiny.weights_hash("fedavg")


def test_two_classes_paired_by_name_run_with_a_warning(caplog):
    tiny.run(
        "out", {"strategy": "test_outside_method:MyMoon", "client": "test_outside_method:Plain"}
    )
    assert "Plain must extend MoonClient" in caplog.text


class EveryOther(Sampler):
    def sample(self, server_round, count, rng):
        return [] if server_round % 2 else [0, 1]


@pytest.mark.figures
def test_a_round_may_have_no_clients():
    keys = {"strategy.sampler": "test_outside_method:EveryOther", "evaluation.every": 1}
    assert tiny.run("out", keys | {"runtime.lanes": 2})["tuning"]["lanes"]
    _, second, third, _ = tiny.lines("out")
    assert (third["clients"], third["bytes_up"], third["test_loss"]) == ([], 0, second["test_loss"])
    assert flwr_baselines.report("out", "report", progress=False)


def test_a_further_hash_covers_what_stays_with_the_clients():
    first, again, other = (
        tiny.run(f"{n}", {"strategy": "local_only", "client.lr": lr})
        for n, lr in enumerate((0.05, 0.05, 0.06))
    )
    assert first["weights_sha256"] == other["weights_sha256"]
    assert first["states_sha256"] == again["states_sha256"] != other["states_sha256"]
    assert re.fullmatch("[0-9a-f]{64}", first["states_sha256"])


class Wordy(Client):
    def before_training(self, ctx):
        raise ValueError("my own table is not finite")


def test_divergence_is_told_by_its_type_and_not_by_its_words():
    with pytest.raises(Diverged) as caught:
        tiny.run("diverged", {"model": "lenet", "client.lr": 1e20})
    assert caught.value.round == 1 and Path("diverged/diverged.txt").exists()
    with pytest.raises(RunError, match="my own table") as caught:
        tiny.run("failed", {"client": "test_outside_method:Wordy"})
    assert type(caught.value) is RunError and not Path("failed/diverged.txt").exists()
