"""Oort's utility, its scores and its draws, against their equations."""

import math

import numpy as np
import pytest
import tiny
import torch
import updates
from torch.nn import functional

from clients import Layout, Update
from flwr_baselines import InputError
from strategies import Federation, Oort

SECONDS = np.arange(1.0, 11.0)


def oort(losses=(), **options):
    sampler = Oort(**options)
    sampler.start(Federation(np.full(10, 4), 0, Layout({}), round_seconds=SECONDS))
    for k, loss in enumerate(losses):
        sampler.last[k] = k + 1
        sampler.observe(Update(k, {}, 4, logs={"train_loss_square": loss**2}))
    return sampler


@pytest.mark.parametrize("runtime", [{}, {"batch_clients": 3}])
def test_the_utility_is_the_size_times_the_root_mean_square_of_the_examples_losses(runtime):
    keys = updates.GROUPED | {"model.dropout": 0, "data.augment": False, "client.batch_size": 999}
    tiny.run("out", keys | {"strategy.sampler": "oort", "rounds": 1, "runtime": runtime})
    made = updates.experiment(keys)
    for k in tiny.lines("out")[0]["clients"]:
        (batch,) = made.engine.client(k).data.in_order(999)
        with torch.no_grad():
            each = functional.cross_entropy(
                made.network.model(batch.inputs), batch.labels, reduction="none"
            )
        expected = len(each) * float(each.square().mean().sqrt())
        assert tiny.lines("out", "clients.jsonl")[k]["estimate"] == pytest.approx(
            expected, rel=1e-5
        )


def test_scores_and_the_cut_follow_the_equation():
    losses = np.array([1, 3, 2, 9, 9.2, 4, 30, 1, 2, 5])
    cut, preferred, expected = np.quantile(4 * losses, 0.95), np.percentile(SECONDS, 30), []
    for k, (utility, seconds) in enumerate(zip(4 * losses, SECONDS, strict=True)):
        score = (min(utility, cut) - 4) / (120 - 4) + math.sqrt(0.1 * math.log(12) / (k + 1))
        expected.append(score * (preferred / seconds) ** 2 if seconds > preferred else score)
    assert oort(losses).scores(12) == pytest.approx(expected)
    drawn = {
        k for seed in range(60) for k in oort(losses).sample(12, 3, np.random.default_rng(seed))
    }
    assert drawn == {k for k in range(10) if expected[k] >= 0.95 * sorted(expected)[-3]}


def test_a_falling_share_explores_and_by_speed():
    def draws(number, count):
        rngs = map(np.random.default_rng, range(1500))
        return np.array([oort([1, 2, 3, 4, 5]).sample(number, count, rng) for rng in rngs])

    assert (draws(11, 4) >= 5).mean() == pytest.approx(0.9 * 0.98**10, abs=0.01)
    assert (draws(500, 4) >= 5).mean() == pytest.approx(0.2, abs=0.01)
    explored = np.bincount(draws(1, 1)[:, 0])[5:]
    assert explored / explored.sum() == pytest.approx(
        1 / SECONDS[5:] / sum(1 / SECONDS[5:]), abs=0.03
    )


def test_the_pacer_relaxes_when_the_utility_falls():
    sampler, rng, seen = oort(), np.random.default_rng(0), {}
    for number in range(1, 82):
        for k in sampler.sample(number, 2, rng):
            loss = [2, 3, 1, 0.5, 0][(number - 1) // 20]
            sampler.observe(Update(k, {}, 4, logs={"train_loss": loss}))
        seen.setdefault(sampler.percentile, number)
    assert seen == {30: 1, 35: 61, 40: 81}


def test_the_codes_pacer_relaxes_when_the_utility_is_flat_and_tightens_when_it_leaps():
    sampler, rng, seen = oort(as_in_code=True), np.random.default_rng(0), []
    for number in range(1, 102):
        for k in sampler.sample(number, 2, rng):
            loss = [2, 2.1, 1, 7, 7, 0][(number - 1) // 20]
            sampler.observe(Update(k, {}, 4, logs={"train_loss": loss}))
        seen.append(sampler.percentile)
    assert seen[::20] == [30, 30, 35, 35, 30, 35]


def test_the_code_explores_by_size_times_the_speed_penalty():
    sampler, sizes = Oort(as_in_code=True, percentile=50), np.arange(10, 0, -1) % 4 + 1
    drawn = []
    for seed in range(3000):
        sampler.start(Federation(sizes, 0, Layout({}), round_seconds=SECONDS))
        drawn += sampler.sample(1, 1, np.random.default_rng(seed))
    weights = sizes * np.minimum(5.5 / SECONDS, 1) ** 2
    assert np.bincount(drawn) / 3000 == pytest.approx(weights / weights.sum(), abs=0.025)


def test_it_is_refused_under_privacy():
    with pytest.raises(InputError, match="draws by the clients' losses"):
        tiny.run("out", updates.PRIVATE | {"privacy.level": "example", "strategy.sampler": "oort"})
