"""Everything that a config can name by one word. Entries are import paths, so this is quick."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Method:
    """What `strategy: NAME` selects. Classes may be given as "module:Class"."""

    strategy: type | str = "strategies:FedAvg"
    client: type | str = "clients:Client"
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values for dotted config keys that the config leaves out or sets to `auto`."""
    summary: str = ""
    keys: tuple[str, ...] | None = None
    """The strategy's own config keys. Stated, they are checked before torch is imported."""


_PARTS = ("sampler", "filter", "weighting", "mu")
_PLAIN = ("lr", "optimizer", *_PARTS)

METHODS = {
    "fedavg": Method(summary="Average by number of examples", keys=_PLAIN),
    "fedavgm": Method(
        "strategies:FedAvgM",
        summary="Momentum on the server",
        keys=("lr", "momentum", "nesterov", *_PARTS),
    ),
    "fedadam": Method(
        "strategies:FedAdam",
        summary="Adam on the server",
        keys=("lr", "beta1", "beta2", "eps", "weight_decay", "bias_correction", *_PARTS),
    ),
    "fedyogi": Method(
        "strategies:FedYogi",
        summary="Yogi on the server",
        keys=("lr", "beta1", "beta2", "eps", *_PARTS),
    ),
    "fedadagrad": Method(
        "strategies:FedAdagrad",
        summary="Adagrad on the server",
        keys=("lr", "beta1", "eps", *_PARTS),
    ),
    "fedprox": Method("strategies:FedProx", summary="A proximal term on the client", keys=_PLAIN),
    "fedpdp": Method("strategies:FedPdp", summary="Weights by population share", keys=_PLAIN),
    "fedca": Method("strategies:FedCA", summary="Average the best subset only", keys=_PLAIN),
    "fedcm": Method("strategies:FedCM", summary="FedCA with a bandit sampler", keys=_PLAIN),
    "fedetf": Method(
        client="clients:FedEtfClient",
        defaults={"model.head": "etf", "client.wsm": True, "evaluation.personalise": True},
        summary="A fixed simplex classifier, then personalisation",
        keys=_PLAIN,
    ),
    "scaffold": Method(
        "strategies:Scaffold",
        "clients:ScaffoldClient",
        summary="Control variates against client drift",
        keys=_PLAIN,
    ),
    "fednova": Method(
        "strategies:FedNova",
        "clients:FedNovaClient",
        summary="Updates normalised by local steps",
        keys=("lr", "optimizer", "sampler", "filter", "mu"),
    ),
    "fedbn": Method(
        defaults={"model.local": ["norm"], "model.norm": "batch"},
        summary="Norm layers stay with the client",
        keys=_PLAIN,
    ),
    "fedper": Method(
        defaults={"model.local": ["head"]}, summary="The head stays with the client", keys=_PLAIN
    ),
    "ditto": Method(
        "strategies:Ditto",
        "clients:DittoClient",
        summary="An own model, held near the global one",
        keys=("lam", *_PLAIN),
    ),
    "feddyn": Method(
        "strategies:FedDyn",
        "clients:FedDynClient",
        summary="Dynamic regularisation",
        keys=("alpha",),
    ),
    "moon": Method(
        "strategies:Moon",
        "clients:MoonClient",
        summary="A contrastive term on features",
        keys=("tau", *_PLAIN),
    ),
    "local_only": Method(
        defaults={"model.local": ["*"]}, summary="Each client trains alone", keys=()
    ),
    "centralised": Method(
        "strategies:Centralised",
        "clients:CentralisedClient",
        summary="One model on everyone's data",
        keys=(),
    ),
}

PARTS = {
    "sampler": ("uniform", "weighted", "ucb", "thompson"),
    "filter": ("none", "loss", "accuracy"),
    "weighting": ("samples", "equal", "stale", "pdp", "median", "trimmed_mean"),
    "optimizer": ("sgd", "momentum", "adam", "yogi", "adagrad"),
}

MODELS = {
    "lenet": "flwr_baselines.models.plain:lenet",
    "cnn": "flwr_baselines.models.plain:cnn",
    "vgg11": "flwr_baselines.models.plain:vgg11",
    **{
        f"resnet{depth}": f"flwr_baselines.models.resnet:resnet{depth}"
        for depth in (18, 20, 34, 50, 101, 152)
    },
    "vit": "flwr_baselines.models.transformers:vit",
    "swin": "flwr_baselines.models.transformers:swin",
}

DATASETS = {
    "cifar10": "flwr_baselines.datasets.cifar:cifar10",
    "cifar100": "flwr_baselines.datasets.cifar:cifar100",
    "mnist": "flwr_baselines.datasets.mnist:mnist",
    "fmnist": "flwr_baselines.datasets.mnist:fmnist",
    "digits": "flwr_baselines.datasets.digits:digits",
    "folder": "flwr_baselines.datasets.folder:folder",
    "npz": "flwr_baselines.datasets.npz:npz",
    "tiny_imagenet": "flwr_baselines.datasets.folder:tiny_imagenet",
    "none": None,
}

STOCK_MODELS = ("timm:", "torchvision:")

BY_SITE = "natural"
PARTITIONS = {
    **{
        kind: f"partitions:{kind}" for kind in ("iid", "dirichlet", "dirichlet_per_class", "shards")
    },
    BY_SITE: None,
}

METRICS = {
    "macro_f1": "clients:MacroF1",
    "balanced_accuracy": "clients:BalancedAccuracy",
    "auroc": "clients:Auroc",
}

AUGMENTATIONS = {"crop": "clients:Crop", "crop_flip": "clients:CropFlip"}

NEED_A_ROOT = {"folder", "npz", "tiny_imagenet"}
DRAW_OWN_SIZES = {"dirichlet_per_class", BY_SITE}
