"""FedRep, FedBABU, LG-FedAvg, APFL, pFedMe, Per-FedAvg, FedRoD and FedProto against plain loops."""

import copy
from statistics import fmean

import pytest
import torch
from plain_loops import (
    CLASSES,
    CLIENTS,
    LR,
    Net,
    Run,
    at,
    flat,
    gradient,
    in_head,
    joined,
    mean,
    nbytes,
)
from torch import nn
from torch.nn import functional


def in_body(name):
    return not in_head(name)


@pytest.mark.parametrize("refit", [False, True])
def test_fedrep(refit):
    keys = {"name": "fedrep", "head_epochs": 3, "refit_heads": refit}
    run, w, own = Run(keys), Net(), [Net()] * CLIENTS
    for t, cohort in run.rounds:
        for k in cohort:
            model = run.trained(joined(w, own[k], in_head), t, k, epochs=3, names=in_head)
            own[k] = run.trained(model, t, k, names=in_body)
        w = mean([own[k] for k in cohort])
    for k in range(CLIENTS) if refit else ():
        own[k] = run.trained(joined(w, own[k], in_head), t, k, epochs=3, names=in_head)
    run.assert_global(w, names=in_body)
    run.assert_personal(lambda k, x: joined(w, own[k], in_head).eval()(x))
    run.assert_bytes_up(lambda k: nbytes(in_body))


def test_fedbabu():
    run, w = Run("fedbabu"), Net()
    for t, cohort in run.rounds:
        w = run.by_size({k: run.trained(w, t, k, names=in_body) for k in cohort})
    run.assert_global(w)
    run.assert_bytes_up(lambda k: nbytes(in_body))
    tuned = [run.trained(w, 3, k, epochs=5).eval() for k in range(CLIENTS)]
    right = [
        (m(x).argmax(1) == y).double().mean() for m, (x, y) in zip(tuned, run.holdout, strict=True)
    ]
    assert run.summary["personalised"]["after"] == pytest.approx(fmean(right))
    assert run.summary["personalised"]["after"] > run.summary["personalised"]["before"]


def test_lg_fedavg():
    run, w, own = Run("lg_fedavg"), Net(), [Net()] * CLIENTS
    for t, cohort in run.rounds:
        for k in cohort:
            own[k] = run.trained(joined(own[k], w, in_head), t, k)
        w = run.by_size({k: own[k] for k in cohort})
    run.assert_global(w, names=in_head)
    run.assert_personal(lambda k, x: joined(own[k], w, in_head).eval()(x))
    run.assert_bytes_up(lambda k: nbytes(in_head))


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("decay", [0, 0.2])
def test_apfl(adaptive, decay):
    keys = {"name": "apfl", "adaptive": adaptive, "alpha_decay": decay}
    run, w, own, alpha = Run(keys), Net(), {}, [0.5] * CLIENTS

    def mixed(k, w):
        return at(own[k], alpha[k] * flat(own[k]) + (1 - alpha[k]) * flat(w)) if k in own else w

    for t, cohort in run.rounds:
        models = []
        for k in cohort:
            model = copy.deepcopy(w)
            own.setdefault(k, w)
            for x, y in run.batches(t, k):
                v, g = flat(own[k]), gradient(mixture := mixed(k, model), x, y)
                own[k] = at(mixture, v - LR * alpha[k] * g)
                slope = float((v - flat(model)) @ g) + decay * alpha[k]
                alpha[k] = min(max(alpha[k] - adaptive * LR * slope, 0), 1)
                step = gradient(model, x, y)
                model = at(model, flat(model) - LR * step)
            models.append(model)
        w = mean(models)
    assert (max(abs(each - 0.5) for each in alpha) > 0.005) == adaptive
    run.assert_global(w)
    run.assert_personal(lambda k, x: mixed(k, w).eval()(x))
    run.assert_bytes_up(lambda k: nbytes())


def test_pfedme():
    run, w, own = Run({"name": "pfedme", "lr": 1.5}), Net(), {}
    for t, cohort in run.rounds:
        models = {}
        for k in cohort:
            theta, w_k = copy.deepcopy(w), flat(w)
            for x, y in run.batches(t, k):
                for _ in range(5):
                    g = gradient(theta, x, y) + 15 * (flat(theta) - w_k)
                    theta = at(theta, flat(theta) - 0.01 * g)
                w_k = w_k - LR * 15 * (w_k - flat(theta))
            own[k], models[k] = theta, at(theta, w_k)
        average = run.by_size(models)
        w = at(average, -0.5 * flat(w) + 1.5 * flat(average))
    run.assert_global(w)
    run.assert_personal(lambda k, x: own.get(k, w).eval()(x))


def test_per_fedavg():
    def adapted(model, x, y):
        g = gradient(model, x, y)
        return at(model, flat(model) - 0.2 * g)

    run, w = Run({"name": "per_fedavg", "alpha": 0.2}), Net()
    for t, cohort in run.rounds:
        models = []
        for k in cohort:
            model = copy.deepcopy(w)
            for x, y in run.batches(t, k):
                half = len(y) // 2
                ahead = adapted(model, x[: half or 1], y[: half or 1])
                model = at(model, flat(model) - LR * gradient(ahead, x[half:], y[half:]))
            models.append(model)
        w = mean(models)
    run.assert_global(w)
    own = [
        adapted(copy.deepcopy(w), *next(run.batches(3, k, purpose="hooks"))) for k in range(CLIENTS)
    ]
    run.assert_personal(lambda k, x: own[k].eval()(x))


def test_fedrod():
    run, w = Run("fedrod", client={"momentum": 0.5}), Net()
    heads = [nn.Linear(5, CLASSES).double() for _ in range(CLIENTS)]
    for parameter in (parameter for head in heads for parameter in head.parameters()):
        nn.init.zeros_(parameter)
    for t, cohort in run.rounds:
        models = {k: copy.deepcopy(w) for k in cohort}
        for k, model in models.items():
            generic, personal = (
                torch.optim.SGD(m.parameters(), LR, 0.5) for m in (model, heads[k])
            )
            log_counts = run.train[k][1].bincount(minlength=CLASSES).double().log()
            for x, y in run.batches(t, k):
                logits = model.out(z := model.embed(x))
                own = logits.detach() + heads[k](z.detach())
                for optimiser, scores in ((generic, logits + log_counts), (personal, own)):
                    optimiser.zero_grad()
                    functional.cross_entropy(scores, y).backward()
                    optimiser.step()
        w = run.by_size(models)
    run.assert_global(w)
    run.assert_personal(lambda k, x: w.eval()(x) + heads[k](w.embed(x)))
    run.assert_bytes_up(lambda k: nbytes())


def test_fedproto():
    def loss(model, x, y):
        z = model.embed(x)
        targets = torch.stack([prototypes.get(int(c), z[i].detach()) for i, c in enumerate(y)])
        return functional.cross_entropy(model.out(z), y) + 2 * functional.mse_loss(z, targets)

    def nearness(k, x):
        z, held = own[k].eval().embed(x), run.train[k][1].tolist()
        found = torch.stack([-(z - prototypes[c]).square().mean(1) for c in range(CLASSES)], 1)
        absent = [c for c in range(CLASSES) if c not in held]
        found[:, absent] = found.amin(1, keepdim=True) - 20
        return found

    run, own, prototypes = Run({"name": "fedproto", "lambda": 2}), [Net()] * CLIENTS, {}
    for t, cohort in run.rounds:
        sent = {}
        for k in cohort:
            own[k], (x, y) = run.trained(own[k], t, k, loss), run.train[k]
            for c in y.unique().tolist():
                sent.setdefault(c, []).append(own[k].eval().embed(x[y == c]).detach().mean(0))
        prototypes |= {c: torch.stack(each).mean(0) for c, each in sent.items()}
    run.assert_personal(nearness)
    run.assert_bytes_up(lambda k: len(run.train[k][1].unique()) * 5 * 4)
    assert {line["bytes_down"] for line in run.lines} == {3 * CLASSES * (5 * 4 + 1)}
