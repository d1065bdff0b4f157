"""Each task's training is a plain loop's, and each score is scikit-learn's."""

import json
import math
from pathlib import Path

import made_up
import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file
from sklearn import metrics
from sklearn.linear_model import LinearRegression
from torch import nn
from torch.nn import functional

import flwr_baselines
from flwr_baselines import Classification, InputError, Task
from flwr_baselines.assembly.experiment import assemble

CPU = torch.device("cpu")


def trained(task, overrides=None):
    """The summary, the last model, and the test set's inputs and labels."""
    summary = made_up.run(task, "out", overrides)
    experiment = assemble(made_up.config(task, overrides), CPU)
    (model := experiment.network.model.eval()).load_state_dict(load_file("out/model.safetensors"))
    x, y = (torch.tensor(experiment.dataset.arrays[f"{name}_test"]) for name in "xy")
    return summary, model.requires_grad_(False), x, y


def assert_scores(summary, expected):
    for split in ("test", "personal_test"):  # The second is added up from the sites' sums.
        found = {name: summary[f"{split}_{name}"] for name in expected}
        assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("targets", [["level"], ["level", "age"]])
def test_regression_is_scored_in_the_targets_own_units(targets):
    summary, model, x, y = trained("regression", {"data.target": targets})
    scales = json.loads(Path("out/provenance.json").read_text())["encoding"]["target_scales"]
    mean, deviation = np.array(scales).T
    true, predicted = (each.double().numpy() * deviation + mean for each in (y, model(x)))
    assert {*true[:, 0].round(1)} <= {row["level"] for row in made_up.patients()}
    expected = {
        "mae": metrics.mean_absolute_error(true, predicted),
        "rmse": metrics.root_mean_squared_error(true, predicted),
        "r2": metrics.r2_score(true, predicted),
        "loss": metrics.mean_squared_error(y, model(x)),
    }
    assert_scores(summary, expected)
    assert summary["selection"]["score"] == "val_r2"


def test_multilabel_is_scored_by_f1():
    summary, model, x, y = trained("multilabel")
    predicted, chances = model(x) > 0, model(x).double().sigmoid()
    expected = {f"{k}_f1": metrics.f1_score(y, predicted, average=k) for k in ("micro", "macro")}
    assert_scores(summary, expected | {"loss": metrics.log_loss(y.ravel(), chances.ravel())})
    assert 0 < expected["micro_f1"] < 1 and summary["selection"]["score"] == "val_micro_f1"


def test_texts_are_scored_as_if_each_came_alone():
    summary, model, x, y = trained("text", {"model": "lstm"})
    logits = torch.cat([model(row[row >= 0][None].long()) for row in x]).double()
    loss = metrics.log_loss(y, logits.softmax(1), labels=range(3))
    assert_scores(summary, {"accuracy": metrics.accuracy_score(y, logits.argmax(1)), "loss": loss})


def test_next_token_is_scored_for_each_real_token():
    summary, model, x, y = trained("next_token", {"model": "lstm"})
    logits = torch.cat([model(row[row >= 0][None].long())[0] for row in x]).double()
    true = y[y >= 0]
    loss = metrics.log_loss(true, logits.softmax(1), labels=range(logits.shape[1]))
    accuracy = metrics.accuracy_score(true, logits.argmax(1))
    assert_scores(summary, {"accuracy": accuracy, "loss": loss, "perplexity": math.exp(loss)})
    assert (y < 0).any()


def token_loss(model, x, y):
    each = [model(row[row >= 0][None].long())[0] for row in x]
    return functional.cross_entropy(torch.cat(each), y[y >= 0])


LOSSES = {
    "regression": lambda model, x, y: functional.mse_loss(model(x), y),
    "multilabel": lambda model, x, y: functional.binary_cross_entropy_with_logits(model(x), y),
    "next_token": token_loss,
}


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("task", LOSSES)
def test_one_client_with_one_batch_takes_a_plain_loops_steps(task, micro_batches):
    overrides = {"partition": {"kind": "iid", "clients": 1, "holdout": 0}, "clients_per_round": 1}
    overrides |= {"client": {"batch_size": 1000, "micro_batches": micro_batches, "clip_norm": 0.2}}
    made_up.run(task, "out", overrides)
    experiment = assemble(made_up.config(task, overrides), CPU)
    model, rows = experiment.network.model, experiment.partition.clients[0].train
    x, y = (torch.tensor(experiment.dataset.arrays[f"{name}_train"][rows]) for name in "xy")
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimiser.zero_grad()
        LOSSES[task](model, x, y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimiser.step()
    torch.testing.assert_close(load_file("out/model.safetensors"), model.state_dict())


def test_regression_over_iid_clients_finds_least_squares():
    overrides = {"model": "linear", "rounds": 60, "clients_per_round": 3, "partition.holdout": 0}
    overrides |= {"partition.kind": "iid", "client.lr_schedule": "cosine", "evaluation.every": 0}
    summary = made_up.run("regression", "out", overrides)
    dataset = assemble(made_up.config("regression", overrides), CPU).dataset
    arrays, training = dataset.arrays, dataset.uses == 0
    best = LinearRegression().fit(arrays["x_train"][training], arrays["y_train"][training])
    error = metrics.root_mean_squared_error(arrays["y_test"], best.predict(arrays["x_test"]))
    assert summary["test_rmse"] == pytest.approx(
        error * dataset.encoding.target_scales[0][1], rel=0.01
    )


class Spread(Task):
    """A mean and a log deviation for each target, as it is."""

    main_score, lower_is_better = "error", ("error",)

    def __init__(self, unit):
        self.unit = unit

    def outputs(self, targets):
        return 2 * targets

    def losses(self, outputs, labels):
        mean, spread = outputs.chunk(2, -1)
        return (((mean - labels / self.unit) / spread.exp()).square() / 2 + spread).mean(-1)

    def sums(self, outputs, labels):
        return {"error": (outputs[:, :1] * self.unit - labels).abs().sum()}


def test_a_users_task_has_its_own_outputs_loss_and_main_score():
    overrides = {"task": {"name": "test_tasks:Spread", "unit": 100}, "evaluation.every": 1}
    summary, model, x, y = trained("regression", overrides | {"client.clip_norm": 1})
    errors = [line["val_error"] for line in tiny.lines("out")]
    assert_scores(summary, {"error": metrics.mean_absolute_error(y, 100 * model(x)[:, :1])})
    assert summary["best"]["val_error"] == min(errors) and y.min() > 50
    tested = [line["test_error"] for line in tiny.lines("out")]
    (record,) = flwr_baselines.report("out", "report", target=tested[1], progress=False)
    assert record["rounds_to_target"] == 1 + next(k for k, e in enumerate(tested) if e <= tested[1])


class Doubled(Classification):
    def losses(self, outputs, labels):
        return 2 * super().losses(outputs, labels)


def test_a_users_loss_for_classes_serves_on_images_and_under_wsm():
    plain = tiny.run("plain", {"client.wsm": True, "client.lr": 0.1})
    doubled = tiny.run("doubled", {"client.wsm": True, "task": Doubled})
    assert doubled["test_loss"] == pytest.approx(2 * plain["test_loss"], rel=1e-4)


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(5, 1)

    def forward(self, left, right):
        return self.head(torch.cat([left, right], 1)).squeeze()


class Whole(Keywords):
    def forward(self, batch):
        return super().forward(batch["left"], batch["right"])


def test_a_dictionary_reaches_a_model_as_keywords_or_whole():
    x = torch.randn(41, 5, generator=torch.Generator().manual_seed(0))
    rows = [{"left": row[:2], "right": row[2:], "target": 3 + row.sum()} for row in x]
    base = {"data": {"train": rows, "test": rows[:9]}, "rounds": 20, "clients_per_round": 2}
    base |= {"partition": {"kind": "iid", "clients": 2}, "runtime": "local", "client.lr": 0.1}
    base |= {"client.batch_size": 17, "client.micro_batches": 2}
    first = flwr_baselines.run(base | {"model": Keywords}, "a", progress=False)
    second = flwr_baselines.run(base | {"model": Whole, "runtime.lanes": 2}, "b", progress=False)
    assert first["weights_sha256"] == second["weights_sha256"] and first["test_r2"] > 0.99


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        (
            "regression",
            {"client.wsm": True},
            "client.wsm: WSM works class by class, and regression",
        ),
        ("multilabel", {"strategy": "fedetf"}, "FedETF's head works class by class"),
        ("next_token", {"strategy.filter": "accuracy"}, "this filter works class by class"),
        ("regression", {"partition.noisy_clients": 0.5}, "label noise works class by class"),
        ("regression", {"evaluation.metrics": "auroc"}, "auroc works class by class"),
        ("regression", {"evaluation.select": "f1"}, "evaluation.select: f1 is not among"),
        ("next_token", {"strategy": "moon", "model": "lstm"}, "has one for each token or pixel"),
        ("next_token", {"partition.kind": "dirichlet"}, "has nothing to skew by; choose iid"),
        (
            "regression",
            {"model": "resnet18"},
            "resnet18 is not for these inputs; choose from linear",
        ),
        ("text", {"model": "mlp"}, "mlp is not for text; choose from lstm"),
        ("regression", {"model.lora": 4}, "model.lora: is for hf:NAME"),
        ("classification", {"task": "regression"}, "the target ill holds text"),
        ("regression", {"task": "next_token"}, "takes no target"),
        ("regression", {"task": "made_up:patients"}, "not a subclass of clients.Task"),
        (
            "regression",
            {"model": {"name": "torch.nn:Linear", "out_features": 2}},
            r"this task needs \(2, 1\)",
        ),
    ],
)
def test_what_does_not_go_with_a_task_is_refused_with_the_reason(task, overrides, message):
    with pytest.raises(InputError, match=message):
        made_up.run(task, "out", overrides)
    assert not Path("out").exists()


def test_a_folder_of_classes_is_not_for_regression():
    with pytest.raises(InputError, match="task: this data is for classification"):
        tiny.run("out", {"task": "regression"})
