"""What a user's own strategy, part or client may expect of the code around it."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import tiny
import torch
import updates
from flwr import common
from processes import ends
from safetensors.torch import load_file
from torch import nn

from clients import Layout, protocol
from flwr_baselines import Assignment, Client, FedAvg, Instruction, Method, Samples, Update


@dataclass(frozen=True)
class Own:
    mu: float
    terms: str = "mine"
    state_version: int = -7


class WithOwnMu(FedAvg):
    def client_settings(self, server_round):
        return Own(mu=5.0)


class Reading(Client):
    def before_training(self, ctx):
        assert ctx.config["mu"] == 5 and ctx.config_as(Own) == Own(mu=5.0)


READING = Method(WithOwnMu, Reading)


@pytest.mark.parametrize("mu", [0, 0.5])
def test_a_setting_named_mu_is_not_fedprox(mu):
    own = tiny.weights_hash("own", {"strategy": {"name": READING, "mu": mu}})
    assert own == tiny.weights_hash("plain", {"strategy.mu": mu})


def test_settings_reach_a_site_even_if_the_protocol_has_keys_of_their_names(deploy):
    deployment = deploy({"strategy": "test_users_methods:READING", "rounds": 2})
    server, _ = deployment.server(), deployment.client("0-5")
    assert tiny.weights_hash("plain", {"rounds": 2}) in ends(server)


class WithMuInItsConfig(FedAvg):
    def client_config(self, server_round):
        return {"mu": 0.5}


def test_mu_in_the_config_and_the_term_fedprox_are_the_key_mu():
    expected = tiny.weights_hash("key", {"strategy.mu": 0.5})
    assert expected != tiny.weights_hash("none")
    assert expected == tiny.weights_hash("config", {"strategy": WithMuInItsConfig})
    assert expected == tiny.weights_hash("term", {"strategy.terms": {"name": "fedprox", "mu": 0.5}})


class ChecksTheServersExamples(Samples):
    def average(self, updates, current):
        held, server_set, model = list(updates), self.federation.server_set, tiny.start_model()
        batches = list(server_set.batches(batch_size=7))
        assert torch.equal(torch.cat([batch.labels for batch in batches]), server_set.labels)
        assert server_set.labels.bincount().tolist() == [10] * 10
        model.load_state_dict(held[0].tensors)
        own = torch.cat([model.eval()(batch.inputs) for batch in batches])
        torch.testing.assert_close(own, server_set.logits([held[0].tensors])[0])
        Path("checked").touch()
        return super().average(held, current)


def test_the_servers_examples_are_there_without_a_filter():
    keys = {"strategy.weighting": ChecksTheServersExamples, "partition.server_per_class": 10}
    tiny.run("out", keys | {"rounds": 1})
    assert Path("checked").exists()


class Rescaling(FedAvg):
    def end_of_round(self, server_round, report):
        if server_round == 2:
            self.weights = {**self.weights, "head.weight": self.weights["head.weight"] * 2}


class RescalingInPlace(FedAvg):
    def end_of_round(self, server_round, report):
        if server_round == 2:
            self.weights["head.weight"].mul_(2)


@pytest.mark.parametrize("strategy", [Rescaling, RescalingInPlace])
@pytest.mark.parametrize("down", ["none", "float16"])
def test_changed_frozen_tensors_count_once_for_each_client(strategy, down):
    keys = {"model.freeze": "head", "clients_per_round": 2, "rounds": 6, "compression.down": down}
    tiny.run("plain", keys)
    tiny.run("out", keys | {"strategy": strategy, "rounds": 3})
    tiny.resume("out", rounds=6)
    frozen, served = 4 * (64 * 10 + 10), set()
    for plain, line in zip(tiny.lines("plain"), tiny.lines("out"), strict=True):
        first_time = set(line["clients"]) - served if line["round"] > 2 else set()
        assert line["bytes_down"] - plain["bytes_down"] == frozen * len(first_time)
        served |= first_time
    assert len(served) > 2
    doubled = 2 * tiny.start_model().head.weight
    assert torch.equal(load_file("out/model.safetensors")["head.weight"], doubled)


class FirstFive(Client):
    def before_training(self, ctx):
        ctx.data = replace(ctx.data, indices=ctx.data.indices[:5])


class FirstFiveCounted(FirstFive):
    def before_training(self, ctx):
        super().before_training(ctx)
        ctx.counted_examples = len(ctx.data)


def test_a_client_that_trains_on_fewer_examples_can_lower_its_weight():
    tiny.run("counted", {"client.name": FirstFiveCounted})
    tiny.run("equal", {"client.name": FirstFive, "strategy.weighting": "equal"})
    tiny.run("by size", {"client.name": FirstFive})
    assert torch.allclose(updates.final("counted"), updates.final("equal"), atol=1e-6)
    assert not torch.allclose(updates.final("counted"), updates.final("by size"), atol=1e-3)


class Tied(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embed, self.unembed = nn.Linear(1024, 16, bias=False), nn.Linear(1024, 16, bias=False)
        self.unembed.weight, self.head = self.embed.weight, nn.Linear(16, classes)

    def forward(self, images):
        return self.head(self.embed(images.flatten(1)) + self.unembed(images.flatten(1)).tanh())


@pytest.mark.parametrize("keys", [{}, {"compression.down": "sign", "model.freeze": "head"}])
def test_a_tied_tensor_counts_once_and_gives_one_hash_over_grpc(deploy, keys):
    keys = keys | {"model.name": "test_users_methods:Tied", "rounds": 3}
    deployment = deploy(keys)
    server, _ = deployment.server(), deployment.client("0-5")
    assert tiny.weights_hash("simulated", keys) in ends(server)
    once = 4 * (1024 * 16 + (0 if "model.freeze" in keys else 170))
    for out in ("out", "simulated"):
        first = tiny.lines(out)[0]
        assert first["bytes_up"] == first["bytes_down"] == 4 * once


def test_a_tied_tensor_travels_once_each_way_unless_its_two_names_differ():
    model = Tied(10)
    layout, weights = Layout.of(model), dict(model.state_dict())
    for tensors, count in ((weights, 3), (weights | {"unembed.weight": torch.ones(16, 1024)}, 4)):
        ((down, config),) = protocol.to_messages([Assignment(0, Instruction(1, tensors))], layout)
        received = Instruction.from_flower(common.parameters_to_ndarrays(down), config, layout)
        up, _, _ = protocol.reply_to_flower(Update(0, received.tensors, 1), layout, config)
        assert len(down.tensors) == len(up) == count
        torch.testing.assert_close(received.tensors, tensors, rtol=0, atol=0)
