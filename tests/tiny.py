"""A small but awkward experiment: batch norm, dropout, augmentation and unequal clients."""

import importlib
import inspect
import json
import math
from pathlib import Path

import torch
import yaml
from torch import nn

import flwr_baselines
from flwr_baselines import registry
from flwr_baselines.assembly.building.model import ModelSpec
from flwr_baselines.config.schema import ModelConfig

CONFIG = {
    "rounds": 4,
    "clients_per_round": 4,
    "data": {"name": "digits", "augment": "crop_flip"},
    "partition": {"clients": 6, "alpha": 0.5, "quantity_beta": 2.0, "keep": 0.25},
    "model": {"name": "tiny:Net"},
    "client": {"lr": 0.05, "batch_size": 16},
    "evaluation": {"every": 2},
    "runtime": {"engine": "local", "device": "cpu"},
}
LORA = registry.METHODS_BY_KIND["LoRA"].split()
_SHORT = {
    "fedtgp": {"server_epochs": 2},
    "feddf": {"distil_steps": 2},
    "fedmd": {"pretrain_epochs": 1},
}


class Net(nn.Module):
    def __init__(self, classes, channels, dropout=0.2, width_share=1):
        super().__init__()
        maps = math.ceil(4 * width_share)
        self.body = nn.Sequential(
            nn.Conv2d(channels, maps, 8, 8),
            nn.BatchNorm2d(maps),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(dropout),
        )
        self.head = nn.Linear(16 * maps, classes)

    def features(self, images):
        return self.body(images)

    def forward(self, images):
        return self.head(self.features(images))


def with_adapters(model):
    """An adapter on a new layer in front of the head. Its rank is full, as FlexLoRA needs here."""
    import peft

    layers = nn.Linear(model.head.in_features, 4), nn.Linear(4, model.head.in_features)
    model.body.extend(layers)
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=[f"body.{len(model.body) - 2}"])
    peft.inject_adapter_in_model(config, model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("base_layer" not in name)
    return model


def adapted(classes, channels, plain="tiny:Net"):
    module, _, name = plain.partition(":")
    kind = getattr(importlib.import_module(module), name)
    takes_channels = "channels" in inspect.signature(kind).parameters
    return with_adapters(kind(classes, channels) if takes_channels else kind(classes))


def choosing(method, model="tiny:Net"):
    """The keys that choose a method, with a model that it can take and few steps at the server."""
    keys = {"strategy": {"name": method, **_SHORT.get(method, {})}, "model.name": model}
    if method in LORA:
        keys |= {"model.name": "tiny:adapted", "model.plain": model}
    return keys


def run(out, overrides=None, **options):
    return flwr_baselines.run(CONFIG, out, overrides=overrides, progress=False, **options)


def resume(out, **overrides):
    return flwr_baselines.resume(out, overrides=overrides, progress=False)


def weights_hash(out, overrides=None):
    return run(out, overrides)["weights_sha256"]


def write_config(path, overrides=None):
    config = flwr_baselines.load_config(CONFIG, overrides)
    Path(path).write_text(yaml.safe_dump(config.model_dump()))
    return str(path)


def lines(out, name="metrics.jsonl"):
    return [json.loads(line) for line in (Path(out) / name).read_text().splitlines()]


def summary(out):
    return json.loads(Path(out, "summary.json").read_text())


def timeless(out):
    """The metrics of a run, without what depends on the clock."""
    return [{k: v for k, v in line.items() if k != "seconds"} for line in lines(out)]


def start_model():
    recipe = ModelSpec(ModelConfig(**CONFIG["model"]), 10, 1, (32, 32), seed=0)
    return recipe.build(torch.device("cpu"))


def outcome(out):
    """All that a run found, for comparing two. The weights alone would miss the local ones."""
    found, losses = summary(out), [line["train_loss"] for line in lines(out)]
    personal = found.get("states_sha256"), found.get("personal_val_loss")
    return found["weights_sha256"], personal, losses
