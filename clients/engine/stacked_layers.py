"""A model that computes for K clients at once, each with its own weights.

Inside, client k owns the k-th run of channels: maps are B × (K·C) × H × W, and vectors
B × (K·D). Activations, pooling, shortcuts and flattening then need no change; convolutions
become grouped ones, and linear layers batched products. `torch.func.vmap` arrives at the same
convolution, but copies the maps out of channels-last around each pooling and norm layer.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.methods.fedetf import EtfHead
from clients.protocol import Tensors
from clients.steps.kernels.routing import routes
from clients.steps.swap import Forwards, swapped


class Unstackable(ValueError):
    """The model has a layer that cannot be stacked."""


class _Layer:
    """Stands in for a layer's `forward`. `own` has its tensors, with a leading axis of clients."""

    def __init__(self, original: nn.Module) -> None:
        self.own: Tensors = {}
        self.mask: Tensor | None = None

    def joined(self, name: str) -> Any:
        return self.own[name].flatten(0, 1) if name in self.own else None

    def allocate(self, name: str, like: Tensor, clients: int) -> Tensor:
        """Room for that tensor of each client, laid out as this layer computes fastest."""
        return like.new_empty((clients, *like.shape))


class _Conv(_Layer):
    def __init__(self, original: nn.Conv2d) -> None:
        super().__init__(original)
        if original.padding_mode != "zeros":
            raise Unstackable(f"a convolution pads with {original.padding_mode}")

    def allocate(self, name: str, like: Tensor, clients: int) -> Tensor:
        if name != "weight":
            return super().allocate(name, like, clients)
        outputs, inputs, height, width = like.shape
        return like.new_empty((clients, outputs, height, width, inputs)).permute(0, 1, 4, 2, 3)

    def __call__(self, like: Any, maps: Tensor) -> Tensor:
        groups = len(self.own["weight"]) * like.groups
        weight, bias = self.joined("weight"), self.joined("bias")
        return functional.conv2d(
            maps, weight, bias, like.stride, like.padding, like.dilation, groups
        )


class _Linear(_Layer):
    def __call__(self, like: Any, vectors: Tensor) -> Tensor:
        weight = self.own["weight"]
        outputs = _Products.apply(_apart(vectors, len(weight)), weight)
        return _together(outputs + self.own["bias"].unsqueeze(1) if "bias" in self.own else outputs)


class _Products(torch.autograd.Function):
    """Computes inputs · weightᵀ for each client, with a gradient in the weight's own layout.

    Autograd's gradient of the weight is transposed, and copying it into the weight's layout costs
    more than the product.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return torch.bmm(inputs, weight.mT)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        # Under autocast the gradient has the precision that the product had.
        inputs, weight = (saved.to(gradient.dtype) for saved in ctx.saved_tensors)
        of_inputs, of_weight = ctx.needs_input_grad
        return (
            torch.bmm(gradient, weight) if of_inputs else None,
            torch.bmm(gradient.mT, inputs) if of_weight else None,
        )


class _GroupNorm(_Layer):
    def __call__(self, like: Any, maps: Tensor) -> Tensor:
        groups = maps.shape[1] // like.num_channels * like.num_groups
        return functional.group_norm(
            maps, groups, self.joined("weight"), self.joined("bias"), like.eps
        )


class _BatchNorm(_Layer):
    def __init__(self, original: nn.BatchNorm2d) -> None:
        super().__init__(original)
        if original.momentum is None or not (original.track_running_stats and original.affine):
            raise Unstackable("a batch norm layer is not of the default kind")

    def __call__(self, like: Any, maps: Tensor) -> Tensor:
        if like.training and (self.mask is not None or maps.numel() == maps.shape[1]):
            return self._over_real_examples(like, maps)
        if like.training:
            self.own["num_batches_tracked"].add_(1)
        own = {
            name: self.joined(name) for name in ("running_mean", "running_var", "weight", "bias")
        }
        return functional.batch_norm(
            maps, **own, training=like.training, momentum=like.momentum, eps=like.eps
        )

    def _over_real_examples(self, like: Any, maps: Tensor) -> Tensor:
        own = self.own
        clients, channels = own["weight"].shape
        values = maps.reshape(len(maps), clients, channels, -1).to(own["weight"].dtype)
        real = values.new_ones(values.shape[:2]) if self.mask is None else self.mask.T
        real = real.to(values.dtype)[:, :, None, None]
        count = real.sum(dim=(0, 3)) * values.shape[3]
        mean = (values * real).sum(dim=(0, 3)) / count
        variance = ((values - mean[..., None]).square() * real).sum(dim=(0, 3)) / count
        # As when a client trains alone, a lone value is normalised by the running statistics.
        enough = count > 1
        used_mean = torch.where(enough, mean, own["running_mean"])
        used_variance = torch.where(enough, variance, own["running_var"])
        with torch.no_grad():
            rate = like.momentum * enough.to(values.dtype)
            own["running_mean"].lerp_(mean, rate)
            own["running_var"].lerp_(variance * count / (count - 1).clamp(min=1), rate)
            own["num_batches_tracked"].add_(enough[:, 0])
        scale = own["weight"] * (used_variance + like.eps).rsqrt()
        shift = own["bias"] - used_mean * scale
        per_channel = (-1, *[1] * (maps.ndim - 2))
        return (maps * scale.view(per_channel) + shift.view(per_channel)).to(maps.dtype)


class _Etf(_Layer):
    def __call__(self, like: Any, features: Tensor) -> Tensor:
        frame, temperature = self.own["frame"], self.own["temperature"]
        unit = functional.normalize(_apart(like.projection(features), len(frame)), dim=-1)
        return _together(temperature.view(-1, 1, 1) * (unit @ frame))


_STAND_INS: dict[type, Any] = {
    nn.Conv2d: _Conv,
    nn.Linear: _Linear,
    nn.GroupNorm: _GroupNorm,
    nn.BatchNorm1d: _BatchNorm,
    nn.BatchNorm2d: _BatchNorm,
    EtfHead: _Etf,
}


class StackedModel(nn.Module):
    """Maps K × B × … inputs to K × B × classes, with the tensors that it is bound to."""

    axes_of_clients = 1

    def __init__(self, model: nn.Module, conv_kernel: bool = False) -> None:
        super().__init__()
        self.network: Any
        object.__setattr__(self, "network", model)  # Not a submodule: its tensors are unused.
        taken = {name: m for name, m in model.named_modules() if type(m) in _STAND_INS}
        self._layers = {name: _STAND_INS[type(layer)](layer) for name, layer in taken.items()}
        stand_ins = {layer: self._layers[name] for name, layer in taken.items()}
        self._forwards: Forwards = dict(stand_ins)
        if conv_kernel:
            self._forwards |= routes(
                model,
                lambda conv: (stand_ins[conv].own["weight"], stand_ins[conv].own.get("bias")),
                lambda conv, maps: stand_ins[conv](conv, maps),
            )
        self._bound: Tensors = {}
        named = dict(model.named_parameters(remove_duplicate=False))
        if len(named) != len(list(model.parameters())):
            raise Unstackable("the model ties weights together")
        for name in model.state_dict():
            if name.rpartition(".")[0] not in self._layers:
                raise Unstackable(f"{name} belongs to a kind of layer that cannot be stacked")

    def allocate(self, like: Mapping[str, Tensor], clients: int) -> Tensors:
        places = {name: name.rpartition(".") for name in like}
        return {
            name: self._layers[layer].allocate(own, like[name].detach(), clients)
            for name, (layer, _, own) in places.items()
        }

    def bind(self, tensors: Tensors) -> None:
        self._bound = tensors
        for name, tensor in tensors.items():
            layer, _, own = name.rpartition(".")
            self._layers[layer].own[own] = tensor

    def mask_padding(self, mask: Tensor | None) -> None:
        for layer in self._layers.values():
            if isinstance(layer, _BatchNorm):
                layer.mask = mask

    def state_dict(self, *args: Any, **options: Any) -> Any:
        return {name: tensor.detach() for name, tensor in self._bound.items()}

    def forward(self, inputs: Tensor) -> Tensor:
        return self._through(self.network, _side_by_side(inputs), len(inputs))

    def features(self, inputs: Tensor) -> Tensor:
        return self._through(self.network.features, _side_by_side(inputs), len(inputs))

    def head(self, features: Tensor) -> Tensor:
        return self._through(self.network.head, _together(features), len(features))

    def _through(self, part: Any, inputs: Tensor, clients: int) -> Tensor:
        with swapped(self._forwards):
            return _apart(part(inputs), clients)


def _side_by_side(inputs: Tensor) -> Tensor:
    """Put K clients' inputs side by side as channels, without a copy if memory is in that order."""
    if inputs.ndim != 5:
        return _together(inputs)
    return inputs.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)


def _apart(vectors: Tensor, clients: int) -> Tensor:
    return vectors.unflatten(1, (clients, -1)).transpose(0, 1)


def _together(vectors: Tensor) -> Tensor:
    return vectors.transpose(0, 1).flatten(1, 2)
