"""The kernel for wide 3×3 layers, against PyTorch's own convolution."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from clients.steps.kernels.routing import routes
from clients.steps.kernels.winograd import winograd
from clients.steps.swap import swapped


def plain(maps, weight, bias):
    bias = None if bias is None else bias.flatten()
    return functional.conv2d(maps, weight.flatten(0, 1), bias, padding=1, groups=len(weight))


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


# Cut tiles, one pixel, several blocks of channels on either side, and more tiles than a block has.
@pytest.mark.parametrize(
    ("batch", "size", "clients", "channels", "outputs"),
    [(3, (5, 10), 2, 64, 128), (1, (1, 1), 1, 192, 128), (17, (8, 7), 2, 128, 64)],
)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-5), (torch.float64, 1e-13)])
def test_values_and_gradients_are_pytorchs(batch, size, clients, channels, outputs, dtype, error):
    torch.manual_seed(0)
    leaves = (
        random(batch, clients * channels, *size),
        random(clients, outputs, channels, 3, 3),
        random(clients, outputs),
    )
    results = winograd(*(leaf.to(dtype) for leaf in leaves)).double(), plain(*leaves)
    upstream = random(*results[1].shape)
    outcomes = [(result, *torch.autograd.grad(result, leaves, upstream)) for result in results]
    for found, expected in zip(*outcomes, strict=True):
        assert found.shape == expected.shape
        assert (found - expected).abs().max() <= error * expected.abs().max()


def test_a_nan_stays_with_its_client_and_its_image():
    maps, weight = torch.ones(2, 128, 8, 8), torch.ones(2, 64, 64, 3, 3)
    maps[1, 0, 0, 0] = torch.nan
    spoilt = winograd(maps, weight, None).isnan().unflatten(1, (2, 64)).flatten(2).any(2)
    assert spoilt.tolist() == [[False, False], [True, False]]


@pytest.mark.parametrize(
    ("channels", "filters"), [(128, (64, 64, 3, 3)), (64, (64, 64, 5, 5)), (64, (96, 64, 3, 3))]
)
def test_shapes_that_do_not_fit_never_reach_the_kernel(channels, filters):
    with pytest.raises(ValueError, match="cannot take"):
        winograd(torch.ones(1, channels, 8, 8), torch.ones(1, *filters), None)


@pytest.mark.parametrize(
    "changes",
    [
        {"in_channels": 32},
        {"kernel_size": 1},
        {"stride": 2},
        {"dilation": 2},
        {"padding": 0},
        {"padding_mode": "reflect"},
        {"in_channels": 128, "groups": 2},
    ],
)
def test_other_layers_are_left_to_pytorch(changes):
    wide = {"in_channels": 64, "out_channels": 64, "kernel_size": 3, "padding": 1}
    model = nn.Sequential(nn.Conv2d(**wide), nn.Conv2d(**wide | changes))
    assert list(routes(model)) == [model[0]]


@pytest.mark.parametrize(
    ("shape", "taken"),
    [((4, 64, 4, 4), True), ((3, 64, 4, 4), False), ((32, 64, 2, 2), False), ((64, 8, 8), False)],
)
def test_only_maps_that_gain_go_to_the_kernel(shape, taken):
    torch.manual_seed(0)
    model, maps = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1)), torch.randn(shape)
    with swapped(routes(model)):
        found = model(maps)
    torch.testing.assert_close(found, model(maps), rtol=0, atol=1e-4)
    assert torch.equal(found, model(maps)) != taken


@pytest.mark.parametrize("learning", [0, 1], ids=["frozen weights", "first layer"])
def test_either_gradient_is_right_without_the_other(learning):
    torch.manual_seed(0)
    given = [random(2, 64, 4, 4).detach(), random(1, 64, 64, 3, 3).detach()]
    leaf = given[learning].requires_grad_()
    results = (convolve(*given, None).relu_().sum() for convolve in (winograd, plain))
    torch.testing.assert_close(*(torch.autograd.grad(result, leaf) for result in results))
