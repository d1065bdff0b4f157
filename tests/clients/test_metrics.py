import numpy as np
import pytest
import tiny
import torch
from sklearn import metrics as oracle

import flwr_baselines
from clients import Auroc, BalancedAccuracy, CalibrationError, MacroF1, Sensitivity, Specificity
from clients.scoring import Tally

METRICS = [MacroF1(), BalancedAccuracy(), Auroc()]


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("classes", [2, 7])
@pytest.mark.parametrize("scale", [0.01, 1, 8])
@pytest.mark.parametrize("absent", [0, 1])
def test_merged_scores_are_scikit_learns_on_the_pooled_predictions(classes, scale, absent):
    torch.manual_seed(0)
    labels = torch.randint(classes, (900,)).sort().values
    logits = torch.randn(900, classes + absent).double()
    logits[torch.arange(900), labels] += 1
    logits *= scale
    sites = zip(logits.split([5, 295, 600]), labels.split([5, 295, 600]), strict=True)
    tallies = [Tally.of(*site, METRICS) for site in sites]
    merged = Tally.total(Tally.from_plain(tally.to_plain(), tallies[0]) for tally in tallies)
    f1, balanced, auroc = (metric.value(merged.statistics[metric.name]) for metric in METRICS)
    assert f1 == pytest.approx(oracle.f1_score(labels, logits.argmax(1), average="macro"))
    assert balanced == pytest.approx(oracle.balanced_accuracy_score(labels, logits.argmax(1)))
    areas = [oracle.roc_auc_score(labels == c, logits.softmax(1)[:, c]) for c in range(classes)]
    assert auroc == pytest.approx(np.mean(areas), abs=0.001)


@pytest.mark.parametrize(("classes", "positive"), [(2, None), (2, 0), (5, None), (5, 3)])
def test_rates_and_calibration_are_those_of_the_pooled_predictions(classes, positive):
    torch.manual_seed(0)
    labels = torch.randint(classes, (600,))
    logits = 2 * torch.randn(600, classes).double() + 2 * torch.eye(classes)[labels]
    own = [Sensitivity(positive), Specificity(positive), CalibrationError()]
    sites = zip(logits.split([7, 593]), labels.split([7, 593]), strict=True)
    merged = Tally.total(Tally.of(*site, own) for site in sites)
    sensitivity, specificity, calibration = (m.value(merged.statistics[m.name]) for m in own)
    taken = [positive] if positive is not None else [1] if classes == 2 else range(classes)
    pairs = [(labels == c, logits.argmax(1) == c) for c in taken]
    assert sensitivity == pytest.approx(np.mean([oracle.recall_score(*pair) for pair in pairs]))
    assert specificity == pytest.approx(np.mean([oracle.recall_score(~a, ~b) for a, b in pairs]))
    confidence, right = logits.softmax(1).amax(1).numpy(), (logits.argmax(1) == labels).numpy()
    bins = [(k / 15 < confidence) & (confidence <= (k + 1) / 15) for k in range(15)]
    gaps = [b.mean() * abs(right[b].mean() - confidence[b].mean()) for b in bins if b.any()]
    assert calibration == pytest.approx(sum(gaps))


def test_a_users_metric_can_choose_the_best_round():
    scores = {"metrics": ["own_code:Errors", "macro_f1", "auroc"], "select": "errors", "every": 1}
    summary = tiny.run("out", {"evaluation": scores, "partition.test": 0.2})
    lines = tiny.lines("out")
    assert summary["best"]["round"] == min(lines, key=lambda line: line["val_errors"])["round"]
    for line in lines:
        assert line["test_errors"] == round(360 * (1 - line["test_accuracy"]))
        assert line["personal_val_macro_f1"] == pytest.approx(line["val_macro_f1"])
        assert 0 < line["personal_test_auroc"] < 1


def test_patience_stops_the_run_and_a_resume_leaves_it_stopped():
    overrides = {"rounds": 200, "evaluation": {"every": 2, "patience": 2}}
    summary = tiny.run("out", overrides)
    assert summary["stopped_early"] and summary["rounds"] == summary["best"]["round"] + 4 < 200
    assert flwr_baselines.resume("out", progress=False) == summary
    assert summary["weights_sha256"] == tiny.weights_hash("fixed", {"rounds": summary["rounds"]})


def test_scoring_after_training_changes_no_weight_and_survives_a_resume():
    overrides = {"evaluation.after_training": True, "clients_per_round": 1, "rounds": 3}
    tiny.run("out", {**overrides, "rounds": 2})
    resumed = flwr_baselines.resume("out", overrides={"rounds": 3}, progress=False)
    assert resumed["weights_sha256"] == tiny.weights_hash(
        "plain", {**overrides, "evaluation.after_training": False}
    )
    latest = {line["clients"][0]: line["after_training_accuracy"] for line in tiny.lines("out")}
    for row in tiny.lines("out", "clients.jsonl"):
        assert row["own_examples"] == (row["examples"] if row["client"] in latest else [0] * 10)
        assert sum(row["own_correct"]) == round(latest.get(row["client"], 0) * sum(row["examples"]))
