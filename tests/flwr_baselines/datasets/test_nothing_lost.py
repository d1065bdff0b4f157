"""Every example that a user supplies is used, with its values intact, or is named."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pictures import fill, noise, save
from PIL import Image
from processes import command, copy_stored
from safetensors.torch import load_file

import flwr_baselines
from flwr_baselines import InputError
from flwr_baselines.assembly.building.data import DataSource, read_dataset
from flwr_baselines.config.schema import DataConfig

RNG = np.random.default_rng
PETS = ["cat", "dog"]
PLAIN = {"model": "lenet", "partition": {"kind": "iid", "clients": 2, "keep": 1}, "rounds": 1}
PLAIN |= {"partition.quantity_beta": None, "clients_per_round": 2}
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(root, by_site=False):
    data = DataConfig(name="folder" if Path(root).is_dir() else "npz", root=str(root))
    return read_dataset(DataSource(data, "lenet", by_site))


def own(root, **more):
    return (
        PLAIN | {"data": {"name": "folder" if Path(root).is_dir() else "npz", "root": root}} | more
    )


def assert_intact(found, supplied):
    """One scale and offset lead back to every value."""
    found, supplied = (np.concatenate([np.ravel(a) for a in each]) for each in (found, supplied))
    found, supplied = found.astype(float), supplied.astype(float)
    back = (found - found.min()) / np.ptp(found) * np.ptp(supplied) + supplied.min()
    np.testing.assert_allclose(back, supplied, rtol=0, atol=1e-6 * np.ptp(supplied))
    assert found.min() >= 0 and found.max() <= 255


FOLDERS = {"train": 0, "Training": 0, "train_set": 0, "val": 1, "valid": 1, "test": 2, "testing": 2}


@with_fixtures
@given(
    extra=st.sets(st.sampled_from([*FOLDERS, "unlabelled", "old"])),
    first=st.sampled_from(["train", "Training"]),
    kind=st.sampled_from(["bytes", 8, 10, 12, 16, "signed"]),
    colour=st.booleans(),
    seed=st.integers(0, 99),
)
def test_each_file_of_any_folder_is_used_intact_or_named(extra, first, kind, colour, seed, caplog):
    caplog.clear()
    rng, root, supplied = RNG(seed), Path(tempfile.mkdtemp(dir=".")).resolve(), [[], [], []]
    for split in sorted({first, *extra}):
        for label, name in enumerate(PETS):
            values = noise(rng, kind, colour=colour and rng.random() < 0.5)
            save(root / split / (name + " " * rng.integers(2)) / "1", values)
            if split in FOLDERS:
                supplied[FOLDERS[split]].append((np.atleast_3d(values), label))
    dataset = read(root)
    images, labels = zip(*supplied[0], *supplied[1], *supplied[2], strict=True)
    channels = max(image.shape[2] for image in images)
    arrays = dataset.arrays
    assert_intact(
        [arrays["x_train"], arrays["x_test"]],
        [np.broadcast_to(image, (8, 8, channels)) for image in images],
    )
    assert [*arrays["y_train"], *arrays["y_test"]] == list(labels) and dataset.classes == PETS
    assert dataset.uses.tolist() == [0] * len(supplied[0]) + [1] * len(supplied[1])
    for split in ("unlabelled", "old"):
        assert (str(root / split) in caplog.text) == (split in extra)


@with_fixtures
@given(
    names=st.sampled_from([("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("X_{}", "labels_{}")]),
    others=st.sets(st.sampled_from(["val", "valid", "test", "testing", "spare"])),
    top=st.sampled_from([1e-9, 0.001, 1, 255]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_each_array_of_any_npz_is_used_intact_or_named(names, others, top, dtype, caplog):
    caplog.clear()
    rng, arrays = RNG(0), {}
    for split in ["train", *sorted(others)]:
        arrays[names[0].format(split)] = (top * rng.random((4, 6, 6))).astype(dtype)
        arrays[names[1].format(split)] = np.arange(4) % 2
    np.savez(file := Path(tempfile.mkdtemp(dir="."), "d.npz"), **arrays)
    dataset = read(file)
    named = caplog.text.rstrip(".\n").rpartition(": ")[2].split(", ")
    splits = ["train", "val", "valid", "test", "testing", "spare"]
    used = [arrays[n] for n in map(names[0].format, splits) if n in arrays and n not in named]
    assert_intact([dataset.arrays["x_train"], dataset.arrays["x_test"]], used)
    assert len(used) == 1 + bool(others & {"val", "valid"}) + bool(others & {"test", "testing"})
    train = used[0].astype(float) / (1 if top <= 1 else 255)
    assert dataset.mean + dataset.std == pytest.approx([train.mean(), train.std()], rel=1e-5)


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("bits", [8, 10, 12])
def test_fewer_bits_in_a_16_bit_file_span_black_to_white(bits, colour):
    ramp = np.arange(2**bits, dtype=np.uint16).reshape(16, -1)
    save("d/train/a/1", np.dstack([ramp] * 3) if colour else ramp)
    pixels = read("d").arrays["x_train"]
    assert (pixels.min(), pixels.max(), len(np.unique(pixels))) == (0, 255, 2**bits)


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.slow)])
def test_tiny_floats_train_as_their_multiples_do(engine):
    images = RNG(0).random((40, 32, 32), np.float32)
    images[1::2, :8] = 1
    losses = []
    for name, factor in (("wide", 1), ("tiny", 2**-10)):
        np.savez(f"{name}.npz", x_train=images * factor, y_train=np.arange(40) % 2)
        overrides = own(f"{name}.npz", model="tiny:Net", rounds=3, runtime="local")
        overrides |= {"runtime": {"engine": engine, "workers": 1}} if name == "tiny" else {}
        losses.append(tiny.run(name, overrides)["val_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_medmnists_arrays_are_read():
    images, labels = noise(RNG(0), "bytes", (9, 28, 28)), np.arange(9, dtype=np.uint8)[:, None] % 3
    parts = {"train": slice(0, 6), "val": slice(6, 7), "test": slice(7, 9)}
    both = {"images": images, "labels": labels}
    np.savez("d.npz", **{f"{s}_{n}": a[rows] for n, a in both.items() for s, rows in parts.items()})
    dataset = read("d.npz")
    assert np.array_equal(dataset.arrays["x_test"][..., 0], images[7:])
    assert (dataset.labels.tolist(), dataset.uses.tolist()) == ([0, 1, 2] * 2 + [0], [0] * 6 + [1])


def test_what_is_read_only_in_part_is_named_every_time(caplog):
    rng = RNG(0)
    fill("d/train", PETS, 2, rng)
    save("d/train/cat/wide", noise(rng, "bytes", (8, 20)))
    save("d/train/cat/veiled", np.full((8, 8, 2), 60_000, np.uint16))
    save("d/stray", noise(rng, "bytes"))
    frames = [Image.fromarray(noise(rng, "bytes")) for _ in range(2)]
    frames[0].save("d/train/dog/stack.tif", save_all=True, append_images=frames[1:])
    Path("d/train/dog/scan.dcm").touch()
    for _ in range(2):
        caplog.clear()
        read("d")
        for name in ("wide.png", "veiled.png", "stray.png", "stack.tif", "scan.dcm"):
            assert name in caplog.text


def test_unknown_splits_that_would_pass_for_classes_are_pointed_out(caplog):
    for split in ("seg_train", "seg_test"):
        fill(f"d/{split}", PETS, 1, RNG(0))
    read("d")
    assert "seg_test and seg_train in" in caplog.text and "are read as classes" in caplog.text


def test_sites_that_spell_a_class_in_three_ways_have_one(caplog):
    for site, name in enumerate(["cat", "Cat", "cat "]):
        fill(f"d/{site}/train", [name, "dog"], 1, RNG(site))
    labels = np.array(["cat", "dog", "Cat", "dog", "cat ", "dog"])
    images = read("d").arrays["x_train"]
    np.savez("d.npz", x_train=images, y_train=labels, owner_train=np.arange(6) // 2)
    for root in ("d", "d.npz"):
        caplog.clear()
        dataset = read(root)
        assert (dataset.classes, dataset.labels.tolist()) == (PETS, [0, 1] * 3)
        assert "Cat and cat are read as one class" in caplog.text


@pytest.mark.parametrize("other", ["cat.", "ｃａｔ"])
def test_classes_that_are_spelt_almost_alike_are_named(other, caplog):
    fill("d", ["cat", "dog", other], 1, RNG(0))
    assert len(read("d").classes) == 3 and f"cat and {other} are spelt almost" in caplog.text


def test_capital_and_small_letters_in_one_place_stay_apart(caplog):
    fill("d", ["a", "A"], 1, RNG(0))
    assert read("d").classes == ["A", "a"] and "differ only in letter case" in caplog.text


@pytest.mark.parametrize(
    "saved",
    [
        {"10": [4, 5], "9": [0, 1, 2]},
        {"south": [0, 1, 2], "north": [4, 5]},
        [[0, 1, 2], [4, 5]],
        {"clients": {"0": {"train": [0, 1, 2], "val": []}, "1": {"train": [4, 5], "eval": [3]}}},
    ],
)
def test_a_partition_may_map_clients_to_indices_and_what_it_leaves_is_counted(saved, caplog):
    fill("d", PETS, 3, RNG(0))
    Path("p.json").write_text(json.dumps(saved))
    tiny.run("out", own("d", **{"partition.file": "p.json"}))
    clients = json.loads(Path("out/partition.json").read_text())["clients"]
    assert [client["train"] for client in clients] == [[0, 1, 2], [4, 5]]
    assert "leaves 1 of 6 examples unused, such as number 3" in caplog.text


def test_the_remainder_of_an_even_deal_is_counted(caplog):
    fill("d", [*PETS, "eel"], 3, RNG(0))
    tiny.run("out", own("d"))
    assert "leaves 1 of 9 examples unused" in caplog.text


def test_names_in_latin_1_run_resume_and_report():
    root, out, name = (os.fsdecode(text.encode("latin-1")) for text in ("données", "été", "café"))
    fill(f"{root}/train", [name, "thé"], 6, RNG(0))
    keys = ["data.name=folder", f"data.root={root}", "strategy=scaffold", "partition=iid"]
    keys += ["partition.clients=2", "clients_per_round=2", "rounds=1", "runtime=local"]
    strict = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    result = command("quickstart", "--out", out, *(f"--set={key}" for key in keys), env=strict)
    assert (result.returncode, result.stderr) == (0, "")
    assert flwr_baselines.resume(out, overrides={"rounds": 2})["rounds"] == 2
    assert flwr_baselines.evaluate(out)["last"]["round"] == 2
    assert flwr_baselines.report(out, f"{out}-report")[0]["variant"] == r"\xe9t\xe9"
    assert json.loads(Path(out, "provenance.json").read_text())["classes"] == [r"caf\xe9", "thé"]


@pytest.mark.parametrize("name", ["folder", "npz"])
def test_a_stored_run_of_format_1_goes_on_with_its_data_as_it_read_it(name, caplog):
    """Its `whole` is what that release made of four rounds without a break."""
    copy_stored("format-1-data")
    root = {"data.root": "old/sites" if name == "folder" else "old/data.npz"}
    for rounds in (3, 4):
        caplog.clear()
        flwr_baselines.resume(f"old/{name}", overrides=root | {"rounds": rounds}, progress=False)
        assert "by the rules of the release that began it" in caplog.text
    resumed, whole = (load_file(f"old/{f}.safetensors") for f in (f"{name}/model", f"{name}-whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-4)
    fresh = flwr_baselines.run(f"old/{name}/config.yaml", "new", progress=False)
    assert (
        fresh["data_sha256"]
        != json.loads(Path(f"old/{name}/summary.json").read_text())["data_sha256"]
    )


def test_changed_data_is_refused_under_the_old_rules_too():
    copy_stored("format-1-data")
    next(Path("old/sites").rglob("train/*/*.png")).unlink()
    with pytest.raises(InputError, match=r"outside the|the data is not what the run"):
        tiny.resume("old/folder", **{"data.root": "old/sites", "rounds": 3})
