"""The kernel for pooled layers, against PyTorch's own convolution and pooling."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from clients.steps.kernels.conv_pool import conv_pool
from clients.steps.kernels.routing import pooled_convolutions, routes
from clients.steps.swap import swapped


def plain(maps, weight, bias, padding):
    bias = None if bias is None else bias.flatten()
    summed = functional.conv2d(maps, weight.flatten(0, 1), bias, 1, padding, 1, len(weight))
    return functional.max_pool2d(summed, 2)


def whole_numbers(*shape, dtype):
    """Sums of these are exact in any order, and corners often tie."""
    return torch.randint(-2, 3, shape).to(dtype).requires_grad_()


# Odd sizes, a single window, and channels that fill less, exactly, and more than whole vectors.
@pytest.mark.parametrize(
    ("size", "channels", "outputs", "window", "padding", "dtype"),
    [
        ((32, 32), 3, 6, (5, 5), (0, 0), torch.float32),
        ((9, 13), 1, 37, (3, 2), (1, 2), torch.float32),
        ((7, 7), 17, 32, (3, 3), (1, 1), torch.float32),
        ((2, 2), 1, 1, (1, 1), (0, 0), torch.float32),
        ((8, 5), 2, 9, (2, 3), (0, 1), torch.float64),
    ],
)
def test_values_and_gradients_are_pytorchs(size, channels, outputs, window, padding, dtype):
    torch.manual_seed(0)
    for batch, clients, biased in ((3, 2, True), (1, 1, False)):
        maps = whole_numbers(batch, clients * channels, *size, dtype=dtype)
        weight = whole_numbers(clients, outputs, channels, *window, dtype=dtype)
        bias = whole_numbers(clients, outputs, dtype=dtype) if biased else None
        found, expected = (f(maps, weight, bias, padding) for f in (conv_pool, plain))
        assert torch.equal(found, expected)
        leaves = [maps, weight, bias][: 2 + biased]
        upstream = whole_numbers(*found.shape, dtype=dtype)
        gradients = [torch.autograd.grad(each, leaves, upstream) for each in (found, expected)]
        torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_nan_is_not_pooled_away_and_stays_with_its_client():
    maps, weight = torch.ones(1, 6, 32, 32), torch.ones(2, 6, 3, 5, 5)
    maps[0, 0, 5, 5] = torch.nan
    found = conv_pool(maps, weight, None, (0, 0))
    assert torch.equal(found.isnan(), plain(maps, weight, None, (0, 0)).isnan())
    assert found[:, :6].isnan().any() and not found[:, 6:].isnan().any()


@pytest.mark.parametrize("shape", [(1, 4, 8, 8), (1, 3, 5, 8), (3, 8, 8)])
def test_maps_that_do_not_fit_never_reach_the_kernel(shape):
    with pytest.raises(ValueError, match=r"cannot take|too small"):
        conv_pool(torch.ones(shape), torch.ones(1, 6, 3, 5, 5), None, (0, 0))


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Conv2d(3, 6, 5, stride=2), nn.MaxPool2d(2)],
        [nn.Conv2d(3, 6, 5, groups=3), nn.MaxPool2d(2)],
        [nn.Conv2d(3, 6, 5, padding=2, padding_mode="reflect"), nn.MaxPool2d(2)],
        [nn.Conv2d(3, 6, 5), nn.BatchNorm2d(6), nn.MaxPool2d(2)],
        [nn.Conv2d(3, 6, 5), nn.MaxPool2d(3, 2)],
        [nn.Conv2d(3, 6, 5), nn.MaxPool2d(2, ceil_mode=True)],
        [nn.Conv2d(3, 6, 5), nn.AvgPool2d(2)],
        [nn.Conv2d(256, 256, 3), nn.MaxPool2d(2)],
        [nn.Conv2d(3, 6, 5), *[nn.MaxPool2d(2)] * 2],
    ],
)
def test_other_layers_are_left_to_pytorch(layers):
    assert not list(pooled_convolutions(nn.Sequential(*layers)))


def test_a_relu_may_stand_before_the_pooling():
    model = nn.Sequential(nn.Conv2d(3, 6, 5), nn.ReLU(inplace=True), nn.MaxPool2d((2, 2)))
    images = torch.randn(2, 3, 32, 32)
    assert list(pooled_convolutions(model)) == [(model[0], model[2])]
    with swapped(routes(model)):
        found = model(images)
    outcomes = [
        (each, torch.autograd.grad(each.sum(), model.parameters()))
        for each in (found, model(images))
    ]
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)
