"""Flower's `run_simulation` with its own FedAvg, and a client in the manner of its tutorial.

Each `fit` builds a model and a `DataLoader`, and transforms images one by one with torchvision.
The images are in memory already, and each client has one CPU. A GPU is shared by as many
clients at once as there are cores.
"""

import time
from functools import cache
from typing import Any

import torch
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.workloads import LR, MEAN, STD, WORKERS, Result, Task
from flwr_baselines.host.resources import usable_cores

_TRANSFORM = transforms.Compose(
    [
        transforms.RandomCrop(32, padding=4),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
)


@cache
def _in_memory(task: Task) -> Any:
    return *task.split("train"), task.shares()


class _Share(Dataset[Any]):
    def __init__(self, task: Task, client_id: int) -> None:
        self._images, self._labels, shares = _in_memory(task)
        self._rows = shares[client_id]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        row = self._rows[index]
        return _TRANSFORM(Image.fromarray(self._images[row])), self._labels[row]


def _arrays_of(model: nn.Module) -> NDArrays:
    return [tensor.cpu().numpy() for tensor in model.state_dict().values()]


def _model_with(task: Task, arrays: NDArrays) -> nn.Module:
    model = task.model()
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))
    return model


class _Client(NumPyClient):
    def __init__(self, task: Task, client_id: int) -> None:
        self._task, self._share = task, _Share(task, client_id)

    def fit(self, parameters: NDArrays, config: Any) -> Any:
        model, device = _model_with(self._task, parameters), self._task.workload.device
        optimiser = torch.optim.SGD(model.parameters(), LR)
        for images, labels in DataLoader(self._share, self._task.workload.batch, shuffle=True):
            images, labels = images.to(device), labels.to(device)
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
        return _arrays_of(model), len(self._share), {}


def main(task: Task) -> None:
    workload = task.workload
    on_gpu = workload.device != "cpu"
    actors = min(usable_cores(), workload.cohort) if on_gpu else WORKERS
    ends: list[float] = []
    final: NDArrays = []

    def note(server_round: int, arrays: NDArrays, config: Any) -> None:
        ends.extend([time.time()] * (server_round > 0))
        final[:] = arrays

    torch.manual_seed(0)
    strategy = FedAvg(
        fraction_fit=workload.cohort / workload.clients,
        fraction_evaluate=0,
        min_fit_clients=workload.cohort,
        min_available_clients=workload.clients,
        initial_parameters=ndarrays_to_parameters(_arrays_of(task.model())),
        evaluate_fn=note,
        accept_failures=False,
    )
    components = ServerAppComponents(strategy=strategy, config=ServerConfig(workload.rounds))
    run_simulation(
        ServerApp(server_fn=lambda context: components),
        ClientApp(
            lambda context: _Client(task, int(context.node_config["partition-id"])).to_client()
        ),
        workload.clients,
        backend_config={
            "client_resources": {"num_cpus": 1, "num_gpus": 1 / actors if on_gpu else 0},
            "init_args": {"num_cpus": actors},
        },
    )
    Result(ends, task.accuracy(_model_with(task, final))).announce()


if __name__ == "__main__":
    # Imported by name, the module and its cache last in Ray's actors; __main__ would be sent anew.
    from benchmarks.contenders import flower

    flower.main(Task.from_arguments())
