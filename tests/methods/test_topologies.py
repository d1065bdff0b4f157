"""DFedAvg and HierFAVG against plain PyTorch loops with unequal clients, and their graphs."""

import math
from pathlib import Path

import networkx
import numpy as np
import pytest
import tiny
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from safetensors.torch import load_file
from test_unlike_networks import DENSE, Setting, sgd
from torch.nn import functional

import flwr_baselines
from flwr_baselines import Graph, InputError
from flwr_baselines.assembly.building.topology import build_topology

EDGES = [(0, 1), (1, 2), (1, 3), (2, 3)]
MODEL_BYTES = 4 * (65 * 7 + 8 * 10)


def logits(w, x):
    hidden = functional.linear(x.flatten(1), w["first.weight"], w["first.bias"]).tanh()
    return functional.linear(hidden, w["last.weight"], w["last.bias"])


def trained(w, x, y):
    return sgd(w, lambda own: functional.cross_entropy(logits(own, x), y))


def mean(models, weights):
    return {
        n: sum(w * m[n] for m, w in zip(models, weights, strict=True)) / sum(weights)
        for n in models[0]
    }


def matrix(graph):
    rows = map(graph.mixing_weights, everyone := range(len(graph.neighbours)))
    return np.array([[row.get(j, 0) for j in everyone] for row in rows])


def test_dfedavg_agrees_with_a_plain_loop():
    Path("edges.txt").write_text("".join(f"{i} {j}\n" for i, j in EDGES))
    run = Setting({"strategy": "dfedavg", "topology": "edges.txt", "model": DENSE})
    # The degrees are 1, 3, 2 and 2.
    mixing = np.array([[9, 3, 0, 0], [3, 3, 3, 3], [0, 3, 5, 4], [0, 3, 4, 5]]) / 12
    x = [run.start] * 4
    for cohort in run.cohorts:
        z = [trained(x[k], *run.train[k]) if k in cohort else x[k] for k in range(4)]
        x = [mean(z, row) for row in mixing]

    centre = mean(x, [1] * 4)
    torch.testing.assert_close(load_file("out/model.safetensors"), centre)
    for k in range(4):
        torch.testing.assert_close(
            dict(flwr_baselines.load("out", client=k).model.state_dict()), x[k]
        )
    squares = sum((own[n] - centre[n]).square().sum().item() for own in x for n in centre)
    last = tiny.lines("out")[-1]
    assert last["consensus_distance"] == pytest.approx(math.sqrt(squares / 4), rel=1e-4)
    assert (last["bytes_up"], last["bytes_down"]) == (2 * len(EDGES) * MODEL_BYTES, 0)
    losses = [
        functional.cross_entropy(logits(w, own[0]), own[1], reduction="none")
        for w, own in zip(x, run.own_test, strict=True)
    ]
    assert last["personal_test_loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)


def test_a_complete_graph_is_equal_weight_fedavg():
    everyone = {"clients_per_round": 6}
    tiny.run("out", everyone | {"strategy": "dfedavg", "topology": "complete"})
    tiny.run("fedavg", everyone | {"strategy.weighting": "equal"})
    torch.testing.assert_close(
        *(load_file(f"{out}/model.safetensors") for out in ("out", "fedavg"))
    )
    assert tiny.lines("out")[-1]["consensus_distance"] == 0


def test_no_edges_give_local_training_and_a_warning(caplog):
    found = tiny.run("out", {"strategy": "dfedavg", "topology": {"name": "random", "degree": 0}})
    alone = tiny.run("alone", {"strategy": "local_only"})
    assert found["personal_val_loss"] == alone["personal_val_loss"]
    assert "disconnected: its 6 parts" in caplog.text and "disconnected" in found["warnings"][0]


@pytest.mark.parametrize("n", [3, 4, 9])
def test_a_ring_has_weights_of_a_third_and_the_known_second_eigenvalue(n):
    mixing = matrix(Graph.ring(n))
    assert {*mixing.ravel()} <= {0, 1 / 3}
    assert np.linalg.eigvalsh(mixing)[-2] == pytest.approx((1 + 2 * math.cos(2 * math.pi / n)) / 3)


@given(st.lists(st.tuples(*[st.integers(0, 6)] * 2)))
def test_mixing_keeps_the_mean_on_any_graph(edges):
    mixing = matrix(Graph.of_edges(7, edges))
    assert np.allclose(mixing, mixing.T) and np.allclose(mixing.sum(0), 1) and (mixing >= 0).all()


@given(st.integers(1, 12), st.integers(0, 11), st.integers(0, 9))
def test_a_random_graph_has_its_degree_and_follows_from_the_seed(clients, degree, seed):
    assume(degree < clients and degree * clients % 2 == 0)
    graph = Graph.random(clients, degree, seed)
    assert {len(own) for own in graph.neighbours} == {degree}
    assert graph == Graph.random(clients, degree, seed)


def test_a_file_of_edges_reads_as_people_write_it():
    import pandas as pd

    networkx.write_edgelist(networkx.Graph(EDGES), "networkx.txt")
    Path("both.csv").write_text(
        "# links\nsource;target\n0;1\n1;0\n1;2\n\n3;1\n2;3 # last\n", "utf-16"
    )
    pd.DataFrame(EDGES, columns=["from", "to"]).to_excel("sheet.xlsx", index=False)
    np.savetxt("numpy.txt", EDGES, header="Links of 2024\nfrom to", comments="")
    for name in ("networkx.txt", "both.csv", "sheet.xlsx", "numpy.txt"):
        assert build_topology(name, 4, 0) == Graph.of_edges(4, EDGES)
    Path("error.csv").write_text("0,1\n#N/A,2\n")
    with pytest.raises(InputError, match="row 2: expected the ids of two clients"):
        build_topology("error.csv", 4, 0)


@pytest.mark.parametrize("method", [flwr_baselines.DFedAvg, flwr_baselines.HierFAvg])
@pytest.mark.parametrize("part", [{"filter": "loss"}, {"optimizer": "adam"}])
def test_a_part_that_would_have_no_effect_is_refused_in_python_too(method, part):
    with pytest.raises(ValueError, match=f"takes no {next(iter(part))}"):
        method(tiny.start_model(), clients=4, clients_per_round=2, **part)


def test_a_changed_graph_is_noticed_on_a_resume():
    Path("e.txt").write_text("0 1")
    tiny.run("out", {"strategy": "dfedavg", "topology": "e.txt", "rounds": 1})
    Path("e.txt").write_text("0 2")
    with pytest.raises(InputError, match="the topology has changed"):
        tiny.resume("out", rounds=2)


def test_damaged_models_of_the_clients_give_way_to_the_checkpoint_before(caplog):
    overrides = {"strategy": "dfedavg", "checkpoint.every": 1}
    tiny.run("out", overrides | {"rounds": 2})
    Path("out/checkpoint/models-00000002-0.bin").write_bytes(b"cut")
    assert tiny.resume("out", rounds=4)["weights_sha256"] == tiny.weights_hash("whole", overrides)
    assert "A checkpoint is damaged" in caplog.text
    assert len(list(Path("out/checkpoint").glob("*.bin"))) == 2


def test_the_own_models_of_many_clients_are_spread_over_files(monkeypatch):
    expected = tiny.run("one", {"strategy": "dfedavg"})
    monkeypatch.setattr("flwr_baselines.trained.own_models._BYTES_IN_A_FILE", 1)
    assert tiny.weights_hash("many", {"strategy": "dfedavg"}) == expected["weights_sha256"]
    assert len(list(Path("many").glob("own-models*"))) == 6
    torch.testing.assert_close(
        *(flwr_baselines.load(out, client=4).model.state_dict() for out in ("one", "many"))
    )


def test_hierfavg_agrees_with_a_plain_loop():
    tree = {"topology": {"name": "tree", "groups": 2}, "model": DENSE, "clients_per_round": 2}
    run = Setting(tree | {"strategy": {"name": "hierfavg", "edge_rounds": 2}, "rounds": 5})
    edges, counted = [run.start] * 2, [0, 0]
    for number, (cohort, line) in enumerate(zip(run.cohorts, tiny.lines("out"), strict=True), 1):
        for e in {k % 2 for k in cohort}:
            sizes = {k: len(run.train[k][1]) for k in cohort if k % 2 == e}
            edges[e] = mean([trained(edges[e], *run.train[k]) for k in sizes], sizes.values())
            counted[e] += sum(sizes.values())
        cloud, up, down = mean(edges, counted), 2, 2
        if number % 2 == 0:
            edges, up, down, counted = [cloud] * 2, 2 + np.count_nonzero(counted), 4, [0, 0]
        assert (line["bytes_up"], line["bytes_down"]) == (up * MODEL_BYTES, down * MODEL_BYTES)
    torch.testing.assert_close(load_file("out/model.safetensors"), cloud)


@pytest.mark.parametrize(("groups", "edge_rounds"), [(3, 1), (6, 1), (1, 2)])
def test_one_edge_round_or_one_edge_server_gives_fedavg(groups, edge_rounds):
    tree = {"topology": {"name": "tree", "groups": groups}, "strategy.edge_rounds": edge_rounds}
    tiny.run("out", tree | {"strategy": "hierfavg"})
    tiny.run("fedavg")
    torch.testing.assert_close(
        *(load_file(f"{out}/model.safetensors") for out in ("out", "fedavg"))
    )


@pytest.mark.parametrize(
    ("strategy", "topology", "message"),
    [
        ("fedavg", "ring", "fedavg has one server"),
        ("dfedavg", "tree", "a tree is for hierfavg"),
        ("hierfavg", "ring", "a graph is for dfedavg"),
        ("dfedavg", "rng", r"did you mean ring\?"),
        ("dfedavg", {"name": "ring", "degree": 2}, "topology.degree: ring takes no such key"),
        ("dfedavg", {"name": "random", "degree": 6}, "cannot have 6 neighbours each"),
        ("hierfavg", {"name": "tree", "groups": 7}, "more than the 6 clients"),
        ("dfedavg", "none.txt", "there is no .*none.txt"),
        ("dfedavg", "far.txt", "row 2: there is no client 6"),
        ("dfedavg", "weighted.txt", "row 1: expected the ids of two clients"),
        ("dfedavg", "names.txt", "expected the ids of two clients"),
    ],
)
def test_what_cannot_work_is_refused(strategy, topology, message):
    for name, text in {"far": "0 1\n5 6", "weighted": "0 1 0.5", "names": "a b\nb c"}.items():
        Path(f"{name}.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        tiny.run("out", {"strategy": strategy, "topology": topology})
