"""Whatever plain PyTorch trains, trains here."""

import itertools

import pytest
import tiny
import torch
import zoo
from safetensors.torch import load_file

import flwr_baselines
from clients.protocol import generator, seed_globals

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

METHODS = ("fedavg", "scaffold", "fedadam", "fedper")
DATA = zoo.examples()
BASE = {
    "rounds": 3,
    "clients_per_round": 2,
    "data": {"train": DATA, "test": zoo.examples(5, seed=1)},
    "partition": {"kind": "iid", "clients": 3, "holdout": 0.25},
    "client": {"lr": 0.02, "batch_size": 4},
    "evaluation": {"every": 0, "batch_size": 4},
    "runtime": {"engine": "local", "device": "cpu"},
}


def run(out, name, **overrides):
    config = BASE | {"model": zoo.MODELS[name]}
    return flwr_baselines.run(config, out, overrides=overrides, progress=False)


def plain_loop(model, steps, lr):
    images, labels = DATA.tensors
    images = images.to(next(p.dtype for p in model.parameters() if p.is_floating_point()))
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        model.eval()(images)
    optimiser = torch.optim.SGD(model.parameters(), lr)
    start = {name: p.detach().clone() for name, p in model.named_parameters()}
    for _ in range(steps):
        output = model.train()(images.clone())
        if isinstance(output, tuple):
            output = output[-1 if isinstance(model, zoo.FeaturesFirst) else 0]
        torch.nn.functional.cross_entropy(output.float(), labels).backward()
        optimiser.step()
        optimiser.zero_grad()
    return start, model.state_dict()


@pytest.mark.parametrize("name", zoo.MODELS)
def test_one_client_with_one_batch_is_a_plain_loop(name):
    alone = {"partition": {"clients": 1, "holdout": 0}, "client": {"batch_size": 24, "lr": 0.1}}
    run("out", name, clients_per_round=1, **alone)
    seed_globals(generator(0, "model"), torch.device("cpu"))
    start, expected = plain_loop(zoo.MODELS[name](), steps=3, lr=0.1)
    found = load_file("out/model.safetensors")
    share = 0.1 if "16" in name else 0.002  # Of the way moved: the examples come in another order.
    moved = max(float((expected[k] - t).abs().max()) for k, t in start.items() if t.numel())
    assert moved > 0
    for key, tensor in expected.items():
        if isinstance(tensor, torch.Tensor) and not tensor.is_sparse:
            torch.testing.assert_close(found[key], tensor, rtol=share / 10, atol=share * moved)


@pytest.mark.parametrize(
    ("name", "on_ray"),
    [
        pytest.param(*case, marks=pytest.mark.slow if place % 3 else ())
        for place, case in enumerate(zip(zoo.MODELS, itertools.cycle(METHODS)))
    ],
)
def test_it_trains_by_four_methods_and_resumes_also_on_ray(name, on_ray, warm_ray):
    for method in METHODS:
        run(method, name, strategy=method)
        assert not any("failed" in line for line in tiny.lines(method))
        run(cut := f"{method}-cut", name, strategy=method, rounds=1)
        where = {"engine": "ray", "workers": 1} if method == on_ray else {}
        tiny.resume(cut, rounds=3, runtime=where)
        assert tiny.outcome(cut) == tiny.outcome(method)
    assert len({tiny.outcome(method)[0] for method in METHODS}) == len(METHODS)
    whole = load_file("fedavg/model.safetensors")
    kept = whole.keys() - load_file("fedper/model.safetensors")
    assert (zoo.CLASSES,) in {whole[key].shape for key in kept} and kept < whole.keys()
