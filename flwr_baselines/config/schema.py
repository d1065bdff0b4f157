"""Every config key, with its default, its check and its description."""

from contextlib import suppress
from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator as Checked
from pydantic import Field, model_serializer, model_validator

from flwr_baselines import registry
from flwr_baselines.config import catalogue, fields, values
from flwr_baselines.config.fields import (
    Auto,
    BelowOne,
    Count,
    File,
    Fraction,
    Named,
    NonNegative,
    Positive,
    PositiveFraction,
    Rule,
    Seconds,
    Text,
    Whole,
    list_of,
    one_of,
    part_of,
)
from flwr_baselines.config.model import ModelConfig
from flwr_baselines.config.origins import Origins
from flwr_baselines.config.section import (
    AS_IT_IS,
    OptionalSection,
    Section,
    refuse_further_keys,
    sections_of,
)
from flwr_baselines.config.system import SystemConfig
from flwr_baselines.config.topology import checked_topology
from flwr_baselines.config.updates import AttackConfig, CompressionConfig, PrivacyConfig
from flwr_baselines.errors import KeyProblem

_ANYWHERE = Rule.MAY_CHANGE | Rule.INCIDENTAL


_Column = Annotated[Text | None, AS_IT_IS, Rule.SITES_AGREE]
_Columns = Annotated[list[str] | None, Checked(fields.column_names), AS_IT_IS, Rule.SITES_AGREE]
_FOR_LEAF = ("test", "tokenizer", "window")
_FOR_TABLES = (
    *(*_FOR_LEAF, "target", "owner", "text", "ignore", "categorical", "numeric", "decimal"),
    *("unlabelled", "splits", "header", "delimiter", "charset", "quoting", "sheet", "encoding"),
    *("prompt", "response", "messages", "skew_by"),
)
_DELIMITERS = ("comma", "semicolon", "tab", "bar", "space")


class DataConfig(Section):
    selector, optional_keys = "name", (*_FOR_TABLES, "subset")
    name: Annotated[str, one_of(*registry.DATASETS, or_import=True)] = "cifar10"
    """cifar10, cifar100, mnist, fmnist, digits, folder, npz, tiny_imagenet, table, leaf, hf:NAME,
    or module:Name. A server whose sites bring their own data may have none."""
    root: Annotated[File | None, _ANYWHERE | Rule.PATH] = None
    """Where the data is, or is downloaded to. By default, the user's cache folder."""
    augment: Annotated[bool | Named, Checked(fields.augmentation), Rule.SITES_AGREE] = True
    """true is crop_flip for colour images and none for grey; or false, crop, crop_flip,
    module:Name."""
    size: Annotated[Annotated[int, Field(ge=1, le=4096)] | None, Rule.SITES_AGREE] = None
    """Resize images to a square of this side. By default they keep their commonest size."""
    mean: Annotated[Annotated[list[float], list_of(Fraction, 1)] | None, Rule.SITES_AGREE] = None
    """Subtracted from pixels on the scale from 0 to 1: one number, or one per channel."""
    std: Annotated[Annotated[list[float], list_of(Positive, 1)] | None, Rule.SITES_AGREE] = None
    """What they are then divided by."""
    classes: Count | None = None
    """If given, the data must have this many classes."""
    channels: Count | None = None
    """If given, the images must have this many channels."""
    target: _Columns = None
    """A table's column to predict, or several. A column of image files gives masks."""
    owner: _Column = None
    """The column that says whose a row is. It makes partition.kind natural."""
    text: _Column = None
    """The column of texts. Without a target, the task is next_token."""
    prompt: _Columns = None
    """The columns of a prompt, for the task instruction. They are joined by a blank line."""
    response: _Column = None
    """The column of the response to that prompt."""
    messages: _Column = None
    """A column of whole chats, in place of those two."""
    skew_by: _Column = None
    """The column that a partition skews by, in place of the class."""
    test: Annotated[
        float | str | None, Checked(fields.share_or_file), AS_IT_IS, _ANYWHERE | Rule.PATH
    ] = None
    """A file of test rows, or a share of each owner's rows. By default 0.2, unless the data has its
    own."""
    ignore: _Columns = None
    """Columns to leave out."""
    categorical: _Columns = None
    """Columns whose numbers are names."""
    numeric: _Columns = None
    """Columns of numbers that a Parquet or JSON file stores as text."""
    unlabelled: Annotated[int | str | None, Checked(fields.label_or_none), AS_IT_IS] = None
    """The label of rows to leave out, or none. By default -1, where the others are classes."""
    splits: Annotated[dict[str, Any] | None, Checked(fields.files_by_split), AS_IT_IS] = None
    """For a folder: the files that are train, val, test or ignore. By default their names tell."""
    header: Annotated[int | None, Checked(fields.header_row), AS_IT_IS] = None
    """The header's row, from 1; or false, to name the columns by their numbers, from 1."""
    delimiter: Annotated[Annotated[str, one_of(*_DELIMITERS)] | None, AS_IT_IS] = None
    """comma, semicolon, tab, bar or space."""
    charset: Annotated[str | None, Checked(fields.text_encoding), AS_IT_IS] = None
    """A text file's encoding, such as shift_jis. By default UTF-8, UTF-16 or Windows-1252."""
    quoting: Annotated[bool | None, AS_IT_IS] = None
    """false if the quotation marks in a text file are part of its cells."""
    sheet: Annotated[Text | None, AS_IT_IS] = None
    """Of a workbook. By default the first one that has the target."""
    encoding: Annotated[File | None, AS_IT_IS, _ANYWHERE | Rule.PATH] = None
    """A YAML file that states the table's columns, categories and scales in advance."""
    decimal: Annotated[Annotated[str, one_of("point", "comma")] | None, AS_IT_IS] = None
    """point or comma, for a file that leaves it open."""
    tokenizer: Annotated[str | None, Checked(fields.tokenizer), AS_IT_IS, Rule.SITES_AGREE] = None
    """characters, or a Hugging Face name or folder. By default an hf: model's own, or else
    characters."""
    window: Annotated[
        Annotated[int, Field(ge=1, le=100_000)] | None, AS_IT_IS, Rule.SITES_AGREE
    ] = None
    """The most tokens in an example: 80; or with a target or a response, the tokenizer's limit
    up to 512."""
    subset: Annotated[Text | None, AS_IT_IS] = None
    """The configuration of an hf: dataset."""

    @model_validator(mode="after")
    def _keys_suit_the_reader(self) -> Self:
        if self.name in registry.NEED_A_ROOT and self.root is None:
            raise KeyProblem("name", f"{self.name} needs data.root, the place of your data")
        taken = {
            "table": _FOR_TABLES,
            "leaf": _FOR_LEAF,
            "npz": ("unlabelled",),
            "none": self.optional_keys,
        }.get(self.name, ())
        for key in (
            key for key in self.further if self.name in registry.DATASETS and key not in taken
        ):
            raise KeyProblem(key, f"is for tables, and {self.name} does not take it")
        if self.messages and (self.prompt or self.response) and not self.names_own_code:
            raise KeyProblem(
                "messages", "holds whole chats, so remove data.prompt and data.response"
            )
        return self


class PartitionConfig(Section):
    selector, default_rule, optional_keys = "kind", Rule.SITES_AGREE, ("unseen",)
    kind: Annotated[str, one_of(*registry.PARTITIONS, or_import=True)] = "dirichlet"
    """iid, dirichlet, dirichlet_per_class, shards, natural (one client per site), or
    module:Name, which may be a partitioner of flwr-datasets."""
    clients: Annotated[int, Field(ge=1, le=10**7)] = 100
    """The number of clients."""
    alpha: Positive = 0.1
    """The Dirichlet concentration: lower makes clients less alike."""
    shards_per_client: Count = 2
    """For shards."""
    quantity_beta: Positive | None = None
    """A number switches quantity skew on: lower makes sizes less alike."""
    min_samples: Count = 10
    """The smallest client, hold-out included, wherever sizes are drawn."""
    cap_sizes: bool = False
    """For dirichlet_per_class: a client that has reached the mean size gets no further class."""
    holdout: BelowOne = 0.1
    """The share of each client's data that is kept for validation. May be 0."""
    test: BelowOne = 0.0
    """The share of each client's data on which its own model is tested."""
    server_per_class: Whole | Auto = "auto"
    """Training examples per class set aside for the server. auto is 0, or with a filter the
    lesser of 500 and a tenth of the smallest class."""
    keep: PositiveFraction = 1.0
    """The share of its examples that each client keeps at all."""
    file: Annotated[File | None, Rule.PATH] = None
    """A saved partition.json, used in place of the keys above."""
    noisy_clients: Fraction = 0.0
    """The share of clients whose training labels are corrupted."""
    noise_rate: Fraction = 1.0
    """The share of such a client's training labels that become another class."""
    unseen: Annotated[float | list[str] | None, Checked(fields.share_or_sites), AS_IT_IS] = None
    """Clients that never train and are scored apart: a share such as 0.2, or sites by name."""

    @property
    def data_decides_clients(self) -> bool:
        return self.file is not None or self.kind == registry.BY_SITE

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.holdout + self.test >= 1:
            raise KeyProblem(
                "test", f"with a hold-out of {self.holdout}, it leaves nothing to train on"
            )
        if self.kind in registry.DRAW_OWN_SIZES and self.quantity_beta is not None:
            raise KeyProblem(
                "quantity_beta", f"{self.kind} decides the clients' sizes itself; remove this key"
            )
        if self.cap_sizes and self.kind != "dirichlet_per_class" and not self.names_own_code:
            raise KeyProblem("cap_sizes", f"is for dirichlet_per_class, not {self.kind}")
        return self


class ClientConfig(Section):
    selector, default_rule = "name", Rule.SITES_AGREE
    checked_by_config = True  # A user's method may bring a client with keys of its own.
    name: Annotated[str, one_of("auto", or_import=True)] = "auto"
    """module:Name of a Client subclass, or of Flower's NumPyClient or client_fn; auto is the
    method's."""
    optimizer: Annotated[str, one_of("sgd", "adam", "adamw")] = "sgd"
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
    wsm: bool | Auto = "auto"
    """The re-weighted softmax loss; auto is the method's choice."""
    max_steps: Count | None = None
    """A cap on a client's steps in a round."""
    micro_batches: Count = 1
    """Split each batch into this many passes, to save memory."""
    clip_norm: Positive | None = None
    """Scale each gradient down to at most this length."""
    lr_schedule: Annotated[str, one_of("constant", "exponential", "step", "cosine")] = "constant"
    """constant, exponential, step or cosine, over rounds."""
    lr_decay: PositiveFraction | None = None
    """The factor per round (exponential, default 0.99) or per lr_step rounds (step, 0.1)."""
    lr_step: Count = 100
    """Rounds between the drops of the step schedule."""
    lr_min: NonNegative = 0.0
    """The rate that no schedule goes below."""


# A user's strategy may have a key of the same name as a later method's, and gets that as it is.
_READ_FOR_ANY_STRATEGY = """
    name lr momentum nesterov beta1 beta2 eps weight_decay bias_correction mu tau lam alpha
    sampler filter weighting optimizer""".split()  # noqa: SIM905

_Term = Annotated[Any, Checked(fields.named("terms", registry.TERMS))]
_Terms = Annotated[list[Any], list_of(_Term)]


class _Strategy(Section):
    selector, default_rule = "name", Rule.SITES_AGREE
    name: Annotated[str, one_of(*registry.METHODS, or_import=True)] = "fedavg"
    """A method, or module:Name. A key below that is left out has the method's default."""

    @property
    def options(self) -> dict[str, Any]:
        """The keys that were given, as arguments for the strategy."""
        return {key: value for key, value in self.model_dump().items() if key != "name"}

    @classmethod
    def _read(cls, info: Any, annotation: Any, value: Any) -> Any:
        """By the method's own declaration. A user's class checks its keys when it is built."""
        keys = catalogue.METHODS.get(info.data.get("name"), {}).get("keys", {})
        if info.field_name == "terms" and keys and value is not None:
            return values.read_as(_Terms, value) or None
        if schema := keys.get(info.field_name):
            return values.read_as(catalogue.annotation(schema) | None, value)
        with suppress(ValueError):
            if info.field_name in _READ_FOR_ANY_STRATEGY or not values.is_import_path(
                info.data.get("name")
            ):
                return values.read_as(annotation, value)
        return value

    @model_serializer(mode="wrap")
    def _without_absent_options(self, serialise: Any) -> Any:
        return {k: v for k, v in serialise(self).items() if v is not None or k in self.further}

    @model_validator(mode="after")
    def _refuse_keys_of_other_methods(self) -> Self:
        for key in self.options if self.name in catalogue.METHODS else ():
            if key not in (taken := catalogue.METHODS[self.name]["keys"]):
                takers = [name for name, m in catalogue.METHODS.items() if key in m["keys"]]
                raise KeyProblem(
                    key,
                    f"{self.name} takes no {key}, only {', '.join(taken) or 'a name'}; "
                    f"remove it, or choose from {', '.join(takers[:8])}{', …' * (len(takers) > 8)}",
                )
        return self


def _setting(key: str) -> Any:
    if key in registry.PART_KINDS:
        about = f"{', '.join(catalogue.PARTS[key])}, or module:Name."
        return Annotated[Named | None, part_of(key)], Field(None, description=about)
    if key == "terms":  # A user's own key of this name stays as it is, so `_read` checks them.
        about = (
            f"A list of further terms for the clients: {', '.join(registry.TERMS)}, or module:Name."
        )
        return Any, Field(None, description=about)
    schemas = [m["keys"][key] for m in catalogue.METHODS.values() if key in m["keys"]]
    about = " ".join(dict.fromkeys(schema["description"] for schema in schemas))
    # A user's strategy is read by the widest.
    kind = catalogue.annotation(max(schemas, key=lambda each: each.get("maximum", 0))) | None
    return Annotated[kind, pydantic.SerializeAsAny()], Field(None, description=about)


_SETTINGS = {key: _setting(key) for method in catalogue.METHODS.values() for key in method["keys"]}
StrategyConfig: Any = pydantic.create_model("StrategyConfig", __base__=_Strategy, **_SETTINGS)


_Metric = Annotated[Any, Checked(fields.named("metric", registry.METRICS))]


_Transform = Annotated[Any, Checked(fields.named("transform", []))]


class EvaluationConfig(Section):
    every: Whole = 10
    """Rounds between evaluations. The last round always has one; 0 means only that."""
    test: Annotated[str, one_of("every", "best")] = "every"
    """When the test set is scored: at every evaluation; or only for a new best, and in the last
    round."""
    batch_size: Count = 250
    """Examples per forward pass."""
    personalise: bool | Auto = "auto"
    """After the last round, fit and score each client's own copy; auto is the method's choice."""
    after_training: Annotated[bool, Rule.SITES_AGREE] = False
    """Each client also scores the model that it has just trained, on its hold-out."""
    metrics: Annotated[list[Named], list_of(_Metric), Rule.SITES_AGREE] = []
    """Scores besides accuracy and loss: macro_f1, balanced_accuracy, auroc, sensitivity,
    specificity, calibration_error; rouge_l and exact_match for generated text; module:Name."""
    select: Annotated[str, Checked(lambda value: values.text(value).lower())] = "accuracy"
    """The validation score that the best round, early stopping and a sweep's tuning go by.
    accuracy stands for the task's main score."""
    patience: Count | None = None
    """Stop after this many evaluations without a new best."""

    @model_validator(mode="after")
    def _patience_needs_evaluations(self) -> Self:
        if self.patience and not self.every:
            raise KeyProblem("patience", "needs evaluations on the way, but evaluation.every is 0")
        return self


class TrackingConfig(Section):
    default_rule = _ANYWHERE
    tensorboard: bool = False
    """Write TensorBoard events into the run folder."""
    wandb: bool = False
    """Log to Weights & Biases."""
    project: Text | None = "flwr-baselines"
    """The W&B project."""
    entity: Text | None = None
    """The W&B team or user."""
    run_name: Text | None = None
    """The run's name in W&B. By default, its folder's."""
    offline: bool = False
    """Keep the W&B run on disk, for `wandb sync`."""


class CheckpointConfig(Section):
    default_rule, optional_keys = _ANYWHERE, ("keep_models",)
    every: Count | None = None
    """Rounds between checkpoints. By default they go by the clock, about twice a minute."""
    keep_models: bool | None = None
    """true keeps the global model of every round, in models/."""


class RuntimeConfig(Section):
    selector, default_rule = "engine", Rule.MAY_CHANGE | Rule.SPEED_ONLY
    engine: Annotated[str, one_of("auto", "ray", "local"), _ANYWHERE] = "auto"
    """ray, or local for one process. auto is local on a single GPU, unless address or workers is
    set; else it is Ray, with one worker to a GPU."""
    workers: Annotated[Count | Auto, _ANYWHERE] = "auto"
    """Ray workers. auto fills the cores; a GPU gets one, or up to four under the engine ray."""
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    """Threads per process. Another number can change the last bits."""
    device: Annotated[str, Checked(fields.device_name), _ANYWHERE] = "auto"
    """cpu, cuda (all GPUs) or cuda:N; auto takes the GPUs if there are any."""
    address: Annotated[Annotated[str, Checked(fields.cluster_address)] | None, _ANYWHERE] = None
    """HOST:PORT of an existing Ray cluster, or auto, in place of a private Ray."""
    lanes: Annotated[Annotated[int, Field(ge=0, le=1000)] | Auto | None, _ANYWHERE] = None
    """Clients that train side by side on a GPU; it changes no bit. auto follows free memory, and
    0 is none. Left out, it is auto under `fast`, and else 0."""
    cuda_graphs: bool | Auto = "auto"
    """Whether a lane replays its steps as CUDA graphs. true alone gives one lane."""
    batch_clients: Annotated[int, Field(ge=1, le=1000)] | Auto = 1
    """Clients trained in one pass, as a stack. auto takes as many as pay, up to 1,000 for a small
    model. It changes the last bits."""
    conv_kernel: bool | Auto = "auto"
    """Faster CPU kernels for convolutions; auto takes them with batch_clients, if they pay."""
    gpu_kernels: bool | Auto = "auto"
    """Fused GroupNorm and SGD in bf16, for training and evaluation; auto comes with `fast`."""
    precision: Annotated[str, one_of("auto", "float32", "bf16")] = "auto"
    """bf16 trains under autocast; auto is float32 unless `fast` or `gpu_kernels` picks bf16."""
    channels_last: bool = True
    """Keep images and filters channels-last, if the model takes that. false is PyTorch's layout."""
    tf32: bool = True
    """Whether float32 convolutions round their inputs to TF32, on GPUs that can."""
    deterministic: bool | Auto = "auto"
    """On a GPU, use only kernels that repeat. If an operation has none, auto warns and goes on, and
    true refuses."""
    compile: bool = False
    """Pass the local loss through torch.compile."""
    fast: bool = False
    """Use lanes, and every trade of the last bits for speed that pays on this hardware."""
    profile: Annotated[bool, _ANYWHERE] = False
    """Show where a round's time goes, as --profile does."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.address is not None and self.engine == "local":
            raise KeyProblem("address", "names a Ray cluster, but runtime.engine is local")
        if self.lanes and self.batch_clients not in (1, "auto"):
            raise KeyProblem(
                "lanes", "a client trains in a lane or in a stack; remove runtime.batch_clients"
            )
        return self


class DeploymentConfig(Section):
    default_rule = _ANYWHERE
    round_seconds: Annotated[float, Field(gt=0, le=10**7)] = 600
    """The deadline for a client's answer."""
    min_answers: Count = 1
    """A round with fewer sound answers is run again once the missing clients are back."""
    rejoin_seconds: Seconds = 30
    """For this long after losing a client, the server holds a round up for it."""
    wait_seconds: Seconds = 600
    """The server exits after waiting this long with too few clients."""
    retry_seconds: Seconds = 300
    """A client exits after failing for this long to reach the server."""
    arrival: Annotated[str, one_of("simulated", "real"), Rule.NONE] = "simulated"
    """The order in which an asynchronous method takes updates. real does not repeat."""


class Config(Section):
    """One experiment. `load_config` makes one from a file, a recipe's name or a dictionary."""

    seed: Annotated[Whole, Rule.SITES_AGREE] = 0
    """Every random draw follows from it."""
    rounds: Annotated[Count, Rule.MAY_CHANGE] = 100
    """Rounds of training."""
    clients_per_round: Count = 10
    """The size of a round's cohort."""
    task: Annotated[
        Named, Checked(fields.named("task", ["auto", *registry.TASKS])), Rule.SITES_AGREE
    ] = "auto"
    """classification, multilabel, regression, next_token, instruction, segmentation or
    module:Name. auto goes by the targets."""
    transforms: Annotated[list[Named], list_of(_Transform), Rule.SITES_AGREE] = []
    """module:Name of each Transform that a client's change passes before it is sent."""
    secure_aggregation: Annotated[bool, Rule.SITES_AGREE] = False
    """The server learns only the sum of a cohort's updates."""
    topology: Annotated[Named | None, Checked(checked_topology), Rule.PATH] = None
    """For dfedavg: ring, complete, {name: random, degree: 4}, or a file of edges. For hierfavg:
    {name: tree, groups: 5}."""
    data: DataConfig = DataConfig()
    partition: PartitionConfig = PartitionConfig()
    model: ModelConfig = ModelConfig()
    client: ClientConfig = ClientConfig()
    strategy: StrategyConfig = StrategyConfig()
    privacy: PrivacyConfig = PrivacyConfig()
    compression: CompressionConfig = CompressionConfig()
    attack: AttackConfig = AttackConfig()
    system: SystemConfig = SystemConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    deployment: DeploymentConfig = DeploymentConfig()
    tracking: TrackingConfig = TrackingConfig()

    _origins: Origins = pydantic.PrivateAttr(default_factory=Origins)

    @property
    def origins(self) -> Origins:
        """Where each key was set."""
        return self._origins

    def note_origins(self, origins: Origins) -> None:
        self._origins = origins

    @property
    def laid_out_for_rounds(self) -> str | None:
        """What is laid out for the number of rounds, so that a resume cannot change it."""
        if self.client.lr_schedule == "cosine":
            return "the cosine schedule"
        return "the noise for the target ε" if self.privacy.epsilon else None

    @model_serializer(mode="wrap")
    def _without_absent_options(self, serialise: Any) -> Any:
        absent = [k for k, v in self if isinstance(v, OptionalSection) and not v.is_given]
        absent += [
            key
            for key in ("transforms", "secure_aggregation", "topology")
            if not getattr(self, key)
        ]
        return {key: value for key, value in serialise(self).items() if key not in absent}

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if not (self.client.names_own_code or self.strategy.names_own_code):
            refuse_further_keys(self.client, "client.")
        stated = not self.partition.data_decides_clients
        if stated and self.clients_per_round > self.partition.clients:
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


SECTIONS = sections_of(Config)
Section.whole_config = Config


def rule_of(key: str) -> Rule:
    """For a dotted key, be it a declared one or an argument of a user's class."""
    home, _, name = key.partition(".")
    section, name = (SECTIONS[home], name) if home in SECTIONS and name else (Config, key)
    stated = section.model_fields[name].metadata if name in section.model_fields else []
    return next((each for each in stated if isinstance(each, Rule)), section.default_rule)
