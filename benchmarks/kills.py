"""Kill a run at random moments, resume it each time, and compare it with an undisturbed one."""

import argparse
import json
import multiprocessing
import os
import random
import socket
import sys
import time
from contextlib import chdir
from itertools import product
from multiprocessing.process import BaseProcess
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.kill_cases import CASES, SIMULATION_ONLY, write_inputs
from benchmarks.watch import scratch
from flwr_baselines import cli
from flwr_baselines.config.loader import load_config
from flwr_baselines.storage.folder import RunFolder

# A checkpoint is nearly always being written.
_COMMON = {"evaluation.every": 5, "checkpoint.every": 2, "runtime.device": "cpu"}
_ROUNDS_PER_KILL = 4
_LAST_ROUNDS = 12
_PATIENCE_SECONDS = 300

# Each process is forked from one that has imported these, which saves seconds after every kill.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["flwr_baselines.cli", "flwr_baselines.deployment.commands", "peft", "torch._dynamo"]
)


class Program:
    """One command of ours, which is started again whenever it is killed."""

    def __init__(self, arguments: list[str], log: Path) -> None:
        self._arguments, self.log = arguments, log
        self.process = self._start()

    def _start(self) -> BaseProcess:
        process = _PROCESSES.Process(target=_run_command, args=(self._arguments, self.log))
        process.start()
        return process

    def kill(self) -> bool:
        """Returns whether the process was still running."""
        self.process.kill()
        self.process.join()
        return (self.process.exitcode or 0) < 0

    def restart(self) -> None:
        self.process = self._start()


def _run_command(arguments: list[str], log: Path) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv[1:] = arguments
    cli.main()


def start(config: str, out: str, engine: str) -> list[Program]:
    """The process that writes the run folder comes first. Over gRPC, two sites follow it."""
    log, common = Path(f"{out}.log"), [config, "--out", out, "--resume"]
    if engine != "grpc":
        return [Program([*common, "--set", f"runtime.engine={engine}"], log)]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--address", f"127.0.0.1:{probe.getsockname()[1]}"]
    site = ["client", config, *address, "--state", f"{out}-sites", "--id"]
    clients = load_config(config).partition.clients
    commands = [["server", *common, *address], [*site, "0-2"], [*site, f"3-{clients - 1}"]]
    return [Program(command, log) for command in commands]


def wait_for_round(number: int, out: RunFolder, writer: Program) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not out.metrics_file.exists() or out.metrics_file.read_bytes().count(b"\n") < number:
        if writer.process.exitcode or time.monotonic() > deadline:
            raise RuntimeError(f"{out.path} did not reach round {number}")
        time.sleep(0.002)


def run(config: str, out: RunFolder, engine: str, moments: list[tuple[int, float]]) -> int:
    """Runs to the end, and kills one of the run's processes at each moment.

    A moment is a round, and the seconds to wait after it. Returns how many kills met a process
    that was still running.
    """
    programs, met = start(config, str(out.path), engine), 0
    writer, rng = programs[0], random.Random(repr(moments))
    try:
        for number, seconds in moments:
            if number:
                wait_for_round(number, out, writer)
            time.sleep(seconds)
            victim = rng.choice(programs)
            met += victim.kill()
            victim.restart()
        writer.process.join(_PATIENCE_SECONDS)
        if writer.process.exitcode != 0:
            raise RuntimeError(f"{out.path} did not finish")
    except RuntimeError as error:
        sys.exit(f"{writer.log.read_text()}\n{error}")
    finally:
        for program in programs:
            program.kill()
    return met


def random_moments(
    undisturbed: RunFolder, kills: int, rng: random.Random
) -> list[tuple[int, float]]:
    """The first kill falls while the run is set up, and the others within random rounds."""
    lines = undisturbed.metrics()
    round_seconds = median(line["seconds"] for line in lines)
    rounds = sorted(rng.sample(range(1, len(lines) - _LAST_ROUNDS + 1), kills - 1))
    return [(0, rng.uniform(0, 1)), *((k, rng.uniform(0, 2 * round_seconds)) for k in rounds)]


def outcome(folder: RunFolder) -> dict[str, Any]:
    """Everything that a kill must leave as it is, by a name for the message."""
    summary = folder.summary()
    found = {
        f"{key} in line {number}": value
        for number, line in enumerate(folder.metrics(), 1)
        for key, value in line.items()
        if key != "seconds"
    }
    found |= {key: summary.get(key) for key in ("weights_sha256", "states_sha256", "best")}
    return found | {"clients.jsonl": folder.clients_file.read_text()}


def check(case: str, engine: str, kills: int, rng: random.Random) -> None:
    config = f"{case}.yaml"
    rounds = _ROUNDS_PER_KILL * kills + _LAST_ROUNDS
    Path(config).write_text(json.dumps(CASES[case] | _COMMON | {"rounds": rounds}))
    # A deployment's scores differ from a simulation's in their last bits, so it has its own twin.
    twin_engine = "grpc" if engine == "grpc" else "local"
    undisturbed = RunFolder(Path(f"{case}-{twin_engine}"))
    if not undisturbed.path.exists():
        run(config, undisturbed, twin_engine, [])
    killed = RunFolder(Path(f"{case}-{engine}-killed"))
    met = run(config, killed, engine, random_moments(undisturbed, kills, rng))
    found, expected = outcome(killed), outcome(undisturbed)
    if differing := [key for key in expected | found if found.get(key) != expected.get(key)]:
        details = (f"{key}: {found.get(key)}, not {expected.get(key)}" for key in differing[:10])
        log = Path(f"{killed.path}.log").read_text()
        sys.exit("\n".join([log, f"{case}, {engine}: the kills have changed the run", *details]))
    result = f"{met} kills, then the same hashes and the same {rounds} metrics lines"
    print(f"{case}, {engine}: {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="for each case and each engine")
    parser.add_argument("--cases", nargs="+", default=["scaffold"], choices=[*CASES, "all"])
    engines = ["local", "ray", "grpc"]
    parser.add_argument("--engines", nargs="+", default=engines[:2], choices=engines)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fedbuff", action="store_true", help="short for --cases fedbuff")
    options = parser.parse_args()
    cases = ["fedbuff"] if options.fedbuff else options.cases
    rng = random.Random(options.seed)
    with scratch() as folder, chdir(folder):
        write_inputs(folder)
        for case, engine in product(CASES if "all" in cases else cases, options.engines):
            if engine == "grpc" and case in SIMULATION_ONLY:
                print(f"{case}, {engine}: left out, since it is for simulation only")
            else:
                check(case, engine, options.kills, rng)


if __name__ == "__main__":
    main()
