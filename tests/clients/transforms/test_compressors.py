"""Each compressor against its definition, and what becomes of a code that is malformed."""

import io
import math
import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
import updates
from flwr import common

from clients import Failure, Float16, Layout, Passage, Quantise, RandK, Sign, TopK, protocol
from clients.transforms.codec import CODE, REST, Codec, nbytes
from clients.transforms.flattener import Flattener
from flwr_baselines import InputError

SIZE = 1300
X = torch.randn(SIZE, generator=torch.Generator().manual_seed(0))


def through(compressor, change=X, number=0):
    code = compressor.encode(change, Passage(round=number))
    return compressor.decode(code, len(change)), nbytes(code)


def test_topk_sign_and_float16_are_their_definitions():
    x = X.numpy()
    largest = np.where(np.abs(x) >= np.sort(np.abs(x))[-91], x, 0)
    for compressor, expected, size in (
        (TopK(0.07), largest, 91 * 8),
        (Sign(), np.sign(x) * np.abs(x).mean(), math.ceil(SIZE / 8) + 4),
        (Float16(), x.astype(np.float16), 2 * SIZE),
    ):
        decoded, sent = through(compressor)
        assert decoded.numpy() == pytest.approx(expected, rel=1e-6) and sent == size


@pytest.mark.parametrize("bits", [1, 3, 8, 11, 16])
def test_quantise_takes_a_neighbouring_level_in_as_many_bits(bits):
    decoded, sent = through(Quantise(bits))
    assert 0 <= sent - (bits * SIZE / 8 + 3 * 8) < bits
    for found, given in zip(decoded.split(512), X.split(512), strict=True):
        step = (given.max() - given.min()) / (2**bits - 1)
        level = (found - given.min()) / step
        assert (found - given).abs().max() <= step * 1.02
        assert (level - level.round()).abs().max() < 0.02
    assert through(Quantise(bits), torch.full((5,), 2.0))[0].tolist() == [2.0] * 5


@pytest.mark.parametrize("compressor", [RandK(0.25), Quantise(2)])
def test_the_random_ones_are_unbiased(compressor):
    draws = torch.stack([through(compressor, number=number)[0] for number in range(400)])
    error = (draws - X).square().mean().sqrt()
    # The mean of 400 errs by a twentieth of one, unless there is a bias.
    assert error > 0.5 and (draws.mean(0) - X).square().mean().sqrt() < 1.1 * error / 20


@pytest.mark.parametrize("compressor", [TopK(0.05), Sign(), RandK(0.2), Quantise(2)])
def test_under_error_feedback_nothing_is_lost_and_the_debt_stays_bounded(compressor):
    codec, state, sent = Codec(compressor, Flattener({"w": X}), True), {}, 0
    for number in range(1, 41):
        sent = sent + codec.decode(codec.encode(X.roll(number), Passage(round=number, state=state)))
    (owed,) = state.values()
    assert torch.allclose(sent + owed, sum(X.roll(n) for n in range(1, 41)), atol=1e-4)
    assert owed.norm() < 4 * X.norm()


@pytest.mark.parametrize("compressor", [TopK(0.05), Sign(), RandK(0.2), Quantise(2), Float16()])
def test_a_compressor_is_unchanged_by_its_use_under_feedback(compressor):
    before = through(compressor)[0]
    Codec(compressor, Flattener({"w": X}), True)
    assert torch.equal(through(compressor)[0], before)


def test_feedback_is_on_for_the_biased_and_refused_where_it_would_diverge():
    kinds = TopK, Sign, RandK, Quantise, Float16
    assert [Codec(kind(), Flattener({"w": X})).feedback for kind in kinds] == [True] * 2 + [
        False
    ] * 3
    with pytest.raises(InputError, match=r"compression\.up: one bit errs"):
        tiny.run(
            "out", {"compression": {"up": {"name": "quantise", "bits": 1}, "error_feedback": 1}}
        )


def test_a_run_with_topk_equals_a_plain_loop():
    overrides = {"clients_per_round": 6, "rounds": 3} | updates.GROUPED
    made, owed = updates.experiment(overrides), dict.fromkeys(range(6), 0)
    weights = dict(made.strategy.weights)
    for number in (1, 2, 3):
        total, examples = 0, 0
        for update in updates.trained(made, protocol.Instruction(number, weights), range(6)):
            change = updates.flat(update.tensors) - updates.flat(weights) + owed[update.client_id]
            count = math.ceil(0.1 * len(change))
            sent = change * (change.abs() >= change.abs().sort().values[-count])
            owed[update.client_id] = change - sent
            total, examples = total + update.examples * sent, examples + update.examples
        pieces = (total / examples).split([weights[name].numel() for name in sorted(weights)])
        for name, piece in zip(sorted(weights), pieces, strict=True):
            weights[name] = weights[name] + piece.view_as(weights[name]).float()
    tiny.run("out", overrides | {"compression.up": {"name": "topk", "share": 0.1}})
    assert torch.allclose(updates.final("out"), updates.flat(weights), atol=1e-5)
    assert {line["bytes_up"] for line in tiny.lines("out")} == {6 * 8 * count}


def changed(name, change):
    return lambda extras: extras | {name: change(extras[name].clone())}


VALUES, INDICES, MEAN = f"{CODE}values", f"{CODE}indices", f"{REST}body.1.running_mean"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (changed(INDICES, lambda t: t + 2**30), "indices do not rise"),
        (changed(INDICES, lambda t: t - 2**30), "indices do not rise"),
        (changed(INDICES, lambda t: t.fill_(3)), "indices do not rise"),
        (changed(INDICES, lambda t: t.float()), "indices is torch.float32"),
        (changed(VALUES, lambda t: t.repeat(2)), r"values is torch.float32 \[20\]"),
        (changed(VALUES, lambda t: t / 0), "is not finite"),
        (changed(MEAN, lambda t: t[:1]), "buffers are not the model's"),
        (lambda extras: extras | {f"{CODE}size": torch.tensor(10**12)}, "'s parts are not"),
        (lambda extras: {}, "buffers are not the model's"),
    ],
)
def test_a_malformed_code_is_dropped_and_named(damage, cause):
    made = updates.experiment({"compression": "topk"})
    first, second = asked = updates.planned(made.server, 1).due[:2]
    good, bad = (
        made.server.uplink.send(first.instruction, update, {})[0]
        for update in updates.trained(made, first.instruction, [each.client_id for each in asked])
    )
    report = updates.absorbed(made.server, asked, [good, replace(bad, extras=damage(bad.extras))])
    assert report.answered == [first.client_id] and report.failed[0].client_id == second.client_id
    assert re.search(cause, report.failed[0].reason)


def test_a_header_that_claims_a_gigabyte_allocates_none():
    header = {"descr": "<f4", "fortran_order": False, "shape": (2**28,)}
    np.lib.format.write_array_header_1_0(raw := io.BytesIO(), header)
    arrays, status = common.Parameters([raw.getvalue()], ""), common.Status(common.Code.OK, "")
    tracemalloc.start()
    reply = protocol.read_reply(3, common.FitRes(status, arrays, 1, {}), Layout({}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert isinstance(reply, Failure) and "comes in 128 bytes" in reply.reason and peak < 2**22
