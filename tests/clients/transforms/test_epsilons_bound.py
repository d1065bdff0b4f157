"""What ε assumes: one row less in a user's file moves a step's clipped sum by at most one clip."""

from pathlib import Path

import made_up
import numpy as np
import pytest
import sites
from torch import nn

import flwr_baselines
from clients import Instruction
from clients.transforms.flattener import Flattener
from flwr_baselines.deployment.policy import Policy
from flwr_baselines.deployment.site import Site

CLIP = 0.01
# One step without noise, which takes every example.
ONE_STEP = {
    "privacy": {"level": "example", "noise_multiplier": 0, "clip": CLIP},
    "client": {"lr": 1, "batch_size": 1000, "weight_decay": 0, "momentum": 0},
}


class Dropping(nn.Sequential):
    def __init__(self, in_features, outputs):
        super().__init__(nn.Linear(in_features, 16), nn.Dropout(0.5), nn.Linear(16, outputs))


class Tied(nn.Module):
    def __init__(self, in_features, outputs):
        super().__init__()
        self.first, self.again = (
            nn.Linear(in_features, in_features),
            nn.Linear(in_features, in_features),
        )
        self.again.weight, self.head = self.first.weight, nn.Linear(in_features, outputs)

    def forward(self, rows):
        return self.head(self.again(self.first(rows).tanh()))


class DroppingWords(made_up.Bag):
    def features(self, tokens):
        return nn.functional.dropout(super().features(tokens), 0.5, self.training)


def clipped_sum(config, rows, columns, terms):
    """As a site computes it from its file, on those terms. Also its number of examples."""
    client = sites.client(config, rows, columns)
    server = sites.Server(config, client) if terms is None else terms
    site = client._site
    experiment, _ = site._on_terms({"terms": server.terms.model_dump_json()}, 0)
    trainer = experiment.engine.client(0)
    update, _ = trainer.run_round(Instruction(1, server.weights), {})
    flattener = Flattener.trainable(trainer.model, trainer.layout)
    step = flattener.read(server.weights).double() - flattener.read(update.tensors)
    return step * len(trainer.data), len(trainer.data), server


@pytest.mark.parametrize(
    ("task", "model"),
    [("classification", "Dropping"), ("classification", "Tied"), ("text", "DroppingWords")],
)
def test_one_row_less_moves_the_sum_by_at_most_one_clip(task, model):
    """The file also gives a test share and a hold-out, so some rows move nothing."""
    config = made_up.config(task, ONE_STEP | {"model.name": f"test_epsilons_bound:{model}"})
    make_rows, columns, _ = made_up.TASKS[task]
    rows = make_rows(40)
    whole, examples, server = clipped_sum(config, rows, columns, None)
    were_trained = []
    for left_out in range(0, 40, 5):
        fewer, count, _ = clipped_sum(
            config, rows[:left_out] + rows[left_out + 1 :], columns, server
        )
        were_trained.append(examples - count)
        assert float((whole - fewer).norm()) == pytest.approx(
            CLIP * were_trained[-1], abs=CLIP / 50
        )
    assert {*were_trained} == {0, 1}


def test_one_image_less_changes_no_other_images_share():
    images = np.random.default_rng(0).integers(256, size=(200, 8, 8, 3), dtype=np.uint8)
    keys = {"data": "none", "model": "linear", "partition": {"holdout": 0.2, "test": 0.1}}
    config = flwr_baselines.load_config(ONE_STEP | keys)

    def shares(first):
        np.savez(f"{first}.npz", x_train=images[first:], y_train=np.arange(first, 200) % 2)
        share = Site(config, sites.CPU, Path(f"{first}.npz"), Path("state"), Policy())._own_share(0)
        return [
            {*(rows + first).tolist()} - {0} for rows in (share.train, share.holdout, share.test)
        ]

    assert shares(0) == shares(1)
    assert [*map(len, shares(0))] == pytest.approx([140, 40, 20], abs=15)


@pytest.mark.parametrize(
    ("task", "overrides", "unit"),
    [
        ("next_token", {}, "one window of 16 tokens"),
        ("classification", {"partition.kind": "iid"}, "one example of a client's training share"),
        ("classification", {}, None),
    ],
)
def test_the_log_names_any_unit_that_is_not_a_row(task, overrides, unit):
    summary = made_up.run(task, "out", sites.DP_SGD | overrides | {"rounds": 1})
    told = [each for each in summary["warnings"] if each.startswith("ε covers")]
    assert [unit in each for each in told] == ([True] if unit else [])
