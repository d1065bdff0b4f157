"""Whole-model operations give what going name by name gives, and users see no difference."""

import copy
import operator
import pickle
from collections import OrderedDict

import pytest
import safetensors.torch
import tiny
import torch
from by_hand import reply, started
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

from clients import Layout, Role, Update, vector
from clients.vector import Vector, as_vector, copy_into, elementwise, pairs
from clients.weights import pack
from flwr_baselines.runtimes import wire
from strategies import Adam, FedAvg
from strategies.screening import first_not_finite

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool]
forms = st.lists(st.tuples(st.lists(st.integers(0, 7), max_size=4), st.sampled_from(DTYPES)))


def tensors_of(form, seed=0):
    torch.manual_seed(seed)
    return {f"t{i}": (9 * torch.randn(shape)).to(dtype) for i, (shape, dtype) in enumerate(form)}


def assert_same(found, expected):
    assert list(found) == list(expected)
    torch.testing.assert_close(dict(found), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "read",
    [
        dict,
        OrderedDict,
        copy.copy,
        copy.deepcopy,
        lambda v: {**v},
        lambda v: v.copy(),
        lambda v: v | {},
        lambda v: {} | v,
        lambda v: dict(**v),
        lambda v: dict(v.items()),
        lambda v: dict(zip(v, v.values(), strict=True)),
        lambda v: {name: v.get(name) for name in v},
        lambda v: {name: v.pop(name) for name in list(v)},
        lambda v: {name: v.setdefault(name) for name in v},
        lambda v: operator.ior({}, v),
        lambda v: pickle.loads(pickle.dumps(v)),
        lambda v: safetensors.torch.load(safetensors.torch.save(v)),
    ],
)
def test_a_vector_that_has_made_no_view_yet_reads_as_a_dictionary(read):
    tensors = {"a": torch.arange(3.0), "b": torch.arange(4).view(2, 2)}
    fresh = Vector.copy_of(tensors).map(torch.clone)
    assert type(fresh) is not Vector and list(fresh) == ["a", "b"] and "a" in fresh
    assert_same(dict(sorted(read(fresh).items())), tensors)


def test_an_entry_that_is_replaced_before_any_view_is_made_stays_replaced():
    fresh = Vector.copy_of({"a": torch.zeros(2), "b": torch.ones(2)}).map(torch.clone)
    fresh["a"] = torch.full((2,), 5.0)
    assert as_vector(fresh) is None
    assert [tensor.tolist() for tensor in fresh.values()] == [[5, 5], [1, 1]]


@given(forms)
def test_a_vector_has_one_buffer_per_dtype_also_after_ray(form):
    tensors = tensors_of(form)
    packed = Vector.copy_of(tensors)
    for each in (packed, wire.unpack(wire.pack(packed))):
        assert_same(each, tensors)
        assert all(tensor.is_contiguous() for tensor in each.values())
        buffers = {tensor.untyped_storage().data_ptr() for tensor in each.values()}
        assert len(buffers) == len({dtype for _, dtype in form})


@given(forms, st.randoms(), st.booleans())
def test_operations_on_any_subset_are_those_name_by_name(form, chance, packed):
    first, second = tensors_of(form), tensors_of(form, seed=1)
    names = [name for name in first if chance.random() < 0.7]
    other = Vector.copy_of(second, rank=lambda name: chance.randrange(2)) if packed else second
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vector, "_CPU_BLOCK", 100)
        whole = Vector.copy_of(first)
        (product,) = elementwise(lambda a, b: [a * b], whole.only(names), other)
        assert_same(product, {name: first[name] * second[name] for name in names})
        for own, theirs in pairs(whole.only(names), other):
            own.add_(theirs)
        assert_same(whole, first | {name: first[name] + second[name] for name in names})
        copy_into(whole, other)
        assert_same(whole, second)


def test_each_role_is_one_range():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3), nn.BatchNorm1d(3))
    layout = Layout.of(model, frozen=["0.weight"])
    packed = pack(model.state_dict(), layout)
    assert list(packed) == list(model.state_dict())
    counts = [len(packed.only(layout.names(role)).parts) for role in Role]
    assert counts == [1, 2, 1, 0]  # The buffers have two dtypes.


def test_an_entry_that_a_user_replaces_counts():
    strategy = started(FedAvg, nn.Linear(2, 1), [1])
    update = Update(0, Vector.copy_of(strategy.weights), 1)
    update.tensors["bias"] = torch.tensor([7.0])
    assert as_vector(update.tensors) is None
    strategy.aggregate(1, [update])
    assert strategy.weights["bias"] == 7


def test_a_write_after_the_finite_check_is_found():
    packed = Vector.copy_of({"a": torch.ones(2), "b": torch.ones(2)})
    packed.note_finite()
    packed["b"][1] = torch.nan
    assert first_not_finite(packed) == "b"


@pytest.mark.parametrize(
    ("a", "b", "culprit"),
    [(3e38, 3e38, None), (torch.inf, -torch.inf, "a"), (1.0, torch.nan, "b"), (1.0, 2.0, None)],
)
def test_sums_that_overflow_or_cancel_do_not_mislead_the_finite_check(a, b, culprit):
    tensors = {"a": torch.tensor([a]), "b": torch.tensor([b], dtype=torch.bfloat16)}
    assert first_not_finite(tensors) == first_not_finite(Vector.copy_of(tensors)) == culprit


def test_the_weights_can_be_saved_and_copied_as_any_dictionary():
    weights = FedAvg(tiny.start_model(), clients=1).weights
    torch.save(weights, "w.pt")
    save_file(weights, "w.safetensors")
    for found in (torch.load("w.pt"), copy.deepcopy(weights), load_file("w.safetensors")):
        torch.testing.assert_close(dict(found), dict(weights), rtol=0, atol=0)
    assert weights["body.0.weight"].view(-1).shape == (256,)


def test_an_optimiser_stepped_layer_by_layer_keeps_every_moment():
    weights, gradient = (tensors_of([([3], torch.float64)] * 2, seed) for seed in (0, 1))
    whole, piecewise = Adam(), Adam()
    for t in range(2):
        expected, found = whole.step(weights, gradient), {}
        for name in weights:
            piecewise.t = t
            found |= piecewise.step({name: weights[name]}, {name: gradient[name]})
        assert_same(found, dict(expected))


def test_a_model_of_mixed_precision_is_averaged_in_each_dtype():
    model = nn.Sequential(nn.Linear(1, 1).half(), nn.Linear(1, 1))
    strategy = started(FedAvg, model, [1, 3], optimizer="momentum")
    changes = [{"0.bias": [value], "1.bias": [value / 3]} for value in (1.0, 5.0)]
    strategy.aggregate(1, [reply(strategy, k, **each) for k, each in enumerate(changes)])
    found = [strategy.weights[name] for name in ("0.bias", "1.bias")]
    torch.testing.assert_close(found, [torch.tensor([4.0]).half(), torch.tensor([4 / 3])])


class TwoNames(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.head = nn.Linear(8, classes)
        self.all = nn.Sequential(nn.Flatten(), nn.Linear(1024, 8), self.head)

    def forward(self, images):
        return self.all(images)


TIED = {"strategy": "fedper", "model": "test_vector:TwoNames"}


def test_no_name_of_a_local_tensor_leaves_the_client():
    tiny.run("out", TIED)
    assert set(load_file("out/model.safetensors")) == {"all.1.weight", "all.1.bias"}
    assert tiny.lines("out")[0]["bytes_up"] == 4 * 4 * (1024 * 8 + 8)


def test_a_run_that_stored_roles_by_name_resumes_from_its_clients_own_tensors(monkeypatch):
    """The first release kept `head.*` with the client, and shared the same tensors as `all.2.*`."""

    def by_name(model, local, frozen):
        return Layout({n: Role.LOCAL if n in local else Role.TRAINABLE for n in model.state_dict()})

    with monkeypatch.context() as patch:
        patch.setattr(Layout, "of", by_name)
        tiny.run("old", TIED | {"rounds": 2})
    assert "all.2.bias" in load_file("old/model.safetensors")
    old, new = tiny.resume("old", rounds=4), tiny.run("new", TIED)
    for key in ("weights_sha256", "personal_val_loss", "logged"):
        assert old[key] == new[key]
