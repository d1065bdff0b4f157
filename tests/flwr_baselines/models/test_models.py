import copy

import pytest
import torch
from torch import nn

from clients.steps.kernels.wide_linear import route_wide_layers
from flwr_baselines import registry
from flwr_baselines.assembly.building.model import ModelSpec
from flwr_baselines.config.schema import ModelConfig
from flwr_baselines.models import plain as plain_models


def build(name, classes=10, channels=3, size=(32, 32), device="cpu", **keys):
    with torch.device(device):
        recipe = ModelSpec(ModelConfig(name=name, **keys), classes, channels, size, seed=0)
        return recipe.build(torch.device(device))


def size_of(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "count"), [("lenet", 62_006), ("cnn", 878_538), ("resnet18", 11_173_962)]
)
def test_parameter_counts_are_the_published_ones(name, count):
    assert size_of(build(name, device="meta")) == count


@pytest.mark.parametrize("name", ["resnet34", "resnet50", "resnet101", "resnet152"])
def test_deep_resnets_are_torchvisions_but_for_the_stem(name):
    import torchvision

    with torch.device("meta"):
        stock = torchvision.models.get_model(name, num_classes=10)
    assert size_of(build(name, device="meta")) == size_of(stock) - 64 * 3 * (7 * 7 - 3 * 3)


@pytest.mark.parametrize("name", [*registry.IMAGE_MODELS, "linear", "mlp"])
def test_every_model_trains_on_one_small_grey_image(name):
    model = build(name, classes=7, channels=1, size=(8, 10), norm="batch", width=1)
    images = torch.randn(1, 1, 8, 10)
    logits = model(images)
    logits[0, 0].backward()
    assert logits.shape == (1, 7)
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    model.eval()
    assert torch.equal(model(images), model.head(model.features(images)))


@pytest.mark.parametrize("name", ["lenet", "vgg11", "resnet20"])
@pytest.mark.parametrize("size", [(28, 28), (64, 48)])
def test_other_image_sizes_work(name, size):
    assert build(name, size=size)(torch.randn(2, 3, *size)).shape == (2, 10)


@pytest.mark.parametrize("name", ["vgg11", "resnet20"])
def test_each_norm_is_what_its_name_says(name):
    maps = torch.randn(3, 64, 4, 4)
    oracles = {
        "group": nn.GroupNorm(2, 64),
        "batch": nn.BatchNorm2d(64),
        "instance": nn.InstanceNorm2d(64),
    }

    def norms(kind):
        layers = build(name, norm=kind).modules()
        return [layer for layer in layers if isinstance(layer, nn.GroupNorm | nn.BatchNorm2d)]

    assert not norms("none")
    for kind, oracle in oracles.items():
        layer = next(layer for layer in norms(kind) if len(layer.weight) == 64)
        torch.testing.assert_close(layer(maps), oracle(maps))


def test_the_backbone_does_not_depend_on_the_head():
    linear, etf = (build("lenet", head=head).body.state_dict() for head in ("linear", "etf"))
    torch.testing.assert_close(linear, etf, rtol=0, atol=0)


@pytest.mark.parametrize("examples", [1, 10])
def test_the_wide_linear_layer_has_the_plain_ones_gradients(examples):
    plain, images = plain_models.cnn(10, 3, (32, 32)), torch.randn(examples, 3, 32, 32)
    route_wide_layers(model := copy.deepcopy(plain))
    found, expected = (
        torch.autograd.grad(each(images).square().sum(), list(each.parameters()))
        for each in (copy.deepcopy(model), plain)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("examples", [1, 10])
def test_the_wide_linear_layer_has_the_plain_ones_second_derivatives(examples):
    plain, inputs = nn.Linear(512, 512), torch.randn(examples, 512, requires_grad=True)
    route_wide_layers(routed := copy.deepcopy(plain))

    def of_penalty(layer):
        loss = layer(inputs).square().sum()
        slopes = torch.autograd.grad(loss, [inputs, layer.weight], create_graph=True)
        return torch.autograd.grad(sum(s.square().mean() for s in slopes), [inputs, layer.weight])

    torch.testing.assert_close(of_penalty(routed), of_penalty(plain), rtol=1e-4, atol=1e-5)
