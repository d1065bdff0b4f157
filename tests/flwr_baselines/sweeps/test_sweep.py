import csv
import json
import re
import statistics
from pathlib import Path

import pytest
import tiny
import yaml
from processes import alive, command, started, wait_until

import flwr_baselines
from flwr_baselines import InputError, RunError, registry
from flwr_baselines.config.recipes import recipes
from flwr_baselines.sweeps.plan import read_plan
from flwr_baselines.sweeps.runner import list_cells

SWEEP = {
    "base": "base.yaml",
    "seeds": [0, 1],
    "tune_seeds": [0],
    "variants": {
        "FedAvg": {"tune": {"client.lr": [0.001, 0.2, 1e30]}, "client.weight_decay": 0.01},
        "FedCM": {"strategy": "fedcm"},
    },
}


def write_sweep(sweep=SWEEP, base=None):
    tiny.write_config("base.yaml", base)
    Path("s.yaml").write_text(yaml.safe_dump(sweep, sort_keys=False))
    return "s.yaml"


def sweep(out, **options):
    return flwr_baselines.sweep("s.yaml", out, progress=False, **options)


def results(out):
    with Path(out, "results.csv").open() as file:
        return [{k: v for k, v in row.items() if "wall" not in k} for row in csv.DictReader(file)]


def summaries(out, pattern):
    return [
        json.loads(path.read_text()) for path in sorted(Path(out).glob(f"{pattern}/summary.json"))
    ]


@pytest.mark.slow
def test_a_killed_sweep_ends_with_the_table_of_an_uninterrupted_one():
    write_sweep(base={"rounds": 12, "checkpoint.every": 2})
    with started("sweep", "s.yaml", "--out", "killed", "--jobs", 2) as process:
        wait_until(
            lambda: list(Path("killed").glob("FedCM*/checkpoint/manifest-*[246].json")), process
        )
        family = process.children(recursive=True)
        process.kill()
        wait_until(lambda: not alive(family))
    assert "unfinished" in str(flwr_baselines.report("killed", "early", progress=False))
    stamps = {path: path.stat().st_mtime_ns for path in Path("killed").glob("*/summary.json")}
    sweep("killed")
    assert stamps and all(path.stat().st_mtime_ns == stamp for path, stamp in stamps.items())
    # Shard 1 has three of the first five runs, and one of those diverges.
    for shard in (1, 2):
        sweep("whole", shard=(shard, 2))
        assert len(summaries("whole", "*")) == {1: 2, 2: 5}[shard]
    assert results("killed") == results("whole")

    tuned, bandit = results("whole")
    tried = {lr: summaries("whole", f"FedAvg,client.lr={lr},seed=0*")[0] for lr in (0.001, 0.2)}
    assert float(tuned["client.lr"]) == max(tried, key=lambda lr: tried[lr]["val_accuracy"])
    assert len(list(Path("whole").glob("FedAvg*1e+30*/diverged.txt"))) == 1
    patterns = [f"FedAvg,client.lr={tuned['client.lr']},*", "FedCM*"]
    for row, pattern in zip((tuned, bandit), patterns, strict=True):
        runs, folders = summaries("whole", pattern), sorted(Path("whole").glob(pattern))
        tested = [
            [m["test_accuracy"] for m in tiny.lines(f) if "test_accuracy" in m] for f in folders
        ]
        worst = [
            min(sum(c["correct"]) / sum(c["examples"]) for c in tiny.lines(f, "clients.jsonl"))
            for f in folders
        ]
        expected = {
            "test_accuracy": [run["test_accuracy"] for run in runs],
            "best_test_accuracy": [run["best"]["test_accuracy"] for run in runs],
            "last5_test_accuracy": [statistics.mean(own[1:]) for own in tested],
            "worst_decile_accuracy": worst,
        }
        for name, values in expected.items():
            assert float(row[f"{name}_mean"]) == pytest.approx(statistics.mean(values))
            assert float(row[f"{name}_std"]) == pytest.approx(statistics.stdev(values))
        reached = [
            2 * (i + 1)
            for i, pair in enumerate(zip(*tested, strict=True))
            if sum(pair) / 2 >= float(tuned["test_accuracy_mean"])
        ]
        assert row["rounds_to_target"] == str(reached[0] if reached else "")
        if reached:
            assert (
                float(row["bytes_to_target"])
                == 2 * reached[0] * tiny.lines(folders[0])[0]["bytes_up"]
            )
            assert float(row["speed_up"]) == int(tuned["rounds_to_target"]) / reached[0]

    # Both methods saw the same data, although only one needs a server set.
    for seed in (0, 1):
        assert len({run["partition_sha256"] for run in summaries("whole", f"*seed={seed}*")}) == 1


def test_changed_settings_or_code_are_never_passed_off_as_current():
    Path("edited.py").write_text("from tiny import Net")
    write_sweep({"base": "base.yaml"}, {"model": "edited:Net", "rounds": 1})
    first = sweep("out")
    assert sweep("out", overrides={"checkpoint.every": 5}) == first
    changed = sweep("out", overrides={"client.lr": 0.5})
    assert changed[0]["test_loss_mean"] != first[0]["test_loss_mean"]
    Path("edited.py").write_text("from tiny import Net  # changed")
    sweep("out")
    assert len(summaries("out", "*")) == 3


@pytest.mark.slow
def test_runs_take_turns_on_one_ray_and_a_diverged_one_is_a_marked_cell():
    grid = {"base": "base.yaml", "grid": {"client.lr": [1e30, 0.05]}}
    write_sweep(grid, {"runtime": {"engine": "ray", "workers": 1}, "client.weight_decay": 1})
    diverged, sound = sweep("out")
    assert (diverged["status"], diverged["test_accuracy_mean"]) == ("1 of 1 diverged", None)
    assert sound["test_loss_mean"] == tiny.run("local", {"client.weight_decay": 1})["test_loss"]


def test_later_layers_win_and_sections_come_before_dotted_keys():
    variant = {
        "strategy.lr": 0.5,
        "strategy": "fedadam",
        "rounds": 2,
        "client": {"lr": 1, "epochs": 7},
    }
    layers = {"grid": {"rounds": [3], "client.epochs": [8]}, "tune": {"client.lr": [2, 3]}}
    write_sweep({"base": "fedavgm", "variants": {"v": variant}, **layers})
    config = read_plan("s.yaml", {"client.batch_size": 9}).rows[0].candidates[1].config
    assert config.strategy.model_dump() == {"name": "fedadam", "lr": 0.5}
    assert (config.rounds, config.client.epochs, config.client.lr, config.client.batch_size) == (
        3,
        8,
        3,
        9,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: [1]", r"s.yaml:2: seed: unknown key; did you mean seeds\?"),
        ("seeds: 3", r"s.yaml:2: seeds: expected a list"),
        ("seeds: [1, 01]", "has a seed twice"),
        ("grid:\n  client.lr: [0.1, -1]", r"s.yaml:3: client.lr: must be above 0"),
        ("grid:\n  client.lr: [0,1]", r"s.yaml:3: client.lr: must be above 0"),
        ("grid: {client: {lr: [1]}}", "write inner keys as client.KEY"),
        ("variants:\n  A: {}\n  B:\n    strategy.beta1: 0.5", r"s.yaml:5: .* \(in the variant B\)"),
        ("variants:\n  A: {}\n  B: {strategy.sampler: ucb}", r"no reward.*\(in B\)"),
        ("grid: {model: [cnn, lenet], model.name: [vgg11]}", "grid.model: changes nothing"),
        ("variants: {A: fedadam}", "such as {strategy: fedadam}"),
        (
            "variants: {A: {partition.holdout: 0}}\ntune: {client.lr: [1, 2]}",
            "tune needs validation",
        ),
        (f"tune_seeds: {[*range(300)]}\ntune: {{rounds: {[*range(1, 101)]}}}", "30,000 cells"),
        ("report: {baseline: Nobody}", "there is no variant Nobody"),
        (
            f"seeds: {[*range(200)]}\ngrid: {{rounds: {[*range(1, 100)]}}}",
            "19,800 cells; the limit",
        ),
    ],
    ids=lambda value: value[:25],
)
def test_every_cell_is_checked_before_the_first_starts(text, message):
    tiny.write_config("base.yaml")
    Path("s.yaml").write_text(f"base: base.yaml\n{text}")
    with pytest.raises(InputError, match=message):
        sweep("out")
    assert not Path("out").exists()


def test_a_dry_run_lists_the_cells_and_writes_nothing():
    result = command("sweep", write_sweep(), "--dry-run", "--out", "out")
    assert result.stdout.splitlines()[-4:] == [
        "FedAvg,seed=1 with the winning values",
        "FedCM,seed=0",
        "FedCM,seed=1",
        "6 runs",
    ]
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "name",
    [
        n
        for n, path in recipes().items()
        if "variants:" in path.read_text() and not re.search("leaf|^tune:", path.read_text(), re.M)
    ],
)
def test_every_shipped_sweep_passes_a_dry_run_without_its_data(name):
    plan = read_plan(name, {})
    assert len(list_cells(plan)) == len(plan.rows) * len(plan.seeds) >= 4


@pytest.mark.parametrize("name", ["papers/leaderboard", "papers/leaderboard-small"])
def test_the_leaderboard_tunes_every_method_for_one_network_and_one_server(name):
    plan = read_plan(name, {})
    apart = [registry.METHODS_BY_KIND[kind] for kind in ("LoRA", "Unlike networks", "Topologies")]
    expected = [name for name in registry.METHODS if name not in " ".join(apart).split()]
    assert [row.candidates[0].config.strategy.name for row in plan.rows] == expected
    assert {len(row.candidates) for row in plan.rows} == {3}
    for row in plan.rows:
        assert row.candidates[0].config.partition == plan.rows[0].candidates[0].config.partition
    # One rate is enough to show that each can be built.
    assert len(list_cells(read_plan(name, {"client.lr": 0.1}))) == len(plan.rows) * len(plan.seeds)


@pytest.mark.slow
def test_a_killed_job_costs_only_its_own_cell():
    variants = {"doomed": {"client": "own_code:Doomed"}, "a": {}, "b": {"client.lr": 0.1}}
    write_sweep({"base": "base.yaml", "variants": variants})
    Path("doom").touch()
    with pytest.raises(RunError, match=r"1 runs broke off.*doomed,seed=0: its process was killed"):
        sweep("out", jobs=2)
    assert [row["status"] for row in results("out")] == ["1 of 1 unfinished", *["finished"] * 2]
