"""The clients of a config, made on demand around one model and one copy of the data."""

import warnings
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from clients import Client, Examples, Layout, LocalTraining, Normalise, StateStore
from flwr_baselines import plugins
from flwr_baselines.assembly.data import build_augmentation
from flwr_baselines.assembly.method import find_method
from flwr_baselines.assembly.model import ModelRecipe
from flwr_baselines.config.schema import ClientConfig, DataConfig
from flwr_baselines.datasets.dataset import Dataset, Labels
from flwr_baselines.errors import KeyProblem
from partitions import Partition

# A dataset goes onto a GPU if it takes at most this share of the memory; several workers may.
_DEVICE_SHARE = 0.05


@dataclass(frozen=True)
class ClientRecipe:
    """All that a process needs to play any client. It is what a Ray worker is sent."""

    method: str
    client: ClientConfig
    data: DataConfig
    model: ModelRecipe
    dataset: Dataset
    labels: Labels
    """The training labels, with any noise."""
    partition: Partition
    seed: int
    rounds: int
    evaluation_batch: int


class ClientFactory:
    def __init__(
        self, recipe: ClientRecipe, device: torch.device, model: nn.Module | None = None
    ) -> None:
        self.recipe = recipe
        self.device = device
        self.model = recipe.model.build(device) if model is None else model
        self.layout = Layout.of(self.model)
        config, dataset = recipe.client, recipe.dataset
        keys = config.model_dump(include={field.name for field in fields(LocalTraining)})
        self.settings = LocalTraining(**keys, rounds=recipe.rounds)

        name = find_method(recipe.method).client if config.name == "auto" else config.name
        self.client_class = plugins.resolve(name, "client.name")
        if not (isinstance(self.client_class, type) and issubclass(self.client_class, Client)):
            raise KeyProblem("client.name", f"{name} is not a subclass of clients.Client")
        self._further = plugins.arguments(self.client_class, "client", config.further)

        normalise = Normalise(dataset.mean, dataset.std)
        self.pool = Examples(
            _images(dataset.arrays["x_train"], device),
            torch.tensor(recipe.labels, device=device),
            prepare=normalise,
            augment=build_augmentation(recipe.data, dataset.channels),
        )
        self.test = Examples(
            _images(dataset.arrays["x_test"], device),
            torch.tensor(dataset.arrays["y_test"], device=device),
            prepare=normalise,
        )

    def client(self, client_id: int, store: StateStore | None = None) -> Client:
        share = self.recipe.partition.clients[client_id]
        client: Client = self.client_class(
            self.model,
            replace(self.pool, indices=share.train),
            replace(self.pool, indices=share.holdout),
            client_id=client_id,
            settings=self.settings,
            seed=self.recipe.seed,
            layout=self.layout,
            store=store,
            evaluation_batch=self.recipe.evaluation_batch,
            **self._further,
        )
        return client

    def splits(self) -> dict[str, Examples]:
        """What a global model is scored on. The hold-outs are joined in client order."""
        partition = self.recipe.partition
        holdouts = np.concatenate([share.holdout for share in partition.clients])
        return {
            "holdout": replace(self.pool, indices=holdouts),
            "server": replace(self.pool, indices=partition.server),
            "test": replace(self.test, indices=np.arange(len(self.test))),
        }


def as_tensor(array: NDArray[Any]) -> Tensor:
    """Without a copy. Mapped files and Ray's objects are read-only, and nothing writes to them."""
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return torch.from_numpy(array)


def _images(array: NDArray[Any], device: torch.device) -> Tensor:
    images = as_tensor(array)
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        images = images.to(device) if array.nbytes <= _DEVICE_SHARE * total else images
    return images.permute(0, 3, 1, 2)
