"""A residual block of a known form, so that the engine can fuse its norm, sum and ReLU."""

from torch import Tensor, nn


class Residual(nn.Module):
    residual: nn.Sequential
    shortcut: nn.Module

    def forward(self, maps: Tensor) -> Tensor:
        summed: Tensor = self.residual(maps) + self.shortcut(maps)
        return summed.relu_()
