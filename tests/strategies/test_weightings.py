import numpy as np
import pytest
import torch
from by_hand import Vector, reply, started
from scipy import stats
from torch import nn

from clients import Failure, Update
from strategies import FedAvg, FedNova, FedPdp, FedProx, Scaffold, TrimmedMean

SIZES = [10, 30, 20, 40]


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (FedAvg, {}, (10 * 2 + 30 * 6) / 40),
        (FedAvg, {"weighting": "equal"}, 4),
        (FedAvg, {"weighting": "stale"}, 0.1 * 2 + 0.3 * 6 + 0.6 * 1),
        (FedPdp, {}, 4 / 2 * (0.1 * 2 + 0.3 * 6)),
    ],
)
def test_each_weighting_follows_its_formula(kind, options, expected):
    strategy = started(kind, Vector(1), SIZES, **options)
    strategy.aggregate(1, [reply(strategy, 0, w=[2]), reply(strategy, 1, w=[6])])
    assert strategy.weights["w"].item() == pytest.approx(expected)


@pytest.mark.parametrize("weighting", ["stale", "pdp"])
def test_buffers_take_the_normalised_mean_under_any_weighting(weighting):
    strategy = started(FedAvg, nn.BatchNorm1d(1), SIZES, weighting=weighting)
    strategy.aggregate(
        1, [reply(strategy, 0, running_var=[0]), reply(strategy, 1, running_var=[4])]
    )
    assert strategy.weights["running_var"].item() == 3


def test_pdp_warns_only_when_its_weights_stray(caplog):
    strategy = started(FedPdp, Vector(1), SIZES)
    strategy.aggregate(1, [reply(strategy, 0), reply(strategy, 3)])
    assert not caplog.text
    strategy.aggregate(2, [reply(strategy, 0)])
    assert "sum to 0.40" in caplog.text


def test_sums_are_taken_in_float64():
    strategy = started(FedAvg, Vector(0), [1, 1, 1])
    strategy.aggregate(1, [reply(strategy, k, w=[v]) for k, v in enumerate([1e8, 3, -1e8])])
    assert strategy.weights["w"].item() == 1


@pytest.mark.parametrize("count", [1, 4, 5, 10])
def test_robust_averages_agree_with_numpy_and_scipy(count):
    values = np.random.default_rng(count).normal(size=(count, 3)).astype(np.float32)
    oracles = {"median": np.median(values, 0), TrimmedMean(0.3): stats.trim_mean(values, 0.3)}
    for weighting, expected in oracles.items():
        strategy = started(FedAvg, Vector(0, 0, 0), list(range(1, count + 1)), weighting=weighting)
        strategy.aggregate(1, [reply(strategy, k, w=row) for k, row in enumerate(values)])
        np.testing.assert_allclose(strategy.weights["w"], expected, atol=1e-6)


def test_fedprox_draws_by_size_and_counts_a_double_draw_twice():
    strategy = started(FedProx, Vector(0), SIZES)
    doubles = 0
    for server_round in range(1, 501):
        assignments = strategy.plan(server_round)
        ids = [assignment.client_id for assignment in assignments]
        assert ids == sorted(set(strategy.cohort))
        doubles += len(ids) < 4
        strategy.aggregate(server_round, [reply(strategy, k, w=[k]) for k in ids])
        assert strategy.weights["w"].item() == pytest.approx(np.mean(strategy.cohort))
    assert doubles and assignments[0].instruction.config["mu"] == 0.1
    np.testing.assert_allclose(strategy.draws / 2000, [0.1, 0.3, 0.2, 0.4], atol=0.03)


def test_uniform_draws_distinct_clients_as_a_function_of_the_round():
    first, second = (started(FedAvg, Vector(0), SIZES, clients_per_round=2) for _ in "12")
    cohorts = [tuple(a.client_id for a in first.plan(t)) for t in range(1, 60)]
    assert len(set(cohorts)) == 6 and {len(cohort) for cohort in cohorts} == {2}
    assert tuple(a.client_id for a in second.plan(59)) == cohorts[-1]


def test_fednova_normalises_by_steps():
    strategy = started(FedNova, Vector(10), [1, 3])
    steps = [{"effective_steps": torch.tensor(a, dtype=torch.float64)} for a in (2.0, 8.0)]
    strategy.aggregate(
        1, [reply(strategy, 0, steps[0], w=[8]), reply(strategy, 1, steps[1], w=[6])]
    )
    gradient = (0.25 * 2 + 0.75 * 8) * (0.25 * 2 / 2 + 0.75 * 4 / 8)
    assert strategy.weights["w"].item() == pytest.approx(10 - gradient)


def test_scaffold_adds_the_changes_over_all_clients_to_c():
    strategy = started(Scaffold, Vector(0), SIZES)
    changes = [{"w": torch.tensor([value])} for value in (1.0, 5.0)]
    for server_round in (1, 2):
        updates = [reply(strategy, 0, changes[0], w=[2]), reply(strategy, 1, changes[1], w=[6])]
        strategy.aggregate(server_round, updates)
    assert strategy.weights["w"].item() == 4
    assert strategy.plan(3)[0].instruction.extras["w"].item() == 2 * 6 / 4


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (Update(1, {"w": torch.tensor([float("nan")])}, 30), "w is not finite"),
        (Update(1, {"w": torch.tensor([float("inf")])}, 30), "w is not finite"),
        (Update(1, {"w": torch.zeros(2)}, 30), "w has shape [2], not [1]"),
        (Update(1, {"w": torch.zeros(1).double()}, 30), "w is torch.float64"),
        (Update(1, {"v": torch.zeros(1)}, 30), "not the model's"),
        (Update(1, {"w": torch.zeros(1)}, 10**9), "claims 1000000000 examples, but has 30"),
        (Failure(1, "gone"), "gone"),
    ],
)
def test_a_faulty_reply_is_named_and_left_out(bad, reason):
    strategy = started(FedAvg, Vector(0), SIZES)
    report = strategy.aggregate(1, [reply(strategy, 0, w=[7]), bad])
    assert strategy.weights["w"].item() == 7
    assert [failure.client_id for failure in report.failed] == [1]
    assert reason in report.failed[0].reason


def test_large_finite_values_are_not_mistaken_for_infinity():
    strategy = started(FedAvg, Vector(0, 0), [1])
    assert not strategy.aggregate(1, [reply(strategy, 0, w=[3e38, 3e38])]).failed


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"sampler": "ucb"}, "no reward"),
        ({"sampler": "thompson", "filter": "none"}, "no reward"),
        *(({"sampler": "weighted", "weighting": w}, "twice") for w in ("samples", "stale", "pdp")),
        ({"lr": 0.1, "optimizer": "adam"}, "the optimizer's own settings"),
    ],
)
def test_a_combination_without_meaning_is_refused(options, reason):
    with pytest.raises(ValueError, match=reason):
        FedAvg(Vector(0), clients=2, **options)
