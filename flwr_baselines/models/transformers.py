"""Torchvision's transformers. Their layer norm is part of the design, so `norm` does not apply."""

import math

from torch import nn
from torchvision.models import VisionTransformer, swin_b

from flwr_baselines.models.classifier import Classifier, GlobalMean, Resize, Size

_PATCH = 4


def vit(classes: int, channels: int, size: Size) -> Classifier:
    side = math.ceil(max(size) / _PATCH) * _PATCH
    network = VisionTransformer(
        side, _PATCH, num_layers=6, num_heads=8, hidden_dim=512, mlp_dim=2048
    )
    network.conv_proj = nn.Conv2d(channels, 512, _PATCH, _PATCH)
    network.heads = nn.Identity()
    return Classifier(nn.Sequential(Resize((side, side)), network), 512, classes)


def swin(classes: int, channels: int, size: Size) -> Classifier:
    network = swin_b()
    width = network.head.in_features
    network.features[0][0] = nn.Conv2d(channels, 128, _PATCH, _PATCH)
    network.avgpool, network.head = GlobalMean(), nn.Identity()
    return Classifier(nn.Sequential(Resize.at_least(size, 32), network), width, classes)
