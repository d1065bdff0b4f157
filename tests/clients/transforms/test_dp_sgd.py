"""Example-level privacy: the step against Opacus's, its noise, its ε and its refusals."""

import copy
import math

import made_up
import numpy as np
import pytest
import tiny
import torch
import updates
from oracles import opacus, opacus_epsilon
from torch.nn import functional

from clients import Client, Examples, Instruction
from clients.steps.dp_sgd import MULTIPLIER
from clients.transforms.budget import Budget, Exposure
from flwr_baselines import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
STEADY = updates.GROUPED | {"model.dropout": 0, "data.augment": False, "privacy.level": "example"}
WHOLE = {"client.batch_size": 1000}


@pytest.mark.parametrize(
    "setting",
    [
        (1.1, 0.01, 1000, 1e-5),
        (0.8, 0.001, 3000, 1e-6),
        (2.0, 0.1, 200, 1e-5),
        (5.0, 1.0, 10, 1e-5),
        (1.0, 0.023, 100, 1e-3),
    ],
)
def test_epsilon_equals_that_of_opacus(setting):
    multiplier, rate, steps, delta = setting
    rdp, pld = (
        Budget(delta=delta, accountant=kind).spent(multiplier, Exposure(rate, steps))
        for kind in ("rdp", "pld")
    )
    assert rdp == pytest.approx(opacus_epsilon(*setting), abs=0.01)
    # It gives an upper bound, 0.01 above an estimate that errs by at most as much.
    assert pld == pytest.approx(opacus_epsilon(*setting, "prv") - 0.01, abs=0.01)


def moved(made, client_id=0, number=1, **config):
    weights = made.strategy.weights
    (update,) = updates.trained(made, Instruction(number, weights, config=config), [client_id])
    return updates.flat(update.tensors) - updates.flat(weights)


@pytest.mark.parametrize("together", [True, False])
def test_without_noise_the_steps_are_those_of_opacus(together):
    keys = {"privacy.noise_multiplier": 0, "privacy.clip": 7, "client.epochs": 2}
    made = updates.experiment(STEADY | WHOLE | keys | {"client.momentum": 0.5})
    made.engine.stepper._vectorises = None if together else False
    model = opacus().GradSampleModule(plain := copy.deepcopy(made.network.model).train())
    (batch,) = made.engine.client(0).data.in_order(1000)
    sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    size, start = len(batch.labels), updates.flat(plain.state_dict())
    optimiser = opacus().optimizers.DPOptimizer(
        sgd, noise_multiplier=0, max_grad_norm=7, expected_batch_size=size
    )
    for _ in range(2):
        optimiser.zero_grad()
        functional.cross_entropy(model(batch.inputs.contiguous()), batch.labels).backward()
        lengths = torch.cat([p.grad_sample.flatten(1) for p in model.parameters()], 1).norm(dim=1)
        optimiser.step()
    assert lengths.min() < 7 < lengths.max()
    assert torch.allclose(moved(made), updates.flat(plain.state_dict()) - start, atol=1e-6)
    assert made.engine.stepper._vectorises is together


class Shared(torch.nn.Module):
    """One layer under two names, and one weight in two layers."""

    def __init__(self, classes):
        super().__init__()
        self.first = torch.nn.Linear(1024, classes)
        self.a = self.b = torch.nn.Linear(classes, classes)
        self.tied = torch.nn.Linear(classes, classes)
        self.tied.weight = self.a.weight

    def forward(self, images):
        return self.tied(self.b(self.a(self.first(images.flatten(1))).tanh()))


def test_without_noise_or_clipping_a_layer_with_two_names_trains_as_it_does_without_privacy():
    keys = WHOLE | {"model": Shared, "data.augment": False, "client.epochs": 2}
    private = {"privacy": {"level": "example", "noise_multiplier": 0, "clip": 1e6}}
    made, plain = updates.experiment(keys | private), updates.experiment(keys)
    for client_id in (0, 1):  # The first client's steps must leave the layer as it was built.
        assert torch.allclose(moved(made, client_id), moved(plain, client_id), atol=1e-6)
    assert made.engine.stepper._vectorises
    assert isinstance(made.network.model.a.weight, torch.nn.Parameter)


def test_the_noise_has_the_stated_deviation_and_is_new_each_round():
    keys = {"privacy.clip": 0.5, "client.max_steps": 1, "client.batch_size": 1}
    noisy, quiet = (
        updates.experiment(STEADY | keys | {"privacy.noise_multiplier": z}) for z in (3, 0)
    )
    noise = torch.stack([moved(noisy, 0, n) - moved(quiet, 0, n) for n in range(1, 13)])
    assert float(noise.std()) == pytest.approx(0.05 * 3 * 0.5, rel=0.03)
    assert torch.corrcoef(noise).fill_diagonal_(0).abs().max() < 0.15


def test_batches_are_poisson_samples(monkeypatch):
    made = updates.experiment(STEADY | {"privacy.noise_multiplier": 1, "client.epochs": 30})
    made.engine.stepper._vectorises = True
    taken, take = [], Examples.batch_of_rows
    monkeypatch.setattr(
        Examples, "batch_of_rows", lambda s, rows, r: taken.append(rows) or take(s, rows, r)
    )
    moved(made)
    sizes, examples = list(map(len, taken)), len(made.partition.clients[0].train)
    assert len(sizes) == 30 * math.ceil(examples / 16)
    assert np.mean(sizes) == pytest.approx(16, abs=1)
    assert np.var(sizes) == pytest.approx(16 * (1 - 16 / examples), rel=0.35)


def test_the_largest_epsilon_is_reported_and_a_target_is_just_met():
    summary = tiny.run("out", STEADY | {"privacy.epsilon": 3, "clients_per_round": 2})
    multiplier, rows = summary["privacy"]["noise_multiplier"], tiny.lines("out", "clients.jsonl")
    for row in (row for row in rows if row["draws"]):
        size = sum(row["train"])
        setting = multiplier, min(16 / size, 1), row["draws"] * math.ceil(size / 16), 1e-5
        assert row["epsilon"] == pytest.approx(opacus_epsilon(*setting), abs=0.01)
    assert 1.5 < summary["epsilon"] == max(row["epsilon"] for row in rows) <= 3


def test_a_site_takes_no_less_noise_than_it_needs():
    made = updates.experiment(STEADY | {"privacy.epsilon": 3})
    assert moved(made, **{MULTIPLIER: 1e-3}).std() < 0.005
    made.engine.stepper.noise_source.secret = b"s" * 32
    assert moved(made, **{MULTIPLIER: 1e-3}).std() > 0.005


def test_secret_noise_repeats_only_for_the_same_model():
    made = updates.experiment(STEADY | {"privacy.noise_multiplier": 100})
    public, made.engine.stepper.noise_source.secret = moved(made), b"s" * 32
    secret, again = moved(made), moved(made)
    made.strategy.weights = {name: w + 1e-6 for name, w in made.strategy.weights.items()}
    alike = torch.corrcoef(torch.stack([secret, public, moved(made)]))[0, 1:]
    assert torch.equal(secret, again) and alike.abs().max() < 0.15


@pytest.mark.parametrize("task", made_up.TASKS)
def test_every_task_trains(task):
    privacy = {"privacy": {"level": "example", "noise_multiplier": 0.1}, "rounds": 1}
    summary = made_up.run(task, "out", privacy | {"client.max_steps": 2})
    assert summary["left_out"] == 0 < summary["epsilon"]


class Peeking(Client):
    def after_training(self, ctx):
        ctx.reply["labels"] = ctx.data.own_labels


class Smoothing(Client):
    def loss(self, ctx, batch):
        ctx.log("seen", batch.inputs.mean())
        decay = sum(p.square().sum() for p in ctx.parameters.values())
        return super().loss(ctx, batch) + decay


def test_a_users_loss_is_taken_example_by_example():
    keys = STEADY | WHOLE | {"privacy.noise_multiplier": 0, "privacy.clip": 1e6}
    plain, own = (updates.experiment(keys | {"client.name": kind}) for kind in (Client, Smoothing))
    decay = -0.05 * 2 * updates.flat(own.strategy.weights)
    assert torch.allclose(moved(own) - moved(plain), decay, atol=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.name": "tiny:Net"}, r"batch norm body\.1, .* gradient of another"),
        ({"model.name": "tiny:Net", "strategy": "fedbn"}, "the gradient of another"),
        ({"client.wsm": True}, "WSM, by its class counts"),
        ({"client.name": Peeking}, "Peeking, with its own `after_training`, may read"),
        ({"privacy.noise_cohort": 100}, "when privacy.level is client"),
    ],
)
def test_what_epsilon_would_not_cover_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        tiny.run("out", STEADY | {"privacy.noise_multiplier": 1} | overrides)
