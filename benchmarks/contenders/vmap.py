"""FedAvg on equal clients as a researcher would write it by hand, with `torch.vmap`.

Each client's order comes from its own NumPy generator. Nothing is screened, logged or saved.
"""

import time

import numpy as np
import torch
from torch import Tensor

from benchmarks.workloads import LR, Result, Task
from flwr_baselines.runtimes.hardware import compute_alike


def main(task: Task) -> None:
    workload, shares, model = task.workload, task.shares(), task.model()
    compute_alike(1, torch.device("cpu"))  # The allocator settings that our own runs have.
    inputs, labels = map(torch.from_numpy, task.split("train"))
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def loss(own: dict[str, Tensor], inputs: Tensor, labels: Tensor) -> Tensor:
        logits = torch.func.functional_call(model, own, inputs)
        return torch.nn.functional.cross_entropy(logits, labels)

    gradients_of = torch.vmap(torch.func.grad(loss))
    sampler, ends = np.random.default_rng(0), []
    for server_round in range(workload.rounds):
        cohort = sampler.choice(workload.clients, workload.cohort, replace=False).tolist()
        orders = [np.random.default_rng([server_round, k]).permutation(shares[k]) for k in cohort]
        local = {name: w.expand(workload.cohort, *w.shape) for name, w in weights.items()}
        for rows in torch.from_numpy(np.stack(orders)).split(workload.batch, dim=1):
            gradients = gradients_of(local, inputs[rows], labels[rows])
            local = {name: w.sub(gradients[name], alpha=LR) for name, w in local.items()}
        weights = {name: w.mean(0) for name, w in local.items()}
        ends.append(time.time())
    model.load_state_dict(weights)
    Result(ends, task.accuracy(model)).announce()


if __name__ == "__main__":
    main(Task.from_arguments())
