"""Models and transforms for the tests of privacy, compression and attacks."""

import time
from dataclasses import replace

import tiny
import torch
from safetensors.torch import load_file
from torch import nn

import flwr_baselines
from clients import Attack, Client, Transform, Update
from flwr_baselines.assembly.experiment import assemble
from flwr_baselines.assembly.refusals.checks import needs_server_set
from strategies import ServerSet
from strategies.connection import Connection
from strategies.round import run_round
from strategies.timing.schedule import Draw, Schedule

GROUPED = {"model.name": "updates:GroupNet"}
PRIVATE = GROUPED | {"privacy": {"clip": 0.3, "noise_multiplier": 0.05}}
NOT_PRIVATE_BY_CLIENT = {
    *("local_only", "centralised", "fedpdp", "fedca", "fedcm", "scaffold", "fednova", "feddyn"),
    *("fedbuff", "fedasync", "fedexp", "mimelite", "qffl", "power_of_choice", "ccvr", "ifca"),
    *("fedproto", "fedex_lora", "flora", "flexlora", "heterofl", "fedrolex", "fedgh", "fedtgp"),
    *("feddf", "fedmd", "dfedavg", "hierfavg"),
}


class GroupNet(tiny.Net):
    def __init__(self, classes, channels, dropout=0.2, width_share=1):
        super().__init__(classes, channels, dropout, width_share)
        self.body[1] = nn.GroupNorm(2, self.body[1].num_features)


class Odd(nn.Module):
    """A tensor with two names, three dtypes, a mask with −inf, and a layer that vmap lacks."""

    def __init__(self, classes):
        super().__init__()
        self.rows = nn.GRU(32, 6, batch_first=True)
        self.mix = self.mix_again = nn.Linear(6, 6)
        self.turn = nn.Parameter(torch.ones(6, dtype=torch.complex64))
        self.gain = nn.Parameter(torch.ones(6, dtype=torch.bfloat16))
        self.head = nn.Linear(6, classes)
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))

    def forward(self, images):
        last = self.rows(images[:, 0, ::8])[0].mean(1)
        return self.head((self.mix_again(self.mix(last)) * self.turn).real * self.gain)


class Smoothed(Transform):
    def __init__(self, keep=0.5):
        self.keep = keep

    def apply(self, change, passage):
        passage.state["sent"] = self.keep * passage.state.get("sent", 0) + change
        return passage.state["sent"] * passage.generator.uniform(0.9, 1)


class Idle(Attack):
    def apply(self, change, passage):
        return 0 * change


class SlowAtZero(Client):
    def after_training(self, ctx):
        time.sleep(0.5 * (ctx.client_id == 0))


def experiment(overrides):
    made = assemble(flwr_baselines.load_config(tiny.CONFIG, overrides), torch.device("cpu"))
    if needs_server_set(made.strategy):
        made.strategy.server_set = ServerSet(torch.zeros(1, dtype=torch.long), None)
    sizes = [len(share.train) for share in made.partition.clients]
    made.server.start(Connection([], sizes, poll=lambda asked: {}, ask=lambda asked: ()))
    return made


class Answering:
    """Clients that give those replies, whatever they are asked."""

    def __init__(self, replies=()):
        self.replies = replies

    def can_stack(self, assignments):
        return False

    def train(self, assignments, in_stacks):
        return iter(self.replies)

    def receive(self, replies):
        return replies


class Asking(Schedule):
    def __init__(self, strategy, asked):
        super().__init__(strategy)
        self.asked = asked

    def draw(self, server_round, available):
        return Draw(self.asked)


def planned(server, server_round):
    """The arrivals of a round in which nobody answers."""
    return run_round(server, Answering(), server_round).arrivals


def absorbed(server, asked, replies):
    """The report of a round with those assignments and replies."""
    server = replace(server, schedule=Asking(server.strategy, asked))
    return run_round(server, Answering(replies), 1).report


def trained(made, instruction, client_ids):
    return [made.engine.client(k).run_round(instruction, {})[0] for k in client_ids]


def flat(tensors):
    return torch.cat([tensors[name].detach().flatten().double() for name in sorted(tensors)])


def final(out):
    return flat(load_file(f"{out}/model.safetensors"))


def update_of(made, client_id, change):
    weights = {name: w + change(w) for name, w in made.strategy.weights.items()}
    return Update(client_id, weights, len(made.partition.clients[client_id].train))
