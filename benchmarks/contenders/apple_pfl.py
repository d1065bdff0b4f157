"""Apple's pfl: `FederatedAveraging` on `SimulatedBackend`, under `torch.distributed.run`.

A client's images are augmented in bulk with NumPy.
"""

import os
import time
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn

from benchmarks.workloads import LR, Result, Task, normalised


class _Trainable(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.network(images), labels.long())

    def metrics(self, images: Tensor, labels: Tensor) -> Any:
        """pfl insists on evaluating its first round, which is not timed; this makes it free."""
        return {"examples": Weighted(len(labels), 1)}


class _Clock(TrainingProcessCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def after_central_iteration(self, *arguments: Any, **options: Any) -> Any:
        self.ends.append(time.time())
        return False, Metrics()


def main(task: Task) -> None:
    workload, shares = task.workload, task.shares()
    images, labels = stored = task.split("train")
    rank = int(os.environ["RANK"])
    rng = np.random.default_rng(rank)
    np.random.seed(0)
    torch.manual_seed(0)

    def client_data(client_id: int) -> Any:
        rows = rng.permutation(shares[client_id])
        if workload.table:
            return Dataset(
                tuple(torch.from_numpy(each[rows]) for each in stored), user_id=client_id
            )
        padded = np.pad(images[rows], ((0, 0), (4, 4), (4, 4), (0, 0)))
        top, left = rng.integers(9, size=(2, len(rows)))
        crops = sliding_window_view(padded, (32, 32, 3), (1, 2, 3))[
            np.arange(len(rows)), top, left, 0
        ]
        flipped = rng.random(len(rows)) < 0.5
        crops[flipped] = crops[flipped, :, ::-1]
        tensors = normalised(crops), torch.from_numpy(labels[rows])
        return Dataset(tuple(each.to(workload.device) for each in tensors), user_id=client_id)

    trainable, clock = _Trainable(task.model()), _Clock()
    model = PyTorchModel(trainable, torch.optim.SGD, torch.optim.SGD(trainable.parameters(), 1.0))
    data = FederatedDataset(client_data, get_user_sampler("random", list(range(workload.clients))))
    FederatedAveraging().run(
        NNAlgorithmParams(workload.rounds, workload.rounds + 1, workload.cohort, None),
        SimulatedBackend(data, None),
        model,
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=LR, local_batch_size=workload.batch
        ),
        NNEvalHyperParams(local_batch_size=None),
        [clock],
        send_metrics_to_platform=False,
    )
    if rank == 0:
        Result(clock.ends, task.accuracy(trainable.network)).announce()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Task.from_arguments())
