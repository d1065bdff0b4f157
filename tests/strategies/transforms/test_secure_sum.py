"""Secure aggregation in a simulation: the plain average but for rounding, or a refusal."""

import numpy as np
import pytest
import sampled
import tiny
import torch
import updates
from safetensors.torch import load_file
from torch import nn

from clients import Client, Instruction, Layout, Update
from clients.transforms.fixed_point import WEIGHT_RANGE, FixedPoint, OutOfRange
from flwr_baselines import Diverged, InputError, RunError

SECURE = {"secure_aggregation": True}
REFUSED = {
    *("local_only", "centralised", "fedproto", "fedpdp", "fedca", "fedcm", "scaffold", "fednova"),
    *(
        "feddyn",
        "fedbuff",
        "fedasync",
        "fedexp",
        "mimelite",
        "qffl",
        "power_of_choice",
        "ccvr",
        "ifca",
    ),
    *("fedex_lora", "flora", "flexlora", "heterofl", "fedrolex", "fedgh", "fedtgp", "feddf"),
    *("fedmd", "dfedavg", "hierfavg"),
}
BRIEF = {"client.max_steps": 2, "evaluation": {"every": 0, "personalise": False}, "rounds": 1}


def floats(out):
    return updates.flat(
        {n: t for n, t in load_file(f"{out}/model.safetensors").items() if t.is_floating_point()}
    )


@pytest.mark.parametrize("method", sampled.METHODS)
def test_every_method_is_the_plain_one_but_for_rounding_and_resumes_or_is_refused(method):
    overrides = BRIEF | tiny.choosing(method) | {"clients_per_round": 6}
    if method == "fedadam":  # Its own eps would blow up the rounding of a change that is nearly 0.
        overrides["strategy.eps"] = 1e-3
    if method in REFUSED:
        with pytest.raises(InputError, match=r"only a sum|sends none|one client only"):
            tiny.run("out", overrides | SECURE)
        return
    assert tiny.run("out", overrides | SECURE)["left_out"] == 0
    tiny.run("plain", overrides)
    assert torch.allclose(floats("out"), floats("plain"), 0, 1e-5)
    whole = tiny.weights_hash("whole", overrides | SECURE | {"rounds": 2})
    assert tiny.resume("out", rounds=2)["weights_sha256"] == whole


@pytest.mark.parametrize(
    "overrides",
    [
        {"model.name": "updates:Odd"},
        {"model.freeze": "body.0"},
        {"transforms": ["updates:Smoothed"], "attack": "sign_flip"},
        {"system": {"speed": "lognormal", "over_select": 1.5}},
        updates.PRIVATE | {"privacy.level": "example"},
        updates.PRIVATE | {"privacy.clip_quantile": 0.5, "clients_per_round": 6, "rounds": 3},
        {"runtime.batch_clients": 2},
        {"runtime.lanes": 2},
    ],
)
def test_it_combines_with_the_other_features(overrides):
    assert tiny.run("out", BRIEF | overrides | SECURE)["left_out"] == 0
    tiny.run("plain", BRIEF | overrides)
    # One step of bfloat16, in the odd model.
    assert torch.allclose(floats("out"), floats("plain"), 2**-7 * ("Odd" in str(overrides)), 1e-5)


def test_ray_gives_the_same_hash():
    on_ray = tiny.weights_hash("ray", SECURE | {"runtime.engine": "ray", "runtime.workers": 2})
    assert on_ray == tiny.weights_hash("local", SECURE)


def encoded(change, share, clip=None, client_id=0):
    model = nn.Linear(len(change), 1, bias=False)
    fixed_point, start = (
        FixedPoint(model, Layout.of(model), 0),
        {"weight": torch.zeros(1, len(change))},
    )
    update = Update(client_id, {"weight": change[None]}, 1)
    summand = fixed_point.encode(Instruction(1, start), update, share, clip)
    return fixed_point, summand


def test_the_extremes_of_the_range_add_up_without_wrapping_and_beyond_it_nothing_is_sent():
    change = torch.tensor([WEIGHT_RANGE, -WEIGHT_RANGE])
    fixed_point, total = encoded(change, 1 / 7)
    for k in range(1, 7):
        total.add(encoded(change, 1 / 7, client_id=k)[1])
    assert torch.allclose(fixed_point.change_of_weights(total, None).float(), change)
    with pytest.raises(OutOfRange):
        encoded(change * 1.001, 1 / 7)


def test_rounding_has_no_bias():
    unit = WEIGHT_RANGE / 2**30
    assert encoded(torch.full([100_000], 0.3 * unit), 1)[1].weights.mean() == pytest.approx(
        0.3, abs=0.01
    )


@pytest.mark.parametrize("length", [1e-3, 0.7, 0.7001, 1e9])
def test_the_clip_holds_after_rounding(length):
    change = torch.randn(200_000, generator=torch.Generator().manual_seed(0))
    fixed_point, summand = encoded(change * length / change.norm(), 1 / 1000, clip=0.7)
    found = float(np.linalg.norm(fixed_point.change_of_weights(summand, 0.7).numpy())) * 1000
    assert min(length, 0.7) - 2e-4 < found <= 0.7


def test_a_change_beyond_the_range_is_named_and_divergence_stays_divergence(monkeypatch, caplog):
    def leap(by, who):
        return lambda self, ctx: ctx.model.head.bias.add_(by if ctx.client_id in who else 0)

    everyone = SECURE | BRIEF | {"clients_per_round": 6}
    monkeypatch.setattr(Client, "after_training", leap(100, [1]))
    assert tiny.run("one", everyone)["left_out"] == 1
    assert "client 1 is left out: a weight has changed by more than 64" in caplog.text
    monkeypatch.setattr(Client, "after_training", leap(100, [1, 2, 3]))
    with pytest.raises(
        RunError, match="only 3 clients are left, and the secure sum needs 4; client 1"
    ):
        tiny.run("three", everyone)
    monkeypatch.setattr(Client, "after_training", leap(torch.nan, range(6)))
    with pytest.raises(Diverged):
        tiny.run("all", everyone)


def test_a_round_with_too_few_clients_is_skipped(caplog):
    tiny.run("out", SECURE | BRIEF | {"system.dropout": 0.5, "rounds": 6})
    arrived = [len(line["clients"]) - len(line["dropped"]) for line in tiny.lines("out")]
    assert [len(line.get("failed", ())) for line in tiny.lines("out")] == [
        n * (n < 3) for n in arrived
    ]
    assert min(arrived) < 3 <= max(arrived) and "the round is skipped" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"clients_per_round": 2}, "at least 3 clients"),
        (updates.PRIVATE, "10% of the cohorts would have fewer than the 3"),
        ({"compression.up": "topk"}, "decoded client by client"),
        ({"strategy.weighting": "median"}, "no plain weighted mean"),
    ],
)
def test_what_cannot_combine_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        tiny.run("out", overrides | SECURE)
