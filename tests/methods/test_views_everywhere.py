"""Unlike widths and networks in every runtime, after a resume, and in `predict`."""

from pathlib import Path

import numpy as np
import pytest
import sampled
import tiny
import torch
from processes import ROOT, ends

import flwr_baselines
from flwr_baselines.assembly.experiment import assemble

NETWORKS = {"model.per_client": ["tiny:Net", "lenet", "mlp"], "model.common_features": 16}
CASES = {
    "heterofl": {"model.widths": [1, 0.5, 0.25]},
    "fedrolex": {"model.widths": [0.5, 0.25]},
    **dict.fromkeys(("fedproto", "fedgh", "fedtgp", "feddf", "fedmd", "local_only"), NETWORKS),
    "dfedavg": {"topology": {"name": "random", "degree": 3}},
    "hierfavg": {"topology": {"name": "tree", "groups": 2}},
}
every_case = pytest.mark.parametrize("method", CASES)
sampled_cases = pytest.mark.parametrize("method", sampled.mostly_slow(CASES))


def keys(method):
    short = {"rounds": 3, "client.max_steps": 2, "partition.test": 0.2, "evaluation.every": 0}
    return tiny.choosing(method) | CASES[method] | short | {"system.speed": "lognormal"}


@sampled_cases
def test_a_resume_on_ray_gives_the_local_result(method, warm_ray):
    tiny.run("local", keys(method))
    tiny.run("out", keys(method) | {"rounds": 1})
    tiny.resume("out", rounds=3, runtime={"engine": "ray", "workers": 1})
    assert tiny.outcome("out") == tiny.outcome("local")
    assert tiny.timeless("out") == tiny.timeless("local")
    again = flwr_baselines.evaluate("out")["last"]
    assert {name: tiny.summary("local").get(name, 3) for name in again} == again


@sampled_cases
def test_over_grpc_with_a_model_left_at_each_site(method, deploy):
    deployment = deploy(keys(method))
    server, clients = deployment.server(), deployment.client("0-5", "--state", "state")
    tiny.run("local", keys(method))
    ends(server), ends(clients)
    assert tiny.outcome("out") == tiny.outcome("local")
    for found, expected in zip(tiny.timeless("out"), tiny.timeless("local"), strict=True):
        assert found == {name: pytest.approx(value, rel=1e-5) for name, value in expected.items()}
    if method != "fedproto":  # Its own model needs the client's examples.
        (folder,) = (path.parent for path in Path("state").glob("*/model.json"))
        images = np.random.default_rng(0).integers(256, size=(3, 32, 32, 1), dtype=np.uint8)
        at_site, simulated = (flwr_baselines.load(run, client=1) for run in (folder, "local"))
        assert (at_site.predict_proba(images) == simulated.predict_proba(images)).all()


@sampled_cases
def test_the_gpu_resumes_to_the_cpus_losses(method, gpu, caplog):
    overrides = keys(method) | {"rounds": 2}
    tiny.run("cpu", overrides)
    tiny.run("gpu", overrides | {"rounds": 1, "runtime": {"device": gpu, "lanes": 2}})
    tiny.resume("gpu", rounds=2)
    assert tiny.outcome("gpu")[2] == pytest.approx(tiny.outcome("cpu")[2], rel=0.1)
    assert ("copies of one network" in caplog.text) == ("topology" not in CASES[method])


@every_case
def test_each_clients_own_model_predicts_its_test_score(method):
    config = flwr_baselines.load_config(tiny.CONFIG, keys(method))
    flwr_baselines.run(config, "out", progress=False)
    made = assemble(config, torch.device("cpu"))
    for row, share in list(
        zip(tiny.lines("out", "clients.jsonl"), made.partition.clients, strict=True)
    )[:3]:
        images, labels = (made.dataset.arrays[name][share.test] for name in ("x_train", "y_train"))
        chances = flwr_baselines.load("out", client=row["client"]).predict_proba(images)
        loss = -np.log(chances[np.arange(len(labels)), labels]).mean()
        assert loss == pytest.approx(row["test_loss"], rel=1e-4)


def test_the_manuals_method_sends_each_client_its_own_model():
    manual = (ROOT / "docs/how-to/extending.md").read_text("utf-8")
    (example,) = (code for code in manual.split("```") if "class HalfOwn" in code)
    Path("half_own.py").write_text(example.removeprefix("python"))
    short = {"rounds": 3, "client.max_steps": 2, "evaluation.every": 0}
    overrides = short | {"strategy": "half_own:HalfOwn"}
    summary = tiny.run("whole", overrides)
    tiny.run("resumed", overrides | {"rounds": 2})
    tiny.resume("resumed", rounds=3)
    assert tiny.outcome("resumed") == tiny.outcome("whole")
    assert summary["weights_sha256"] != tiny.weights_hash("fedavg", short | {"strategy": "fedavg"})
    last, other = tiny.lines("whole")[-1]["clients"][:2]
    models = [flwr_baselines.load("whole", client=each).model for each in (last, other, None)]
    assert len({next(model.parameters()).sum().item() for model in models}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@every_case
def test_each_learns_the_quickstart_with_its_defaults(method, seed):
    overrides = {"strategy": method, "seed": seed, "runtime.engine": "local", "evaluation.every": 0}
    if "model.per_client" in CASES[method]:
        overrides["model.per_client"] = ["lenet", "mlp"]
    elif "model.widths" in CASES[method]:
        overrides["model.widths"] = [1, 0.5, 0.25]
    summary = flwr_baselines.run("quickstart", "out", overrides=overrides, progress=False)
    print(method, seed, summary["test_accuracy"], summary.get("personal_val_accuracy"))
    assert (summary["test_accuracy"] or summary["personal_val_accuracy"]) > 0.7
