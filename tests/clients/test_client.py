import copy
import math

import numpy as np
import pytest
import torch
from by_hand import blobs, instruction_for, linear
from torch import nn
from torch.nn import functional

from clients import (
    Batch,
    Client,
    Crop,
    CropFlip,
    Examples,
    FedNovaClient,
    LocalTraining,
    Normalise,
    ScaffoldClient,
    StateStore,
    cross_entropy,
)
from clients.protocol import generator


def trained(model, data, kind=Client, state=None, instruction=None, **settings):
    client = kind(copy.deepcopy(model), data, client_id=0, settings=LocalTraining(**settings))
    return client.run_round(instruction or instruction_for(model), state or {})


def plain_loop(model, data, optimiser, penalty=None, clip=None, **settings):
    """Textbook training on the batches that client 0 sees in round 1."""
    model = copy.deepcopy(model)
    optimiser = optimiser(model.parameters())
    for batch in data.shuffled(LocalTraining(**settings), generator(0, "batches", 1, 0)):
        optimiser.zero_grad()
        loss = functional.cross_entropy(model(batch.inputs), batch.labels)
        (loss + (penalty(model) if penalty else 0)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimiser.step()
    return dict(model.state_dict())


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "oracle", "options"),
    [
        ("sgd", torch.optim.SGD, {}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        ("adam", torch.optim.Adam, {"weight_decay": 0.1}),
        ("adamw", torch.optim.AdamW, {"weight_decay": 0.1}),
    ],
)
@pytest.mark.parametrize(("micro_batches", "clip"), [(1, None), (3, 0.2)])
def test_training_agrees_with_a_plain_loop(name, oracle, options, micro_batches, clip):
    model, data, loop = linear(), blobs(23), {"epochs": 2, "batch_size": 7}
    own = {"optimizer": name, "micro_batches": micro_batches, "clip_norm": clip}
    update, _ = trained(model, data, lr=0.1, **loop, **options, **own)
    expected = plain_loop(model, data, lambda p: oracle(p, lr=0.1, **options), clip=clip, **loop)
    assert_same(update.tensors, expected)
    assert update.examples == 23


@pytest.mark.parametrize("mu", [0.0, 0.7])
def test_the_proximal_term_is_that_of_fedprox(mu):
    model, data = linear(), blobs(23)

    def penalty(own):
        pairs = zip(own.parameters(), model.parameters(), strict=True)
        return mu / 2 * sum((mine - start.detach()).square().sum() for mine, start in pairs)

    update, _ = trained(model, data, instruction=instruction_for(model, mu=mu), batch_size=5)
    expected = plain_loop(model, data, lambda p: torch.optim.SGD(p, 0.03), penalty, batch_size=5)
    assert_same(update.tensors, expected)


def test_each_epoch_sees_each_example_once_and_steps_can_be_capped():
    data = Examples(torch.arange(50.0)[:, None], torch.arange(50), np.arange(10, 33))
    batches = list(data.shuffled(LocalTraining(epochs=2, batch_size=10), generator(0, "")))
    assert [len(batch.labels) for batch in batches] == [10, 10, 3] * 2
    epochs = torch.cat([batch.labels for batch in batches]).view(2, 23).tolist()
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10, 33)) and epochs[0] != epochs[1]
    capped = LocalTraining(epochs=2, batch_size=10, max_steps=4)
    assert len(list(data.shuffled(capped, generator(0, "")))) == 4


def test_the_reported_loss_is_the_mean_over_examples():
    model, data = linear(), blobs(23)
    update, _ = trained(model, data, lr=1e-30, batch_size=10)
    expected = functional.cross_entropy(model(data.inputs), data.labels).item()
    assert update.logs["train_loss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1, 1]),
        ({"lr_schedule": "exponential", "lr_decay": 0.5}, [1, 0.5, 0.25, 0.125]),
        ({"lr_schedule": "exponential", "lr_decay": 0.5, "lr_min": 0.3}, [1, 0.5, 0.3, 0.3]),
        ({"lr_schedule": "step", "lr_step": 2}, [1, 1, 0.1, 0.1]),
        ({"lr_schedule": "cosine", "rounds": 4}, [1, 0.5 + 0.125**0.5, 0.5, 0.5 - 0.125**0.5]),
    ],
)
def test_schedules_set_the_length_of_each_rounds_step(settings, rates):
    model, data, lengths = linear(), blobs(5), []
    for server_round in range(1, 5):
        instruction = instruction_for(model, server_round)
        update, _ = trained(model, data, instruction=instruction, lr=1.0, **settings)
        lengths.append((update.tensors["bias"] - model.bias).norm().item())
    assert [length / lengths[0] for length in lengths] == pytest.approx(rates)


def test_wsm_weights_the_softmax_by_class_shares():
    batch = Batch(None, torch.tensor([0]))
    loss = cross_entropy(torch.tensor([[1.0, 2.0, 9.0]]), batch, torch.tensor([1, 3]))
    assert loss.item() == pytest.approx(-math.log(math.e / (math.e + 3 * math.e**2)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_wsm_gives_an_absent_class_no_gradient_in_any_precision(dtype):
    logits = torch.tensor([[1.0, 6e4, -2.0]], dtype=dtype, requires_grad=True)
    cross_entropy(logits, Batch(None, torch.tensor([2])), torch.tensor([5, 0, 1])).backward()
    assert logits.grad.isfinite().all() and logits.grad[0, 1] == 0 and logits.grad[0, 0] > 0


@pytest.mark.parametrize("labels", [[1] * 6, [0, 0, 0, 1, 1, 1]])
def test_a_wsm_client_leaves_the_classes_that_it_lacks_alone(labels):
    model = linear()
    update, _ = trained(model, blobs(6, labels), wsm=True)
    assert math.isfinite(update.logs["train_loss"]) and update.tensors["weight"].isfinite().all()
    assert torch.equal(update.tensors["weight"][2], model.weight[2])


@pytest.mark.parametrize("examples", [1, 7, 9])
@pytest.mark.parametrize("micro_batches", [1, 8])
def test_any_client_size_trains_with_batch_norm(examples, micro_batches):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).double()
    update, _ = trained(model, blobs(examples), batch_size=8, micro_batches=micro_batches)
    assert all(tensor.isfinite().all() for tensor in update.tensors.values())
    assert not torch.equal(update.tensors["0.weight"], model[0].weight)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_scaffold_corrects_each_step_and_learns_its_mean_gradient(momentum):
    model, data = linear(), blobs(20)
    c, c_k = ({n: torch.randn_like(p) for n, p in model.named_parameters()} for _ in "12")
    instruction = instruction_for(model, extras=c)
    settings = {"lr": 0.1, "batch_size": 10, "momentum": momentum}
    update, state = trained(model, data, ScaffoldClient, c_k, instruction, **settings)

    def correction(own):
        return sum(((c[name] - c_k[name]) * p).sum() for name, p in own.named_parameters())

    weights = plain_loop(
        model, data, lambda p: torch.optim.SGD(p, 0.1, momentum), correction, batch_size=10
    )
    assert_same(update.tensors, weights)
    reach = 0.1 * (2 + momentum)  # Two steps of a unit gradient go 1, then 1 + momentum.
    new = {n: c_k[n] - c[n] + (instruction.tensors[n] - weights[n]) / reach for n in c}
    assert_same(state, new)
    assert_same(update.extras, {name: new[name] - c_k[name] for name in c})


def test_fednova_reports_the_distance_of_a_unit_gradient():
    update, _ = trained(linear(), blobs(25), FedNovaClient, batch_size=10, momentum=0.9)
    assert update.extras["effective_steps"].item() == pytest.approx(1 + 1.9 + 2.71)


def test_a_retry_over_flowers_interface_starts_from_the_named_state(tmp_path):
    model = linear()
    client = ScaffoldClient(model, blobs(20), client_id=3, store=StateStore(tmp_path))
    extras = {name: torch.ones_like(p) for name, p in model.named_parameters()}
    messages = [instruction_for(model, t, extras).to_flower() for t in (1, 2)]

    def fit(index, version):
        arrays, config = messages[index]
        return client.fit(arrays, {**config, "state_version": version})[0][0].tobytes()

    fit(0, 0)
    assert fit(1, 1) == fit(1, 1) != fit(1, 0)


def test_under_a_stock_strategy_batch_order_still_changes():
    client = Client(linear(), blobs(40), client_id=0, settings=LocalTraining(batch_size=5))
    start = client.get_parameters({})
    nudged = [array + 1e-13 for array in start]
    first, again, other = (client.fit(arrays, {})[0][0] for arrays in (start, start, nudged))
    assert np.array_equal(first, again) and np.abs(first - other).max() > 1e-6


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kind", [Crop, CropFlip])
@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_augmentation_is_a_crop_of_the_padded_image_at_every_offset(kind, channels, mode):
    image = torch.randint(1, 256, (channels, 6, 7), dtype=torch.uint8)
    padded = torch.from_numpy(np.pad(image.numpy(), [(0, 0), (2, 2), (2, 2)], mode))
    crops = [padded[:, top : top + 6, left : left + 7] for top in range(5) for left in range(5)]
    expected = crops + [crop.flip(2) for crop in crops if kind is CropFlip]
    found = kind(2, reflect=mode == "reflect")(image.expand(1000, -1, -1, -1), generator(0, ""))
    assert {each.numpy().tobytes() for each in found} == {e.numpy().tobytes() for e in expected}


def test_normalisation_follows_its_formula():
    images = torch.randint(256, (2, 3, 4, 5), dtype=torch.uint8)
    mean, std = torch.tensor([0.1, 0.5, 0.7]), torch.tensor([0.2, 0.3, 0.4])
    expected = (images / 255 - mean.view(3, 1, 1)) / std.view(3, 1, 1)
    torch.testing.assert_close(Normalise(mean.tolist(), std.tolist())(images), expected)


def test_a_detour_that_fails_leaves_the_weights_as_they_were():
    class Stumbling(Client):
        def loss(self, ctx, batch):
            with pytest.raises(ZeroDivisionError), ctx.detour():
                for parameter in ctx.model.parameters():
                    parameter.data += 1
                raise ZeroDivisionError
            return super().loss(ctx, batch)

    model, data = linear(), blobs(23)
    assert_same(trained(model, data, Stumbling)[0].tensors, trained(model, data)[0].tensors)
