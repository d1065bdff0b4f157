"""Strategies written for Flower itself, in either of its APIs."""

import pytest
import tiny
import torch
from flwr.server import strategy as first_api
from flwr.serverapp import strategy as message_api
from safetensors.torch import load_file

from flwr_baselines import Client, InputError

SMALL = {"model": "own_code:linear", "rounds": 2}
APIS = pytest.mark.parametrize("api", ["flwr.server.strategy", "flwr.serverapp.strategy"])


class NoArguments(first_api.FedAvg):
    def __init__(self):
        super().__init__()


class NoArgumentsToo(message_api.FedAvg):
    def __init__(self):
        super().__init__()


@pytest.mark.parametrize("name", ["NoArguments", "NoArgumentsToo"])
def test_the_cohort_is_the_configs_whatever_the_constructor_takes(name):
    keys = {"strategy": f"test_adapters:{name}", "partition.clients": 20, "clients_per_round": 3}
    tiny.run("out", SMALL | keys)
    assert [len(line["clients"]) for line in tiny.lines("out")] == [3, 3]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"name": "FedAvg"}, {}),
        ({"name": "FedProx", "proximal_mu": 1.0}, {"mu": 1.0}),
        ({"name": "FedAvgM", "server_momentum": 0.9}, {"name": "fedavgm"}),
        ({"name": "FedMedian"}, {"weighting": "median"}),
    ],
)
def test_the_message_api_computes_what_we_do_and_resumes(theirs, ours):
    keys = SMALL | {"clients_per_round": 6, "rounds": 3}
    theirs = {"strategy": theirs | {"name": f"flwr.serverapp.strategy:{theirs['name']}"}}
    tiny.run("ours", keys | {"strategy": ours})
    tiny.run("theirs", keys | theirs | {"rounds": 2})
    assert tiny.resume("theirs", rounds=3)["weights_sha256"] == tiny.weights_hash(
        "whole", keys | theirs
    )
    torch.testing.assert_close(
        *(load_file(f"{out}/model.safetensors") for out in ("theirs", "ours"))
    )
    assert tiny.outcome("theirs")[2] == pytest.approx(tiny.outcome("ours")[2], rel=1e-4)


@APIS
def test_a_wrapper_takes_its_inner_strategy_from_the_config(api):
    def wrapped(noise, rounds):
        inner = {"name": f"{api}:FedAvgM", "server_momentum": 0.5}
        name = f"{api}:DifferentialPrivacyServerSideFixedClipping"
        strategy = {
            "name": name,
            "strategy": inner,
            "noise_multiplier": noise,
            "clipping_norm": 0.01,
        }
        return SMALL | {"strategy": strategy, "rounds": rounds}

    tiny.run("clipped", wrapped(0, 1))
    before, after = (load_file(f"clipped/checkpoint/model-0000000{t}.safetensors") for t in (0, 1))
    assert 0.001 < torch.cat([(after[n] - before[n]).flatten() for n in after]).norm() <= 0.01
    tiny.run("noisy", wrapped(0.1, 2))
    assert tiny.resume("noisy", rounds=4)["weights_sha256"] == tiny.weights_hash(
        "all", wrapped(0.1, 4)
    )
    assert {len(line["clients"]) for line in tiny.lines("noisy")} == {4}


@APIS
def test_a_wrapper_that_trusts_the_clients_to_clip_is_refused(api):
    name = f"{api}:DifferentialPrivacyClientSideFixedClipping"
    with pytest.raises(InputError, match="use its ServerSide variant"):
        tiny.run("out", {"strategy": {"name": name, "strategy": f"{api}:FedAvg"}})


def test_a_failed_client_reaches_the_message_api_as_an_error():
    keys = {"strategy": "flwr.serverapp.strategy:FedAvg", "client": "test_adapters:Unlucky"}
    tiny.run("out", SMALL | keys | {"clients_per_round": 6})
    assert [line["failed"] for line in tiny.lines("out")] == [[2], [2]]


class Unlucky(Client):
    def before_training(self, ctx):
        assert ctx.client_id != 2


def test_waiting_for_more_nodes_than_there_are_is_refused():
    strategy = {"name": "flwr.serverapp.strategy:FedAvg", "min_train_nodes": 7}
    with pytest.raises(InputError, match=r"strategy\.min_train_nodes: is more than the 6"):
        tiny.run("out", {"strategy": strategy})
