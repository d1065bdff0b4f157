"""The masks cancel exactly, whoever drops out; and a site checks what the server asks."""

import itertools
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import made_up
import numpy as np
import psutil
import pytest
import sites
import tiny
import torch
import updates
from processes import ROOT, ended_afterwards, ends, flower_environment, free_port, new_log, says
from torch import nn

from clients import Client, Layout, Update
from clients.protocol import Failure
from clients.transforms.fixed_point import FixedPoint, Summand
from flwr_baselines.deployment.masking.messages import MASKED
from flwr_baselines.deployment.masking.server_side import MaskedSum, Sites
from flwr_baselines.deployment.masking.site_side import Masker
from flwr_baselines.deployment.policy import Refusal
from strategies.transforms.secure_sum import SecureSum, Skipped, SumPlan

FIVE = {"secure_aggregation": True, "partition.clients": 5, "clients_per_round": 5}
PHASES = ("keys", "shares", "mask", "unmask")
IDS = [0, 2, 3, 7, 9]
MODEL = nn.Sequential(nn.Linear(40, 3), nn.BatchNorm1d(3))
FIXED_POINT = FixedPoint(MODEL, Layout.of(MODEL), seed=0)


def summand_of(client_id):
    rng, like = np.random.default_rng(client_id), FIXED_POINT.zeros()
    return Summand(*(rng.integers(-99, 99, len(each), each.dtype) for each in like.arrays))


def masker(client_id, min_sites=3):
    """A new one each time, as after a restart."""
    return Masker(Path(f"site-{client_id}"), client_id, min_sites)


def attempt(lost_in=None, tamper=lambda k, request: request):
    """Returns the total, the replies and the masked updates. `lost_in` has a phase for some ids."""
    masked = {}

    def answer(k, request):
        if PHASES.index(request.phase) >= PHASES.index((lost_in or {}).get(k, "unmask")) and k in (
            lost_in or {}
        ):
            return Failure(k, "gone")
        try:
            if request.phase != "mask":
                return getattr(masker(k), request.phase)(tamper(k, request)).model_dump_json()
            masker(k).mask(tamper(k, request), masked.setdefault(k, summand_of(k)))
        except Refusal as error:
            return Failure(k, str(error))
        return Update(k, {}, 1, dict(zip(MASKED, map(torch.tensor, masked[k].arrays), strict=True)))

    def ask(requests):
        return ((k, answer(k, request)) for k, request in requests.items())

    total = SecureSum(SumPlan(1, dict.fromkeys(IDS, 1)), FIXED_POINT)
    replies = MaskedSum(total, Sites(ask, lambda each: (reply for _, reply in ask(each)))).run()
    return total.total, replies, masked


def summed(replies):
    return [reply.client_id for reply in replies if isinstance(reply, Update)]


@pytest.mark.parametrize(
    ("first", "second"), list(itertools.combinations_with_replacement(PHASES, 2))
)
def test_the_total_is_the_survivors_exact_sum(first, second):
    total, replies, masked = attempt(lost := {2: first, 9: second})
    assert summed(replies) == [k for k in IDS if lost.get(k, "unmask") == "unmask"]
    for place, array in enumerate(total.arrays):
        assert (array == sum(summand_of(k).arrays[place] for k in summed(replies))).all()
    for each in masked.values():
        assert np.abs(each.weights / 2**31).mean() == pytest.approx(0.5, abs=0.15)
        assert np.abs(each.buffers).min() > 2**32


@pytest.mark.parametrize("phase", PHASES)
def test_below_the_threshold_there_is_no_sum(phase):
    _, replies, _ = attempt(dict.fromkeys([0, 3, 7], phase))
    assert not summed(replies)
    assert all(isinstance(reply, Skipped) == (phase == "unmask") for reply in replies)


def test_a_round_that_is_run_again_has_the_same_survivors_or_is_skipped():
    first, replies, _ = attempt({7: "mask"})
    again, same, _ = attempt()
    assert (
        summed(same) == summed(replies) == [0, 2, 3, 9] and (again.weights == first.weights).all()
    )
    assert all(isinstance(reply, Skipped) for reply in attempt({0: "keys"})[1])


def changed(phase, **changes):
    def tamper(k, request):
        own = {
            name: change(k, getattr(request, name))
            for name, change in changes.items()
            if request.phase == phase
        }
        return request.model_copy(update=own)

    return tamper


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (changed("unmask", dropouts=lambda k, _: [3]), "both shares of client 3"),
        (
            changed("unmask", survivors=lambda k, _: [k], dropouts=lambda k, _: [*{*IDS} - {k}]),
            "no sum of fewer than 3",
        ),
        (
            changed("unmask", survivors=lambda k, _: [*{*IDS} - {k}], dropouts=lambda k, _: [k]),
            "lacks this site",
        ),
        (changed("unmask", survivors=lambda k, own: [*own, k]), "not this round's clients"),
        (
            changed("shares", keys=lambda k, keys: keys | {k: keys[0 if k else 2]}),
            "changed this site's public keys",
        ),
        (
            changed("shares", keys=lambda k, keys: dict.fromkeys(keys, keys[k])),
            "one public key twice",
        ),
        (changed("shares", keys=lambda k, keys: keys | {5: keys[0]}), "outside the cohort"),
        (
            changed(
                "mask", sealed=lambda k, own: dict(zip(own, [*own.values()][::-1], strict=True))
            ),
            "not sealed for this site",
        ),
        (
            changed("keys", plan=lambda k, plan: SumPlan(1, plan.weights | {k: 1000})),
            "not sealed for this site",
        ),
        (changed("mask", sealed=lambda k, own: {}), "no sum of fewer than 3"),
    ],
)
def test_a_site_refuses_a_server_that_breaks_the_protocol(tamper, message):
    _, replies, _ = attempt(tamper=tamper)
    assert all(message in reply.reason for reply in replies), replies


def test_a_site_refuses_a_second_list_of_survivors_also_in_a_new_attempt():
    asked = {}
    attempt(tamper=lambda k, request: asked.setdefault((k, request.phase), request))
    without_one = {"survivors": IDS[:-1], "dropouts": IDS[-1:]}
    assert masker(0).unmask(asked[0, "unmask"]).by_id.keys() == {*IDS}
    with pytest.raises(Refusal, match="second list of survivors for round 1"):
        masker(0).unmask(asked[0, "unmask"].model_copy(update=without_one))
    with pytest.raises(Refusal, match="second update under the same masks"):
        masker(0).mask(asked[0, "mask"], summand_of(1))
    with pytest.raises(Refusal, match="no sum of fewer than 6"):
        masker(0, min_sites=6).keys(asked[0, "keys"])
    lying = changed("unmask", survivors=lambda k, _: IDS[:-1], dropouts=lambda k, _: IDS[-1:])
    assert all("second list" in reply.reason for reply in attempt(tamper=lying)[1][:-1])


def test_a_site_under_secure_aggregation_sends_no_plain_update():
    config = made_up.config("classification", {"secure_aggregation": True, "clients_per_round": 3})
    reply = sites.Server(config, client := sites.client(config)).fit(client)
    assert "only under secure aggregation" in reply.status.message and not reply.parameters.tensors


def test_five_site_processes_give_the_simulations_hash_and_bytes(deploy):
    overrides = FIVE | {"clients_per_round": 4, "rounds": 3, "compression.down": "float16"}
    deployment = deploy(overrides := overrides | {"strategy": "fedadam", "model.local": "head"})
    for process in [deployment.server(), *(deployment.client(k, "--state", k) for k in range(5))]:
        ends(process)
    tiny.run("simulated", overrides)
    assert tiny.outcome("out")[0] == tiny.outcome("simulated")[0]
    for key in ("bytes_up", "bytes_down", "train_loss"):
        assert [line[key] for line in tiny.lines("out")] == [
            line[key] for line in tiny.lines("simulated")
        ]
    with_tensors = [line for k in "01234" for line in sites.sent(k) if line["tensor_bytes"]]
    assert [(line["kind"], *line["tensor_bytes"]) for line in with_tensors] == [
        ("masked update", *MASKED)
    ] * 12


def test_under_client_privacy_deployed_sites_clip(deploy):
    private = {"privacy": {"clip": 0.05, "noise_multiplier": 0}, "rounds": 1}
    deployment = deploy(overrides := FIVE | updates.GROUPED | private)
    for process in (deployment.server(), deployment.client("0-4")):
        ends(process)
    tiny.run("plain", overrides | {"secure_aggregation": False})
    assert torch.allclose(updates.final("out"), updates.final("plain"), 0, 1e-6)


@pytest.mark.parametrize("phase", PHASES)
def test_a_site_that_is_killed_leaves_the_survivors_exact_sum(phase, deploy, monkeypatch):
    overrides = FIVE | {"model.name": "dying:Net", "rounds": 1, "deployment.rejoin_seconds": 0}
    deployment = deploy(overrides)
    running = deployment.server(), deployment.client("0-3")
    with monkeypatch.context() as patch:
        patch.setenv("DIE_IN", phase)
        victim = deployment.client(4)
    for process in running:
        ends(process)
    assert victim.wait(10) == -9 and tiny.summary("out")["unscored_clients"] == [4]
    if phase != "unmask":
        train = Client.train
        monkeypatch.setattr(
            Client, "train", lambda self, ctx: 1 / (ctx.client_id - 4) and train(self, ctx)
        )
    assert tiny.summary("out")["weights_sha256"] == tiny.weights_hash("simulated", overrides)


@pytest.mark.parametrize("phase", ["mask", "unmask"])
def test_with_too_few_left_a_round_is_repeated_or_skipped(phase, deploy, monkeypatch):
    overrides = FIVE | {"model.name": "dying:Net", "rounds": 1, "deployment.rejoin_seconds": 0}
    deployment = deploy(overrides)
    server, _ = deployment.server(), deployment.client("0-1")
    with monkeypatch.context() as patch:
        patch.setenv("DIE_IN", phase)
        assert deployment.client("2-4").wait(120) == -9
    if phase == "unmask":
        assert "the round is skipped" in ends(server)
        assert tiny.lines("out")[0]["failed"] == [0, 1, 2, 3, 4]
        assert torch.equal(updates.final("out"), updates.flat(tiny.start_model().state_dict()))
    else:
        deployment.client("2-4", "--set", "deployment.rejoin_seconds=0")
        ends(server)
        failed, train = tiny.lines("out")[0].get("failed", []), Client.train
        monkeypatch.setattr(
            Client,
            "train",
            lambda self, ctx: 1 / (ctx.client_id not in failed) and train(self, ctx),
        )
        assert tiny.summary("out")["weights_sha256"] == tiny.weights_hash("simulated", overrides)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_five_supernodes_with_a_policy_give_the_simulations_hash(tmp_path):
    overrides = FIVE | {"rounds": 1, "evaluation.every": 0}
    config, programs = (
        tiny.write_config(tmp_path / "c.yaml", overrides),
        Path(sys.executable).parent,
    )
    environment = os.environ | flower_environment(tmp_path / "home")
    environment["PATH"] = f"{programs}{os.pathsep}{environment['PATH']}"
    (policy := tmp_path / "p.yaml").write_text("require_secure_aggregation: true")
    address = f"127.0.0.1:{(port := free_port())}"
    (home := Path(environment["FLWR_HOME"])).mkdir()
    (home / "config.toml").write_text(f'[superlink.mine]\naddress = "{address}"\ninsecure = true\n')
    with ExitStack() as stack:

        def start(program, *arguments):
            with (log := new_log()).open("w") as file:
                command = [programs / program, *map(str, arguments)]
                process = psutil.Popen(command, env=environment, stdout=file, stderr=file)
            return stack.enter_context(ended_afterwards(process, log))

        local = "--insecure", "--host", "127.0.0.1", "--port"
        start("flower-superlink", *local, port, "--disable-runtime-dependency-installation")
        for k in range(5):
            own = f"partition-id={k} policy='{policy}' state='{tmp_path}/{k}'"
            node = start(
                "flower-supernode",
                *local,
                free_port(),
                "--superlink",
                address,
                "--node-config",
                own,
            )
        says(node, "SuperNode ID")
        run = start(
            "flwr",
            "run",
            ROOT,
            "mine",
            "--stream",
            "--run-config",
            f"config='{config}' out='{tmp_path}/out'",
        )
        run.wait(1500)
    assert Path("out/summary.json").exists(), run.log.read_text()
    assert tiny.summary("out")["weights_sha256"] == tiny.weights_hash("simulated", overrides)
    assert "masked update" in [line["kind"] for line in sites.sent("4")]
