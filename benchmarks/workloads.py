"""The speed benchmark's workloads, and the data, partition and model that all contenders share."""

import json
import os
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from partitions import Partition

WORKERS = 2
LR = 0.03
FEATURES = 60
MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
READY = "The timed rounds begin."


@dataclass(frozen=True)
class Workload:
    """FedAvg with one local epoch, and no evaluation on the way."""

    model: str
    clients: int
    cohort: int
    examples: int
    batch: int
    rounds: int
    warm_up: int
    """The first rounds, which are not timed."""
    device: str = "cpu"
    table: bool = False
    """A generated table on one core, in place of CIFAR-10 with crop and flip on two."""
    unequal: bool = False
    """`examples` is only the mean of the clients' sizes, which are log-normal."""
    private: bool = False
    """With client-level privacy."""

    @property
    def workers(self) -> int:
        return 1 if self.table else WORKERS


_D = Workload("linear", 5000, cohort=1000, examples=20, batch=10, rounds=12, warm_up=2, table=True)

WORKLOADS = {
    "A": Workload("lenet", clients=450, cohort=10, examples=100, batch=20, rounds=60, warm_up=10),
    "B": Workload("cnn", clients=1000, cohort=50, examples=50, batch=10, rounds=10, warm_up=2),
    "C": Workload("resnet18", clients=450, cohort=10, examples=100, batch=20, rounds=3, warm_up=1),
    "D": _D,
    "D-unequal": replace(_D, unequal=True),
    "D-private": replace(_D, private=True),
    "E": replace(_D, model="mlp", rounds=7),
}
# What the GPU check times; and its small form, for a machine without a GPU.
CHECKS = {
    "C-gpu": replace(WORKLOADS["C"], rounds=24, warm_up=4, device="cuda:0"),
    "small": Workload("lenet", clients=20, cohort=4, examples=40, batch=20, rounds=6, warm_up=3),
}


@dataclass(frozen=True)
class Task:
    """What a contender is given: a workload, and a folder with its data and its partition."""

    name: str
    folder: Path

    @classmethod
    def from_arguments(cls) -> "Task":
        """The task of this process, which is then held to as many cores as the workload has."""
        task = cls(sys.argv[1], Path(sys.argv[2]))
        if task.workload.workers == 1 and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        return task

    @property
    def workload(self) -> Workload:
        return (WORKLOADS | CHECKS)[self.name]

    @property
    def data_file(self) -> Path:
        return self.folder / ("table.npz" if self.workload.table else "data.npz")

    @property
    def partition_file(self) -> Path:
        return self.folder / f"{self.name}.json"

    def shares(self) -> list[NDArray[np.int64]]:
        return [s.train for s in Partition.from_json(self.partition_file.read_bytes()).clients]

    def split(self, name: str) -> tuple[NDArray[Any], NDArray[np.int64]]:
        with np.load(self.data_file) as file:
            return file[f"x_{name}"], file[f"y_{name}"]

    def model(self) -> nn.Module:
        from flwr_baselines import registry
        from flwr_baselines.config import plugins

        build = plugins.resolve(registry.MODELS[self.workload.model], "")
        model: nn.Module = build(10, FEATURES) if self.workload.table else build(10, 3, (32, 32))
        return model.to(self.workload.device)

    @torch.no_grad()
    def accuracy(self, model: nn.Module) -> float:
        stored, labels = self.split("test")
        inputs = torch.from_numpy(stored) if self.workload.table else normalised(stored)
        parts = inputs.to(self.workload.device).split(250)
        logits = torch.cat([model.eval()(part) for part in parts])
        return float((logits.argmax(1).cpu().numpy() == labels).mean())


def write_generated_images(file: Path, count: int = 50_000) -> Path:
    """In CIFAR-10's size and number: noise, with a bright row that tells the class."""
    rng = np.random.default_rng(0)
    arrays: dict[str, Any] = {}
    for split, size in (("train", count), ("test", count // 5)):
        images, labels = (
            rng.integers(256, size=(size, 32, 32, 3), dtype=np.uint8),
            np.arange(size) % 10,
        )
        images[np.arange(size), 3 * labels] = 255
        arrays |= {f"x_{split}": images, f"y_{split}": labels}
    np.savez(file, **arrays)
    return file


def write_generated_table(file: Path, count: int) -> None:
    """Standard normal features, and ten classes that a linear model can tell apart."""
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((FEATURES, 10))
    arrays: dict[str, Any] = {}
    for split, size in (("train", count), ("test", 1000)):
        rows = rng.standard_normal((size, FEATURES), np.float32)
        arrays |= {f"x_{split}": rows, f"y_{split}": (rows @ directions).argmax(1)}
    np.savez(file, **arrays)


def normalised(images: NDArray[np.uint8]) -> torch.Tensor:
    planes = torch.from_numpy(np.ascontiguousarray(images.transpose(0, 3, 1, 2)))
    return (planes / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


@dataclass(frozen=True)
class Result:
    round_ends: list[float]
    """By the wall clock."""
    accuracy: float | None
    summary: dict[str, Any] | None = None
    """Of a run of ours."""
    gpu_bytes: int | None = None
    losses: list[float] | None = None
    """Each round's mean training loss, in a run of ours."""

    def announce(self) -> None:
        print(f"\nRESULT {json.dumps(asdict(self))}", flush=True)

    @classmethod
    def find(cls, output: str) -> "Result":
        return cls(**json.loads(output.partition("\nRESULT ")[2].splitlines()[0]))
