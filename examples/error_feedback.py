"""A client-side method with state: send only the largest changes, and owe the rest.

run.py quickstart --set strategy=examples.error_feedback:TopK --set client.share=0.2
"""

from typing import Any

import torch

from flwr_baselines import Client, Context, Method


class TopKClient(Client):
    def __init__(self, *args: Any, share: float = 0.1, **options: Any) -> None:
        super().__init__(*args, **options)
        self.share = share

    def after_training(self, ctx: Context) -> None:
        for name, weights in ctx.parameters.items():
            change = weights - ctx.received[name] + ctx.state.get(name, 0.0)
            count = max(int(self.share * change.numel()), 1)
            threshold = change.abs().flatten().topk(count).values[-1]
            sent = torch.where(change.abs() >= threshold, change, 0.0)
            ctx.state[name] = change - sent
            weights.copy_(ctx.received[name] + sent)
            ctx.log("owed", ctx.state[name].abs().mean())


TopK = Method(client=TopKClient)
