"""Loads the dataset that a config names, and builds its augmentation."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from clients.examples import Augmentation
from clients.tasks.targets import KINDS
from flwr_baselines import registry
from flwr_baselines.assembly.building.inherited import (
    inherited_encoding,
    inherited_normalisation,
    preprocessing_with,
    what_is_lost,
)
from flwr_baselines.assembly.building.method import name_and_keys
from flwr_baselines.assembly.building.task import wanted_targets
from flwr_baselines.config import plugins
from flwr_baselines.config.fields import Named
from flwr_baselines.config.schema import Config, DataConfig
from flwr_baselines.datasets.arrays.from_torch import from_torch
from flwr_baselines.datasets.arrays.named import from_arrays
from flwr_baselines.datasets.checks.examples import checked
from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.dataset import Dataset, Format, Uncounted
from flwr_baselines.datasets.common.encoding import IMAGE_SIDES, Encoding
from flwr_baselines.datasets.common.lots import FOR_HOLDOUT, lots_of
from flwr_baselines.datasets.common.preprocessing import Preprocessing
from flwr_baselines.datasets.images.conform import conform
from flwr_baselines.errors import KeyProblem
from flwr_baselines.models import libraries

_log = logging.getLogger(__name__)

_memories: list[dict[str, Dataset]] = []


@dataclass(frozen=True)
class DataSource:
    data: DataConfig
    model: str
    """The model's name. A library model needs colour images, and its normalisation or tokenizer."""
    by_site: bool = False
    one_site: bool = False
    task: Named = "auto"
    protects_rows: bool = False
    """Whether the run has example-level privacy."""
    weights: str | None = None
    """The weights file that the run starts from. It may carry an earlier run's preprocessing."""

    @classmethod
    def of(cls, config: Config) -> "DataSource":
        by_site = config.partition.kind == registry.BY_SITE
        return cls(
            config.data,
            config.model.name,
            by_site,
            task=config.task,
            protects_rows=config.privacy.protects_examples,
            weights=config.model.weights,
        )

    @property
    def splits_by_lot(self) -> bool:
        has_sites = self.by_site or self.one_site
        return self.protects_rows and has_sites and not rules.are_before_third()


@contextmanager
def remembering_datasets() -> Iterator[None]:
    """Within this context, each dataset is read only once and its files are not checked again."""
    _memories.append(_memories[-1] if _memories else {})
    try:
        yield
    finally:
        _memories.pop()


def load_dataset(config: DataSource, uncounted: Uncounted | None = None) -> Dataset:
    """Reads the dataset, applies any inherited preprocessing, and checks that it can be used."""
    form = replace(_asked_format(config), uncounted=uncounted)
    dataset = read_dataset(config, form, warns=uncounted is None)
    if dataset is None or not len(dataset.labels):
        raise KeyProblem(
            "data",
            "there are no training examples; only a server whose sites bring theirs needs none",
        )
    if (saved := preprocessing_with(config.weights)) is not None:
        dataset = _with_inherited(saved, dataset, config, form)
    require_as_stated(dataset, config.data)
    return dataset


def _asked_format(config: DataSource) -> Format:
    size = None if config.data.size is None else (config.data.size, config.data.size)
    return Format(size, 3 if config.model.startswith(registry.LIBRARY_MODELS) else None)


def _with_inherited(
    saved: Preprocessing, dataset: Dataset, config: DataSource, form: Format
) -> Dataset:
    """Applies an earlier run's preprocessing. Settings that the config states take precedence."""
    own, changed = dataset.encoding, dataset
    encoding = own if config.data.encoding else inherited_encoding(saved, own)
    if own is not None and encoding is not None and encoding != own:
        changed = read_dataset(config, replace(form, encoding=encoding), warns=False) or dataset
        for note in what_is_lost(own, encoding) if form.uncounted is None else ():
            _log.warning("%s", note)
    if not changed.as_given:
        scales: Any = inherited_normalisation(saved, changed.channels)
        changed = normalised(replace(changed, **scales), config)
    differs = (changed.encoding, changed.mean, changed.std) != (own, dataset.mean, dataset.std)
    return replace(changed, is_inherited=differs)


def stand_in(config: DataSource) -> Dataset:
    """Returns an empty placeholder dataset, to try a config before its data is available."""
    data, targets = config.data, wanted_targets(config.task) or "class"
    if config.task == "auto" and (data.prompt or data.response or data.messages):
        targets = "response"
    elif config.task == "auto" and data.text and not data.target:
        targets = "token"
    is_for_text = config.model == "lstm" or config.model.startswith(registry.HUB)
    of_text = is_for_text or KINDS[targets].follows_text
    encoding = Encoding(
        "tokens" if of_text else "pixels",
        targets,
        ["0", "1"],
        [(0, 1)] * 2,
        vocabulary=2 * of_text,
        dtype="int32",
        target_shape=IMAGE_SIDES if targets == "mask" else (),
        target_dtype="uint8",
    )
    return Dataset.empty(["0", "1"], (32, 32), 3, encoding)


def read_dataset(
    config: DataSource, form: Format | None = None, warns: bool = True
) -> Dataset | None:
    """Reads and normalises the dataset, which may be empty. Returns None if there is no reader.

    The dataset gets the format that the config asks for, unless `form` is given.
    """
    data = config.data
    if (reader := registry.DATASETS.get(data.name, data.name)) is None:
        return None
    offered: dict[str, Any] = {"one_site": True} if config.one_site else {}
    if data.name.startswith(registry.HUB):
        reader, offered["repository"] = registry.HUB_READER, data.name.removeprefix(registry.HUB)
    if config.model.startswith(registry.HUB):
        offered["tokenizer"] = config.model.removeprefix(registry.HUB)
    form = form or _asked_format(config)
    form = replace(form, targets=wanted_targets(config.task), splits_by_lot=config.splits_by_lot)
    offered |= {"root": data.root, "form": form, "by_site": config.by_site}
    memory = _memories[-1] if _memories else {}
    if (key := repr((reader, data.further, offered, rules.in_force()))) not in memory:
        found = _read(plugins.resolve(reader, "data.name"), data, offered)
        found = checked(found, form.targets is not None, config.one_site)
        for note in found.notes if warns else ():
            _log.warning("%s", note)
        memory[key] = conform(found, form)
        if form.splits_by_lot:
            memory[key] = _with_lots(memory[key])
    return normalised(memory[key], config)


def _with_lots(dataset: Dataset) -> Dataset:
    """Adds lots to a dataset whose reader gave none, such as a dataset of images.

    A lot is a number, derived from an example's content, that decides which split the example
    joins.
    """
    if "lot" in (arrays := dataset.arrays):
        return dataset
    owners = arrays.get("owner", np.zeros(len(dataset.labels), np.int64))
    lots = lots_of((example.tobytes() for example in arrays["x_train"]), owners.tolist())
    return replace(dataset, arrays={**arrays, "lot": lots[:, FOR_HOLDOUT]})


def _read(target: Any, config: DataConfig, offered: dict[str, Any]) -> Dataset:
    form = offered["form"]
    if callable(target):
        found = plugins.construct(target, "data", config.further, offered)
    else:
        found = plugins.arguments(from_torch, "data", config.further) | {"train": target}
    with plugins.blamed_on("data.name"):
        if isinstance(found, Mapping):
            read = from_torch(**found, form=form) if "train" in found else None
            found = read or from_arrays(found, form=form)
        elif isinstance(found, torch.utils.data.Dataset | list):
            found = from_torch(found, form=form)
    if not isinstance(found, Dataset):
        problem = "must return a torch Dataset, or a dict of x_train, y_train, x_test and y_test"
        raise KeyProblem("data.name", f"{config.name} {problem}")
    return found


def normalised(dataset: Dataset, config: DataSource) -> Dataset:
    """Sets the mean and standard deviation from the config, else a library model, else the data."""
    if config.model.startswith(registry.LIBRARY_MODELS) and not dataset.as_given:
        mean, std = libraries.normalisation(config.model)
        dataset = replace(dataset, mean=mean, std=std)
    for key in ("mean", "std"):
        if (stated := getattr(config.data, key)) is not None:
            if len(stated) not in (1, dataset.channels):
                problem = f"has {len(stated)} numbers for images of {dataset.channels} channels"
                raise KeyProblem(f"data.{key}", problem)
            if not dataset.has_images:
                raise KeyProblem(f"data.{key}", "is for images, and this data has no images")
            scaled: Any = [value / 255 for value in stated] if dataset.as_given else stated
            dataset = replace(dataset, **{key: scaled * (dataset.channels // len(stated))})
    return dataset


def require_as_stated(dataset: Dataset, config: DataConfig) -> None:
    if dataset.targets in ("class", "mask") and len(dataset.classes) < 2:
        raise KeyProblem("data", f"there is only one class, {dataset.classes[0]}, to tell apart")
    for key, found in (("classes", len(dataset.classes)), ("channels", dataset.channels)):
        if (stated := getattr(config, key)) not in (None, found):
            raise KeyProblem(f"data.{key}", f"is {stated}, but {config.name} has {found}")


def build_augmentation(config: DataConfig, dataset: Dataset) -> Augmentation | None:
    spec = config.augment
    if isinstance(spec, bool):
        # Grey images stay grey when a library model is given three copies of them.
        grey = all(channel == dataset.moments[0] for channel in dataset.moments)
        if not spec or (dataset.channels == 1 if dataset.as_given else grey):
            return None
        spec = "crop_flip"
    name, keys = name_and_keys(spec)
    target = plugins.resolve(registry.AUGMENTATIONS.get(name, name), "data.augment")
    with plugins.blamed_on("data.augment"):
        return plugins.with_keys(target, plugins.arguments(target, "data.augment", keys))
