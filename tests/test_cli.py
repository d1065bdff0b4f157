import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import tiny
from processes import PROGRAM, command

from flwr_baselines import registry


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--help"], 0, "resume"),
        (["run", "--help"], 0, "--set"),
        (["list"], 0, "dirichlet_per_class"),
        (["quickstart", "--set", "rouds=5"], 2, "error: --set: rouds: unknown key; did you mean"),
        (["quickstart", "--set", "strategy.momentum=0.5"], 2, "fedavg takes no momentum"),
        (["quickstart", "--set", "rounds"], 2, "expected KEY=VALUE"),
        (["quickstart", "--epochs=5"], 2, "use --set rounds=VALUE"),
        (["quickstrat"], 2, "did you mean quickstart?"),
        (["--fed_type=fedavg", "--seed", "1"], 2, "use --set seed=VALUE"),
        (["resume", "nowhere"], 2, "nowhere holds no run"),
        (["partition", "quickstart"], 2, "--out"),
    ],
)
def test_help_and_errors_come_before_torch_is_imported(arguments, status, text):
    result = command(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imports = [line for line in result.stderr.splitlines() if line.startswith("import time:")]
    message = [line for line in result.stderr.splitlines() if line not in imports]
    assert not {line.split()[-1] for line in imports} & {"torch", "ray", "flwr", "numpy"}
    assert result.returncode == status and len(message) == (status == 2)
    assert text in (message[0] if status else result.stdout)


def test_list_names_every_method_and_model():
    assert {*registry.METHODS, *registry.MODELS} <= set(
        command("list").stdout.replace(",", "").split()
    )


def test_the_flag_form_trains_prints_plain_lines_and_can_be_evaluated():
    flags = "--fed_type=FedAvgM --epochs 2 --dataset=digits --model=lenet --num_clients=10"
    result = command(*flags.split(), "--set", "runtime=local", "--out", "out")
    assert (result.returncode, result.stderr) == (0, "")
    assert "round 2/2" in result.stdout and "\x1b" not in result.stdout
    assert result.stdout.endswith("are in out\n")
    scores = json.loads(command("evaluate", "out").stdout)
    assert scores["last"]["test_accuracy"] == tiny.lines("out")[-1]["test_accuracy"]


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    arguments = [*PROGRAM, tiny.write_config("c.yaml")]
    with subprocess.Popen(arguments, stdout=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while block := os.read(ours, 4096):
                shown += block
    os.close(ours)
    assert process.returncode == 0
    assert all(part in shown.decode() for part in ("━", "round 4/4", "test ", " left", "runs/c-"))


def test_the_partition_command_writes_what_a_run_would_use():
    result = command("partition", tiny.write_config("c.yaml"), "--out", "split")
    assert result.returncode == 0 and "6 clients" in result.stdout
    assert sorted(path.name for path in Path("split").iterdir()) == [
        "partition.json",
        "partition.png",
    ]
    tiny.run("out")
    assert Path("split/partition.json").read_bytes() == Path("out/partition.json").read_bytes()
    assert command("partition", "c.yaml", "--out", "out").returncode == 2


def test_a_run_that_fails_exits_1_with_one_line():
    result = command(tiny.write_config("c.yaml", {"client": {"lr": 1e30, "weight_decay": 1}}))
    assert result.returncode == 1
    assert result.stderr.startswith("error: round 1") and result.stderr.count("\n") == 1


def test_a_module_that_shadows_ours_is_named():
    Path("strategies.py").touch()
    script = "from flwr_baselines import FedAvg"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "strategies.py shadows the `strategies` package" in result.stderr
