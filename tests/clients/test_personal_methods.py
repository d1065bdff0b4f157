import copy
import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from by_hand import Vector, blobs, instruction_for, linear, reply, started
from safetensors.torch import load_file
from test_client import assert_same, plain_loop, trained
from torch import nn
from torch.nn import functional

import flwr_baselines
from clients import (
    CentralisedClient,
    Client,
    DittoClient,
    Examples,
    FedDynClient,
    Layout,
    LocalTraining,
    MoonClient,
)
from flwr_baselines import InputError
from flwr_baselines.datasets.images.digits import digits
from flwr_baselines.models.classifier import Classifier
from strategies import FedDyn


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.03)


def distance(own, other):
    return sum((p - other[name]).square().sum() for name, p in own.named_parameters())


def moved(model):
    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.data += torch.randn_like(parameter)
    return other


def test_ditto_sends_fedavgs_update_and_pulls_its_own_model_to_the_global_one():
    model, data = linear(), blobs(20)
    own, instruction = moved(model), instruction_for(model, lam=0.7)
    update, state = trained(model, data, DittoClient, own.state_dict(), instruction, batch_size=5)
    assert_same(update.tensors, plain_loop(model, data, sgd, batch_size=5))
    expected = plain_loop(
        own, data, sgd, lambda v: 0.35 * distance(v, instruction.tensors), batch_size=5
    )
    assert_same(state, expected)


def test_feddyns_client_minimises_its_objective_and_moves_h():
    model, data = linear(), blobs(20)
    h, instruction = dict(moved(model).state_dict()), instruction_for(model, mu=0.3)

    def penalty(own):
        inner = sum((h[name] * p).sum() for name, p in own.named_parameters())
        return 0.15 * distance(own, instruction.tensors) - inner

    update, state = trained(model, data, FedDynClient, h, instruction, batch_size=5)
    weights = plain_loop(model, data, sgd, penalty, batch_size=5)
    assert_same(update.tensors, weights)
    assert_same(state, {n: h[n] - 0.3 * (weights[n] - instruction.tensors[n]) for n in h})


def test_feddyns_server_follows_its_formula():
    strategy = started(FedDyn, Vector(1), [1, 9, 1, 1], alpha=0.5)
    strategy.aggregate(1, [reply(strategy, 0, w=[2]), reply(strategy, 1, w=[6])])
    h = -0.5 / 4 * (1 + 5)
    assert strategy.weights["w"].item() == 4 - h / 0.5 == 5.5
    strategy.aggregate(2, [reply(strategy, 2, w=[1.5])])
    assert strategy.weights["w"].item() == 1.5 - (h - 0.5 / 4 * -4) / 0.5


def test_moon_adds_the_contrastive_term():
    torch.manual_seed(0)
    model, data = Classifier(nn.Linear(4, 5), 5, 3).double(), blobs(8)
    previous, instruction = moved(model), instruction_for(model, contrast=2.0, tau=0.4)

    def penalty(own):
        z = own.features(data.inputs)
        near, far = (
            (functional.cosine_similarity(z, other.features(data.inputs).detach()) / 0.4).exp()
            for other in (model, previous)
        )
        return 2 * -(near / (near + far)).log().mean()

    update, state = trained(model, data, MoonClient, previous.state_dict(), instruction, epochs=3)
    assert_same(update.tensors, plain_loop(model, data, sgd, penalty, epochs=3))
    assert_same(state, update.tensors)


@pytest.mark.parametrize("strategy", [{"name": "moon", "mu": 0}, {"name": "ditto", "lambda": 0.5}])
def test_moon_without_its_term_and_dittos_global_model_are_fedavg(strategy):
    assert tiny.weights_hash("out", {"strategy": strategy}) == tiny.weights_hash("fedavg")


def test_local_tensors_carry_on_where_they_were_and_are_not_sent():
    model, data = linear(), blobs(20)
    expected, options = copy.deepcopy(model), {"settings": LocalTraining(), "client_id": 0}
    client = Client(model, data, layout=Layout.of(model, local=["bias"]), **options)
    instruction, state = instruction_for(model), {}
    del instruction.tensors["bias"]
    for _ in range(2):
        update, state = client.run_round(instruction, state)
        expected.weight.data.copy_(instruction.tensors["weight"])
        expected.load_state_dict(plain_loop(expected, data, sgd))
        assert_same(
            update.tensors | state, {"weight": expected.weight, "local/bias": expected.bias}
        )


def test_centralised_passes_through_the_union_a_cohorts_worth_at_a_time():
    seen = []

    def record(inputs):
        seen.extend(inputs[:, 0].long().tolist())
        return inputs

    data = Examples(
        torch.arange(30.0).double().expand(4, -1).T, torch.zeros(30).long(), None, record
    )
    model = linear()
    client = CentralisedClient(model, data, client_id=0, settings=LocalTraining(lr=1e-6, epochs=2))
    for server_round in range(1, 6):
        client.run_round(instruction_for(model, server_round, share=0.2), {})
        assert len(seen) == 12 * server_round
    assert sorted(seen) == sorted([*range(30)] * 2)


@pytest.mark.parametrize(
    ("method", "local"),
    [("fedbn", "body.1."), ("fedper", "head."), ("local_only", ""), ("ditto", "")],
)
def test_personal_scores_are_those_of_each_clients_own_model(method, local):
    overrides = {"strategy": method, "partition.test": 0.3, "clients_per_round": 1, "rounds": 5}
    summary, dataset = tiny.run("out", overrides), digits()
    shared, start = load_file("out/model.safetensors"), tiny.start_model().state_dict()
    if method == "ditto":
        assert summary["test_accuracy"] is not None
    else:
        assert shared.keys() == {name for name in start if not name.startswith(local)}
        assert summary["test_accuracy"] is None and "val_accuracy" not in summary
        lines = [line for line in tiny.lines("out") if "personal_val_accuracy" in line]
        assert (
            summary["best"]["round"]
            == max(lines, key=lambda m: m["personal_val_accuracy"])["round"]
        )
    last_drawn = {line["clients"][0]: line["round"] for line in tiny.lines("out")}
    assert 1 < len(last_drawn) < 6
    model, losses = tiny.Net(10, 1).eval(), []
    for k, share in enumerate(json.loads(Path("out/partition.json").read_text())["clients"]):
        own = (
            load_file(f"out/checkpoint/clients/{k}/{last_drawn[k]}.safetensors")
            if k in last_drawn
            else {}
        )
        model.load_state_dict(
            start | shared | {n.removeprefix("local/"): t for n, t in own.items()}
        )
        images = torch.tensor(dataset.arrays["x_train"][share["test"]]).permute(0, 3, 1, 2)
        logits = model((images / 255 - dataset.mean[0]) / dataset.std[0])
        labels = torch.tensor(dataset.labels[share["test"]])
        losses += functional.cross_entropy(logits, labels, reduction="none").tolist()
        assert not set(share["test"]) & {*share["train"], *share["holdout"]}
    assert summary["personal_test_loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    again = flwr_baselines.evaluate("out")["last"]
    assert again["personal_test_accuracy"] == summary["personal_test_accuracy"]


def test_fedbn_brings_batch_norm_unless_the_config_says_otherwise():
    overrides = {"strategy": "fedbn", "model": "resnet20", "rounds": 1, "partition.keep": 0.05}
    tiny.run("batch", overrides)
    tiny.run("group", {**overrides, "model.norm": "group"})
    assert tiny.run("batch", overrides, resume=True)["rounds"] == 1
    for norm in ("batch", "group"):
        state = load_file(next(Path(norm).glob("checkpoint/clients/*/1.safetensors")))
        assert any("running_mean" in name for name in state) == (norm == "batch")
        assert flwr_baselines.load_config(f"{norm}/config.yaml").model.norm == norm


def test_frozen_tensors_never_change_and_frozen_batch_norm_uses_its_statistics():
    tiny.run("out", {"model.freeze": ["norm", "body.0.w*"], "client.weight_decay": 0.1})
    start, final = tiny.start_model().state_dict(), load_file("out/model.safetensors")
    changed = {name for name in start if not torch.equal(start[name], final[name])}
    assert changed == {"body.0.bias", "head.weight", "head.bias"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.local": "haed"}, r"model.local: haed matches nothing.*head\?"),
        ({"model": "lenet", "strategy": "fedbn"}, "norm matches nothing in this model"),
        ({"model.freeze": "*"}, "leaves nothing to train"),
        ({"strategy": {"name": "fedper", "filter": "loss"}}, "runs whole models on the server"),
        ({"evaluation.select": "test_accuracy"}, "always a validation score"),
        ({"evaluation.select": "auroc"}, "auroc is not among evaluation.metrics"),
        ({"partition": {"holdout": 0.5, "test": 0.5}}, "nothing to train on"),
        (
            {"partition": {"kind": "natural", "quantity_beta": None}},
            "natural needs data that has sites",
        ),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        tiny.run("out", overrides)
