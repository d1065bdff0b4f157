"""A program written against the first release. It must never need to change."""

import torch
from clients.scaffold import ScaffoldClient
from strategies.fedadam import Adam

import flwr_baselines
from flwr_baselines import Client, ComposedStrategy, Method, Moon, MoonClient, ServerOptimizer
from strategies.parts import Weighting


class Halfway(ServerOptimizer):
    remembered = ("steps",)
    steps = 0

    def step(self, weights, gradient):
        self.steps += 1
        return {name: w.sub_(gradient[name], alpha=1 / self.steps) for name, w in weights.items()}


class Last(Weighting):
    def average(self, updates, current):
        *_, last = updates
        return {name: last.tensors[name].view(-1).view_as(w) for name, w in current.items()}


class Shifting(ComposedStrategy):
    def __init__(self, model, *, shift: float = 0.1, **options):
        super().__init__(model, weighting=Last(), optimizer=Halfway(), **options)
        self.shift = shift

    def extras(self):
        return {"shift": torch.arange(10) * self.shift}

    def client_config(self, server_round):
        return {"scale": 1 / server_round}


class Shifted(Client):
    def loss(self, ctx, batch):
        logits = ctx.model(batch.inputs) + ctx.extras["shift"] * ctx.config["scale"]
        return flwr_baselines.cross_entropy(logits, batch)

    def after_training(self, ctx):
        ctx.state["visits"] = ctx.state.get("visits", torch.zeros(())) + 1
        ctx.log("visits", ctx.state["visits"])


class Waning(Moon):
    def client_config(self, server_round):
        return {"contrast": self.contrast / server_round, "tau": self.tau}


class Logging(ScaffoldClient):
    def after_training(self, ctx):
        super().after_training(ctx)
        ctx.log("steps", ctx.steps)


class Warm(Adam):
    def step(self, weights, gradient):
        self.lr = 0.001 * (1 + len(self.m))
        return super().step(weights, gradient)


SHIFTED = Method(Shifting, Shifted, {"client.lr": 0.02}, "A shift", ("shift",))
WANING = Method(Waning, MoonClient)
RUNS = [
    {"strategy": {"name": "__main__:SHIFTED", "shift": 0.2}},
    {"strategy": {"name": "__main__:WANING", "mu": 2}},
    {"strategy": "scaffold", "client": "__main__:Logging", "runtime.cuda_graphs": False},
    {"strategy": {"name": "strategies.fedavg:FedAvg", "optimizer": "__main__:Warm"}},
]

for number, keys in enumerate(RUNS):
    small = {"rounds": 2, "clients_per_round": 3, "runtime": "local", "partition.keep": 0.3}
    config = flwr_baselines.load_config("quickstart", small | keys)
    flwr_baselines.run(config, f"run-{number}", progress=False)
    summary = flwr_baselines.resume(f"run-{number}", overrides={"rounds": 3}, progress=False)
    print(summary["weights_sha256"], config.strategy.mu, config.runtime.engine)
