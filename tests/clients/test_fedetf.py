import copy

import numpy as np
import pytest
import tiny
import torch
from by_hand import blobs, instruction_for
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from clients import EtfHead, FedEtfClient, LocalTraining
from clients.protocol import generator
from flwr_baselines.models.classifier import Classifier


def etf_model():
    torch.manual_seed(0)
    model = Classifier(nn.Linear(4, 5), 5, 3)
    model.head = EtfHead(5, 3, np.random.default_rng(0))
    return model.double()


@pytest.mark.parametrize(("classes", "dim"), [(10, None), (100, None), (10, 64)])
def test_the_frame_is_a_simplex(classes, dim):
    frame = EtfHead(8, classes, np.random.default_rng(0), dim).frame.double()
    expected = torch.full((classes, classes), -1 / (classes - 1)).fill_diagonal_(1).double()
    assert frame.shape == (dim or classes, classes)
    torch.testing.assert_close(frame.T @ frame, expected, rtol=0, atol=1e-6)


def test_logits_are_scaled_cosines():
    head, features = etf_model().head, torch.randn(6, 5).double()
    assert head.temperature.item() == 1
    head.temperature.data.fill_(3)
    cosines = functional.cosine_similarity(head.projection(features)[..., None], head.frame, dim=1)
    torch.testing.assert_close(head(features), 3 * cosines, rtol=0, atol=1e-6)


def test_a_client_with_one_class_stays_finite():
    model = etf_model()
    client = FedEtfClient(model, blobs(5, [2] * 5), client_id=0, settings=LocalTraining(wsm=True))
    update, _ = client.run_round(instruction_for(model), {})
    assert update.logs["train_loss"] == 0
    assert all(tensor.isfinite().all() for tensor in update.tensors.values())


def test_personalisation_agrees_with_a_plain_loop():
    model, data = etf_model(), blobs(12)
    oracle = copy.deepcopy(model)
    oracle.head.frame.requires_grad_(True)

    def full_batch_steps(count, parameters, **options):
        optimiser = torch.optim.SGD(parameters, **options)
        for _ in range(count):
            oracle.zero_grad()
            functional.cross_entropy(oracle(data.inputs), data.labels).backward()
            optimiser.step()

    full_batch_steps(1, [p for n, p in oracle.named_parameters() if "frame" not in n], lr=0.03)
    for _ in range(20):
        full_batch_steps(3, [oracle.head.frame], lr=0.1)
        projection = oracle.head.projection.parameters()
        full_batch_steps(3, projection, lr=0.05, momentum=0.9, weight_decay=5e-4)

    client = FedEtfClient(model, data, data, client_id=0)
    tallies = client.assess(instruction_for(model, personalise=True), {})
    torch.testing.assert_close(model.state_dict(), oracle.state_dict(), rtol=0, atol=1e-9)
    assert tallies["personalised"].loss < tallies["holdout"].loss
    assert not model.head.frame.requires_grad and model.head.temperature.requires_grad


@pytest.mark.parametrize(
    "overrides",
    [
        {"strategy": "fedetf"},
        {
            "strategy": {"name": "fedadam", "weight_decay": 0.1, "mu": 0.1, "weighting": "pdp"},
            "model.head": "etf",
            "evaluation.personalise": True,
        },
    ],
)
def test_the_frame_is_bit_identical_after_a_run(overrides):
    summary = tiny.run("out", {**overrides, "client.weight_decay": 0.01})
    final = load_file("out/model.safetensors")
    assert torch.equal(final["head.frame"], EtfHead(64, 10, generator(0, "etf")).frame)
    assert final["head.temperature"] != 1
    rows = tiny.lines("out", "clients.jsonl")
    before = np.mean([sum(row["correct"]) / sum(row["examples"]) for row in rows])
    assert summary["personalised"]["before"] == pytest.approx(before)
    assert summary["personalised"]["after"] != before
