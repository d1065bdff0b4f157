"""The model of a config. Every process builds the same one from the seed."""

from dataclasses import dataclass

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from clients import EtfHead
from clients.protocol import generator, seed_globals
from flwr_baselines import plugins, registry
from flwr_baselines.config.schema import ModelConfig
from flwr_baselines.errors import KeyProblem
from flwr_baselines.models.wide_linear import route_wide_layers


@dataclass(frozen=True)
class ModelRecipe:
    config: ModelConfig
    classes: int
    channels: int
    size: tuple[int, int]
    seed: int

    def build(self, device: torch.device) -> nn.Module:
        """Initialised on the CPU, so that the start does not depend on the device."""
        config = self.config
        target = plugins.resolve(registry.MODELS.get(config.name, config.name), "model.name")
        offered = {
            **dict.fromkeys(("classes", "num_classes"), self.classes),
            **dict.fromkeys(("channels", "in_channels"), self.channels),
            **{"size": self.size, "norm": config.norm, "width": config.width},
        }
        seed_globals(generator(self.seed, "model"), torch.device("cpu"))
        model = plugins.construct(target, "model", config.further, offered)
        if not isinstance(model, nn.Module):
            raise KeyProblem("model.name", f"{config.name} does not make a torch.nn.Module")
        if config.head == "etf":
            self._fit_etf_head(model)
        if device.type == "cpu":
            route_wide_layers(model)
        return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _fit_etf_head(self, model: nn.Module) -> None:
        head = getattr(model, "head", None)
        if not isinstance(head, nn.Linear) or not hasattr(model, "features"):
            raise KeyProblem("model.head", "etf needs a model with features(x) and a linear `head`")
        with plugins.blamed_on("model.etf_dim"):
            rng = generator(self.seed, "etf")
            model.head = EtfHead(head.in_features, self.classes, rng, self.config.etf_dim)


def load_weights(model: nn.Module, path: str) -> None:
    try:
        saved = load_file(path)
    except (OSError, SafetensorError) as error:
        raise KeyProblem("model.weights", f"{path} is not a safetensors file: {error}") from None
    own = model.state_dict()
    faults = [
        *(f"it lacks {name}" for name in own if name not in saved),
        *(f"the model has no {name}" for name in saved if name not in own),
        *(
            f"{name} has shape {list(saved[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in own.items()
            if name in saved and saved[name].shape != tensor.shape
        ),
    ]
    if faults:
        more = f", and {len(faults) - 1} more" if len(faults) > 1 else ""
        raise KeyProblem("model.weights", f"{path} does not fit the model: {faults[0]}{more}")
    model.load_state_dict(saved)
