import logging
from itertools import combinations

import numpy as np
import pytest
import tiny
import torch
from by_hand import Vector, reply, started
from torch.nn import functional

from clients import Failure
from strategies import AccuracyFilter, FedCA, FedCM, LossFilter, ServerSet, Ucb
from strategies.parts.subset_search import best_subset

FILTERS = [LossFilter, AccuracyFilter]


def plain_cost(kind, logits, labels, subset):
    mean = logits[list(subset)].double().mean(dim=0)
    if kind is LossFilter:
        return functional.cross_entropy(mean, labels).item()
    return -(mean.argmax(dim=1) == labels).sum().item()


def models_of_varied_skill(count, examples, seed):
    torch.manual_seed(seed)
    labels = torch.randint(5, (examples,))
    skill = torch.rand(count, 1, 1) * 3 - 1
    return skill * functional.one_hot(labels, 5) + torch.randn(count, examples, 5), labels


@pytest.mark.parametrize("kind", FILTERS)
@pytest.mark.parametrize(("count", "examples"), [(1, 9), (3, 4), (6, 6), (8, 300), (12, 20)])
def test_the_search_agrees_with_a_plain_loop(kind, count, examples):
    for seed in range(3 if count < 12 else 1):
        logits, labels = models_of_varied_skill(count, examples, seed)
        subsets = [s for size in range(count) for s in combinations(range(count), size + 1)]
        expected = min(subsets, key=lambda s: (plain_cost(kind, logits, labels, s), -len(s), s))
        assert best_subset(logits, labels, kind.cost, 12) == expected


@pytest.mark.parametrize("kind", FILTERS)
def test_equal_models_tie_and_the_larger_subset_wins(kind):
    logits, labels = models_of_varied_skill(1, 700, 0)
    assert best_subset(logits.expand(7, -1, -1), labels, kind.cost, 12) == tuple(range(7))


@pytest.mark.parametrize("kind", FILTERS)
def test_the_local_search_beats_the_cohort_and_every_single_client(kind):
    logits, labels = models_of_varied_skill(30, 200, 1)
    found = plain_cost(kind, logits, labels, best_subset(logits, labels, kind.cost, 12))
    rivals = [range(30), *([member] for member in range(30))]
    assert found <= min(plain_cost(kind, logits, labels, rival) for rival in rivals)


def test_a_model_whose_logits_overflow_is_not_kept():
    logits, labels = models_of_varied_skill(1, 20, 0)
    logits = logits.repeat(3, 1, 1)
    logits[1, 0, 0] = float("inf")
    assert best_subset(logits, labels, LossFilter.cost, 12) == (0, 2)


def weights_as_logits(calls):
    """One server example of class 0, on which a model's logits are its two weights."""

    def logits(models):
        calls.append(len(models))
        return torch.stack([model["w"][None] for model in models])

    return ServerSet(torch.tensor([0]), logits)


def test_fedca_averages_the_kept_by_samples_and_runs_each_model_once():
    calls = []
    options = {"filter": "accuracy", "server_set": weights_as_logits(calls)}
    strategy = started(FedCA, Vector(0, 0), [1, 5, 3], **options)
    returned = [[4, 0], [0, 100], [8, 0]]
    report = strategy.aggregate(1, [reply(strategy, k, w=w) for k, w in enumerate(returned)])
    assert report.kept == [0, 2] and calls == [3]
    assert strategy.weights["w"].tolist() == [7, 0]


def test_the_log_says_when_the_search_is_local(caplog):
    caplog.set_level(logging.INFO, "strategies")
    strategy = started(FedCA, Vector(0, 0), [1] * 13, server_set=weights_as_logits([]))
    strategy.aggregate(1, [reply(strategy, k) for k in range(13)])
    assert "with 13 it searches locally" in caplog.text


def bandit_after_one_round(sampler):
    """Client 0 is kept, 1 is dropped, 2 fails and 3 is not drawn."""
    options = {"sampler": sampler, "server_set": weights_as_logits([]), "clients_per_round": 2}
    strategy = started(FedCM, Vector(0, 0), [1] * 4, **options)
    strategy.aggregate(1, [reply(strategy, 0, w=[1, 0]), reply(strategy, 1), Failure(2, "gone")])
    return strategy


def test_thompson_counts_rewards_and_leaves_a_failed_client_alone():
    sampler = bandit_after_one_round("thompson").sampler
    assert (sampler.alpha.tolist(), sampler.beta.tolist()) == ([2, 1, 1, 1], [1, 2, 1, 1])
    drawn = [next(iter(sampler.sample(2, 1, np.random.default_rng(seed)))) for seed in range(3000)]
    # P(k is highest) = ∫ f_k ∏ F_j, with F = x², 2x − x², x and x.
    expected = [4 / 5 - 2 / 6, 2 / 5 - 2 / 6, 2 / 5 - 1 / 6, 2 / 5 - 1 / 6]
    np.testing.assert_allclose(np.bincount(drawn) / 3000, expected, atol=0.03)


def test_ucb_follows_cucb():
    strategy = bandit_after_one_round(Ucb(prior=1.0))
    bonus = np.sqrt(3 * np.log(5) / (2 * np.array([2, 2, 1, 1])))
    np.testing.assert_allclose(strategy.sampler.scores(5, None), np.array([1, 0.5, 1, 1]) + bonus)
    assert [assignment.client_id for assignment in strategy.plan(5)] == [2, 3]


def test_ucb_starts_from_coin_flips_and_breaks_ties_by_the_seed():
    options = {"sampler": "ucb", "server_set": weights_as_logits([]), "clients_per_round": 10}
    strategy = started(FedCM, Vector(0, 0), [1] * 1000, **options)
    assert set(strategy.sampler.mu) == {0, 1} and 0.45 < strategy.sampler.mu.mean() < 0.55
    cohort = [assignment.client_id for assignment in strategy.plan(1)]
    assert strategy.sampler.mu[cohort].all() and max(cohort) > 100


@pytest.mark.parametrize("sampler", ["ucb", "thompson"])
def test_bandits_learn_to_avoid_clients_with_wrong_labels(sampler):
    overrides = {
        "rounds": 60,
        "strategy": {"name": "fedcm", "sampler": sampler},
        "partition": {"kind": "iid", "clients": 12, "noisy_clients": 0.25, "keep": 0.6},
        "partition.quantity_beta": None,
        "data.augment": False,
        "evaluation.every": 0,
    }
    tiny.run("out", overrides)
    rows = tiny.lines("out", "clients.jsonl")
    noisy, clean = ([row["draws"] for row in rows if row["noisy"] == n] for n in (True, False))
    assert len(noisy) == 3 and np.mean(noisy) < 0.7 * np.mean(clean)
    metrics = tiny.lines("out")
    for row in rows:
        assert row["draws"] == sum(row["client"] in line["clients"] for line in metrics)
        assert row["rewards"] == sum(row["client"] in line["kept"] for line in metrics)
        assert row["estimate"] == pytest.approx(row["rewards"] / row["draws"], abs=0.5)
