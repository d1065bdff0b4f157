"""The networks of timm and torchvision, with their own norm layers and input normalisation."""

from typing import Any

from torch import Tensor, nn

from flwr_baselines.errors import KeyProblem, suggest
from flwr_baselines.host import extras
from flwr_baselines.models.classifier import Classifier

_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class LibraryClassifier(Classifier):
    """The library's network as the body, and its last linear layer moved out to be the head."""

    library_heads = ("head",)

    def __init__(self, network: nn.Module, head_name: str, classes: int) -> None:
        width = network.get_submodule(head_name).in_features
        network.set_submodule(head_name, nn.Identity())
        super().__init__(network, int(width), classes)  # type: ignore[arg-type]
        self.library_head = head_name

    def own_name(self, library_name: str) -> str:
        layer, _, tensor = library_name.rpartition(".")
        return f"head.{tensor}" if layer == self.library_head else f"body.{library_name}"


class WholeNetwork(nn.Module):
    """Wraps a network that ends in a convolution or in two heads. The library sizes its output."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.body = network
        self.library_heads = tuple(f"body.{name}" for name in _heads(network))

    def own_name(self, library_name: str) -> str:
        return f"body.{library_name}"

    def forward(self, images: Tensor) -> Any:
        return self.body(images)


LibraryModel = LibraryClassifier | WholeNetwork


def library_model(name: str, classes: int) -> LibraryModel:
    """Builds a timm or torchvision model, untrained: only the server fetches pretrained weights."""
    network = _network(name, pretrained=False)
    first, *others = _heads(network)
    if not others and isinstance(network.get_submodule(first), nn.Linear):
        return LibraryClassifier(network, first, classes)
    return WholeNetwork(_network(name, pretrained=False, num_classes=classes))


def under_library_names(model: LibraryModel) -> dict[str, Tensor]:
    """Returns the model's `state_dict` under the names that the library's own network uses."""
    head = f"{model.library_head}." if isinstance(model, LibraryClassifier) else ""
    return {
        name.removeprefix("body.") if name.startswith("body.") else head + name[len("head.") :]: own
        for name, own in model.state_dict().items()
    }


def library_network(name: str, classes: int) -> Any:
    """Builds the library's own network, without our wrapper and with fresh weights."""
    return _network(name, pretrained=False, num_classes=classes)


def pretrained_weights(name: str) -> dict[str, Any]:
    try:
        weights = _network(name, pretrained=True).state_dict()
    except Exception as error:  # The hubs' clients fail in many ways.
        raise KeyProblem(
            "model.name",
            f"cannot fetch the weights of {name} ({str(error).strip().splitlines()[0]}); give a "
            "safetensors file as model.weights, or set model.pretrained to false",
        ) from None
    return {key: tensor for key, tensor in weights.items() if not key.startswith("AuxLogits.")}


def _heads(network: Any) -> list[str]:
    layers = dict(network.named_modules())
    stated = network.get_classifier() if hasattr(network, "get_classifier") else ()
    # VOLO adds a second head's logits, but names only the first.
    heads = (
        *(stated if isinstance(stated, tuple) else (stated,)),
        getattr(network, "aux_head", None),
    )
    weighted = [name for name, layer in layers.items() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return [name for name, layer in layers.items() if layer in heads] or weighted[-1:]


def normalisation(name: str) -> tuple[list[float], list[float]]:
    library, _, model = name.partition(":")
    if library == "timm":
        facts = _timm(model).get_pretrained_cfg(model)
        return (list(facts.mean), list(facts.std)) if facts else _IMAGENET
    preset = _torchvision(model).get_model_weights(model).DEFAULT.transforms()
    return list(preset.mean), list(preset.std)


def _network(name: str, pretrained: bool, **options: Any) -> Any:
    library, _, model = name.partition(":")
    if library == "timm":
        return _timm(model).create_model(model, pretrained=pretrained, **options)
    if model in ("googlenet", "inception_v3") and not pretrained:
        # Match how the published weights are used: without the auxiliary heads, which have their
        # own loss.
        options |= {"aux_logits": False, "transform_input": True, "init_weights": True}
    weights = "DEFAULT" if pretrained else None
    return _torchvision(model).get_model(model, weights=weights, **options)


def _timm(model: str) -> Any:
    timm = extras.require("timm", "model.name")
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
