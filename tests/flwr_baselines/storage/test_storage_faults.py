"""Damaged checkpoints, a full disk, and data that has changed under a run."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import flwr_baselines
from flwr_baselines import InputError, RunError, StateStore
from flwr_baselines.datasets.images.digits import digits


@pytest.mark.parametrize(
    "victim", ["manifest-*4.json", "model-*4.*", "state-*4.*", "clients/*/4.*"]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(victim, caplog):
    overrides = {"strategy": "scaffold", "checkpoint.every": 1}
    tiny.run("out", overrides)
    assert len(list(Path("out/checkpoint").glob("manifest-*"))) == 2
    file = next(Path("out/checkpoint").glob(victim))
    raw = bytearray(file.read_bytes())
    raw[-9] ^= 1
    file.write_bytes(raw)
    expected = tiny.weights_hash("whole", {**overrides, "rounds": 6})
    assert tiny.resume("out", rounds=6)["weights_sha256"] == expected
    assert "damaged" in caplog.text and tiny.timeless("out") == tiny.timeless("whole")


def test_with_no_whole_checkpoint_the_metrics_are_not_thrown_away():
    tiny.run("out")
    for manifest in Path("out/checkpoint").glob("manifest-*"):
        manifest.write_text("")
    with pytest.raises(InputError, match="no whole checkpoint"):
        tiny.resume("out", rounds=6)
    assert len(tiny.lines("out")) == 4


def test_a_checkpoint_writes_only_the_client_states_that_changed():
    overrides = {"strategy": "scaffold", "clients_per_round": 2, "rounds": 6}
    tiny.run("out", overrides)

    def stamps():
        return {p: p.stat().st_mtime_ns for p in Path("out/checkpoint/clients").glob("*/*")}

    before = stamps()
    tiny.resume("out", rounds=7)
    written = {path for path, stamp in stamps().items() if before.get(path) != stamp}
    assert sorted(int(path.parent.name) for path in written) == tiny.lines("out")[-1]["clients"]


def test_when_every_client_diverges_the_last_good_round_stays():
    with pytest.raises(RunError, match=r"round \d: every client failed.*lower client\.lr"):
        tiny.run("out", {"client.lr": 1e30, "client.weight_decay": 1})
    assert flwr_baselines.evaluate("out")["last"]["round"] == len(tiny.lines("out"))


@pytest.mark.parametrize("victim", ["state-00000003", "3.partial"])
def test_a_full_disk_ends_the_run_with_the_cause_and_spares_the_checkpoint(victim, monkeypatch):
    overrides = {"strategy": "scaffold", "checkpoint.every": 1}
    write, full = Path.write_bytes, []

    def fill_up(path, content):
        if full or victim in path.name:
            full.append(write(path, content[:10]))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, content)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(Path, "write_bytes", fill_up)
        tiny.run("out", overrides)
    assert tiny.resume("out")["weights_sha256"] == tiny.weights_hash("whole", overrides)


def test_changed_data_is_refused_and_other_versions_warn(caplog):
    arrays = dict(digits().arrays)
    np.savez("data.npz", **arrays)
    tiny.run("out", {"data": {"name": "npz", "root": "data.npz"}})
    file = Path("out/provenance.json")
    file.write_text(file.read_text().replace(f'"numpy": "{np.__version__}"', '"numpy": "0.1"'))
    Path("data.npz").rename("moved.npz")
    tiny.resume("out", **{"rounds": 5, "data.root": "moved.npz"})
    assert f"numpy 0.1, now {np.__version__}" in caplog.text
    np.savez("moved.npz", **arrays | {"x_train": 255 - arrays["x_train"]})
    with pytest.raises(InputError, match="the data is not what the run in out began on"):
        tiny.resume("out", rounds=6)


@pytest.mark.parametrize(
    "overrides",
    [{"client": "own_code:Greedy"}, {"client": "own_code:Greedy", "runtime": "ray"}],
)
def test_the_cpu_allocators_refusal_is_out_of_memory(overrides):
    with pytest.raises(RunError, match=r"^out of memory \(can't allocate memory: you tried"):
        tiny.run("out", overrides)


@pytest.fixture
def synced(monkeypatch):
    """What was synced and what was renamed into place, in order."""
    events, fsync, replace = [], os.fsync, Path.replace

    def noted_fsync(descriptor):
        events.append(("sync", Path(f"/proc/self/fd/{descriptor}").resolve()))
        fsync(descriptor)

    def noted_replace(path, target):
        events.append(("name", Path(target).resolve()))
        return replace(path, target)

    monkeypatch.setattr(os, "fsync", noted_fsync)
    monkeypatch.setattr(Path, "replace", noted_replace)
    return events


def test_a_states_folders_are_synced_before_a_manifest_names_it(synced):
    tiny.run("out", {"strategy": "scaffold", "rounds": 1})
    named = synced.index(("name", Path("out/checkpoint/manifest-00000001.json").resolve()))
    states = list(Path("out/checkpoint/clients").resolve().glob("*/1.safetensors"))
    for state in states:
        between = synced[synced.index(("name", state)) : named]
        assert {("sync", path) for path in (state, *state.parents[:4])} <= set(between)
    assert len(states) == 4


def test_a_sites_state_is_on_the_disk_before_it_answers(synced):
    StateStore("state/run", durable=True).save(3, 1, {"c": torch.ones(1)})
    state = Path("state/run/3/1.safetensors").resolve()
    assert synced[:2] == [("sync", state.with_suffix(".partial")), ("name", state)]
    assert {path for _, path in synced[2:]} == set(state.parents[:3])
