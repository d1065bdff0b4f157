"""A synchronous round on the clock: who is kept, who is trained, and how long it takes."""

import math
from pathlib import Path

import numpy as np
import pytest
import tiny
import updates

from clients import Client
from flwr_baselines import InputError

SPEEDS = [100, 20, 50, 400, 10, 200]
EVERYONE = {"clients_per_round": 6, "rounds": 2}


def devices(text=None, encoding="utf-8"):
    Path("devices.csv").write_text(text or "\n".join(map(str, ["speed", *SPEEDS])), encoding)
    return "devices.csv"


def sizes(out):
    return np.array([sum(row["train"]) for row in tiny.lines(out, "clients.jsonl")])


@pytest.fixture
def trained(monkeypatch):
    found, ordinary = [], Client.run_round

    def noting(self, instruction, state):
        found.append((instruction.round, self.client_id))
        return ordinary(self, instruction, state)

    monkeypatch.setattr(Client, "run_round", noting)
    return found


def test_speeds_alone_change_no_weight_and_a_round_takes_its_slowest():
    keys = {"client.epochs": 2, "compression": "topk"}
    system = {"speed": devices(), "bandwidth": {"up": 50, "down": 4000}}
    summary = tiny.run("out", keys | {"system": system})
    assert summary["weights_sha256"] == tiny.weights_hash("plain", keys)
    assert "clock" not in tiny.lines("plain")[0]
    clock = 0
    for line in tiny.lines("out"):
        transfer = line["bytes_up"] / 4 / 50 + line["bytes_down"] / 4 / 4000
        clock += transfer + max((2 * sizes("out") / SPEEDS)[line["clients"]])
        assert line["clock"] == pytest.approx(clock) and line["dropped"] == []
    assert summary["clock"] == pytest.approx(clock)


def test_a_cap_on_steps_caps_the_time():
    tiny.run("out", {"system.speed": 8, "client": {"max_steps": 3, "batch_size": 2}, "rounds": 1})
    assert tiny.lines("out")[0]["clock"] == 3 * 2 / 8


def test_who_would_miss_the_deadline_is_not_trained(trained):
    tiny.run("out", EVERYONE | {"system": {"speed": devices(), "deadline": 1}})
    late = np.flatnonzero(sizes("out") / SPEEDS > 1).tolist()
    assert 0 < len(late) < 6
    assert [(m["clock"], m["dropped"]) for m in tiny.lines("out")] == [(1, late), (2, late)]
    assert {k for _, k in trained} == set(range(6)) - set(late)
    line = tiny.lines("out")[0]
    assert line["bytes_up"] == line["bytes_down"] * (6 - len(late)) / 6


def test_over_selection_keeps_the_first_to_arrive(trained):
    system = {"speed": devices(), "over_select": 1.5}
    tiny.run("out", {"clients_per_round": 3, "system": system})
    seconds, clock = sizes("out") / SPEEDS, 0
    for line in tiny.lines("out"):
        order = sorted(line["clients"], key=seconds.__getitem__)
        clock += seconds[order[2]]
        assert len(order) == 5 and line["dropped"] == sorted(order[3:])
        assert line["clock"] == pytest.approx(clock)
        assert [k for number, k in trained if number == line["round"]] == sorted(order[:3])


def plans(overrides, count):
    server = updates.experiment(overrides).server
    return [(updates.planned(server, n), list(server.strategy.cohort)) for n in range(1, count + 1)]


def test_a_tie_in_arrival_favours_nobody():
    keys = {"clients_per_round": 3, "system.over_select": 2, "client.max_steps": 1}
    kept = [a.client_id for plan, _ in plans(keys, 600) for a in plan.due]
    assert np.bincount(kept) == pytest.approx([300] * 6, abs=45)


def test_a_dropout_has_its_chance_and_is_noticed_when_it_would_have_answered():
    sure, unsure = (plans({"system": {"speed": devices(), "dropout": p}}, 500) for p in (0, 0.3))
    assert [plan.noted["clock"] for plan, _ in sure] == [plan.noted["clock"] for plan, _ in unsure]
    assert np.mean([len(p.noted["dropped"]) for p, _ in unsure]) == pytest.approx(4 * 0.3, abs=0.12)


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "fedcm", {"sampler": "oort"}])
def test_only_those_who_are_there_are_drawn(strategy):
    keys = {"strategy": strategy, "clients_per_round": 2, "system.availability": 0.4}
    made = updates.experiment(keys)
    shares = []
    for number in range(1, 300):
        plan, online = (
            updates.planned(made.server, number),
            made.server.schedule.devices.online(number),
        )
        assert online[made.strategy.cohort].all() and not plan.noted["dropped"]
        assert len(made.strategy.cohort) >= min(2, online.sum())
        shares.append(online.mean())
    assert np.mean(shares) == pytest.approx(0.4, abs=0.04)


@pytest.mark.parametrize("method", ["fedadam", "fedbuff", "flwr.server.strategy:FedAvg"])
@pytest.mark.parametrize("system", [{"dropout": 1}, {"availability": 0}])
def test_a_round_in_which_nobody_answers_leaves_the_model(method, system, trained):
    summary = tiny.run("out", {"strategy": method, "system": system, "rounds": 2})
    assert summary["rounds"] == 2 and not trained
    assert (updates.final("out") == updates.flat(tiny.start_model().state_dict())).all()


def test_lognormal_speeds_have_their_median_and_sigma():
    keys = {"partition": {"kind": "iid", "clients": 1000, "quantity_beta": None, "keep": 1}}
    keys |= {"system.speed": {"name": "lognormal", "median": 30, "sigma": 0.7}}
    logs = np.log(updates.experiment(keys | {"partition.holdout": 0}).server.schedule.devices.speed)
    assert (logs.mean(), logs.std()) == pytest.approx((math.log(30), 0.7), abs=0.06)


def test_a_file_of_devices_may_be_a_spreadsheets_and_may_not_change():
    rows = "".join(f"Gerät {k};{speed},0;5\r\n" for k, speed in enumerate(SPEEDS))
    file = devices(f"Messung\r\nName;Speed;Bandwidth\r\n{rows};;\r\n", "utf-16")
    found = updates.experiment(
        {"system": {"speed": file, "bandwidth": file}}
    ).server.schedule.devices
    assert found.speed.tolist() == SPEEDS and found.up.tolist() == found.down.tolist() == [5] * 6
    tiny.run("out", {"system.speed": devices("speed\n7\n9\n"), "rounds": 1})
    devices("speed\n7\n8\n")
    with pytest.raises(InputError, match="devices' file has changed"):
        tiny.resume("out", rounds=2)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("speed\n3\n0\n", {}, "row 3, column speed: a device needs a number above 0"),
        ("a,b\n1,2\n", {}, "has no column speed"),
        ("", {"system.speed": "lognormel"}, "expected a number, constant, lognormal or a file"),
        ("", {"system.speed": {"name": "lognormal", "sigmas": 1}}, r"speed\.sigmas: unknown key"),
        ("", {"system.bandwidth": {"up": -1}}, r"bandwidth\.up: must be at least"),
        (
            "speed\n3\n",
            updates.PRIVATE | {"system.over_select": 1.2},
            "joins a round independently",
        ),
        ("speed\n3\n", {"strategy": "centralised"}, "one client only"),
        ("speed\n3\n", {"strategy": "fedbuff", "system.over_select": 2}, "first to arrive anyway"),
    ],
)
def test_bad_input_is_named(text, overrides, message):
    with pytest.raises(InputError, match=message):
        tiny.run("out", {"system.speed": devices(text)} | overrides)
