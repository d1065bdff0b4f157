"""Adapts client networks that are narrower than the global one, or of another architecture."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.batch import Inputs
from clients.features import head_of, linear_head_of
from clients.outputs import logits_of
from flwr_baselines.models.classifier import Classifier


@dataclass(frozen=True)
class _Scaler:
    relative_width: float

    def __call__(self, layer: nn.Module, inputs: object, outputs: Tensor) -> Tensor:
        return outputs / self.relative_width


def add_scalers(model: nn.Module, relative_width: float) -> None:
    """HeteroFL's scaler: each layer but the head divides its output by the width.

    That makes up for the channels that a narrow network lacks, as inverted dropout does. The global
    model has no scaler. A narrow network keeps its scaler when it is scored, because it would else
    compute another function than the one that was trained.
    """
    head = set(head_of(model)[1].modules())
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d) and layer not in head:
            layer.register_forward_hook(_Scaler(relative_width))


class _PooledFeatures(nn.Module):
    """Applies adaptive average pooling to a network's features, as a matrix product.

    Unlike PyTorch's own adaptive pooling, this is deterministic on a GPU.
    """

    def __init__(self, network: nn.Module, given: int, wanted: int) -> None:
        super().__init__()
        self.network = network
        pooling = functional.adaptive_avg_pool1d(torch.eye(given), wanted)
        self.register_buffer("pooling", pooling, persistent=False)

    def forward(self, inputs: Inputs) -> Tensor:
        features = logits_of(self.network, inputs)
        return features @ self.get_buffer("pooling").to(features.dtype)


def with_common_features(model: nn.Module, length: int) -> nn.Module:
    """Pools the model's features to `length` and gives it a new head, as HtFLlib does."""
    name, head = linear_head_of(model)
    model.set_submodule(name, nn.Identity())
    pooled = _PooledFeatures(model, head.in_features, length)
    return Classifier(pooled, length, head.out_features).to(head.weight.dtype)
