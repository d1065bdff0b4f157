"""Programs that the speed benchmark compares never run together, and start their work together."""

import json
from pathlib import Path

import psutil
import pytest

from benchmarks.turns import take_turns

TICKS = """
import json, pathlib, time
time.sleep(float(pathlib.Path("delay").read_text()))
ticks = [time.time()]
print("ready", flush=True)
for _ in range(150):
    time.sleep(0.005)
    ticks.append(time.time())
print(json.dumps(ticks))
"""
IN_A_CHILD = (
    f"import subprocess, sys; subprocess.run([sys.executable, '-c', {TICKS!r}], check=True)"
)


def folders(*delays):
    for number, delay in enumerate(delays):
        (folder := Path(str(number))).mkdir()
        (folder / "delay").write_text(str(delay))
        yield folder


def test_a_program_and_its_children_run_only_while_its_clock_does():
    players = take_turns(["-c", IN_A_CHILD], [*folders(0, 3)], "ready")
    early, late = ticks = [json.loads(each.output.splitlines()[-1]) for each in players]
    assert early[-1] > late[0]
    for player, own in zip(players, ticks, strict=True):
        # A signal takes a moment to arrive, so a tick may fall just past a turn's end.
        outside = [t for t in own if player.clock_at(t + 0.001) == player.clock_at(t - 0.001)]
        assert len(outside) < 15
    clocks = [each.clock_at(late[-1]) - each.clock_at(early[0]) for each in players]
    assert sum(clocks) <= late[-1] - early[0]


def test_a_failure_is_shown_and_leaves_no_program_stopped():
    before = set(psutil.Process().children())
    with pytest.raises(SystemExit, match="could not convert string to float"):
        take_turns(["-c", TICKS], [*folders(1000, "never")], "ready")
    assert set(psutil.Process().children()) <= before
