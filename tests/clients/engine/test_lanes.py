"""Lanes change no bit. A test with `gpu` runs on the stand-in, unless there is a real GPU."""

import random
from pathlib import Path

import numpy as np
import pytest
import sampled
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from processes import ends
from torch import nn

import flwr_baselines
from benchmarks import operations
from clients import Client, Crop, CropFlip, Examples, LocalTraining, Normalise, examples
from clients.engine import graphs, lane_steps, lanes, streams
from clients.engine.device_batcher import DeviceBatcher
from flwr_baselines import ComposedStrategy, InputError, Method

LANES = {"runtime.lanes": 3}


def found_by(out):
    states = {
        f"{path.parent.name}/{path.name}": path.read_bytes()
        for path in Path(out, "checkpoint/clients").glob("*/*")
    }
    return tiny.outcome(out), tiny.timeless(out), states


def assert_plain(device, overrides, caplog, lanes=3):
    """That lanes were in use to the end, and gave all that the plain path gives."""
    overrides = {"runtime.device": device, **overrides}
    tuning = tiny.run("lanes", {**overrides, "runtime.lanes": lanes})["tuning"]
    assert tuning["lanes"] and "lanes" not in caplog.text.lower(), caplog.text
    tiny.run("plain", {**overrides, "runtime.lanes": 0})
    assert found_by("lanes") == found_by("plain")
    return tuning


@pytest.mark.parametrize("name", sampled.METHODS)
def test_every_method_gives_the_plain_result_in_ten_lanes(gpu, name, caplog):
    overrides = {**tiny.choosing(name), "partition.clients": 12, "clients_per_round": 10}
    overrides |= {"evaluation.personalise": False}
    tuning = assert_plain(gpu, overrides | {"client.batch_size": 8, "rounds": 3}, caplog, lanes=10)
    assert (tuning["lanes"], tuning["cuda_graphs"]) == (10, True)


@pytest.mark.parametrize(
    "overrides",
    [
        {"client": {"lr_schedule": "cosine", "momentum": 0.9, "weight_decay": 0.01}},
        {"client": {"lr_schedule": "step", "lr_step": 2, "epochs": 3, "max_steps": 7}},
        {"client": {"clip_norm": 0.5, "micro_batches": 3, "wsm": True}, "partition.alpha": 0.05},
        {"client.batch_size": 1, "partition.keep": 0.05},
        {"client.batch_size": 500},
        {"data.augment": False, "model.freeze": "norm", "evaluation.batch_size": 50},
        {"data.augment": {"name": "own_code:dim", "most": 3}, "evaluation.after_training": True},
        {"data.augment": "test_lanes:jitter", "client": "test_lanes:Logging"},
        {"runtime.precision": "bf16"},
        {"runtime.cuda_graphs": False, "client.optimizer": "adam", "client.lr": 0.001},
        {"client": "test_lanes:Logging"},
        {"client": "test_lanes:Alternating"},
        {"model": {"name": "resnet20", "norm": "batch"}, "partition.keep": 0.05, "rounds": 2},
    ],
    ids=str,
)
def test_every_local_setting_gives_the_plain_result(gpu, overrides, caplog):
    assert_plain(gpu, overrides, caplog)


class TwoInputs(nn.Linear):
    def __init__(self, classes):
        super().__init__(5, classes)

    def forward(self, left, right):
        return super().forward(torch.cat([left, right], dim=1))


def test_a_dictionary_of_inputs_is_replayed_too(gpu, caplog):
    torch.manual_seed(0)
    rows = [({"left": torch.randn(2), "right": torch.randn(3)}, k % 3) for k in range(120)]
    config = {"data": {"train": rows[:100], "test": rows[100:]}, "model": TwoInputs, "rounds": 2}
    config |= {"partition": {"kind": "iid", "clients": 3}, "clients_per_round": 3}
    config |= {"client.batch_size": 8, "evaluation.batch_size": 4}
    for out, count in (("lanes", 2), ("plain", 0)):
        runtime = {"runtime": {"device": gpu, "lanes": count}}
        tuning = flwr_baselines.run(config | runtime, out, progress=False)["tuning"]
        assert tuning["cuda_graphs"] == bool(count)
    assert found_by("lanes") == found_by("plain") and "lanes" not in caplog.text.lower()


def jitter(images, rng):
    return images // (random.randint(1, 3) + np.random.randint(3))


class Logging(Client):
    """It logs within a step, and draws on the global generators around its steps."""

    replayable = True

    def before_training(self, ctx):
        ctx.constants["scale"] = ctx.data.labels.new_ones(()) + random.random() + np.random.rand()

    def loss(self, ctx, batch):
        ctx.log("brightness", batch.inputs.mean())
        return super().loss(ctx, batch) * ctx.constants["scale"]

    def after_training(self, ctx):
        ctx.log("luck", random.random() + np.random.rand() + torch.rand(()).item())


class Alternating(Client):
    """It trains in another mode, and at another rate, from round to round."""

    replayable = True

    def before_training(self, ctx):
        ctx.lr /= ctx.round % 2 + 1
        if ctx.round % 2:
            ctx.model.body.eval()


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
def test_adam_is_captured_only_under_fast_where_it_rounds_differently(gpu, optimizer, caplog):
    adam = {"client": {"optimizer": optimizer, "lr": 0.001, "lr_schedule": "exponential"}}
    assert assert_plain(gpu, adam | {"runtime.fast": True}, caplog)["fused_adam"]
    exact = tiny.run("exact", adam | LANES | {"runtime.device": gpu})
    assert not exact["tuning"]["lanes"] and "rounds differently" in caplog.text
    assert tiny.outcome("exact")[2] == pytest.approx(tiny.outcome("lanes")[2], rel=1e-3)


class Unlucky(Client):
    """Client 1 raises, client 2 diverges, and client 3 raises between two steps."""

    replayable = True

    def before_training(self, ctx):
        if ctx.client_id == 1:
            raise OSError("the site is down")
        if ctx.client_id == 2:
            ctx.parameters["head.bias"].detach().fill_(torch.nan)
        if ctx.client_id == 3:
            ctx.data = Cut(**vars(ctx.data))


class Cut(Examples):
    def shuffled(self, settings, rng):
        yield next(super().shuffled(settings, rng))
        raise OSError("the disk is gone")


def test_clients_that_fail_cost_no_other_its_bits(gpu, monkeypatch):
    overrides = {"runtime.device": gpu, "client": "test_lanes:Unlucky", "clients_per_round": 6}
    # The check at the start trains these ids too.
    monkeypatch.setattr(
        "flwr_baselines.assembly.trials.lanes.SelfCheck.disagreement", lambda *_: None
    )
    assert tiny.run("lanes", overrides | LANES)["tuning"]["lanes"] == 3
    tiny.run("plain", overrides)
    assert found_by("lanes") == found_by("plain")
    assert all(line["failed"] == [1, 2, 3] for line in tiny.lines("lanes"))


def odd(classes, trait):
    class Odd(nn.Linear):
        calls = 0

        def forward(self, inputs):
            outputs = super().forward(inputs.flatten(1))
            match trait if self.training else None:
                case "reads":
                    return outputs / outputs.abs().max().item()
                case "draws":
                    return outputs * (1 + (random.random() > 0.999))
                case "counts":
                    self.calls += 1
                case "rebinds":
                    self.seen = self.seen + 1
            return outputs

    model = Odd(1024, classes)
    model.register_buffer("seen", torch.zeros(()))
    return model


class Warming(Client):
    replayable = True

    def loss(self, ctx, batch):
        return super().loss(ctx, batch) * min(ctx.steps + 1, 1000)


class Rebinding(Client):
    replayable = True

    def after_training(self, ctx):
        for parameter in ctx.parameters.values():
            parameter.data = parameter.data * 0.99


class Summing(Client):
    replayable = True

    def before_training(self, ctx):
        ctx.constants["sum"] = torch.zeros_like(ctx.received["head.bias"])

    def adjust_gradients(self, ctx):
        ctx.constants["sum"] += ctx.parameters["head.bias"].grad


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"client": {"name": "own_code:Counting", "stride": 1}}, "declare itself replayable"),
        ({"client": "test_lanes:Warming"}, "a step reads ctx.steps"),
        ({"client": "test_lanes:Rebinding"}, "was given new memory"),
        ({"client": "test_lanes:Summing"}, "a step writes to the context's constants"),
        ({"model": {"name": "test_lanes:odd", "trait": "reads"}}, "a step waits for the device"),
        ({"model": {"name": "test_lanes:odd", "trait": "draws"}}, "Python's random generator"),
        ({"model": {"name": "test_lanes:odd", "trait": "counts"}}, "the attribute calls"),
        ({"model": {"name": "test_lanes:odd", "trait": "rebinds"}}, "results differ"),
        ({"runtime.batch_clients": "auto", "clients_per_round": 6}, "train in stacks"),
    ],
    ids=str,
)
def test_what_a_graph_would_get_wrong_takes_the_plain_path(
    gpu, overrides, reason, caplog, monkeypatch
):
    monkeypatch.setattr("flwr_baselines.assembly.trials.speed.usable_cores", lambda: 2)
    overrides = {"runtime.device": gpu, "rounds": 2, **overrides}
    assert not tiny.run("lanes", overrides | LANES)["tuning"]["lanes"]
    assert "runtime.lanes stays off" in caplog.text and reason in caplog.text
    tiny.run("plain", overrides)
    assert found_by("lanes") == found_by("plain")


class LateReader(Client):
    replayable = True

    def loss(self, ctx, batch):
        return super().loss(ctx, batch) * (ctx.lr if ctx.config["mu"] > 0.25 else 1)


class Rising(ComposedStrategy):
    def client_config(self, server_round):
        return {"mu": server_round / 10}


LATE = Method(Rising, LateReader)


def test_lanes_that_fail_only_later_give_way_with_one_warning(gpu, caplog):
    overrides = {"runtime.device": gpu, "strategy": "test_lanes:LATE"}
    assert tiny.run("lanes", overrides | LANES)["tuning"]["lanes"]
    assert caplog.text.count("Lanes give way to the plain path: Unreplayable") == 1
    tiny.run("plain", overrides)
    assert found_by("lanes") == found_by("plain")


def test_lanes_are_halved_when_memory_runs_out(gpu, monkeypatch, caplog):
    forked = lanes.LaneEngine._forked

    def with_room_for_two(self, count):
        if count > 2:
            raise torch.OutOfMemoryError
        return forked(self, count)

    monkeypatch.setattr(lanes.LaneEngine, "_forked", with_room_for_two)
    tiny.run("lanes", {"runtime": {"device": gpu, "lanes": 4}})
    assert "Memory ran out, so 2 lanes go on" in caplog.text
    tiny.run("plain", {"runtime.device": gpu})
    assert found_by("lanes") == found_by("plain")


@pytest.mark.parametrize("strategy", ["fedavg", "test_lanes:Rising"])
def test_the_graphs_are_bounded_whatever_the_sizes_and_released_at_the_end(
    gpu, strategy, monkeypatch, caplog
):
    monkeypatch.setattr(graphs, "MOST_OPTIONAL_GRAPHS", 2)
    monkeypatch.setattr(lanes, "_GROUP_BYTES", 1)
    monkeypatch.setattr(examples, "_BULK_VALUES", 2**15)  # Two batches to a plan.
    overrides = {"strategy": strategy, "partition.clients": 12, "clients_per_round": 6, "rounds": 9}
    overrides |= {"runtime.device": gpu}
    held, opened, open_stream = [], [], streams.open_stream

    def noting(*arguments):
        opened.append(open_stream(*arguments))
        return opened[-1]

    monkeypatch.setattr(streams, "open_stream", noting)
    note = lambda line: held.append(len(opened[-1]._graphs))  # noqa: E731
    tiny.run("lanes", overrides | {"runtime.lanes": 1}, on_round=note)
    forms = 1 if strategy == "fedavg" else lane_steps.MOST_FORMS + 1
    # Loading, reading and scoring; a start and a full step for each form; the short steps.
    assert 6 <= max(held) <= 3 + 2 * forms + 2
    assert not any(stream._graphs for stream in opened) and "give way" not in caplog.text
    tiny.run("plain", overrides)
    assert found_by("lanes") == found_by("plain")


@given(
    shape=st.tuples(st.sampled_from([1, 3]), st.integers(2, 9), st.integers(2, 9)),
    augment=st.sampled_from([None, Crop(0), Crop(3), CropFlip(2), CropFlip(1, reflect=True)]),
    count=st.integers(1, 40),
    batch_size=st.integers(1, 9),
    max_steps=st.none() | st.integers(1, 9),
)
def test_a_step_cuts_the_batches_of_the_plain_path(shape, augment, count, batch_size, max_steps):
    torch.manual_seed(0)
    images = torch.randint(256, (50, *shape[1:], shape[0]), dtype=torch.uint8).permute(0, 3, 1, 2)
    normalise = Normalise([0.4] * shape[0], [0.3] * shape[0])
    data = Examples(images, torch.arange(50), np.arange(50)[-count:], normalise, augment)
    settings = LocalTraining(batch_size=batch_size, epochs=2, max_steps=max_steps)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(examples, "_BULK_VALUES", 400)
        expected = list(data.shuffled(settings, np.random.default_rng(0)))
        cutter, draws = DeviceBatcher(data, settings), np.random.default_rng(0).spawn(2)
        found = [cutter.cut(size) for size in cutter.sizes(data.indices, *draws)]
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(ours.inputs, theirs.inputs) and torch.equal(ours.labels, theirs.labels)
        assert ours.inputs.stride() == theirs.inputs.stride()


def test_a_rounds_operations_do_not_grow_with_the_model_or_its_steps(gpu):
    small = {"strategy": "fedadam", "partition": {"kind": "iid", "quantity_beta": None}}
    small |= {"runtime": {"device": gpu, "lanes": 4}, "partition.keep": 0.03}
    larger = small | {"model": "lenet", "client.batch_size": 2}
    few, many = (
        operations.steady_round(flwr_baselines.load_config(tiny.CONFIG, each))
        for each in (small | {"model": "own_code:linear"}, larger)
    )
    assert few.operations == many.operations and few.waits == many.waits == 2


@pytest.mark.parametrize(
    ("runtime", "expected"),
    [
        ({}, (0, False)),
        ({"fast": True}, (4, True)),
        ({"fast": True, "lanes": 0}, (0, False)),
        ({"fast": True, "cuda_graphs": False}, (4, False)),
        ({"lanes": "auto"}, (4, True)),
        ({"lanes": 100}, (4, True)),
        ({"cuda_graphs": True}, (1, True)),
    ],
)
def test_lanes_come_only_when_asked_for(gpu, runtime, expected):
    tuning = tiny.run("out", {"runtime": {"device": gpu, **runtime}, "rounds": 1})["tuning"]
    assert (tuning["lanes"], tuning["cuda_graphs"]) == expected


def test_lanes_and_stacks_are_refused_together():
    with pytest.raises(InputError, match=r"runtime\.lanes: .* remove runtime\.batch_clients"):
        tiny.run("out", {"runtime": {"lanes": 2, "batch_clients": 2}})


@pytest.mark.slow
def test_a_cpu_runs_the_scheduler_on_ray_over_grpc_and_across_a_resume(deploy, caplog):
    overrides = {"strategy": "scaffold", "model.local": "head", "client.momentum": 0.5}
    tiny.run("plain", overrides)
    tiny.run("ray", overrides | {"rounds": 2})
    summary = tiny.resume("ray", rounds=4, runtime={"engine": "ray", "workers": 2, "lanes": 2})
    assert (summary["tuning"]["lanes"], summary["tuning"]["cuda_graphs"]) == (2, False)
    deployment = deploy(overrides | LANES)
    server, clients = deployment.server(), deployment.client("0-5")
    ends(server), ends(clients)
    assert tiny.outcome("ray") == tiny.outcome("out") == tiny.outcome("plain")
    assert "last bits" not in caplog.text


def test_a_site_replays_its_clients_steps(gpu):
    from flwr_baselines.assembly.experiment import assemble
    from flwr_baselines.runtimes import hardware

    replies = []
    for runtime in ({}, {"cuda_graphs": True}):
        config = flwr_baselines.load_config(tiny.CONFIG, {"runtime": {"device": gpu, **runtime}})
        with hardware.own_device(config.runtime) as device:
            engine = assemble(config, device).engine
            weights = engine.client(0).get_parameters({})
            for client_id in (0, 1, 0):
                with engine.hosting(client_id, None) as client:
                    arrays, _, logs = client.fit(weights, {"server_round": 1})
                replies.append(([array.tobytes() for array in arrays], logs))
            engine.close()
    assert engine.options.cuda_graphs and replies[:3] == replies[3:]
