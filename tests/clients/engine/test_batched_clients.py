"""Stacked clients, and the other options that trade the last bits for speed."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import tiny
import torch
from by_hand import instruction_for
from safetensors.torch import load_file
from torch import nn

import flwr_baselines
from clients import (
    Client,
    CropFlip,
    Examples,
    FedDynClient,
    FedNovaClient,
    LocalTraining,
    ScaffoldClient,
)
from clients.engine.stacks import Stack
from clients.protocol import Instruction
from clients.steps.kernels import conv_pool, library, routing
from clients.steps.local_round import LocalRound
from clients.steps.options import SpeedOptions
from clients.steps.step import Stepper
from flwr_baselines.assembly.building.model import ModelSpec
from flwr_baselines.assembly.refusals.conflicts import RunTraits
from flwr_baselines.assembly.trials.speed import Subject, _wanted
from flwr_baselines.config.schema import ModelConfig

# With batches of 4: a lone example, a short last batch, and clients that finish at other steps.
SIZES = [5, 11, 1, 8]
SETTINGS = LocalTraining(lr=0.01, batch_size=4, momentum=0.9, weight_decay=0.01, wsm=True)


def network(name, **keys):
    recipe = ModelSpec(ModelConfig(name=name, **keys), classes=5, channels=3, size=(16, 16), seed=0)
    return recipe.build(torch.device("cpu")).double()


def clients_of(model, kind=Client, settings=SETTINGS, sizes=SIZES, stepper=None, **options):
    torch.manual_seed(0)
    device = next(model.parameters()).device
    images = torch.randint(256, (sum(sizes), 3, 16, 16), dtype=torch.uint8).to(device)
    labels = torch.randint(5, (sum(sizes),)).to(device)
    pool = Examples(images, labels, None, lambda x: x.double() / 128 - 1, CropFlip(2))
    shares = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    clients = [
        kind(model, replace(pool, indices=share), client_id=k, settings=settings, **options)
        for k, share in enumerate(shares)
    ]
    for client in clients if stepper else ():
        client.stepper = stepper
    return clients


def assert_agree(found, expected, tolerance=1e-9):
    for (update, state), (plain, plain_state) in zip(found, expected, strict=True):
        assert (update.client_id, update.examples) == (plain.client_id, plain.examples)
        assert update.logs == pytest.approx(plain.logs, rel=tolerance)
        pairs = [(update.tensors, update.extras, state), (plain.tensors, plain.extras, plain_state)]
        torch.testing.assert_close(*pairs, rtol=tolerance, atol=tolerance)


def assert_stack_agrees(model, clients, extras=None):
    instruction = instruction_for(model, extras=extras, mu=0.5)
    states = [{name: torch.randn_like(c) for name, c in (extras or {}).items()} for _ in clients]
    expected = [c.run_round(instruction, state) for c, state in zip(clients, states, strict=True)]
    assert_agree(Stack(model, 5).run_round(clients, instruction, states), expected)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("lenet", {}),
        ("cnn", {}),
        ("lenet", {"head": "etf"}),
        *(("resnet20", {"norm": norm}) for norm in ("group", "batch", "instance", "none")),
    ],
)
def test_a_stack_agrees_with_one_at_a_time(name, keys):
    model = network(name, **keys)
    assert_stack_agrees(model, clients_of(model))


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        ("lenet", "group"),
        ("cnn", "group"),
        *(("own_code:with_wide_block", norm) for norm in ("group", "batch", "instance", "none")),
    ],
)
def test_the_kernels_agree_with_the_plain_path_alone_and_in_a_stack(name, norm):
    model = network(name, norm=norm)
    instruction, states = instruction_for(model, mu=0.5), [{}] * len(SIZES)
    expected = [c.run_round(instruction, {}) for c in clients_of(model)]
    with without_plain_pooling(), patch.object(routing, "winograd", wraps=routing.winograd) as wide:
        clients = clients_of(model, stepper=Stepper(SpeedOptions(conv_kernel=True)))
        assert_agree([c.run_round(instruction, {}) for c in clients], expected)
        stack = Stack(model, 5, conv_kernel=True)
        assert_agree(stack.run_round(clients, instruction, states), expected)
    stacks_seen = {len(call.args[1]) for call in wide.call_args_list}
    assert (stacks_seen >= {1, len(SIZES)}) == ("wide" in name)
    assert_agree([c.run_round(instruction, {}) for c in clients_of(model)], expected, tolerance=0)


def without_plain_pooling():
    return patch.object(nn.MaxPool2d, "forward", side_effect=AssertionError("not the kernel"))


@pytest.mark.parametrize(
    "changes",
    [{"optimizer": "adamw"}, {"clip_norm": 0.1}, {"epochs": 2}, {"epochs": 3, "max_steps": 4}],
)
def test_every_local_setting_carries_over_to_a_stack(changes):
    model = network("lenet")
    assert_stack_agrees(model, clients_of(model, settings=replace(SETTINGS, **changes)))


@pytest.mark.parametrize("kind", [ScaffoldClient, FedNovaClient, FedDynClient])
def test_a_methods_hooks_serve_a_stack_unchanged(kind):
    model = network("lenet")
    extras = {name: torch.randn_like(p) for name, p in model.named_parameters()}
    assert_stack_agrees(model, clients_of(model, kind), extras)


def test_local_and_frozen_tensors_keep_their_roles_in_a_stack():
    recipe = ModelSpec(
        ModelConfig(name="resnet20", norm="batch", local="head", freeze="norm"), 5, 3, (16, 16), 0
    )
    model = recipe.build(torch.device("cpu")).double()
    assert_stack_agrees(model, clients_of(model, layout=recipe.layout(model)))


def test_a_lone_value_in_batch_norm_is_treated_as_when_alone():
    layers = [nn.Flatten(), nn.Linear(768, 6), nn.BatchNorm1d(6), nn.Linear(6, 5, bias=False)]
    model = nn.Sequential(*layers).double()
    assert_stack_agrees(model, clients_of(model, sizes=[9, 1, 5]))


@pytest.mark.parametrize(
    ("strategy", "way"), [("scaffold", "run_round"), ("fedavg", "run_round_as_matrix")]
)
def test_a_stack_that_raises_trains_singly_with_one_warning(strategy, way, monkeypatch, caplog):
    ordinary = getattr(Stack, way)

    def fails_later(self, *arguments):
        if any(isinstance(each, Instruction) and each.round > 1 for each in arguments):
            raise RuntimeError("no room")
        return ordinary(self, *arguments)

    monkeypatch.setattr(Stack, way, fails_later)
    tiny.run("out", {"strategy": strategy, "runtime.batch_clients": 2})
    assert caplog.text.count("A stack's clients train singly: RuntimeError: no room") == 1
    assert not any("failed" in line for line in tiny.lines("out"))


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_no_step_reads_a_value_back_from_the_device(optimizer):
    """The meta device has no values, so any such read raises."""
    model = network("resnet20", norm="batch").to("meta")
    settings = replace(SETTINGS, optimizer=optimizer, clip_norm=1.0, wsm=False)
    client = clients_of(
        model, ScaffoldClient if optimizer == "sgd" else Client, settings, sizes=[9]
    )[0]
    extras = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    ctx = LocalRound(client, instruction_for(model, extras=extras, mu=0.5), {}).ctx
    ctx.constants["class_counts"] = torch.ones(5, device="meta")
    client.before_training(ctx)
    with pytest.raises(NotImplementedError, match="meta"):
        client.train(ctx)
    assert ctx.steps == 3  # Only the mean loss, after the last step, is read.


def tuning(out):
    return json.loads(Path(out, "summary.json").read_text())["tuning"]


@pytest.mark.slow
def test_a_batched_run_is_recorded_repeatable_and_close_to_the_exact_one():
    exact = {"strategy": "scaffold", "model.dropout": 0}
    batched = {**exact, "runtime.batch_clients": 3}
    tiny.run("exact", exact)
    tiny.run("local", {**batched, "rounds": 2})
    local = flwr_baselines.resume("local", overrides={"rounds": 4}, progress=False)
    assert local["weights_sha256"] == tiny.weights_hash("ray", {**batched, "runtime.engine": "ray"})
    assert (tuning("exact")["batch_clients"], tuning("ray")["batch_clients"]) == (1, 3)
    torch.testing.assert_close(*(load_file(f"{out}/model.safetensors") for out in ("ray", "exact")))


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"client": {"name": "own_code:Counting", "stride": 1}}, "Counting does not declare"),
        ({"model": "own_code:with_layer_norm"}, "cannot be stacked"),
        ({"model": "own_code:with_softmax"}, "from the plain one"),
        ({"client.micro_batches": 2}, "micro-batches"),
        ({"runtime": {"conv_kernel": True}}, "no small pooled convolution"),
        ({"runtime": {"batch_clients": 1, "cuda_graphs": True}}, "there is no GPU"),
    ],
)
def test_what_cannot_be_sped_up_falls_back_with_a_log_line(overrides, reason, caplog):
    plain = {key: value for key, value in overrides.items() if key != "runtime"}
    asked = {"runtime": {"batch_clients": 2}, **overrides}
    assert tiny.weights_hash("out", asked) == tiny.weights_hash("plain", plain)
    assert reason in caplog.text and tuning("out") == tuning("plain")


@pytest.mark.parametrize(("model", "batched"), [("lenet", True), ("resnet20", False)])
def test_fast_batches_small_models_only(model, batched, monkeypatch):
    monkeypatch.setattr("flwr_baselines.assembly.trials.speed.usable_cores", lambda: 2)
    monkeypatch.setattr("flwr_baselines.assembly.trials.speed._has_bf16", lambda device: False)
    overrides = {"model": model, "runtime.fast": True, "rounds": 1, "partition.keep": 0.05}
    tiny.run("out", overrides)
    assert tuning("out")["batch_clients"] == (2 if batched else 1)
    assert tuning("out")["conv_kernel"]


@pytest.mark.parametrize(
    ("model", "runtime", "has_bf16", "expected"),
    [
        ("vgg11", {"fast": True}, True, ("bf16", False)),
        ("vgg11", {"fast": True}, False, ("float32", True)),
        ("vgg11", {"fast": True, "conv_kernel": True}, True, ("float32", True)),
        ("vgg11", {"batch_clients": "auto"}, True, ("float32", True)),
        ("vgg11", {"batch_clients": "auto", "precision": "bf16"}, True, ("bf16", False)),
        ("vgg11", {}, True, ("float32", False)),
        ("cnn", {"fast": True}, True, ("float32", True)),
    ],
)
def test_bf16_comes_before_the_wide_kernel_but_after_the_pooled_one(
    model, runtime, has_bf16, expected
):
    config = flwr_baselines.load_config(tiny.CONFIG, {"model": model, "runtime": runtime})
    on_cpu = SimpleNamespace(model=network(model), device=torch.device("cpu"))
    run = Subject(SimpleNamespace(network=on_cpu, settings=SETTINGS), (), RunTraits())
    with patch("flwr_baselines.assembly.trials.speed._has_bf16", return_value=has_bf16):
        chosen = _wanted(config.runtime, config.clients_per_round, run)
    assert (chosen.precision, chosen.conv_kernel) == expected


@pytest.mark.slow
def test_ray_workers_build_the_kernels_and_give_the_local_hash():
    overrides = {"model": "own_code:with_wide_block", "runtime.batch_clients": 3, "rounds": 2}
    on_ray = tiny.weights_hash("ray", {**overrides, "runtime.engine": "ray"})
    assert on_ray == tiny.weights_hash("local", overrides) and tuning("ray")["conv_kernel"]


def test_without_a_compiler_clients_are_still_batched(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(conv_pool, "build", library.build.__wrapped__)
    tiny.run("out", {"model": "lenet", "runtime.batch_clients": 2, "rounds": 1})
    assert "runtime.conv_kernel stays off: it needs a C compiler" in caplog.text
    assert (tuning("out")["batch_clients"], tuning("out")["conv_kernel"]) == (2, False)


@pytest.mark.parametrize(
    ("option", "value", "tolerance"), [("precision", "bf16", 0.05), ("compile", True, 1e-4)]
)
@pytest.mark.slow
def test_autocast_and_compile_come_close_to_the_plain_path(option, value, tolerance):
    model = {"model": {"name": "own_code:linear"}, "client.wsm": True}
    tiny.run("plain", model)
    tiny.run("tuned", {**model, f"runtime.{option}": value})
    assert tuning("tuned")[option] == value
    plain, tuned = (load_file(f"{out}/model.safetensors") for out in ("plain", "tuned"))
    torch.testing.assert_close(tuned, plain, rtol=0, atol=tolerance)
    assert option == "compile" or not torch.equal(tuned["1.weight"], plain["1.weight"])


def test_the_profile_accounts_for_the_wall_time():
    summary = tiny.run("out", {"runtime.profile": True})
    training = summary["profile"].pop("a worker's training")
    rounds = sum(line["seconds"] for line in tiny.lines("out")) / 4
    inside = [
        summary["profile"][name] for name in ("sampling", "waiting for clients", "aggregation")
    ]
    assert 0 < training <= inside[1] < sum(inside) <= rounds
