"""FedProx's term (Li et al., arXiv 1812.06127), which any method may add: (μ/2)‖w_k − w‖²."""

from dataclasses import dataclass

from clients.context import Context


@dataclass(frozen=True)
class Proximal:
    mu: float = 0.0

    @staticmethod
    def is_set(ctx: Context) -> bool:
        """Each step asks, and this is quicker than `config_as`."""
        return bool(ctx.config.get("mu"))

    def add_gradient(self, ctx: Context) -> None:
        for name, w_k, gradient in ctx.gradients():
            if name in ctx.received:
                gradient.add_(w_k - ctx.received[name], alpha=float(self.mu))
