"""Client-level privacy: the sum's sensitivity, its noise, its ε and its refusals."""

import itertools
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import updates
from oracles import opacus_epsilon

import flwr_baselines
from clients import Instruction
from flwr_baselines import InputError, registry
from flwr_baselines.assembly.building.transforms import build_uplink
from flwr_baselines.config.updates import Updates
from strategies import FedAvg, ServerOptimizer
from strategies.transforms.downlink import Downlink

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def private(overrides=None, **keys):
    section = {"privacy": {"clip": 0.3, "noise_multiplier": 0} | keys}
    return updates.GROUPED | section | (overrides or {})


class Average(ServerOptimizer):
    def step(self, weights, gradient):
        return {name: weights[name] - gradient[name] for name in weights}


def summed(made, replies, uplink=None):
    """What the server's optimiser is given, times the expected cohort."""
    server, strategy = replace(made.server, uplink=uplink, downlink=Downlink()), made.strategy
    start, strategy.optimizer = strategy.weights, Average()
    asked = [strategy.assign(k, Instruction(1, start)) for k in range(strategy.clients)]
    assert not updates.absorbed(server, asked, replies).failed
    change = updates.flat(strategy.weights) - updates.flat(start)
    strategy.weights = start
    return change * strategy.clients_per_round


# A hundredth of a tiny adapter is one value, which may well be zero.
_RANDK = {"up": {"name": "randk", "share": 0.1}}
COMPRESSIONS = ["none", *(_RANDK if name == "randk" else name for name in registry.COMPRESSORS)]
ATTACKS = ["none", "label_flip", *({"name": n, "scale": 1e30} for n in ("sign_flip", "noise"))]
ATTACKS += [{"name": "backdoor", "scale": 50}]
REFUSED = updates.NOT_PRIVATE_BY_CLIENT


@pytest.mark.parametrize("method", [name for name in registry.METHODS if name not in REFUSED])
def test_one_client_moves_the_unnoised_sum_by_at_most_clip(method):
    """Every compression with every attack, on the method's own honest updates."""
    # FedSA-LoRA sends only A, which moves little while B is still near zero.
    own = {"fedbn": {"model.name": "tiny:Net"}, "fedsa_lora": {"client.lr": 2}}.get(method, {})
    made = updates.experiment(
        private(tiny.choosing(method, "updates:GroupNet") | {"client.lr": 0.5} | own)
    )
    instruction = next(
        a.instruction for number in range(1, 9) for a in updates.planned(made.server, number).due
    )
    cohort = updates.trained(made, instruction, range(3))
    for compression, attack in itertools.product(COMPRESSIONS, ATTACKS):
        sections = {"compression": compression, "attack": attack, "transforms": updates.Smoothed}
        config = flwr_baselines.load_config(made.settled, sections)
        if config.attack.is_on:
            config = flwr_baselines.load_config(config, {"attack.share": 0.67})
        parts = Updates(config.transforms, config.attack, config.compression)
        uplink = build_uplink(parts, made.network.model, made.network.layout, 3, 0)
        sent = [uplink.send(instruction, update, {})[0] for update in cohort]
        if compression == "float16":  # What overflows is dropped, and so moves nothing.
            sent = [each for each in sent if all(t.isfinite().all() for t in each.extras.values())]
        whole = summed(made, sent, uplink)
        moves = [
            (whole - summed(made, sent[:k] + sent[k + 1 :], uplink)).norm()
            for k in range(len(sent))
        ]
        assert 0.001 < min(moves) <= max(moves) <= 0.3 * (1 + 1e-4), (compression, attack)


def test_a_round_is_the_clipped_sum_over_the_expected_cohort():
    overrides = private({"rounds": 1, "clients_per_round": 3, "seed": 2}, clip=0.2)
    tiny.run("out", overrides)
    made, (line,) = updates.experiment(overrides), tiny.lines("out")
    start = updates.flat(weights := made.strategy.weights)
    cohort = updates.trained(made, Instruction(1, weights), line["clients"])
    changes = [updates.flat(update.tensors) - start for update in cohort]
    assert len(changes) != 3 and max(change.norm() for change in changes) > 0.2
    expected = sum(change * min(1, 0.2 / change.norm()) for change in changes) / 3
    assert torch.allclose(updates.final("out") - start, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        ({}, 1),
        ({"noise_cohort": 40, "population": 1000}, 4 / 40),
        ({"clip_quantile": 0.5, "count_noise": 1.25}, (1 - (2 / 2.5) ** 2) ** -0.5),
    ],
)
def test_even_an_empty_round_gets_noise_of_the_stated_deviation(keys, factor):
    made = updates.experiment(private({"model.name": "lenet"}, noise_multiplier=2, **keys))
    first, second = summed(made, []), summed(made, [])
    assert float(first.std()) == pytest.approx(factor * 2 * 0.3, rel=0.01)
    assert abs(first.mean()) < 0.01 * factor
    assert abs(torch.corrcoef(torch.stack([first, second]))[0, 1]) < 0.02


def test_each_client_joins_by_a_coin_of_its_own():
    strategy = updates.experiment(private({"clients_per_round": 2, "strategy": "fedprox"})).strategy
    joined = np.zeros((3000, 6))
    for number, row in enumerate(joined, 1):
        row[[each.client_id for each in strategy.plan(number)]] = 1
    assert joined.mean(0) == pytest.approx([1 / 3] * 6, abs=0.03)
    assert np.corrcoef(joined.T) == pytest.approx(np.eye(6), abs=0.06)


def test_the_adaptive_clip_follows_its_equation_to_the_quantile():
    made = updates.experiment(
        private(clip=0.01, clip_quantile=0.75, clip_rate=0.5, count_noise=1e-9)
    )
    size, clip = len(updates.flat(made.strategy.weights)), 0.01
    cohort = [updates.update_of(made, k, lambda w, k=k: (k + 1) / size**0.5) for k in range(4)]
    for _ in range(40):
        summed(made, cohort)
        clip *= math.exp(-0.5 * (np.mean([length <= clip for length in (1, 2, 3, 4)]) - 0.75))
        assert made.strategy.weighting.clip == pytest.approx(clip)
    assert 3 <= clip < 4


def test_a_clients_buffers_and_logs_never_reach_the_model():
    made = updates.experiment(private({"model.name": Counting}))
    seen, made.strategy.observe = [], lambda update: seen.append(update.logs)
    update = replace(updates.update_of(made, 0, lambda w: 7), logs={"secret": 1.0})
    report = updates.absorbed(made.server, [], [update])
    assert made.strategy.weights["whole"] == made.strategy.weights["real"] == 0
    assert seen == [{}] and report.logs == {"secret": 1.0}
    with pytest.raises(ValueError, match="no strategy may poll"):
        made.strategy.poll_losses(1, [0])


class Counting(updates.GroupNet):
    def __init__(self, classes, channels):
        super().__init__(classes, channels)
        self.register_buffer("whole", torch.tensor(0))
        self.register_buffer("real", torch.tensor(0.0))


def test_epsilon_is_logged_and_a_resume_counts_on(capsys):
    tiny.run("out", private({"clients_per_round": 1, "rounds": 3}, noise_multiplier=1.5))
    summary = flwr_baselines.resume("out", overrides={"rounds": 8})
    expected = [opacus_epsilon(1.5, 1 / 6, number) for number in range(1, 9)]
    assert [line["epsilon"] for line in tiny.lines("out")] == pytest.approx(expected, abs=0.01)
    assert [] in [line["clients"] for line in tiny.lines("out")]
    assert summary["epsilon"] == tiny.lines("out")[-1]["epsilon"]
    assert f"ε {summary['epsilon']:.3g} at δ 1e-05 for each client\n" in capsys.readouterr().out


def test_a_target_is_just_met_labelled_as_simulated_and_cannot_be_passed(capsys):
    keys = private(noise_multiplier=None, epsilon=2, noise_cohort=100, population=1000)
    summary = flwr_baselines.run(tiny.CONFIG, "out", overrides=keys)
    assert 1.99 < summary["epsilon"] <= 2 and summary["privacy"]["simulated"]
    assert opacus_epsilon(summary["privacy"]["noise_multiplier"], 0.1, 4) == pytest.approx(
        2, abs=0.01
    )
    assert all(line["epsilon_simulated"] for line in tiny.lines("out"))
    assert "in a simulated cohort" in capsys.readouterr().out
    flwr_baselines.report(["out"], "report", progress=False)
    assert "| 2.00 (simulated) |" in Path("report/results.md").read_text()
    with pytest.raises(InputError, match=r"noise for the target ε .* laid out for 4 rounds"):
        tiny.resume("out", rounds=5)


class Watching(FedAvg):
    def end_of_round(self, server_round, report):
        self.optimizer.lr = 1 / len(report.answered)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.name": "tiny:Net"}, r"body\.1\.running_mean is a statistic"),
        ({"strategy.weighting": "samples"}, "may let one client count for more"),
        *(
            ({"strategy.weighting": name}, "no sum of clipped updates")
            for name in ("median", "trimmed_mean", "krum", "bulyan", "norm_bound")
        ),
        ({"strategy.filter": "loss"}, "decide on another's"),
        ({"strategy": {"sampler": "weighted", "weighting": "equal"}}, "a higher chance"),
        ({"strategy": "scaffold"}, "extras beside the clipped update"),
        ({"strategy": "feddyn"}, "in its `observe`, sees the cohort without noise"),
        ({"strategy": Watching}, "in its `end_of_round`"),
        ({"strategy": "flwr.server.strategy:FedAvg"}, "in its own way"),
        ({"attack": "alie"}, "passes on what other clients have sent"),
        ({"attack": "ipm"}, "passes on what other clients have sent"),
        ({"privacy.epsilon": 1}, "set one to null"),
        ({"privacy.noise_multiplier": None}, "is missing"),
        ({"privacy.noise_cohort": 2}, "less than the 4"),
        ({"privacy.noise_cohort": 50}, "at least the cohort size, 50"),
        (
            {"privacy": {"noise_multiplier": 2, "clip_quantile": 0.5, "count_noise": 1}},
            "above half",
        ),
    ],
)
def test_what_epsilon_would_not_cover_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        flwr_baselines.run(
            flwr_baselines.load_config(tiny.CONFIG, private()), "out", overrides=overrides
        )
    assert not Path("out/metrics.jsonl").exists()
