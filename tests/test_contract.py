"""What every registered method owes its users."""

import importlib.util
import itertools
import re
from contextlib import suppress

import pytest
import sampled
import tiny
import torch
from by_hand import Vector
from flwr import common
from flwr.server import SimpleClientManager
from safetensors.torch import load_file

import flwr_baselines
from clients import Client, Examples, Layout, StateStore
from flwr_baselines import registry
from flwr_baselines.assembly.building.method import find_method
from flwr_baselines.assembly.building.strategy import build_strategy
from flwr_baselines.assembly.building.virtual_proxy import VirtualProxy
from flwr_baselines.assembly.experiment import assemble
from flwr_baselines.config import catalogue
from flwr_baselines.config.plugins import resolve
from strategies import FedAvg, ServerSet

every_method = pytest.mark.parametrize("name", registry.METHODS)


def round_under_flower(name, arrange):
    """One round through Flower's interface; `arrange` may reorder or drop the results."""
    config = flwr_baselines.load_config(tiny.CONFIG, tiny.choosing(name))
    experiment = assemble(config, torch.device("cpu"))
    strategy, engine = experiment.strategy, experiment.engine
    server = experiment.data.splits()["server"]

    def logits(models):
        inputs = next(server.in_order(len(server))).inputs
        model = experiment.network.model.eval()
        return torch.stack([torch.func.functional_call(model, m, inputs) for m in models])

    strategy.server_set = ServerSet(server.own_labels, logits, examples=server)
    manager = SimpleClientManager()
    for client_id in arrange(list(range(strategy.clients)), drop=False):
        manager.register(VirtualProxy(client_id, lambda k: engine.client(k, StateStore("state"))))
    before = strategy.initialize_parameters(manager)
    results = [(p, p.fit(ins, None, 1)) for p, ins in strategy.configure_fit(1, before, manager)]
    after, _ = strategy.aggregate_fit(1, arrange(results, drop=True), [])
    return common.parameters_to_ndarrays(before), common.parameters_to_ndarrays(after), strategy


@every_method
def test_the_models_form_is_kept_and_arrival_order_is_irrelevant(name):
    before, after, strategy = round_under_flower(name, lambda items, drop: items)
    assert list(strategy.weights) == strategy.layout.shared
    assert [(a.shape, a.dtype) for a in after] == [(a.shape, a.dtype) for a in before]
    assert not after or any((new != old).any() for new, old in zip(after, before, strict=True))
    _, reversed_order, _ = round_under_flower(name, lambda items, drop: items[::-1])
    assert [a.tobytes() for a in reversed_order] == [a.tobytes() for a in after]


@pytest.mark.parametrize("name", sampled.METHODS)
def test_a_failed_client_is_tolerated(name, monkeypatch):
    ordinary = Client.run_round

    def unlucky(self, instruction, state):
        if self.client_id == 2:
            raise OSError("the site is down")
        return ordinary(self, instruction, state)

    monkeypatch.setattr(Client, "run_round", unlucky)
    tiny.run("out", tiny.choosing(name) | {"clients_per_round": 6, "evaluation.personalise": False})
    metrics = tiny.lines("out")
    assert len(metrics) == 4 and any(
        2 in line["clients"] or len(line["clients"]) == 1 for line in metrics
    )
    for line in metrics:
        assert line.get("failed") == ([2] if 2 in line["clients"] else None)


@every_method
def test_a_run_interrupted_within_a_round_resumes_to_the_same_result(name, monkeypatch):
    overrides = tiny.choosing(name) | {"client.momentum": 0.5, "rounds": 5}
    overrides |= {"system.speed": "lognormal"} if name in ("fedbuff", "fedasync") else {}
    whole = tiny.run("whole", overrides)
    ordinary, calls, done = Client.run_round, itertools.count(), []
    alone = len(tiny.lines("whole")[3]["clients"]) == 1

    def interrupted(self, instruction, state):
        if len(done) == 3 and next(calls) == (0 if alone else 1):
            raise KeyboardInterrupt
        return ordinary(self, instruction, state)

    monkeypatch.setattr(Client, "run_round", interrupted)
    with suppress(KeyboardInterrupt):
        tiny.run("broken", overrides, on_round=done.append)
    assert len(tiny.lines("broken")) == 3
    resumed = flwr_baselines.resume("broken", progress=False)
    assert {**resumed, "wall_seconds": 0} == {**whole, "wall_seconds": 0}
    assert tiny.timeless("broken") == tiny.timeless("whole")
    assert tiny.lines("broken", "clients.jsonl") == tiny.lines("whole", "clients.jsonl")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "fedavg" else pytest.mark.slow)
        for name in registry.METHODS
        if name not in ("mimelite", *tiny.LORA)
    ],
)
def test_one_word_is_enough_to_learn_the_quickstart(name):
    overrides = {"strategy": name, "runtime.engine": "local", "rounds": 20, "evaluation.every": 0}
    if name == "fedbn":
        overrides["model"] = "lenet_norm"
    if name in ("fedsam", "qffl"):
        del overrides["rounds"]  # Their steps are shorter, so they get the quickstart's 50.
    if name == "fedasync":
        overrides["rounds"] = 200  # Each is one update, where the others have ten.
    summary = flwr_baselines.run("quickstart", "out", overrides=overrides, progress=False)
    assert (summary["test_accuracy"] or summary["personal_val_accuracy"]) > 0.5


@pytest.mark.slow
def test_mimelite_learns_the_quickstart_and_keeps_it_with_less_momentum():
    def accuracies(out, **keys):
        overrides = {"strategy": {"name": "mimelite", **keys}, "runtime.engine": "local"}
        flwr_baselines.run("quickstart", out, overrides=overrides, progress=False)
        return [line["test_accuracy"] for line in tiny.lines(out) if line["round"] % 5 == 0]

    own = accuracies("default")
    assert max(own) > 0.5
    has_collapsed = own[-1] < 0.6 * max(own)  # At this rate it overshoots, on most processors.
    assert not has_collapsed or "far below its best" in tiny.summary("default")["warnings"][-1]
    assert accuracies("less", momentum=0.5)[-1] > 0.85


@every_method
def test_each_key_that_a_method_offers_can_be_given(name):
    """A key that its class fixes for itself would fail as a repeated argument."""
    parts = {"sampler": "uniform", "filter": "loss", "weighting": "equal", "optimizer": "sgd"}
    parts |= {"concurrency": 3, "candidates": 3, "halve_at": 3}
    made = assemble(
        flwr_baselines.load_config(tiny.CONFIG, tiny.choosing(name)), torch.device("cpu")
    )
    network, topology = made.network, made.topology
    facts = {"clients": 6, "clients_per_round": 2, "seed": 0, "topology": topology}
    facts["layout"] = network.layout if name in tiny.LORA else Layout.of(network.model)
    parts["terms"] = "fedrs" if name == "fedlc" else "fedlc"
    for key, schema in catalogue.METHODS[name]["keys"].items():
        strategy = {"name": name, key: parts.get(key, schema.get("default", 0.5))}
        if key == "weighting" and "sampler" in catalogue.METHODS[name]["keys"]:
            strategy["sampler"] = "uniform"
        config = flwr_baselines.load_config(tiny.CONFIG, {"strategy": strategy}).strategy
        built = build_strategy(config, find_method(name), network.model, **facts)
        assert isinstance(built, resolve(find_method(name).strategy, name))


@every_method
def test_a_methods_files_open_with_its_equations(name):
    for package in ("strategies", "clients"):
        if importlib.util.find_spec(f"{package}.methods.{name}") and name != "centralised":
            assert re.search("[←=Σ‖]", importlib.import_module(f"{package}.methods.{name}").__doc__)


def test_cancelling_updates_give_the_same_bytes_in_any_order():
    outcomes = set()
    for order in itertools.permutations(range(3)):
        strategy, manager = FedAvg(Vector(0), clients=3), SimpleClientManager()
        data = Examples(torch.zeros(1), torch.zeros(1))
        for client_id in order:
            manager.register(
                VirtualProxy(client_id, lambda k, d=data: Client(Vector(0), d, client_id=k))
            )
        strategy.configure_fit(1, strategy.initialize_parameters(manager), manager)
        results = []
        for client_id in order:
            arrays = [torch.tensor([[1e20], [1], [-1e20]])[client_id].numpy()]
            parameters, status = (
                common.ndarrays_to_parameters(arrays),
                common.Status(common.Code.OK, ""),
            )
            results.append(
                (manager.all()[str(client_id)], common.FitRes(status, parameters, 1, {}))
            )
        outcomes.add(strategy.aggregate_fit(1, results, [])[0].tensors[0])
    assert len(outcomes) == 1


def test_the_package_exports_all_of_the_building_blocks():
    for package in map(__import__, ("clients", "partitions", "strategies")):
        for name in package.__all__:
            assert name in flwr_baselines.__all__
            assert getattr(flwr_baselines, name) is getattr(package, name)


def test_under_flowers_own_loop_ccvr_asks_its_clients_through_their_proxies():
    *_, strategy = round_under_flower("ccvr", lambda items, drop: items)
    tiny.run("out", {"strategy": "ccvr", "rounds": 1})
    calibrated = dict(strategy.model_to_score(1))
    torch.testing.assert_close(calibrated, load_file("out/model.safetensors"))
    assert not calibrated["head.weight"].allclose(strategy.weights["head.weight"])
