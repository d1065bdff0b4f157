"""The dataset and the augmentation of a config."""

from collections.abc import Mapping
from dataclasses import replace

from clients.examples import Augmentation
from flwr_baselines import plugins, registry
from flwr_baselines.assembly.method import name_and_keys
from flwr_baselines.config.schema import DataConfig
from flwr_baselines.datasets.conform import conform
from flwr_baselines.datasets.dataset import Dataset, Format
from flwr_baselines.datasets.npz import from_arrays
from flwr_baselines.errors import KeyProblem


def load_dataset(config: DataConfig) -> Dataset:
    """A dataset that a model can be trained on."""
    dataset = read_dataset(config)
    if dataset is None or not len(dataset.labels):
        raise KeyProblem(
            "data",
            "there are no training images; only a server, whose sites bring theirs, can do without",
        )
    require_as_stated(dataset, config)
    return dataset


def read_dataset(config: DataConfig, form: Format | None = None) -> Dataset | None:
    """Whatever is there, in the config's format and normalisation unless `form` is given."""
    if registry.DATASETS.get(config.name, config.name) is None:
        return None
    form = form or Format(None if config.size is None else (config.size, config.size))
    reader = plugins.resolve(registry.DATASETS.get(config.name, config.name), "data.name")
    dataset = plugins.construct(reader, "data", config.further, {"root": config.root, "form": form})
    if isinstance(dataset, Mapping):
        with plugins.blamed_on("data.name"):
            dataset = from_arrays(dataset)
    if not isinstance(dataset, Dataset):
        raise KeyProblem(
            "data.name", f"{config.name} must return a dict of x_train, y_train, x_test and y_test"
        )
    return normalised(conform(dataset, form), config)


def normalised(dataset: Dataset, config: DataConfig) -> Dataset:
    for key in ("mean", "std"):
        if (stated := getattr(config, key)) is not None:
            if len(stated) not in (1, dataset.channels):
                problem = f"has {len(stated)} numbers for images of {dataset.channels} channels"
                raise KeyProblem(f"data.{key}", problem)
            dataset = replace(dataset, **{key: stated * (dataset.channels // len(stated))})
    return dataset


def require_as_stated(dataset: Dataset, config: DataConfig) -> None:
    if len(dataset.classes) < 2:
        raise KeyProblem("data", f"there is only one class, {dataset.classes[0]}, to tell apart")
    for key, found in (("classes", len(dataset.classes)), ("channels", dataset.channels)):
        if (stated := getattr(config, key)) not in (None, found):
            raise KeyProblem(f"data.{key}", f"is {stated}, but {config.name} has {found}")


def build_augmentation(config: DataConfig, channels: int) -> Augmentation | None:
    spec = config.augment
    if isinstance(spec, bool):
        if not spec or channels < 3:
            return None
        spec = "crop_flip"
    name, keys = name_and_keys(spec)
    target = plugins.resolve(registry.AUGMENTATIONS.get(name, name), "data.augment")
    with plugins.blamed_on("data.augment"):
        return plugins.with_keys(target, plugins.arguments(target, "data.augment", keys))
