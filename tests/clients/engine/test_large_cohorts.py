"""Under `runtime.fast`, hundreds of clients are trained and averaged as one matrix."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import flwr_baselines
from benchmarks import operations
from clients import Client, Crop, CropFlip, Examples, LocalTraining, Normalise, examples
from clients.engine.stack_batches import Shares, gathered_steps, like_sized
from clients.engine.stacks import Stack
from clients.protocol import generator
from flwr_baselines import FedAvg, Samples, Weighting
from partitions import Partition, Share

CLIENTS, COHORT = 90, 60
NOISE = {"clip": 0.05, "noise_multiplier": 0.5}


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr("flwr_baselines.assembly.trials.speed.usable_cores", lambda: 2)


def config(overrides=None, sizes=None):
    """Writes a table of ten features. By default its clients have from 1 to about 50 rows."""
    rng = np.random.default_rng(0)
    sizes = 1 + rng.lognormal(1.5, 1, CLIENTS).astype(int) if sizes is None else sizes
    rows = rng.standard_normal((sum(sizes) + 20, 10), np.float32)
    labels = rows[:, :3].argmax(1)
    np.savez("t.npz", x_train=rows[20:], y_train=labels[20:], x_test=rows[:20], y_test=labels[:20])
    dealt = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    Path("p.json").write_text(
        Partition([Share(own, own[:0]) for own in dealt], dealt[0][:0]).to_json()
    )
    base = {"rounds": 2, "clients_per_round": COHORT, "model": "linear", "evaluation.every": 0}
    base |= {"data": {"name": "npz", "root": "t.npz"}, "partition.file": "p.json"}
    base |= {
        "client": {"lr": 0.1, "batch_size": 4},
        "runtime": {"engine": "local", "device": "cpu"},
    }
    return flwr_baselines.load_config(base, overrides)


def run(out, overrides=None, fast=True):
    keys = {"runtime.fast": fast}
    return flwr_baselines.run(config(overrides), out, overrides=keys, progress=False)


def assert_close_to_the_plain_path(overrides):
    assert run("fast", overrides)["tuning"]["batch_clients"] >= COHORT / 2
    run("plain", overrides, fast=False)
    for fast, plain in zip(tiny.timeless("fast"), tiny.timeless("plain"), strict=True):
        assert fast.pop("clients") == plain.pop("clients")
        assert all(fast.pop(key, 0) == plain.pop(key, 0) for key in ("failed", "dropped", "kept"))
        assert fast == pytest.approx(plain, rel=1e-4)
    torch.testing.assert_close(
        *(load_file(f"{out}/model.safetensors") for out in ("fast", "plain")), rtol=1e-3, atol=1e-5
    )


@pytest.fixture
def single_updates(monkeypatch):
    """The ids of the updates that the server has screened one by one."""
    seen, screen = [], flwr_baselines.TensorStrategy.screen_replies

    def noting(self, server_round, replies, report):
        for update in screen(self, server_round, replies, report):
            seen.append(update.client_id)
            yield update

    monkeypatch.setattr(flwr_baselines.TensorStrategy, "screen_replies", noting)
    return seen


def with_batch_norm(classes, in_features):
    return nn.Sequential(
        nn.Linear(in_features, 6), nn.BatchNorm1d(6), nn.Linear(6, classes)
    ).double()


@pytest.mark.parametrize(
    "overrides",
    [
        *({"strategy": name} for name in ("fedavg", "fedavgm", "fedadam", "fedyogi", "fedadagrad")),
        {"strategy": {"name": "fedprox", "mu": 1.0}},
        {"strategy.weighting": "stale", "model": {"name": "mlp", "width": 1, "freeze": "head"}},
        {"privacy": NOISE},
        {"privacy": NOISE | {"clip_quantile": 0.5}, "strategy": "fedadam"},
        {"client": {"epochs": 3, "max_steps": 7, "momentum": 0.9, "clip_norm": 0.5}},
        {"client.batch_size": 64},
        {"model": with_batch_norm},
        {"system": {"speed": "lognormal", "dropout": 0.2}, "compression.down": "float16"},
    ],
    ids=lambda keys: str(keys).partition(" at 0x")[0],
)
def test_a_round_of_stacks_gives_the_plain_result_without_single_updates(overrides, single_updates):
    assert_close_to_the_plain_path(overrides)
    screened_on_the_plain_path = sum(
        len(set(line["clients"]) - set(line.get("dropped", ()))) for line in tiny.lines("plain")
    )
    # The last stack of a round may have only one client.
    assert len(single_updates) - screened_on_the_plain_path <= 2


@pytest.mark.parametrize("overrides", [{"strategy": "fedprox"}, {"strategy": "fedadam"}], ids=str)
def test_on_a_gpu_a_large_cohort_is_one_stack_and_a_small_one_has_lanes(gpu, overrides):
    overrides = overrides | {"runtime.device": gpu}
    assert_close_to_the_plain_path(overrides)
    assert tiny.summary("fast")["tuning"]["batch_clients"] == COHORT
    few = run("few", overrides | {"clients_per_round": 4, "rounds": 1})["tuning"]
    assert (few["batch_clients"], few["lanes"]) == (1, 4)


def test_on_a_gpu_a_stack_is_clipped_as_single_updates_are(gpu):
    private = {"privacy": NOISE | {"noise_multiplier": 1e-9}, "runtime.device": gpu}
    assert_close_to_the_plain_path(private)


@pytest.mark.parametrize("overrides", [{}, {"strategy": "fedprox"}, {"privacy": NOISE}], ids=str)
def test_a_rounds_tensor_operations_do_not_grow_with_the_cohort(overrides):
    def count(cohort):
        keys = {"clients_per_round": cohort, "runtime": {"fast": True, "batch_clients": 500}}
        whole = config(overrides | keys, sizes=[8] * 500)
        return operations.steady_round(whole)

    few, many = count(40), count(400)
    # Under privacy the cohort's size varies, and so a round may have a second, small stack.
    assert many.operations + many.views <= (2 if "privacy" in overrides else 1) * (
        few.operations + few.views
    )


class Observing(FedAvg):
    def observe(self, update):
        SEEN.append((update.client_id, update.tensors["head.weight"].shape))


class BySquareRoot(Samples):
    def weight(self, update):
        SEEN.append((update.client_id, update.tensors["head.weight"].shape))
        return update.examples**0.5


SEEN = []


@pytest.mark.parametrize(
    "overrides",
    [{"strategy": Observing}, {"strategy.weighting": BySquareRoot}],
    ids=["observe", "weight"],
)
def test_a_hook_that_needs_single_updates_gets_them_in_id_order(overrides):
    SEEN.clear()
    assert_close_to_the_plain_path(overrides)
    expected = [(k, (3, 10)) for line in tiny.lines("plain") for k in line["clients"]]
    assert 2 * expected == SEEN


@pytest.mark.parametrize(
    "overrides",
    [
        {"strategy.weighting": "median"},
        {"strategy.sampler": "oort", "system.speed": "lognormal"},
        {"strategy": "scaffold", "client.batch_size": 64},
        {"attack": {"name": "label_flip", "share": 0.02}},
        {"client.wsm": True},
    ],
    ids=str,
)
def test_what_cannot_be_one_matrix_still_trains_in_large_stacks(overrides):
    assert_close_to_the_plain_path(overrides)


class Largest(Weighting):
    """A user's weighting that takes stacks too."""

    def average(self, updates, current):
        held = list(updates)
        return {name: torch.stack([u.tensors[name] for u in held]).amax(0) for name in current}

    def average_stacks(self, stacks, current):
        held = list(stacks)
        return {name: torch.cat([s.tensors[name] for s in held]).amax(0) for name in current}


def test_a_users_weighting_can_take_stacks(single_updates):
    assert_close_to_the_plain_path({"strategy.weighting": Largest})
    assert len(single_updates) == 2 * COHORT


class Exploding(Client):
    """The loss of a batch is infinite if its first feature is far out."""

    stackable = True

    def loss(self, ctx, batch):
        ctx.log("brightest", batch.inputs.flatten(-2).amax(-1))
        return super().loss(ctx, batch) / (batch.inputs[..., 0].amax(-1) < 2.2)


def test_a_client_that_diverges_is_named_and_costs_no_other_its_round(caplog):
    assert_close_to_the_plain_path({"client": Exploding})
    failed = [client_id for line in tiny.lines("fast") for client_id in line["failed"]]
    assert 0 < len(failed) < COHORT
    assert caplog.text.count(f"client {failed[0]} is left out: head.weight is not finite") >= 2


def test_a_matrix_that_fails_gives_way_to_single_clients(monkeypatch, caplog):
    ordinary = Stack.run_round_as_matrix

    def fails_later(self, make_client, client_ids, shares, instruction):
        if instruction.round > 1:
            raise RuntimeError("no room")
        return ordinary(self, make_client, client_ids, shares, instruction)

    monkeypatch.setattr(Stack, "run_round_as_matrix", fails_later)
    assert_close_to_the_plain_path({"privacy": NOISE})
    assert caplog.text.count("A stack's clients train singly: RuntimeError: no room") == 1


def test_one_hash_on_ray_and_after_a_resume():
    overrides = {"strategy": "fedadam", "privacy": NOISE, "model": "mlp", "model.freeze": "head"}
    whole = run("whole", overrides | {"rounds": 3})
    run("cut", overrides | {"rounds": 1})
    resumed = tiny.resume("cut", rounds=3, runtime={"engine": "ray", "workers": 2})
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert tiny.outcome("cut") == tiny.outcome("whole")


@given(
    sizes=st.lists(st.integers(1, 14), min_size=1, max_size=5),
    augment=st.sampled_from([None, Crop(2), CropFlip(1), CropFlip(2, reflect=True)]),
    batch_size=st.integers(1, 6),
    epochs=st.integers(1, 3),
    max_steps=st.none() | st.integers(1, 9),
)
def test_each_client_keeps_the_plain_paths_batches(sizes, augment, batch_size, epochs, max_steps):
    torch.manual_seed(0)
    images = torch.randint(256, (70, 4, 5, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    pool = Examples(images, torch.arange(70), None, Normalise([0.4] * 3, [0.3] * 3), augment)
    sizes, ids = sorted(sizes, reverse=True), range(7, 7 + len(sizes))
    rows = np.split(np.random.default_rng(0).permutation(70), np.cumsum(sizes))[:-1]
    settings = LocalTraining(batch_size=batch_size, epochs=epochs, max_steps=max_steps)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(examples, "_BULK_VALUES", 400)
        steps = list(gathered_steps(Shares(pool, rows), ids, settings, seed=3, server_round=2))
        for slot, (client_id, own) in enumerate(zip(ids, rows, strict=True)):
            rng = generator(3, "batches", 2, client_id)
            expected = replace(pool, indices=own).shuffled(settings, rng)
            taken = [(batch, real[slot]) for batch, real in steps if slot < len(real)]
            for plain, (batch, real) in zip(expected, taken, strict=True):
                assert torch.equal(batch.inputs[slot, :real], plain.inputs)
                assert torch.equal(batch.labels[slot, :real], plain.labels)
                marked = batch.labels.shape[1] if batch.mask is None else batch.mask[slot].sum()
                assert marked == real


def test_clients_of_very_unequal_size_share_a_stack_with_little_padding():
    sizes = np.sort(1 + np.random.default_rng(0).lognormal(2, 1.5, 1000).astype(int))[::-1]
    runs = like_sized(sizes.tolist(), batch_size=10_000)
    assert np.concatenate([sizes[run] for run in runs]).tolist() == sizes.tolist()
    padded = sum(len(sizes[run]) * sizes[run].max() for run in runs)
    assert padded < 2 * sizes.sum() < len(sizes) * sizes.max() / 10
    assert len(runs) < 12 and len(like_sized([20, 9, 1], batch_size=10)) == 1
