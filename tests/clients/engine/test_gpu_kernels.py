"""The Triton kernels against PyTorch: interpreted on a CPU, or compiled on a GPU."""

import copy
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import tiny
import torch
from by_hand import instruction_for
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from clients import Client, Examples, LocalTraining, MoonClient, ScaffoldClient
from clients.steps.kernels.fusion import fused_norms
from clients.steps.options import SpeedOptions
from clients.steps.step import Stepper
from clients.steps.swap import swapped
from flwr_baselines.models.classifier import Classifier, GlobalMean
from flwr_baselines.models.resnet import Block

pytest.importorskip("triton")
from clients.steps.kernels.group_norm import group_norm
from clients.steps.kernels.sgd import sgd_step


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.real_gpu)])
def device(request):
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton interprets only where there is no GPU")
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def plain_norm(maps, groups, weight, bias, eps, shortcut, relu):
    result = functional.group_norm(maps.double(), groups, weight.double(), bias.double(), eps)
    result = result if shortcut is None else result + shortcut
    return result.relu() if relu else result


def one_norm(classes):
    layers = [nn.Conv2d(1, 4, 4, 4), nn.GroupNorm(1, 4), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(64, classes))


def small_resnet():
    stem = [nn.Conv2d(3, 6, 8, 8), nn.GroupNorm(2, 6), nn.ReLU()]
    body = nn.Sequential(*stem, Block(6, 8, 1, "group", bottleneck=False), GlobalMean())
    return Classifier(body, 8, 3).to(memory_format=torch.channels_last)


# Powers of two and not; one pixel; one channel a group; and more pixels than a tile holds.
@pytest.mark.parametrize(
    ("shape", "groups", "with_shortcut", "relu"),
    [
        ((2, 64, 4, 4), 2, True, True),
        ((3, 6, 7, 5), 2, False, True),
        ((2, 10, 1, 1), 1, True, False),
        ((1, 3, 9, 9), 3, False, False),
        ((1, 80, 15, 13), 2, True, True),
    ],
)
def test_the_norm_and_its_gradients_are_pytorchs(device, shape, groups, with_shortcut, relu):
    maps, shortcut = (torch.randn(shape, requires_grad=True) for _ in range(2))
    weight, bias = (torch.randn(shape[1], requires_grad=True) for _ in range(2))
    given = maps, groups, weight, bias, 1e-5, shortcut if with_shortcut else None, relu
    leaves, upstream = [maps, weight, bias, shortcut][: 3 + with_shortcut], torch.randn(shape)
    found, expected = (
        [result, *torch.autograd.grad(result, leaves, upstream)]
        for result in (group_norm(*given), plain_norm(*given).float())
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_norm_keeps_bf16_a_large_mean_and_a_nan(device):
    weight, bias = torch.ones(8), torch.zeros(8)
    shifted, rounded = torch.randn(2, 8, 5, 5) + 1000, torch.randn(2, 8, 5, 5).bfloat16()
    for maps, tolerance in ((shifted, 1e-3), (rounded, 0.02)):
        given = maps, 2, weight, bias, 1e-5, None, True
        expected = plain_norm(*given).to(maps.dtype)
        torch.testing.assert_close(group_norm(*given), expected, rtol=0, atol=tolerance)
    shifted[0, 0, 0, 0] = torch.nan
    spoilt = group_norm(shifted, 2, weight, bias, 1e-5, relu=True).isnan()
    assert spoilt[0, :4].all() and spoilt.sum() == 4 * 25


@pytest.mark.parametrize(("momentum", "dtype"), [(0, torch.bfloat16), (0.9, torch.float32)])
def test_the_step_is_torchs_sgd_and_renews_the_copy(device, momentum, dtype):
    weight = torch.randn(9, 31, 3, 3).contiguous(memory_format=torch.channels_last)
    expected = nn.Parameter(weight.clone())
    oracle = torch.optim.SGD([expected], 0.1, momentum, weight_decay=0.01)
    rounded, velocity = weight.bfloat16(), torch.zeros_like(weight) if momentum else None
    for _ in range(3):
        gradient = torch.randn(weight.shape).to(dtype)  # In another memory order.
        expected.grad = gradient.float()
        oracle.step()
        rate = torch.tensor(0.1)
        sgd_step(weight, rounded, gradient, velocity, rate=rate, decay=0.01, momentum=momentum)
    torch.testing.assert_close(weight, expected.detach())
    torch.testing.assert_close(rounded.float(), weight, rtol=2**-7, atol=0)


@pytest.mark.parametrize("bottleneck", [False, True])
def test_a_fused_block_is_the_plain_one_without_any_of_pytorchs_norms(device, bottleneck):
    model = nn.Sequential(Block(4, 6, 1, "group", bottleneck), nn.GroupNorm(3, 6 + 18 * bottleneck))
    maps, plain = torch.randn(2, 4, 7, 7), copy.deepcopy(model)
    upstream = torch.randn_like(plain(maps))
    with torch.backends.cudnn.flags(allow_tf32=False):
        expected = plain(maps), torch.autograd.grad(plain(maps), plain.parameters(), upstream)
        with swapped(fused_norms(model)), pytest.MonkeyPatch.context() as patch:
            patch.delattr(functional, "group_norm")
            patch.delattr(functional, "relu")
            found = model(maps), torch.autograd.grad(model(maps), model.parameters(), upstream)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


class Regularised(Client):
    def loss(self, ctx, batch):
        return super().loss(ctx, batch) + sum(p.square().sum() for p in ctx.parameters.values())


@pytest.mark.parametrize(
    ("kind", "changes", "config"),
    [
        (Client, {"momentum": 0.9, "weight_decay": 0.1}, {}),
        (Client, {"clip_norm": 0.01}, {}),
        (Client, {"micro_batches": 2}, {"mu": 5.0}),
        (ScaffoldClient, {}, {}),
        (MoonClient, {}, {"contrast": 1.0, "tau": 0.5}),
        (Regularised, {}, {}),
    ],
)
def test_whatever_reads_or_adds_to_a_gradient_still_counts(device, kind, changes, config):
    model = small_resnet()
    data = Examples(torch.randn(8, 3, 16, 16), torch.randint(3, (8,)))
    settings = replace(LocalTraining(lr=0.05, batch_size=4), **changes)
    extras = {name: torch.randn_like(p) for name, p in model.named_parameters()}
    instruction, moves = instruction_for(model, extras=extras, **config), []
    for tuning in (SpeedOptions(), SpeedOptions(precision="bf16", gpu_kernels=True)):
        client = kind(model, data, client_id=0, settings=settings)
        client.stepper = Stepper(tuning, own_hooks=["adjust_gradients"] * (kind is ScaffoldClient))
        update, _ = client.run_round(instruction, {})
        moves.append({name: update.tensors[name] - w for name, w in instruction.tensors.items()})
    for name, plain in moves[0].items():
        assert 0 < (moves[1][name] - plain).norm() < 0.35 * plain.norm(), name


def test_a_fused_run_is_close_to_the_plain_one_and_the_same_in_lanes(gpu):
    keys = {
        "model": "test_gpu_kernels:one_norm",
        "strategy": {"name": "fedca"},
        "rounds": 2,
        "clients_per_round": 2,
        "client": {
            "lr": 0.02,
            "batch_size": 2,
            "max_steps": 3,
            "momentum": 0.5,
            "lr_schedule": "cosine",
        },
        "data": {"name": "own_code:stripes", "count": 60, "size": 16},
        "partition": {"kind": "iid", "clients": 3, "keep": 1, "quantity_beta": None},
        "evaluation": {"every": 0, "batch_size": 3},
        "runtime.device": gpu,
    }
    fused = keys | {"runtime.gpu_kernels": True}
    alone, in_lanes = (tiny.run(f"{n}", fused | {"runtime.lanes": n}) for n in (0, 2))
    tiny.run("plain", keys)
    assert in_lanes["tuning"] == alone["tuning"] | {"lanes": 2, "cuda_graphs": True}
    assert alone["tuning"]["gpu_kernels"] and tiny.timeless("0") == tiny.timeless("2")
    assert alone["weights_sha256"] == in_lanes["weights_sha256"]
    found, expected = (load_file(f"{out}/model.safetensors") for out in ("2", "plain"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0.01)


def test_only_the_gpu_kernels_reach_evaluation(device):
    model, data = small_resnet(), Examples(torch.randn(3, 3, 16, 16), torch.zeros(3))
    plain, autocast, fused = (
        Stepper(SpeedOptions(**keys)).predict(model, data, 2)
        for keys in ({}, {"precision": "bf16"}, {"precision": "bf16", "gpu_kernels": True})
    )
    assert torch.equal(autocast, plain) and torch.equal(fused, fused.bfloat16().float())
    torch.testing.assert_close(fused, plain, rtol=0, atol=0.05)


@pytest.mark.slow
def test_the_kernels_compile_for_ampere_and_hopper_without_spills(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(tmp_path)
    command = [sys.executable, "-m", "compile_kernels"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert {line.split()[0] for line in lines} == {"sm_80", "sm_90"}
    assert all(" STACK:0 " in line for line in lines), result.stdout
