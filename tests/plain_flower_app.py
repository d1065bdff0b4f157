"""A plain Flower app made of our strategies and client. It prints what each one learnt."""

import json
import sys

import numpy as np
import torch
from flwr.client import ClientApp
from flwr.server import Server, ServerApp, ServerConfig, SimpleClientManager
from flwr.server.compat import start_grid
from flwr.simulation import run_simulation

from clients import Client, Examples, LocalTraining
from partitions import dirichlet, split
from strategies import FedAdam, FedAvg, FedAvgM

CLIENTS, ROUNDS = 3, 3


def data():
    inputs = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    return inputs, inputs[:, :3].argmax(dim=1)


def model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 3)


def make_client(client_id):
    inputs, labels = data()
    share = split(labels.numpy(), dirichlet, CLIENTS, np.random.default_rng(0)).clients[client_id]
    train, holdout = (Examples(inputs, labels, part) for part in (share.train, share.holdout))
    return Client(model(), train, holdout, client_id=client_id, settings=LocalTraining(lr=0.5))


def make_strategies():
    cohort = {"clients": CLIENTS, "clients_per_round": 2}
    return [
        FedAvg(model(), **cohort),
        FedAvgM(model(), **cohort),
        FedAdam(model(), lr=0.3, **cohort),
    ]


def serve(grid, context):
    for strategy in make_strategies():
        server = Server(client_manager=SimpleClientManager(), strategy=strategy)
        history = start_grid(grid=grid, server=server, config=ServerConfig(ROUNDS))
        learnt[type(strategy).__name__] = {
            "weight": strategy.weights["weight"].tolist(),
            "evaluations": len(history.metrics_distributed["accuracy"]),
        }


if __name__ == "__main__":
    learnt = {}
    server_app = ServerApp()
    server_app.main()(serve)
    client_app = ClientApp(
        lambda context: make_client(context.node_config["partition-id"]).to_client()
    )
    run_simulation(
        server_app, client_app, CLIENTS, backend_config={"client_resources": {"num_cpus": 2}}
    )
    assert not any(name.startswith("flwr_baselines") for name in sys.modules)
    print("\nLEARNT", json.dumps(learnt))
