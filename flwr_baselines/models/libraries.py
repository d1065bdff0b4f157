"""The networks of timm and torchvision, with their own norm layers and input normalisation."""

from typing import Any

from torch import nn

from flwr_baselines.errors import KeyProblem, suggest
from flwr_baselines.models.classifier import Classifier

_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class LibraryClassifier(Classifier):
    """The library's network as the body, and its last linear layer moved out to be the head."""

    def __init__(self, network: nn.Module, head_name: str, classes: int) -> None:
        library_head = network.get_submodule(head_name)
        if not isinstance(library_head, nn.Linear):
            raise KeyProblem("model.name", "this network does not end in a linear layer")
        parent, _, child = head_name.rpartition(".")
        setattr(network.get_submodule(parent), child, nn.Identity())
        super().__init__(network, library_head.in_features, classes)
        self.library_head = head_name

    def own_name(self, library_name: str) -> str:
        layer, _, tensor = library_name.rpartition(".")
        return f"head.{tensor}" if layer == self.library_head else f"body.{library_name}"


def library_model(name: str, classes: int) -> LibraryClassifier:
    """With fresh weights: only the server fetches the pretrained ones."""
    network = _network(name, pretrained=False)
    linear = [n for n, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    head = network.get_classifier() if hasattr(network, "get_classifier") else None
    named = [n for n, layer in network.named_modules() if layer is head] or linear[-1:] or [""]
    return LibraryClassifier(network, named[0], classes)


def pretrained_weights(name: str) -> dict[str, Any]:
    try:
        return dict(_network(name, pretrained=True).state_dict())
    except Exception as error:  # The hubs' clients fail in many ways.
        raise KeyProblem(
            "model.name",
            f"cannot fetch the weights of {name} ({str(error).strip().splitlines()[0]}); give a "
            "safetensors file as model.weights, or set model.pretrained to false",
        ) from None


def normalisation(name: str) -> tuple[list[float], list[float]]:
    library, _, model = name.partition(":")
    if library == "timm":
        facts = _timm(model).get_pretrained_cfg(model)
        return (list(facts.mean), list(facts.std)) if facts else _IMAGENET
    preset = _torchvision(model).get_model_weights(model).DEFAULT.transforms()
    return list(preset.mean), list(preset.std)


def _network(name: str, pretrained: bool) -> Any:
    library, _, model = name.partition(":")
    if library == "timm":
        return _timm(model).create_model(model, pretrained=pretrained)
    network = _torchvision(model).get_model(model, weights="DEFAULT" if pretrained else None)
    if getattr(network, "aux_logits", False):
        raise KeyProblem("model.name", f"{model} has several outputs; take timm's version of it")
    return network


def _timm(model: str) -> Any:
    try:
        import timm
    except ImportError:
        raise KeyProblem(
            "model.name", 'needs timm: pip install ".[timm]" in the checkout'
        ) from None
    tagged = timm.list_pretrained(f"{model.partition('.')[0]}.*")
    if not timm.is_model(model) or ("." in model and model not in tagged):
        raise KeyProblem(
            "model.name", f"timm has no {model}; {suggest(model, tagged or timm.list_models())}"
        )
    return timm


def _torchvision(model: str) -> Any:
    from torchvision import models

    if model not in (known := models.list_models(models)):
        raise KeyProblem("model.name", f"torchvision has no {model}; {suggest(model, known)}")
    return models
