"""The form of a residual block, stated where the engine can see it and fuse its last steps."""

from torch import Tensor, nn


class Residual(nn.Module):
    residual: nn.Sequential
    shortcut: nn.Module

    def forward(self, maps: Tensor) -> Tensor:
        summed: Tensor = self.residual(maps) + self.shortcut(maps)
        return summed.relu_()
