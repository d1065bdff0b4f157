"""Every config key, with its default, its check and its description."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, PrivateAttr, model_serializer, model_validator
from pydantic import BeforeValidator as Checked

from flwr_baselines import registry
from flwr_baselines.config import values
from flwr_baselines.config.fields import (
    Auto,
    AutoSwitch,
    BelowOne,
    Count,
    NonNegative,
    OptionalBelowOne,
    OptionalCount,
    OptionalNonNegative,
    OptionalPath,
    OptionalPositive,
    OptionalSwitch,
    OptionalText,
    Positive,
    Seconds,
    Spec,
    Switch,
    augmentation,
    cluster_address,
    device_name,
    list_of,
    named,
    part_of,
    positive,
    share,
)
from flwr_baselines.config.origins import Origins
from flwr_baselines.config.values import auto_or, choice, number, optional, whole
from flwr_baselines.errors import KeyProblem, suggest


class Section(BaseModel):
    """Keys beyond the declared ones are arguments for a user's own class, and else refused."""

    model_config = ConfigDict(extra="allow", frozen=True, use_attribute_docstrings=True)
    selector: ClassVar[str | None] = None
    """The key that a bare word in place of the section sets."""
    checked_by_config: ClassVar[bool] = False

    @property
    def further(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def _names_own_code(self) -> bool:
        return self.selector is not None and values.is_import_path(getattr(self, self.selector))

    @model_validator(mode="after")
    def _refuse_unknown_keys(self) -> Self:
        if not self._names_own_code and not self.checked_by_config:
            _refuse_further_keys(self, "")
        return self


def _refuse_further_keys(section: Section, prefix: str) -> None:
    for key in section.further:
        raise KeyProblem(prefix + key, f"unknown key; {_likely_key(key, type(section))}")


class DataConfig(Section):
    selector = "name"
    name: Annotated[str, Checked(choice(registry.DATASETS, or_import=True))] = "cifar10"
    """cifar10, cifar100, mnist, fmnist, digits, folder, npz, tiny_imagenet, or module:Name. A
    server whose sites bring their own data may have none."""
    root: OptionalPath = None
    """Where the data is, or is downloaded to. By default, the user's cache folder."""
    augment: Annotated[bool | Spec, Checked(augmentation)] = True
    """true is crop_flip for colour images and none for grey; or false, crop, crop_flip,
    module:Name."""
    size: Annotated[int | None, Checked(optional(whole(1, 4096)))] = None
    """Resize images to a square of this side. By default they keep their commonest size."""
    mean: Annotated[list[float] | None, Checked(optional(list_of(share, 1)))] = None
    """Subtracted from pixels on the scale from 0 to 1: one number, or one per channel."""
    std: Annotated[list[float] | None, Checked(optional(list_of(positive, 1)))] = None
    """What they are then divided by."""
    classes: OptionalCount = None
    """If given, the data must have this many classes."""
    channels: OptionalCount = None
    """If given, the images must have this many channels."""

    @model_validator(mode="after")
    def _own_data_needs_a_root(self) -> Self:
        if self.name in registry.NEED_A_ROOT and self.root is None:
            raise KeyProblem("name", f"{self.name} needs data.root, the place of your data")
        return self


class PartitionConfig(Section):
    selector = "kind"
    kind: Annotated[str, Checked(choice(registry.PARTITIONS, or_import=True))] = "dirichlet"
    """iid, dirichlet, dirichlet_per_class, shards, natural (one client per site), or
    module:Name."""
    clients: Count = 100
    """The number of clients."""
    alpha: Positive = 0.1
    """The Dirichlet concentration: lower makes clients less alike."""
    shards_per_client: Count = 2
    """For shards."""
    quantity_beta: OptionalPositive = None
    """A number switches quantity skew on: lower makes sizes less alike."""
    min_samples: Count = 10
    """The smallest client, hold-out included, wherever sizes are drawn."""
    holdout: BelowOne = 0.1
    """The share of each client's data that is kept for validation. May be 0."""
    test: BelowOne = 0.0
    """The share of each client's data on which its own model is tested."""
    server_per_class: Annotated[int | Auto, Checked(auto_or(whole(0)))] = "auto"
    """Training examples per class set aside for the server. auto is 0, or with a filter the
    lesser of 500 and a tenth of the smallest class."""
    keep: Annotated[float, Checked(number(above=0, most=1))] = 1.0
    """The share of its examples that each client keeps at all."""
    file: OptionalPath = None
    """A saved partition.json, used in place of the keys above."""
    noisy_clients: Annotated[float, Checked(share)] = 0.0
    """The share of clients whose training labels are corrupted."""
    noise_rate: Annotated[float, Checked(share)] = 1.0
    """The share of such a client's training labels that become another class."""

    @property
    def data_decides_clients(self) -> bool:
        return self.file is not None or self.kind == registry.BY_SITE

    @model_validator(mode="after")
    def _something_to_train_on(self) -> Self:
        if self.holdout + self.test >= 1:
            raise KeyProblem(
                "test", f"with a hold-out of {self.holdout}, it leaves nothing to train on"
            )
        return self

    @model_validator(mode="after")
    def _one_source_of_sizes(self) -> Self:
        if self.kind in registry.DRAW_OWN_SIZES and self.quantity_beta is not None:
            raise KeyProblem(
                "quantity_beta", f"{self.kind} decides the clients' sizes itself; remove this key"
            )
        return self


_NORMS = ("group", "batch", "instance", "none")


class ModelConfig(Section):
    selector = "name"
    name: Annotated[str, Checked(choice(registry.MODELS, or_import=True))] = "resnet18"
    """lenet, cnn, vgg11, resnet18, 20, 34, 50, 101 or 152, vit, swin, timm:NAME,
    torchvision:NAME, or module:Name."""
    norm: Annotated[str, Checked(choice(_NORMS))] = "group"
    """group, batch, instance or none; for VGG and the ResNets."""
    head: Annotated[str, Checked(choice(["auto", "linear", "etf"]))] = "auto"
    """linear or etf; auto is the method's choice."""
    width: Annotated[int, Checked(whole(1, 64))] = 2
    """ResNets other than resnet20 start with 32·width channels."""
    etf_dim: OptionalCount = None
    """The dimension of the ETF head. By default, the number of classes."""
    weights: OptionalPath = None
    """A safetensors file to start from."""
    pretrained: Switch = True
    """Whether a timm or torchvision model starts from its published weights."""
    local: Annotated[list[str] | Auto, Checked(auto_or(list_of(values.text)))] = "auto"
    """Tensors that stay with each client: norm, head, or name patterns. auto is the method's."""
    freeze: Annotated[list[str], Checked(list_of(values.text))] = []
    """Tensors that never change, named likewise."""

    @property
    def _names_own_code(self) -> bool:
        return super()._names_own_code and not self.name.startswith(registry.STOCK_MODELS)


_SCHEDULES = ("constant", "exponential", "step", "cosine")


class ClientConfig(Section):
    selector = "name"
    checked_by_config = True  # A user's method may bring a client with keys of its own.
    name: Annotated[str, Checked(choice(["auto"], or_import=True))] = "auto"
    """module:Name of a Client subclass; auto is the method's."""
    optimizer: Annotated[str, Checked(choice(["sgd", "adam", "adamw"]))] = "sgd"
    """sgd, adam or adamw. It starts afresh each round."""
    lr: Positive = 0.03
    """The learning rate of round 1."""
    epochs: Count = 1
    """Passes over the client's data in a round."""
    batch_size: Count = 20
    """Examples per step. The short last batch is kept."""
    momentum: BelowOne = 0.0
    """For sgd."""
    weight_decay: NonNegative = 0.0
    """L2; decoupled under adamw."""
    wsm: AutoSwitch = "auto"
    """The re-weighted softmax loss; auto is the method's choice."""
    max_steps: OptionalCount = None
    """A cap on a client's steps in a round."""
    micro_batches: Count = 1
    """Split each batch into this many passes, to save memory."""
    clip_norm: OptionalPositive = None
    """Scale each gradient down to at most this length."""
    lr_schedule: Annotated[str, Checked(choice(_SCHEDULES))] = "constant"
    """constant, exponential, step or cosine, over rounds."""
    lr_decay: Annotated[float | None, Checked(optional(number(above=0, most=1)))] = None
    """The factor per round (exponential, default 0.99) or per lr_step rounds (step, 0.1)."""
    lr_step: Count = 100
    """Rounds between the drops of the step schedule."""
    lr_min: NonNegative = 0.0
    """The rate that no schedule goes below."""


class StrategyConfig(Section):
    selector = "name"
    name: Annotated[str, Checked(choice(registry.METHODS, or_import=True))] = "fedavg"
    """A method, or module:Name. A key below that is left out has the method's default."""
    lr: OptionalPositive = None
    """The server's learning rate."""
    momentum: OptionalBelowOne = None
    """The server's momentum."""
    nesterov: OptionalSwitch = None
    """Nesterov's form of that momentum."""
    beta1: OptionalBelowOne = None
    """The decay of the first moment."""
    beta2: OptionalBelowOne = None
    """The decay of the second moment."""
    eps: OptionalPositive = None
    """Added to the root of the second moment."""
    weight_decay: OptionalNonNegative = None
    """L2, on the server."""
    bias_correction: OptionalSwitch = None
    """false gives FedAdam as Reddi et al. write it."""
    mu: OptionalNonNegative = None
    """The weight of the clients' proximal term; under moon, of the contrastive term."""
    tau: OptionalPositive = None
    """MOON's temperature."""
    lam: OptionalNonNegative = None
    """Ditto's λ. It may be written lambda."""
    alpha: OptionalPositive = None
    """FedDyn's α."""
    sampler: Annotated[Spec | None, part_of("sampler")] = None
    """uniform, weighted, ucb, thompson, or module:Name."""
    filter: Annotated[Spec | None, part_of("filter")] = None
    """none, loss, accuracy, or module:Name."""
    weighting: Annotated[Spec | None, part_of("weighting")] = None
    """samples, equal, stale, pdp, median, trimmed_mean, or module:Name."""
    optimizer: Annotated[Spec | None, part_of("optimizer")] = None
    """sgd, momentum, adam, yogi, adagrad, or module:Name, for methods not named after one."""

    @property
    def options(self) -> dict[str, Any]:
        """The keys that were given, as arguments for the strategy."""
        return {key: value for key, value in self.model_dump().items() if key != "name"}

    @model_serializer(mode="wrap")
    def _given_keys_only(self, serialise: Any) -> Any:
        return {k: v for k, v in serialise(self).items() if v is not None or k in self.further}

    @model_validator(mode="after")
    def _refuse_keys_of_other_methods(self) -> Self:
        method = registry.METHODS.get(self.name)
        for key in self.options:
            if method and method.keys is not None and key not in method.keys:
                takers = [name for name, m in registry.METHODS.items() if key in (m.keys or ())]
                raise KeyProblem(
                    key,
                    f"{self.name} takes no {key}, only {', '.join(method.keys) or 'a name'}; "
                    f"remove it, or choose from {', '.join(takers)}",
                )
        return self


class EvaluationConfig(Section):
    every: Annotated[int, Checked(whole(0))] = 10
    """Rounds between evaluations. The last round always has one; 0 means only that."""
    batch_size: Count = 250
    """Examples per forward pass."""
    personalise: AutoSwitch = "auto"
    """After the last round, fit and score each client's own copy; auto is the method's choice."""
    after_training: Switch = False
    """Each client also scores the model that it has just trained, on its hold-out."""
    metrics: Annotated[list[Spec], Checked(list_of(named(registry.METRICS)))] = []
    """Scores besides accuracy and loss: macro_f1, balanced_accuracy, auroc, module:Name."""
    select: Annotated[str, Checked(lambda value: values.text(value).lower())] = "accuracy"
    """The validation score that the best round, early stopping and a sweep's tuning go by."""
    patience: OptionalCount = None
    """Stop after this many evaluations without a new best."""

    @model_validator(mode="after")
    def _patience_needs_evaluations(self) -> Self:
        if self.patience and not self.every:
            raise KeyProblem("patience", "needs evaluations on the way, but evaluation.every is 0")
        return self


class TrackingConfig(Section):
    tensorboard: Switch = False
    """Write TensorBoard events into the run folder."""
    wandb: Switch = False
    """Log to Weights & Biases."""
    project: OptionalText = "flwr-baselines"
    """The W&B project."""
    entity: OptionalText = None
    """The W&B team or user."""
    run_name: OptionalText = None
    """The run's name in W&B. By default, its folder's."""
    offline: Switch = False
    """Keep the W&B run on disk, for `wandb sync`."""


class CheckpointConfig(Section):
    every: OptionalCount = None
    """Rounds between checkpoints. By default they go by the clock, about twice a minute."""


class RuntimeConfig(Section):
    selector = "engine"
    engine: Annotated[str, Checked(choice(["auto", "ray", "local"]))] = "auto"
    """ray, or local for one process. auto is local on a single GPU, unless address or workers is
    set; else it is Ray, with one worker to a GPU."""
    workers: Annotated[int | Auto, Checked(auto_or(whole(1)))] = "auto"
    """Ray workers. auto fills the cores; a GPU gets one, or up to four under the engine ray."""
    threads: Annotated[int, Checked(whole(1, 1024))] = 1
    """Threads per process. Another number can change the last bits."""
    device: Annotated[str, Checked(device_name)] = "auto"
    """cpu, cuda (all GPUs) or cuda:N; auto takes the GPUs if there are any."""
    address: Annotated[str | None, Checked(optional(cluster_address))] = None
    """HOST:PORT of an existing Ray cluster, or auto, in place of a private Ray."""
    lanes: Annotated[int | Auto | None, Checked(optional(auto_or(whole(0, 1000))))] = None
    """Clients that train side by side on a GPU; it changes no bit. auto follows free memory, and
    0 is none. Left out, it is auto under `fast`, and else 0."""
    cuda_graphs: AutoSwitch = "auto"
    """Whether a lane replays its steps as CUDA graphs. true alone gives one lane."""
    batch_clients: Annotated[int | Auto, Checked(auto_or(whole(1, 1000)))] = 1
    """Clients trained in one pass; auto batches where that pays. It changes the last bits."""
    conv_kernel: AutoSwitch = "auto"
    """Faster CPU kernels for convolutions; auto takes them with batch_clients, if they pay."""
    gpu_kernels: AutoSwitch = "auto"
    """Fused GroupNorm and SGD in bf16, for training and evaluation; auto comes with `fast`."""
    precision: Annotated[str, Checked(choice(["auto", "float32", "bf16"]))] = "auto"
    """bf16 trains under autocast; auto is float32 unless `fast` or `gpu_kernels` picks bf16."""
    tf32: Switch = True
    """Whether float32 convolutions round their inputs to TF32, on GPUs that can."""
    deterministic: AutoSwitch = "auto"
    """On a GPU, use only kernels that repeat. If a layer has none, auto warns and goes on, and
    true refuses."""
    compile: Switch = False
    """Pass the local loss through torch.compile."""
    fast: Switch = False
    """Use lanes, and every trade of the last bits for speed that pays on this hardware."""
    profile: Switch = False
    """Show where a round's time goes, as --profile does."""

    @model_validator(mode="after")
    def _a_cluster_needs_ray(self) -> Self:
        if self.address is not None and self.engine == "local":
            raise KeyProblem("address", "names a Ray cluster, but runtime.engine is local")
        return self

    @model_validator(mode="after")
    def _lanes_or_stacks(self) -> Self:
        if self.lanes and self.batch_clients not in (1, "auto"):
            raise KeyProblem(
                "lanes", "a client trains in a lane or in a stack; remove runtime.batch_clients"
            )
        return self


class DeploymentConfig(Section):
    round_seconds: Annotated[float, Checked(number(above=0, most=10**7))] = 600
    """The deadline for a client's answer."""
    min_answers: Count = 1
    """A round with fewer sound answers is run again once the missing clients are back."""
    rejoin_seconds: Seconds = 30
    """For this long after losing a client, the server holds a round up for it."""
    wait_seconds: Seconds = 600
    """The server exits after waiting this long with too few clients."""
    retry_seconds: Seconds = 300
    """A client exits after failing for this long to reach the server."""


class Config(Section):
    """One experiment. `load_config` makes one from a file, a recipe's name or a dictionary."""

    seed: Annotated[int, Checked(whole(0))] = 0
    """Every random draw follows from it."""
    rounds: Count = 100
    """Rounds of training."""
    clients_per_round: Count = 10
    """The size of a round's cohort."""
    data: DataConfig = DataConfig()
    partition: PartitionConfig = PartitionConfig()
    model: ModelConfig = ModelConfig()
    client: ClientConfig = ClientConfig()
    strategy: StrategyConfig = StrategyConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    deployment: DeploymentConfig = DeploymentConfig()
    tracking: TrackingConfig = TrackingConfig()

    _origins: Origins = PrivateAttr(default_factory=Origins)

    @model_validator(mode="after")
    def _refuse_unknown_client_keys(self) -> Self:
        if not (self.client._names_own_code or self.strategy._names_own_code):
            _refuse_further_keys(self.client, "client.")
        return self

    @model_validator(mode="after")
    def _cohort_fits(self) -> Self:
        if (
            not self.partition.data_decides_clients
            and self.clients_per_round > self.partition.clients
        ):
            raise KeyProblem(
                "clients_per_round",
                f"{self.clients_per_round} is more than the {self.partition.clients} of "
                "partition.clients; lower the one or raise the other",
            )
        if self.deployment.min_answers > self.clients_per_round:
            raise KeyProblem(
                "deployment.min_answers",
                f"{self.deployment.min_answers} is more than the {self.clients_per_round} of "
                "clients_per_round",
            )
        return self


SECTIONS: dict[str, type[Section]] = {
    name: info.annotation
    for name, info in Config.model_fields.items()
    if isinstance(info.annotation, type) and issubclass(info.annotation, Section)
}


def _likely_key(key: str, section: type[Section]) -> str:
    homes = [f"{name}.{key}" for name, other in SECTIONS.items() if key in other.model_fields]
    if key in Config.model_fields:
        homes.append(f"{key}, not indented")
    if homes:
        return f"did you mean {' or '.join(homes)}?"
    if ":" in key or "=" in key:
        return "write `key: value`, with a space after the colon"
    return suggest(key, section.model_fields)
