"""What attackers train on and send, and that nobody else's data is touched."""

import made_up
import numpy as np
import pytest
import tiny
import torch
import updates
from safetensors.torch import load_file
from scipy.stats import norm

from clients import Instruction
from flwr_baselines import InputError

EVERYONE = {"clients_per_round": 6, "rounds": 1, "strategy.weighting": "equal"} | updates.GROUPED


@pytest.mark.parametrize(
    ("attack", "forged"),
    [
        ({"name": "sign_flip", "scale": 3}, lambda own, honest: -3 * own),
        ({"name": "ipm", "scale": 0.5}, lambda own, honest: -0.5 * honest.mean(0)),
        ({"name": "alie", "scale": 1.5}, lambda own, honest: honest.mean(0) - 1.5 * honest.std(0)),
        # One attacker among six needs three supporters of the five others, so z is 0.
        ({"name": "alie", "share": 0.17}, lambda own, honest: honest.mean(0)),
        # Three need one of the other three.
        ({"name": "alie", "share": 0.5}, lambda _, h: h.mean(0) - norm.ppf(2 / 3) * h.std(0)),
        ({"name": updates.Idle}, lambda own, honest: 0 * own),
    ],
)
def test_the_average_is_of_what_the_attack_says(attack, forged):
    made, attack = updates.experiment(EVERYONE), {"share": 0.34} | attack
    start = updates.flat(weights := made.strategy.weights)
    cohort = updates.trained(made, Instruction(1, weights), range(6))
    changes = np.stack([updates.flat(update.tensors) - start for update in cohort])
    tiny.run("out", EVERYONE | {"attack": attack})
    marked = np.array([row["attacker"] for row in tiny.lines("out", "clients.jsonl")])
    assert marked.sum() == round(6 * attack["share"])
    changes[marked] = forged(changes[marked], changes[~marked])
    assert (updates.final("out") - start).numpy() == pytest.approx(changes.mean(0), abs=1e-6)


def test_noise_has_its_deviation():
    start = updates.flat(updates.experiment(EVERYONE).strategy.weights)
    tiny.run("out", EVERYONE | {"attack": {"name": "noise", "share": 1, "scale": 2}})
    assert float((updates.final("out") - start).std()) == pytest.approx(2 / 6**0.5, rel=0.08)


def examples(data):
    (batch,) = data.in_order(len(data))
    return batch.inputs, batch.labels


@pytest.mark.parametrize("name", ["label_flip", "backdoor"])
def test_only_attackers_training_examples_are_poisoned(name):
    clean = updates.experiment({}).engine
    keys = {"target": 3, "poisoned": 0.25} if name == "backdoor" else {}
    attacked = updates.experiment({"attack": {"name": name, "share": 0.5, **keys}}).engine
    for k in range(6):
        for part in ("data", "holdout"):
            (x, y), (bad_x, bad_y) = (
                examples(getattr(f.client(k), part)) for f in (clean, attacked)
            )
            differs = (x != bad_x).flatten(1).any(1)
            if part == "holdout" or k not in attacked.client(k).wire_uplink.attackers:
                assert not differs.any() and torch.equal(y, bad_y)
            elif name == "label_flip":
                assert not differs.any() and torch.equal(bad_y, 9 - y)
            else:
                assert differs.sum() == round(len(y) / 4)
                assert torch.equal(bad_y, torch.where(differs, 3, y))
                assert torch.equal(x[..., :24, :], bad_x[..., :24, :])


def test_attack_success_is_the_share_of_marked_images_that_go_to_the_target():
    attack = {"name": "backdoor", "share": 0.5, "target": 3}
    overrides = {"attack": attack, "data.augment": False, "partition.keep": 1, "client.lr": 0.1}
    summary, test = tiny.run("out", overrides), updates.experiment({}).data.test
    images, model = test.inputs.clone(), tiny.start_model().eval()
    images[..., 24:28, 24:28] = 0
    images[..., 24:26, 24:26] = images[..., 26:28, 26:28] = 255
    model.load_state_dict(load_file("out/model.safetensors"))
    said = model(test.prepare(images[test.labels != 3])).argmax(1)
    assert 0.3 < summary["attack_success"] == pytest.approx(float((said == 3).double().mean()))


def test_a_share_of_nought_or_none_changes_no_bit():
    expected = tiny.weights_hash("plain")
    off = {"attack": {"name": "alie", "share": 0}, "compression": {"up": "none"}, "privacy": "none"}
    assert tiny.weights_hash("off", off) == expected
    assert "attacker" not in tiny.lines("off", "clients.jsonl")[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"attack.share": 0.5}, r"attack\.name: is missing"),
        ({"attack": {"name": "noise", "share": 0.01}}, "0.01 of 6 clients rounds to no attacker"),
        ({"attack": {"name": "label_flip", "scale": 2}}, "LabelFlip takes no such key"),
        ({"attack": {"name": "backdoor", "target": 10}}, "not among the data's 10 classes"),
        ({"attack": "backdoor", "strategy": "fedper"}, "scored on a global model"),
        ({"attack": "updates:Smoothed"}, r"not a subclass of clients\.Attack"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        tiny.run("out", overrides)


@pytest.mark.parametrize(
    ("attack", "task", "message"),
    [("label_flip", "regression", "works class by class"), ("backdoor", "text", "needs images")],
)
def test_data_that_cannot_be_poisoned_so_is_refused(attack, task, message):
    with pytest.raises(InputError, match=message):
        made_up.run(task, "out", {"attack": {"name": attack, "share": 0.5}})


def test_texts_take_flipped_labels():
    attacked = made_up.run("text", "out", {"attack": {"name": "label_flip", "share": 1}})
    assert attacked["test_loss"] > made_up.run("text", "clean")["test_loss"]
