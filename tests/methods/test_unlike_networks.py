"""The methods for unlike widths and networks, against plain PyTorch loops with unequal clients."""

import copy
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import flwr_baselines
from clients.protocol import generator
from flwr_baselines import FedGh, FedRolex, InputError, registry
from flwr_baselines.assembly.experiment import assemble
from strategies.methods.fedtgp import largest_gap

LR, STEPS, CLASSES = 0.1, 2, 10
# Whole batches, so that an oracle needs nothing of our batch order.
PLAIN = {
    "rounds": 3,
    "clients_per_round": 3,
    "data": {"augment": False, "size": 8},
    "partition": {"clients": 4, "keep": 0.1, "alpha": 0.2, "test": 0.2, "server_per_class": 3},
    "client": {"lr": LR, "epochs": STEPS, "batch_size": 999},
    "evaluation.every": 0,
}


class Conv(nn.Module):
    """As a user would write it: it flattens its maps, and its last layer is not called head."""

    def __init__(self, classes, width_share=1, batch_norm=False):
        super().__init__()
        maps, hidden = math.ceil(5 * width_share), math.ceil(12 * width_share)
        self.conv = nn.Conv2d(1, maps, 4, 4)
        self.norm = nn.BatchNorm2d(maps) if batch_norm else nn.Identity()
        self.hidden, self.out = nn.Linear(4 * maps, hidden), nn.Linear(hidden, classes)

    def forward(self, images):
        return self.out(self.hidden(self.norm(self.conv(images)).relu().flatten(1)).tanh())


class Dense(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.first, self.last = nn.Linear(64, 7), nn.Linear(7, classes)

    def forward(self, images):
        return self.last(self.first(images.flatten(1)).tanh())


CONV, DENSE = f"{__name__}:Conv", f"{__name__}:Dense"


class Setting:
    """A finished run, with its examples and the tensors that each of its networks began with."""

    def __init__(self, overrides):
        config = flwr_baselines.load_config(
            flwr_baselines.load_config(tiny.CONFIG, PLAIN), overrides
        )
        made = assemble(config, torch.device("cpu"))

        def whole(examples):
            batch = next(examples.in_order(len(examples)))
            return batch.inputs, batch.labels

        self.train, _, self.own_test = (
            [*map(whole, each)] for each in zip(*map(made.data.of_client, range(4)), strict=True)
        )
        self.public, self.test = (whole(made.data.splits()[name]) for name in ("server", "test"))
        self.start = copy.deepcopy(dict(made.network.model.state_dict()))
        self.starts = [copy.deepcopy(n.model.state_dict()) for n in made.network.of_clients]
        self.strategy = made.strategy
        self.summary = flwr_baselines.run(config, "out", progress=False)
        self.cohorts = [line["clients"] for line in tiny.lines("out")]
        assert len({len(labels) for _, labels in self.train}) == 4


def sgd(tensors, loss_of, steps=STEPS, lr=LR):
    own = {name: tensor.clone().requires_grad_() for name, tensor in tensors.items()}
    for _ in range(steps):
        gradients = torch.autograd.grad(loss_of(own), list(own.values()))
        own = {
            n: (t - lr * g).detach().requires_grad_()
            for (n, t), g in zip(own.items(), gradients, strict=True)
        }
    return {name: tensor.detach() for name, tensor in own.items()}


# Widths


def narrow_logits(w, x, scale=1, norm=None):
    maps = F.conv2d(x, w["conv.weight"], w["conv.bias"], 4) / scale
    if "norm.weight" in w:
        maps = F.batch_norm(
            maps, *(norm or (None, None)), w["norm.weight"], w["norm.bias"], not norm
        )
    hidden = F.linear(maps.relu().flatten(1), w["hidden.weight"], w["hidden.bias"]) / scale
    return F.linear(hidden.tanh(), w["out.weight"], w["out.bias"])


def places(width, shift, tensors):
    maps, hidden = ([(i - shift) % c for i in range(math.ceil(width * c))] for c in (5, 12))
    flat, classes = [4 * m + pixel for m in maps for pixel in range(4)], range(CLASSES)
    rows = {"conv": maps, "norm": maps, "hidden": hidden, "out": classes}
    columns = {"hidden.weight": [flat], "out.weight": [hidden]}
    return {n: np.ix_(rows[n.partition(".")[0]], *columns.get(n, ())) for n in tensors}


def static_statistics(w, train, scale):
    maps = [F.conv2d(x, w["conv.weight"], w["conv.bias"], 4) / scale for x, _ in train]
    return [
        torch.stack([f(each, (0, 2, 3)) for each in maps]).mean(0) for f in (torch.mean, torch.var)
    ]


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize(
    ("method", "widths"), [("heterofl", [1, 0.5, 0.25]), ("fedrolex", [0.5, 0.25])]
)
def test_widths_agree_with_a_plain_loop(method, widths, batch_norm):
    model = {"name": CONV, "batch_norm": batch_norm, "widths": widths}
    run = Setting({"strategy": method, "model": model})
    w = {n: t for n, t in run.start.items() if n.endswith(("weight", "bias"))}
    for t, cohort in enumerate(run.cohorts):
        sums, counts = ({n: torch.zeros_like(v) for n, v in w.items()} for _ in range(2))
        for k in cohort:
            (x, y), width = run.train[k], widths[k % len(widths)]
            held, has = (
                places(width, t * (method == "fedrolex"), w),
                y.bincount(minlength=CLASSES) > 0,
            )
            assert not has.all()

            def loss(own, x=x, y=y, width=width, has=has):
                return F.cross_entropy(narrow_logits(own, x, width) * has, y)

            for n, trained in sgd({n: v[held[n]] for n, v in w.items()}, loss).items():
                counted = has.view(-1, *[1] * (trained.ndim - 1)) if n.startswith("out") else 1
                sums[n][held[n]] += trained * counted
                counts[n][held[n]] += torch.ones_like(trained) * counted
        w = {n: torch.where(counts[n] > 0, sums[n] / counts[n], v) for n, v in w.items()}

    found = load_file("out/model.safetensors")
    torch.testing.assert_close({n: found[n] for n in w}, w, rtol=1e-4, atol=1e-5)
    for width in {1, *widths}:
        part = {n: w[n][held] for n, held in places(width, 2 * (method == "fedrolex"), w).items()}
        logits = narrow_logits(
            part, run.test[0], width, batch_norm and static_statistics(part, run.train, width)
        )
        score = run.summary[f"test_loss_width_{width}" if width in widths else "test_loss"]
        assert score == pytest.approx(F.cross_entropy(logits, run.test[1]).item(), rel=1e-4)


@pytest.mark.parametrize("method", ["heterofl", "fedrolex"])
def test_full_widths_with_every_class_give_equal_weight_fedavg(method):
    alike = {"model": "lenet", "partition": {"kind": "iid", "keep": 1}, "client.max_steps": 2}
    expected = tiny.weights_hash("fedavg", alike | {"strategy.weighting": "equal"})
    assert tiny.weights_hash("out", alike | {"strategy": method, "model.widths": [1]}) == expected


def test_fedrolex_starts_with_the_first_channels_and_picks_each_equally_often():
    strategy = FedRolex(Conv(10), clients=1)
    assert strategy.kept_channels(1, 7, 3).tolist() == [0, 1, 2]
    picked = Counter(c for t in range(1, 8) for c in strategy.kept_channels(t, 7, 3).tolist())
    assert picked == dict.fromkeys(range(7), 3)


@pytest.mark.parametrize("model", ["mlp", "lenet", "simple_cnn", "resnet20"])
def test_a_rolled_part_computes_what_the_whole_does_without_the_other_channels(model):
    """With the other channels silenced, so each axis must have been cut at the right places."""
    keys = {"strategy": "fedrolex", "model": {"name": model, "widths": [0.4], "norm": "none"}}
    made = assemble(flwr_baselines.load_config(tiny.CONFIG, keys), torch.device("cpu"))
    made.strategy.start([1] * 6)
    narrow, whole = made.network.of_clients[0].model.eval(), made.network.model.eval()
    narrow.load_state_dict(made.strategy.plan(3)[0].instruction.tensors)
    for layer in (m for m in whole.body.modules() if isinstance(m, nn.Linear | nn.Conv2d)):
        count = len(layer.weight)
        silent = sorted(
            {*range(count)} - {(i - 2) % count for i in range(math.ceil(0.4 * count - 1e-9))}
        )
        for parameter in layer.parameters():
            parameter.data[silent] = 0
            parameter.data /= 0.4  # As the narrow network's scaler does.
    images = next(made.data.test.in_order(3)).inputs
    torch.testing.assert_close(narrow(images), whole(images))


NARROWABLE = [m for m in (*registry.IMAGE_MODELS, "mlp") if m not in ("vit", "swin")]
HEAVY = ("vgg11", "resnet34", "resnet50", "resnet101", "resnet152")


@pytest.mark.parametrize(
    "model", [pytest.param(m, marks=[pytest.mark.slow] * (m in HEAVY)) for m in NARROWABLE]
)
def test_our_models_train_at_odd_widths_and_stay_channels_last(model):
    keys = {
        "strategy": "heterofl",
        "model": {"name": model, "widths": [0.3, 0.07, 0.01], "width": 1},
    }
    keys |= {"rounds": 1, "client.max_steps": 2, "data.size": 16, "clients_per_round": 6}
    summary = tiny.run("out", keys | {"partition.keep": 0.05})
    assert summary["left_out"] == 0 and math.isfinite(summary["test_loss_width_0.01"])
    assert flwr_baselines.load("out").model is not None


def test_a_narrow_client_is_smaller_in_bytes_and_on_the_clock():
    keys = {"strategy": {"name": "heterofl", "masked_loss": False}, "clients_per_round": 1}
    keys |= {"model": {"name": "resnet20", "widths": [1, 0.25]}, "system.bandwidth": 1e30}
    keys |= {"partition": {"kind": "iid", "quantity_beta": None, "keep": 0.02}, "data.size": 16}
    tiny.run("out", keys | {"rounds": 5, "evaluation.every": 0})
    lines = tiny.lines("out")
    waits = np.diff([0, *(line["clock"] for line in lines)])
    found = {
        line["clients"][0] % 2: (line["bytes_up"], line["bytes_down"], wait)
        for line, wait in zip(lines, waits, strict=True)
    }
    assert all(
        1 / 16 < narrow / wide < 0.08 for narrow, wide in zip(found[1], found[0], strict=True)
    )


# Networks

OWN = {"model": {"per_client": [CONV, DENSE], "common_features": 6}}


def features(w, x):
    w = {name.removeprefix("body.network."): tensor for name, tensor in w.items()}
    if "first.weight" in w:
        own = F.linear(x.flatten(1), w["first.weight"], w["first.bias"])
    else:
        maps = F.conv2d(x, w["conv.weight"], w["conv.bias"], 4).relu()
        own = F.linear(maps.flatten(1), w["hidden.weight"], w["hidden.bias"])
    return F.adaptive_avg_pool1d(own.tanh(), 6)


def logits(w, x):
    return F.linear(features(w, x), w["head.weight"], w["head.bias"])


def trained_on(w, x, y, **options):
    return sgd(w, lambda own: F.cross_entropy(logits(own, x), y), **options)


def class_means(w, x, y):
    return [(c, features(w, x)[y == c].mean(0)) for c in y.unique().tolist()]


def assert_own_models(run, models, outputs=logits):
    for k, (x, _) in enumerate(run.own_test):
        found = flwr_baselines.load("out", client=k).model(x)
        torch.testing.assert_close(found, outputs(models[k], x), rtol=1e-3, atol=1e-4)


def test_fedgh_agrees_with_a_plain_loop():
    """Its server takes one whole batch here, which is also the paper's identity for one step."""
    run = Setting(OWN | {"strategy": {"name": "fedgh", "lr": 0.5, "server_batch_size": 999}})
    models = [run.starts[k % 2] for k in range(4)]
    head = {name: run.starts[0][name] for name in ("head.weight", "head.bias")}
    for cohort in run.cohorts:
        for k in cohort:
            models[k] = trained_on(models[k] | head, *run.train[k])
        pairs = [pair for k in cohort for pair in class_means(models[k], *run.train[k])]
        h, onehot = torch.stack([m for _, m in pairs]), torch.eye(CLASSES)[[c for c, _ in pairs]]
        error = (F.linear(h, *head.values()).softmax(1) - onehot) / len(h)
        head = {
            "head.weight": head["head.weight"] - 0.5 * error.T @ h,
            "head.bias": head["head.bias"] - 0.5 * error.sum(0),
        }
    assert_own_models(run, [model | head for model in models])


def test_fedgh_refuses_the_setting_of_fedproto_that_it_would_ignore():
    with pytest.raises(TypeError, match="FedGH takes no lam"):
        FedGh(nn.Sequential(nn.Linear(2, 2)), clients=2, lam=1.0)


@pytest.mark.parametrize("method", ["fedproto", "fedtgp"])
def test_prototypes_agree_with_a_plain_loop(method):
    keys = {"server_epochs": 3, "server_batch_size": 999, "lr": 0.3} if method == "fedtgp" else {}
    run = Setting(OWN | {"strategy": {"name": method, "lam": 2, **keys}})
    models, prototypes = [run.starts[k % 2] for k in range(4)], {}
    server = getattr(run.strategy, "generator", None)

    def made_by(g):
        hidden = (g["embedding"] @ g["first.weight"].T + g["first.bias"]).relu()
        return hidden @ g["second.weight"].T + g["second.bias"]

    for cohort in run.cohorts:
        for k in cohort:
            x, y = run.train[k]

            def loss(w, x=x, y=y, known=prototypes):
                z = features(w, x)
                wanted = torch.stack(
                    [known.get(int(c), own.detach()) for c, own in zip(y, z, strict=True)]
                )
                return F.cross_entropy(logits(w, x), y) + 2 * F.mse_loss(z, wanted)

            models[k] = sgd(models[k], loss)
        pairs = [pair for k in cohort for pair in class_means(models[k], *run.train[k])]
        centres = {c: torch.stack([m for d, m in pairs if d == c]).mean(0) for c, _ in pairs}
        prototypes = prototypes | centres
        if server:
            gap = max(
                min((a - b).norm() for d, b in centres.items() if d != c)
                for c, a in centres.items()
            )
            h, y = torch.stack([m for _, m in pairs]), torch.tensor([c for c, _ in pairs])
            margins = gap * torch.eye(CLASSES)[y]
            server = sgd(
                server,
                lambda g, h=h, y=y, m=margins: F.cross_entropy(-torch.cdist(h, made_by(g)) - m, y),
                3,
                0.3,
            )
            prototypes = dict(enumerate(made_by(server)))

    for k, (x, _) in enumerate(run.own_test):
        classes = sorted(prototypes if server else prototypes.keys() & {*run.train[k][1].tolist()})
        distances = torch.cdist(
            features(models[k], x), torch.stack([prototypes[c] for c in classes])
        )
        found = flwr_baselines.load("out", client=k).model(x)
        torch.testing.assert_close(found[:, classes], -distances.square() / 6, rtol=1e-3, atol=1e-4)
        assert found.argmax(1).tolist() == [classes[c] for c in distances.argmin(1)]


def test_fedtgps_margin_is_the_largest_gap_to_a_nearest_centre():
    assert largest_gap(torch.tensor([[0.0], [1], [3]])) == 2


@pytest.mark.parametrize(("steps", "early_stopping"), [(3, False), (65, True)])
def test_feddf_agrees_with_a_plain_loop(steps, early_stopping):
    keys = {"distil_steps": steps, "early_stopping": early_stopping, "lr": 0.01}
    run = Setting(OWN | {"strategy": {"name": "feddf", **keys}})
    models, (x, y), kept = run.starts, run.public, set()
    for cohort in run.cohorts:
        trained = {k: trained_on(models[k % 2], *run.train[k]) for k in cohort}
        teacher = torch.stack([logits(w, x) for w in trained.values()]).mean(0).softmax(1)
        for j in range(2):
            sizes = {k: len(run.train[k][1]) for k in cohort if k % 2 == j}
            mean = {
                n: sum(s * trained[k][n] for k, s in sizes.items()) / sum(sizes.values())
                for n in models[j]
            }
            student = {n: t.requires_grad_() for n, t in mean.items()}
            adam = torch.optim.Adam(student.values(), 0.01)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps)
            path = [copy.deepcopy(student)]
            for _ in range(steps):
                adam.zero_grad()
                F.cross_entropy(logits(student, x), teacher).backward()
                adam.step()
                schedule.step()
                path.append(copy.deepcopy(student))
            best = steps
            if early_stopping:
                losses, best = [F.cross_entropy(logits(w, x), y) for w in path], 0
                for step in (*range(10, steps, 10), steps):
                    best = step if step <= best + 30 and losses[step] < losses[best] else best
            models[j] = {n: t.detach() for n, t in path[best].items()}
            kept.add(best)
    assert not early_stopping or (0 in kept and len(kept) > 1)
    assert_own_models(run, models * 2)
    for name, w in zip(("Conv", "Dense"), models, strict=True):
        expected = F.cross_entropy(logits(w, run.test[0]), run.test[1]).item()
        assert run.summary[f"test_loss_{name}"] == pytest.approx(expected, rel=1e-4)


def test_feddf_without_steps_on_one_network_is_fedavg():
    shared = {"partition.server_per_class": 2}
    feddf = {"strategy": {"name": "feddf", "distil_steps": 0}}
    assert tiny.weights_hash("a", shared | feddf) == tiny.weights_hash("b", shared)


def test_fedmd_agrees_with_a_plain_loop():
    keys = {"pretrain_epochs": 2, "fit_epochs": 3, "public_examples": 20}
    run = Setting(OWN | {"strategy": {"name": "fedmd", **keys}})
    models, consensus = {}, None
    for number, cohort in enumerate(run.cohorts, 1):
        for k in cohort:
            w = models.get(k) or trained_on(run.starts[k % 2], *run.public, steps=2)
            if consensus:
                w = sgd(w, lambda own, c=consensus: (logits(own, c[0]) - c[1]).abs().mean(), 3)
            models[k] = trained_on(w, *run.train[k])
        x = run.public[0][generator(0, "fedmd", number).permutation(30)[:20]]
        consensus = x, torch.stack([logits(models[k], x) for k in cohort]).mean(0)
    assert_own_models(run, models)
    assert (
        tiny.lines("out")[-1]["bytes_up"] == tiny.lines("out")[-1]["bytes_down"] == 3 * 20 * 10 * 4
    )


@pytest.mark.parametrize(
    "strategy",
    [{"name": "fedmd", "pretrain_epochs": 0, "fit_epochs": 0}, {"name": "fedproto", "lam": 0}],
)
def test_without_what_is_shared_it_is_local_training(strategy):
    shared = OWN | {"data.size": 8, "partition.server_per_class": 2}
    tiny.run("out", shared | {"strategy": strategy})
    tiny.run("alone", shared | {"strategy": "local_only"})
    assert tiny.outcome("out")[2] == tiny.outcome("alone")[2]


def test_features_of_unlike_lengths_are_pooled_to_512_and_others_stay():
    def lengths(networks):
        config = flwr_baselines.load_config(
            tiny.CONFIG, {"strategy": "fedproto", "model.per_client": networks}
        )
        return [
            n.model.head.in_features
            for n in assemble(config, torch.device("cpu")).network.of_clients
        ]

    assert lengths(["lenet", "mlp", "lenet"]) == [512] * 3
    assert lengths(["lenet", {"name": "lenet_norm", "norm": "batch"}]) == [84] * 2


def test_classes_may_stand_for_their_names():
    keys = {"strategy": "local_only", "data.size": 8, "rounds": 1}
    named = tiny.run("named", keys | {"model.per_client": [CONV, DENSE]})
    given = tiny.run("given", keys | {"model.per_client": [Conv, Dense]})
    assert given["personal_val_loss_Dense"] == named["personal_val_loss_Dense"]


class WithWidths(Dense):
    def __init__(self, classes, widths):
        super().__init__(classes)
        assert widths == [64, 32]


def test_a_users_own_argument_named_widths_stays_theirs():
    model = {"name": f"{__name__}:WithWidths", "widths": [64, 32]}
    assert tiny.run("out", {"model": model, "data.size": 8, "rounds": 1})["left_out"] == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": {"name": "vit", "widths": [1, 0.5]}}, "vit cannot be made narrow"),
        ({"model": {"name": DENSE, "widths": [1, 0.5]}}, "give your model an argument width_share"),
        ({"model.widths": [1, 1.5]}, "model.widths: must be above 0 and at most 1"),
        ({"model.widths": [1, 0.5]}, "fedavg averages one network"),
        ({"model.per_client": ["lenet", "cnn"]}, "fedavg averages one network"),
        ({"model.per_client": ["lenet", "lnet"]}, r"did you mean lenet\?"),
        ({"model.per_client": ["lenet", "lstm"]}, "model.per_client: lstm is not for images"),
        (
            {"model.per_client": ["lenet", "cnn"], "strategy": "heterofl"},
            "must have the same layers",
        ),
        ({"model.per_client": ["lenet"], "model.widths": [1]}, "is for one network"),
        ({"model.widths": [1, 0.5], "model.server_width": 0.5}, "less than the widest"),
        (
            {"model.widths": [1, 0.5], "strategy": "heterofl", "model.freeze": "head"},
            "frozen tensors",
        ),
        (
            {"model.widths": [1, 0.5], "strategy": "heterofl", "model.local": "head"},
            "keeps a part away",
        ),
        ({"model.widths": [1, 0.5], "strategy": "heterofl", "attack": "noise"}, "of one shape"),
        ({"strategy": "feddf", "partition.server_per_class": 0}, "gives it none"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        tiny.run("out", overrides)


def test_a_report_shows_each_widths_accuracy_in_percent():
    keys = {"strategy": "heterofl", "model.widths": [1, 0.5], "rounds": 1}
    accuracy = tiny.run("out", keys)["test_accuracy_width_0.5"]
    flwr_baselines.report("out", "report", progress=False)
    header, _, row, *_ = Path("report/results.md").read_text("utf-8").splitlines()
    cells = dict(zip(header.split(" | "), row.split(" | "), strict=True))
    assert cells["test accuracy width 0.5 (%), last"] == f"{100 * accuracy:.1f}"
