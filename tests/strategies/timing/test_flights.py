"""FedBuff and FedAsync against schedules that are worked out here."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import updates
from processes import ends
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import flwr_baselines
from clients import Client
from clients.engine.lanes import LaneEngine
from flwr_baselines import InputError, RunError

FEDBUFF = {
    "strategy": {"name": "fedbuff", "concurrency": 4},
    "clients_per_round": 2,
    "system": {"speed": "lognormal", "dropout": 0.2, "availability": 0.9},
    "rounds": 8,
}


def test_with_equal_clients_and_no_more_in_flight_than_the_buffer_it_is_fedavg():
    alike = {"partition": {"kind": "iid", "quantity_beta": None, "clients": 7, "keep": 0.1}}
    expected = tiny.weights_hash("fedavg", alike | {"strategy.weighting": "equal"})
    assert tiny.weights_hash("out", alike | {"strategy": "fedbuff"}) == expected
    assert len({sum(row["train"]) for row in tiny.lines("out", "clients.jsonl")}) == 1
    for ours, theirs in zip(tiny.lines("out"), tiny.lines("fedavg"), strict=True):
        assert (ours["clients"], ours["staleness"]) == (theirs["clients"], 0)


def three_clients(seconds, strategy, buffer, rounds):
    """Each takes one step on its eight examples. Returns a plain loop's view of that step."""
    rng = np.random.default_rng(0)
    x, y = torch.tensor(rng.normal(size=(3, 8, 4))).float(), torch.arange(24).view(3, 8) % 3
    Path("devices.csv").write_text("speed\n" + "\n".join(str(8 / each) for each in seconds))
    torch.manual_seed(0)
    config = {
        "data": [torch.utils.data.TensorDataset(*own) for own in zip(x, y, strict=True)],
        "model": (model := nn.Linear(4, 3, bias=False)),
        "partition": {"holdout": 0},
        "client": {"lr": 0.5},
        "strategy": {"concurrency": 3, **strategy},
        "system": {"speed": "devices.csv"},
        **{"clients_per_round": buffer, "rounds": rounds, "runtime": "local"},
    }
    flwr_baselines.run(config, "out", progress=False)

    def trained(k, w):
        return w - 0.5 * torch.func.grad(lambda w: functional.cross_entropy(x[k] @ w.T, y[k]))(w)

    return model.weight.detach(), trained


def require(schedule, weights):
    found = [(m["clock"], m["clients"], m["staleness"]) for m in tiny.lines("out")]
    assert found == [(t, sorted(own), np.mean([*own.values()])) for t, own in schedule]
    assert torch.allclose(load_file("out/model.safetensors")["weight"], weights, atol=1e-6)


def test_fedbuff_on_three_clients():
    # Clients 0, 1 and 2 take 2, 5 and 16 s. Client 0 waits in the buffer from 2 to 5, when 1 lands
    # and both start again; so at 10 and 15. Then 2 lands at 16, with three steps missed, and 0 at
    # 17. Client 1, off since 15, has missed that step when it lands at 20, after 0 at 19.
    schedule = [(t, {0: 0, 1: 0}) for t in (5, 10, 15)] + [(17, {0: 0, 2: 3}), (20, {0: 0, 1: 1})]
    start, trained = three_clients([2, 5, 16], {"name": "fedbuff", "lr": 0.7}, 2, 5)
    models = [start]
    for _, staleness in schedule:
        olds = {k: models[-1 - late] for k, late in staleness.items()}
        moves = [(trained(k, w) - w) / (1 + staleness[k]) ** 0.5 for k, w in olds.items()]
        models.append(models[-1] + 0.7 * sum(moves) / 2)
    require(schedule, models[-1])


@pytest.mark.parametrize("halving", [{}, {"halve_at": 4}])
def test_fedasync_on_three_clients(halving):
    # At 2, 5 and 6.4 s a round: client 0 lands at 2, 4, 6 and 8, client 1 at 5, and 2 at 6.4.
    schedule = [(2, {0: 0}), (4, {0: 0}), (5, {1: 2}), (6, {0: 1}), (6.4, {2: 4}), (8, {0: 1})]
    start, trained = three_clients(
        [2, 5, 6.4], {"name": "fedasync", "exponent": 0.8, **halving}, 3, 6
    )
    models = [start]
    for _, staleness in schedule:
        ((k, late),) = staleness.items()
        share = (0.3 if halving and len(models) >= 4 else 0.6) * (1 + late) ** -0.8
        models.append((1 - share) * models[-1] + share * trained(k, models[-1 - late]))
    require(schedule, models[-1])


def test_all_who_land_at_one_instant_are_absorbed_before_any_is_replaced():
    three_clients([4, 4, 4], {"name": "fedbuff"}, 1, 6)
    found = [(m["clock"], m["staleness"], m["bytes_down"] // 48) for m in tiny.lines("out")]
    assert found == [(4, 0, 3), (4, 1, 0), (4, 2, 0), (8, 0, 3), (8, 1, 0), (8, 2, 0)]


def test_a_model_is_kept_only_while_a_flight_will_need_it():
    server, counts = updates.experiment(FEDBUFF).server, []
    for number in range(1, 200):
        dropped = updates.planned(server, number).noted["dropped"]
        state = server.schedule.state_dict()
        _, _, clients, rounds, answers = state["flights"]
        assert set(state["models"]) == set(rounds[answers == 1])
        assert len(set(clients)) == len(clients) <= 4
        counts.append((len(state["models"]), len(dropped)))
    assert max(counts)[0] >= 3 and 0.3 < np.mean(counts, axis=0)[1] < 0.7


COMPANIONS = [
    {"strategy.optimizer": "adam", "model.freeze": "head", "compression": "topk"},
    {"strategy": {"name": "fedasync", "concurrency": 4, "sampler": "oort"}, "model.local": "norm"},
    {"strategy": {"filter": "loss", "sampler": "ucb"}, "attack": "ipm", "system.deadline": 1},
    updates.GROUPED
    | {"privacy": {"level": "example", "noise_multiplier": 1}, "client.max_steps": 1},
    {"model": "updates:Odd", "client.max_steps": 1},
    {"model": "updates:Odd", "client.max_steps": 1, "strategy": "fedasync"},
]


@pytest.mark.parametrize("overrides", COMPANIONS)
def test_a_resume_takes_up_the_clients_in_flight(overrides):
    config = flwr_baselines.load_config(flwr_baselines.load_config(tiny.CONFIG, FEDBUFF), overrides)
    assert flwr_baselines.run(config, "whole", progress=False)["left_out"] == 0
    flwr_baselines.run(config, "out", overrides={"rounds": 3}, progress=False)
    tiny.resume("out", rounds=8)
    assert tiny.timeless("out") == tiny.timeless("whole")
    assert max(line.get("staleness", 0) for line in tiny.lines("out")[3:]) > 0


def test_one_hash_on_local_ray_and_grpc(deploy):
    Path("devices.csv").write_text("speed\n10\n30\n90\n")
    overrides = FEDBUFF | COMPANIONS[0] | {"system.speed": "devices.csv"}
    deployment = deploy(overrides)
    server = deployment.server()
    sites = deployment.client("0-5", "--set", "system.speed=elsewhere.csv")
    expected = tiny.weights_hash("local", overrides)
    assert (
        tiny.weights_hash("ray", overrides | {"runtime": {"engine": "ray", "workers": 2}})
        == expected
    )
    assert expected in ends(server)
    ends(sites)
    assert [m["clock"] for m in tiny.lines("out")] == [m["clock"] for m in tiny.lines("local")]


def test_lanes_train_from_several_models_at_once(gpu, monkeypatch):
    overrides = FEDBUFF | {"runtime.device": gpu, "strategy.sampler": "oort"}
    tiny.run("plain", overrides)
    mixed, ordinary = [], LaneEngine._side_by_side

    def noting(self, orders):
        mixed.append(len({instruction.round for instruction, _ in orders}))
        return ordinary(self, orders)

    monkeypatch.setattr(LaneEngine, "_side_by_side", noting)
    tiny.run("lanes", overrides | {"runtime.lanes": 2})
    assert tiny.timeless("lanes") == tiny.timeless("plain") and max(mixed) == 2


def test_real_arrival_takes_updates_as_they_come_and_resumes(deploy):
    overrides = {key: FEDBUFF[key] for key in ("strategy", "clients_per_round")} | {"rounds": 24}
    overrides |= {"deployment.arrival": "real", "compression": "topk", "checkpoint.every": 1}
    deployment = deploy(overrides | {"client.name": "updates:SlowAtZero", "evaluation.every": 10})
    for options in (["--set", "rounds=12"], ["--resume"]):
        processes = [deployment.server(*options)]
        processes += [deployment.client(ids, "--state", "state") for ids in ("0", "1-5")]
        list(map(ends, processes))
    lines, summary = tiny.lines("out"), json.loads(Path("out/summary.json").read_text())
    assert summary["left_out"] == 0 and {len(line["clients"]) for line in lines} == {2}
    late = [
        [m["staleness"] for m in lines if (0 in m["clients"]) == slow] for slow in (True, False)
    ]
    assert max(late[0]) > np.mean(late[1]) > 0 and "clock" not in lines[0]


def test_fedasync_outlives_a_failure_but_not_ten_in_a_row(monkeypatch):
    monkeypatch.setattr(Client, "train", lambda self, ctx: 1 / 0)
    with pytest.raises(RunError, match=r"round 10: every client failed.*ZeroDivisionError"):
        tiny.run("out", {"strategy": "fedasync", "rounds": 20})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (updates.PRIVATE, "joins a round independently"),
        ({"compression.down": "sign"}, "the clients of fedbuff get older ones"),
        ({"strategy.concurrency": 7}, "more than the 6 clients"),
        ({"deployment.arrival": "real"}, "real times, so no system section"),
        (
            {"deployment.arrival": "real", "strategy": "fedavg", "system": {}},
            "is for fedbuff or fedasync",
        ),
    ],
)
def test_what_cannot_combine_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        tiny.run("out", FEDBUFF | overrides)
