"""Everything that a config can name by one word.

The entries are import paths rather than objects, so importing this module is quick.
"""

METHODS_BY_KIND = {
    "Server": """fedavg fedavgm fedadam fedyogi fedadagrad fedpdp fednova fedca fedcm fedexp fedacg
        mimelite qffl power_of_choice ccvr""",
    "Local objective or step": """fedprox scaffold feddyn moon fedetf fedsam fedlc fedrs fedntd
        feddecorr""",
    "Personal": """fedbn fedper ditto fedrep fedbabu lg_fedavg apfl pfedme per_fedavg fedrod
        fedproto""",
    "Clustered": "ifca",
    "LoRA": "fedit ffa_lora fedsa_lora fedex_lora flora flexlora",
    "Unlike networks": "heterofl fedrolex fedgh fedtgp feddf fedmd",
    "Topologies": "dfedavg hierfavg",
    "Asynchronous": "fedbuff fedasync",
    "Bounds": "local_only centralised",
}
METHODS = {
    name: f"strategies.methods.{name}:METHOD" for name in " ".join(METHODS_BY_KIND.values()).split()
}
TERMS = {
    "fedprox": "clients:Proximal",
    "fedsam": "clients:Sharpness",
    "fedlc": "clients:Calibration",
    "fedrs": "clients:Restriction",
    "fedntd": "clients:Distillation",
    "feddecorr": "clients:Decorrelation",
}

# The base class of each kind of part. The parts need no list here, because each one states its own
# name, as in `class Ucb(Sampler, name="ucb")`.
PART_KINDS = {
    "sampler": "strategies:Sampler",
    "filter": "strategies:Filter",
    "weighting": "strategies:Weighting",
    "optimizer": "strategies:ServerOptimizer",
}

IMAGE_MODELS = {
    "lenet": "flwr_baselines.models.plain:lenet",
    "cnn": "flwr_baselines.models.plain:cnn",
    "simple_cnn": "flwr_baselines.models.plain:simple_cnn",
    "vgg11": "flwr_baselines.models.plain:vgg11",
    **{
        f"resnet{depth}": f"flwr_baselines.models.resnet:resnet{depth}"
        for depth in (18, 20, 34, 50, 101, 152)
    },
    "lenet_norm": "flwr_baselines.models.plain:lenet_norm",
    "vit": "flwr_baselines.models.transformers:vit",
    "swin": "flwr_baselines.models.transformers:swin",
}
# These models give an output for each pixel.
PIXEL_MODELS = {"unet": "flwr_baselines.models.unet:unet"}
MODELS = {
    **IMAGE_MODELS,
    **PIXEL_MODELS,
    "linear": "flwr_baselines.models.vectors:linear",
    "mlp": "flwr_baselines.models.vectors:mlp",
    "lstm": "flwr_baselines.models.lstm:lstm",
}

TASKS = {
    "classification": "clients:Classification",
    "multilabel": "clients:Multilabel",
    "regression": "clients:Regression",
    "next_token": "clients:NextToken",
    "instruction": "clients:InstructionTuning",
    "segmentation": "clients:Segmentation",
}

DATASETS = {
    "cifar10": "flwr_baselines.datasets.images.cifar:cifar10",
    "cifar100": "flwr_baselines.datasets.images.cifar:cifar100",
    "mnist": "flwr_baselines.datasets.images.mnist:mnist",
    "fmnist": "flwr_baselines.datasets.images.mnist:fmnist",
    "digits": "flwr_baselines.datasets.images.digits:digits",
    "folder": "flwr_baselines.datasets.images.folder:folder",
    "npz": "flwr_baselines.datasets.arrays.npz:npz",
    "tiny_imagenet": "flwr_baselines.datasets.images.folder:tiny_imagenet",
    "table": "flwr_baselines.datasets.tables.reader:table",
    "leaf": "flwr_baselines.datasets.arrays.leaf:leaf",
    "none": None,
}

LIBRARY_MODELS = ("timm:", "torchvision:")
HUB, HUB_READER = "hf:", "flwr_baselines.datasets.tables.hub:hub"
NOT_IMPORT_PATHS = (*LIBRARY_MODELS, HUB)

BY_SITE = "natural"
_RULES = ("iid", "dirichlet", "dirichlet_per_class", "shards")
PARTITIONS = {**{kind: f"partitions:{kind}" for kind in _RULES}, BY_SITE: None}

METRICS = {
    "macro_f1": "clients:MacroF1",
    "balanced_accuracy": "clients:BalancedAccuracy",
    "auroc": "clients:Auroc",
    "calibration_error": "clients:CalibrationError",
    "sensitivity": "clients:Sensitivity",
    "specificity": "clients:Specificity",
    "rouge_l": "clients:RougeL",
    "exact_match": "clients:ExactMatch",
}

AUGMENTATIONS = {"crop": "clients:Crop", "crop_flip": "clients:CropFlip"}

COMPRESSORS = {
    "topk": "clients:TopK",
    "randk": "clients:RandK",
    "quantise": "clients:Quantise",
    "sign": "clients:Sign",
    "float16": "clients:Float16",
}
ATTACKS = {
    "label_flip": "clients:LabelFlip",
    "sign_flip": "clients:SignFlip",
    "noise": "clients:Noise",
    "alie": "clients:Alie",
    "ipm": "clients:Ipm",
    "backdoor": "clients:Backdoor",
}

EXPORT_FORMATS = ("onnx", "torch", "timm", "torchvision", "peft", "hf")

NEED_A_ROOT = {"folder", "npz", "tiny_imagenet", "table", "leaf"}
DRAW_OWN_SIZES = {"dirichlet_per_class", BY_SITE}
