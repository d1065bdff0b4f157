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
    """The dataset, or the reader for your own data: `cifar10`, `cifar100`, `mnist`, `fmnist`,
    `digits`, `folder`, `npz`, `tiny_imagenet`, `table`, `leaf`, `hf:NAME` for a Hugging Face
    dataset, or `module:Name` for your own code. A server whose sites bring their own data may use
    `none`."""
    root: Annotated[File | None, _ANYWHERE | Rule.PATH] = None
    """The file or folder that holds the data, or the folder to download it to. Downloads go to the
    user's cache folder by default."""
    augment: Annotated[bool | Named, Checked(fields.augmentation), Rule.SITES_AGREE] = True
    """The augmentation of training images: `crop`, `crop_flip`, `module:Name`, or `false` for none.
    `true` means `crop_flip` for colour images and no augmentation for grey images."""
    size: Annotated[Annotated[int, Field(ge=1, le=4096)] | None, Rule.SITES_AGREE] = None
    """Resize images to a square with this side length, in pixels. By default, all images take the
    most common size in the data."""
    mean: Annotated[Annotated[list[float], list_of(Fraction, 1)] | None, Rule.SITES_AGREE] = None
    """The mean that normalisation subtracts from the pixels, on a scale from 0 to 1. Give one
    number, or one for each channel."""
    std: Annotated[Annotated[list[float], list_of(Positive, 1)] | None, Rule.SITES_AGREE] = None
    """The standard deviation that normalisation divides the pixels by, after `data.mean` is
    subtracted. Give one number, or one for each channel."""
    classes: Count | None = None
    """The number of classes that you expect. If it is given, data with another number of classes is
    refused."""
    channels: Count | None = None
    """The number of image channels that you expect. If it is given, images with another number of
    channels are refused."""
    target: _Columns = None
    """The column of a table to predict, or a list of columns. A column of image files is read as
    segmentation masks."""
    owner: _Column = None
    """The column of a table that names the site or user to whom each row belongs. Setting it
    changes `partition.kind` to `natural`, so that each owner is one client."""
    text: _Column = None
    """The column of a table that holds the input texts. Without `data.target`, the task is
    `next_token`."""
    prompt: _Columns = None
    """The column or columns that hold the prompt, for the task `instruction`. Several columns are
    joined by a blank line."""
    response: _Column = None
    """The column that holds the response to each prompt, for the task `instruction`."""
    messages: _Column = None
    """The column that holds whole chats, for the task `instruction`. Use it in place of
    `data.prompt` and `data.response`."""
    skew_by: _Column = None
    """A column whose values take the place of the classes when a Dirichlet or shard partition
    splits the data. Use it for data without classes, such as text."""
    test: Annotated[
        float | str | None, Checked(fields.share_or_file), AS_IT_IS, _ANYWHERE | Rule.PATH
    ] = None
    """The test data of a table: a file of test rows, or the fraction of each owner's rows to set
    aside. The default is 0.2, unless the data has its own test set."""
    ignore: _Columns = None
    """The columns of a table to leave out."""
    categorical: _Columns = None
    """The columns of a table to treat as categories although they hold numbers, such as
    postcodes."""
    numeric: _Columns = None
    """The columns to treat as numbers although a Parquet or JSON file stores them as text."""
    unlabelled: Annotated[int | str | None, Checked(fields.label_or_none), AS_IT_IS] = None
    """The label that marks a row as unlabelled, so that the row is left out. Use `none` if no label
    has that meaning. The default is -1, if the other labels are classes."""
    splits: Annotated[dict[str, Any] | None, Checked(fields.files_by_split), AS_IT_IS] = None
    """For a folder of tables, the files that belong to `train`, `val`, `test` or `ignore`, as in
    `{test: week9.csv}`. By default, each file's name decides."""
    header: Annotated[int | None, Checked(fields.header_row), AS_IT_IS] = None
    """The number of the row that holds a table's column names, counted from 1. Use `false` for a
    file without a header, whose columns are then named 1, 2, 3 and so on."""
    delimiter: Annotated[Annotated[str, one_of(*_DELIMITERS)] | None, AS_IT_IS] = None
    """The separator between the cells of a text table: `comma`, `semicolon`, `tab`, `bar` or
    `space`. By default it is detected."""
    charset: Annotated[str | None, Checked(fields.text_encoding), AS_IT_IS] = None
    """The character encoding of a text file, such as `shift_jis`. By default, UTF-8, UTF-16 and
    Windows-1252 are detected."""
    quoting: Annotated[bool | None, AS_IT_IS] = None
    """Whether quotation marks enclose the cells of a text table. Use `false` if they are part of
    the cells' text."""
    sheet: Annotated[Text | None, AS_IT_IS] = None
    """The sheet to read from an Excel or OpenDocument workbook. By default, the first sheet that
    has the target column."""
    encoding: Annotated[File | None, AS_IT_IS, _ANYWHERE | Rule.PATH] = None
    """A YAML file that states a table's columns, categories and scales in advance, so that they are
    not computed from the data. For a file's character encoding, see `data.charset`."""
    decimal: Annotated[Annotated[str, one_of("point", "comma")] | None, AS_IT_IS] = None
    """The decimal separator in a table: `point` or `comma`. It is needed only if the file does not
    show what a number such as 1.234 means."""
    tokenizer: Annotated[str | None, Checked(fields.tokenizer), AS_IT_IS, Rule.SITES_AGREE] = None
    """How texts are split into tokens: `characters`, or the name or folder of a Hugging Face
    tokenizer. By default, an `hf:NAME` model uses its own tokenizer and other models use
    `characters`."""
    window: Annotated[
        Annotated[int, Field(ge=1, le=100_000)] | None, AS_IT_IS, Rule.SITES_AGREE
    ] = None
    """The maximum number of tokens in an example. The default is 80. For texts with a target or a
    response, the default is the tokenizer's limit, up to 512."""
    subset: Annotated[Text | None, AS_IT_IS] = None
    """The subset of an `hf:NAME` dataset to read, which Hugging Face also calls a configuration."""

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
    """How the training data is split among the clients: `iid`, `dirichlet`, `dirichlet_per_class`,
    `shards`, or `natural` for one client per site. `module:Name` names your own rule, or a
    partitioner from flwr-datasets."""
    clients: Annotated[int, Field(ge=1, le=10**7)] = 100
    """The total number of clients. A `natural` or a saved partition sets this number itself."""
    alpha: Positive = 0.1
    """The concentration parameter of the Dirichlet partitions. A lower value makes the clients'
    class distributions differ more."""
    shards_per_client: Count = 2
    """The number of shards that each client gets under the `shards` partition, which sorts the data
    by label and cuts it into equal shards."""
    quantity_beta: Positive | None = None
    """Switches on quantity skew, in which client sizes are drawn from a Dirichlet distribution with
    this concentration. A lower value makes the sizes differ more."""
    min_samples: Count = 10
    """The minimum number of examples per client, including its hold-out. It applies wherever client
    sizes are drawn at random."""
    cap_sizes: bool = False
    """Under `dirichlet_per_class`, whether a client that has reached the mean size gets no examples
    of further classes."""
    holdout: BelowOne = 0.1
    """The fraction of each client's data that is held out for validation. It may be 0."""
    test: BelowOne = 0.0
    """The fraction of each client's data that is set aside to test that client's own model."""
    server_per_class: Whole | Auto = "auto"
    """The number of training examples per class that are set aside for the server. `auto` is 0
    unless the strategy needs such examples, as a filter does. It is then a tenth of the smallest
    class, up to 500."""
    keep: PositiveFraction = 1.0
    """The fraction of its examples that each client keeps. The rest are not used at all."""
    file: Annotated[File | None, Rule.PATH] = None
    """A saved partition.json to reuse. It takes the place of the keys that say how to split the
    data, such as `partition.kind` and `partition.clients`."""
    noisy_clients: Fraction = 0.0
    """The fraction of clients whose training labels are corrupted, to simulate label noise."""
    noise_rate: Fraction = 1.0
    """The fraction of a noisy client's training labels that are changed to another class. It
    applies to the clients that `partition.noisy_clients` selects."""
    unseen: Annotated[float | list[str] | None, Checked(fields.share_or_sites), AS_IT_IS] = None
    """Clients that never train, and on whose data the global model is scored separately. Give a
    fraction of the clients, such as 0.2, or a list of site names."""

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
    """Your own client, as `module:Name` of a `Client` subclass, a Flower `NumPyClient` or a Flower
    `client_fn`. `auto` uses the method's client."""
    optimizer: Annotated[str, one_of("sgd", "adam", "adamw")] = "sgd"
    """The optimiser for local training: `sgd`, `adam` or `adamw`. Its state is reset every
    round."""
    lr: Positive = 0.03
    """The clients' learning rate in round 1. `client.lr_schedule` can lower it in later rounds."""
    epochs: Count = 1
    """The number of local epochs, which are passes over a client's training data, in each round."""
    batch_size: Count = 20
    """The number of examples in a local mini-batch. A smaller last batch is used too."""
    momentum: BelowOne = 0.0
    """The momentum of the clients' `sgd` optimiser."""
    weight_decay: NonNegative = 0.0
    """The weight decay in local training. It is an L2 penalty under `sgd` and `adam`, and decoupled
    weight decay under `adamw`."""
    wsm: bool | Auto = "auto"
    """Whether clients train with the re-weighted softmax (WSM) loss, which weights each class by
    how common it is in the client's data. `auto` lets the method decide."""
    max_steps: Count | None = None
    """The maximum number of local steps that a client takes in a round. By default there is no
    limit."""
    micro_batches: Count = 1
    """Split each mini-batch into this many parts and accumulate their gradients, to save memory."""
    clip_norm: Positive | None = None
    """Clip the gradient of each local step to at most this L2 norm. By default, gradients are not
    clipped."""
    lr_schedule: Annotated[str, one_of("constant", "exponential", "step", "cosine")] = "constant"
    """How the clients' learning rate changes from round to round: `constant`, `exponential`, `step`
    or `cosine`."""
    lr_decay: PositiveFraction | None = None
    """The factor by which the schedule multiplies the learning rate. The `exponential` schedule
    applies it every round (default 0.99), and the `step` schedule every `client.lr_step` rounds
    (default 0.1)."""
    lr_step: Count = 100
    """The number of rounds between two drops of the learning rate under the `step` schedule."""
    lr_min: NonNegative = 0.0
    """The minimum learning rate. No schedule goes below it."""


# These keys are converted to their usual type for any strategy. A user's strategy gets any other
# key unchanged, even if a built-in method has a key of the same name.
_READ_FOR_ANY_STRATEGY = """
    name lr momentum nesterov beta1 beta2 eps weight_decay bias_correction mu tau lam alpha
    sampler filter weighting optimizer""".split()  # noqa: SIM905

_Term = Annotated[Any, Checked(fields.named("terms", registry.TERMS))]
_Terms = Annotated[list[Any], list_of(_Term)]


class _Strategy(Section):
    selector, default_rule = "name", Rule.SITES_AGREE
    name: Annotated[str, one_of(*registry.METHODS, or_import=True)] = "fedavg"
    """The federated learning method, such as `fedavg` or `fedprox`, or `module:Name` for your own.
    The command `list` shows the built-in methods. Any other `strategy` key that is left out has the
    method's default."""

    @property
    def options(self) -> dict[str, Any]:
        """The keys that were given, as arguments for the strategy."""
        return {key: value for key, value in self.model_dump().items() if key != "name"}

    @classmethod
    def _read(cls, info: Any, annotation: Any, value: Any) -> Any:
        """Check a value against the built-in method's declaration of the key.

        The keys of a user's class are checked when that class is built.
        """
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


_PART_MEANINGS = {
    "sampler": "How each round's clients are drawn",
    "filter": "Which updates are kept for the average",
    "weighting": "How the updates are averaged",
    "optimizer": "The server's optimiser",
}


def _setting(key: str) -> Any:
    if key in registry.PART_KINDS:
        about = f"{_PART_MEANINGS[key]}: {', '.join(catalogue.PARTS[key])}, or module:Name."
        return Annotated[Named | None, part_of(key)], Field(None, description=about)
    if key == "terms":  # A user's own key of this name stays as it is, so `_read` checks them.
        about = f"Further terms of the clients' loss: {', '.join(registry.TERMS)}, or module:Name."
        return Any, Field(None, description=about)
    schemas = [m["keys"][key] for m in catalogue.METHODS.values() if key in m["keys"]]
    about = " ".join(dict.fromkeys(schema["description"] for schema in schemas))
    # For a user's strategy, use the declaration with the highest upper limit.
    kind = catalogue.annotation(max(schemas, key=lambda each: each.get("maximum", 0))) | None
    return Annotated[kind, pydantic.SerializeAsAny()], Field(None, description=about)


_SETTINGS = {key: _setting(key) for method in catalogue.METHODS.values() for key in method["keys"]}
StrategyConfig: Any = pydantic.create_model("StrategyConfig", __base__=_Strategy, **_SETTINGS)


_Metric = Annotated[Any, Checked(fields.named("metric", registry.METRICS))]


_Transform = Annotated[Any, Checked(fields.named("transform", []))]


class EvaluationConfig(Section):
    every: Whole = 10
    """The number of rounds between evaluations. The last round is always evaluated, and 0 evaluates
    only the last round."""
    test: Annotated[str, one_of("every", "best")] = "every"
    """When the test set is scored. `every` scores it at every evaluation. `best` scores it only
    when the validation score reaches a new best, and in the last round."""
    batch_size: Count = 250
    """The number of examples in a forward pass during evaluation."""
    personalise: bool | Auto = "auto"
    """Whether each client fine-tunes its own copy of the model after the last round, and scores
    that copy. `auto` lets the method decide."""
    after_training: Annotated[bool, Rule.SITES_AGREE] = False
    """Whether each client also scores the model that it has just trained, on its hold-out
    (validation) data."""
    metrics: Annotated[list[Named], list_of(_Metric), Rule.SITES_AGREE] = []
    """Scores to compute besides accuracy and loss: `macro_f1`, `balanced_accuracy`, `auroc`,
    `sensitivity`, `specificity`, `calibration_error`, or `module:Name` for your own. For generated
    text there are `rouge_l` and `exact_match`."""
    select: Annotated[str, Checked(lambda value: values.text(value).lower())] = "accuracy"
    """The validation score that decides the best round, early stopping and a sweep's hyperparameter
    tuning. `accuracy` stands for the task's main score, even where that is not an accuracy."""
    patience: Count | None = None
    """Stop early after this many evaluations without a new best validation score. By default, a run
    never stops early."""

    @model_validator(mode="after")
    def _patience_needs_evaluations(self) -> Self:
        if self.patience and not self.every:
            raise KeyProblem(
                "patience", "needs evaluations during training, but evaluation.every is 0"
            )
        return self


class TrackingConfig(Section):
    default_rule = _ANYWHERE
    tensorboard: bool = False
    """Whether to write TensorBoard event files into the run folder."""
    wandb: bool = False
    """Whether to log the metrics to Weights & Biases."""
    project: Text | None = "flwr-baselines"
    """The Weights & Biases project to log to."""
    entity: Text | None = None
    """The Weights & Biases team or user that owns the project."""
    run_name: Text | None = None
    """The run's name in Weights & Biases. By default, the name of the run folder."""
    offline: bool = False
    """Whether to keep the Weights & Biases log on disk, to upload later with `wandb sync`."""


class CheckpointConfig(Section):
    default_rule, optional_keys = _ANYWHERE, ("keep_models",)
    every: Count | None = None
    """The number of rounds between checkpoints. By default, checkpoints go by elapsed time, and are
    saved about twice a minute."""
    keep_models: bool | None = None
    """Whether to save the global model of every round, under `models/` in the run folder."""


class RuntimeConfig(Section):
    selector, default_rule = "engine", Rule.MAY_CHANGE | Rule.SPEED_ONLY
    engine: Annotated[str, one_of("auto", "ray", "local"), _ANYWHERE] = "auto"
    """Where simulated clients train: `ray` for Ray worker processes, or `local` for the main
    process. `auto` means `local` on a single GPU, unless `runtime.address` or `runtime.workers` is
    set. Otherwise `auto` means Ray, with one worker per GPU if there are GPUs."""
    workers: Annotated[Count | Auto, _ANYWHERE] = "auto"
    """The number of Ray worker processes. On a CPU, `auto` uses all cores. On GPUs, `auto` starts
    one worker per GPU, or up to four if `runtime.engine` is `ray`."""
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    """The number of CPU threads that each process computes with. Changing it can change the last
    bits of the results."""
    device: Annotated[str, Checked(fields.device_name), _ANYWHERE] = "auto"
    """The device to train on: `cpu`, `cuda` for all GPUs, or `cuda:N` for one GPU. `auto` uses the
    GPUs if there are any."""
    address: Annotated[Annotated[str, Checked(fields.cluster_address)] | None, _ANYWHERE] = None
    """The `HOST:PORT` of an existing Ray cluster to join, or `auto` to let Ray find the cluster. By
    default, a run that uses Ray starts its own private instance."""
    lanes: Annotated[Annotated[int, Field(ge=0, le=1000)] | Auto | None, _ANYWHERE] = None
    """The number of clients that train at the same time on one GPU, each in a lane with its own
    copy of the model; the results stay exactly the same. `auto` chooses the number from the free
    memory, and 0 switches lanes off. The default is `auto` under `runtime.fast`, and 0
    otherwise."""
    cuda_graphs: bool | Auto = "auto"
    """Whether lanes (see `runtime.lanes`) record their training steps as CUDA graphs and replay
    them. Setting `true` without `runtime.lanes` gives one lane."""
    batch_clients: Annotated[int, Field(ge=1, le=1000)] | Auto = 1
    """The number of clients that are stacked to train in one forward and backward pass. `auto`
    stacks as many as are expected to save time, up to 1,000 for a small model. Stacking changes the
    last bits of the results."""
    conv_kernel: bool | Auto = "auto"
    """Whether to use this package's faster CPU kernels for convolutions. `auto` uses them when
    `runtime.batch_clients` is not 1 and they are expected to save time."""
    gpu_kernels: bool | Auto = "auto"
    """Whether to use fused GPU kernels for GroupNorm and SGD, with training and evaluation in bf16.
    `auto` lets `runtime.fast` switch them on."""
    precision: Annotated[str, one_of("auto", "float32", "bf16")] = "auto"
    """The floating-point precision of local training: `float32`, or `bf16` for mixed precision
    under autocast. `auto` is `float32` unless `runtime.fast` or `runtime.gpu_kernels` chooses
    `bf16`."""
    channels_last: bool = True
    """Whether to store images and convolution filters in the channels-last memory format, if the
    model supports it. `false` keeps PyTorch's default format."""
    tf32: bool = True
    """Whether float32 convolutions round their inputs to TF32, on GPUs that support it."""
    deterministic: bool | Auto = "auto"
    """Whether to use only deterministic GPU kernels, so that a run can be repeated exactly. If an
    operation has no such kernel, `auto` warns and goes on, and `true` stops with an error."""
    compile: bool = False
    """Whether to compile the clients' loss computation with `torch.compile`."""
    fast: bool = False
    """Whether to switch on every speed option that is expected to help on this hardware. That
    includes `runtime.lanes`, and options that change the last bits of the results."""
    profile: Annotated[bool, _ANYWHERE] = False
    """Whether to show how long each phase of a round takes, as `--profile` does."""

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
    """The number of seconds that the server waits for a client's answer before it counts the client
    as failed."""
    min_answers: Count = 1
    """The minimum number of valid answers that a round needs. A round with fewer is run again once
    missing clients have reconnected."""
    rejoin_seconds: Seconds = 30
    """The number of seconds after losing a client during which the server delays a round, so that
    the client can reconnect."""
    wait_seconds: Seconds = 600
    """The number of seconds that the server waits with too few clients before it exits."""
    retry_seconds: Seconds = 300
    """The number of seconds that a client keeps trying to reach the server before it exits."""
    arrival: Annotated[str, one_of("simulated", "real"), Rule.NONE] = "simulated"
    """The order in which an asynchronous method takes the clients' updates. `simulated` follows the
    simulated clock. `real` takes updates as they arrive, so the run cannot be repeated exactly."""


class Config(Section):
    """The validated settings of one experiment.

    `load_config` makes a `Config` from a file, a recipe's name or a dictionary. Read a key as an
    attribute, such as `config.rounds` or `config.client.lr`. A `Config` is immutable; to get a
    changed copy, call `load_config(config, overrides)`.

    Besides the top-level keys, a config has the sections `data`, `partition`, `model`, `client`,
    `strategy`, `privacy`, `compression`, `attack`, `system`, `evaluation`, `checkpoint`, `runtime`,
    `deployment` and `tracking`. The config reference describes every key.
    """

    seed: Annotated[Whole, Rule.SITES_AGREE] = 0
    """The random seed. Every random draw of the run is derived from it."""
    rounds: Annotated[Count, Rule.MAY_CHANGE] = 100
    """The number of communication rounds to train for."""
    clients_per_round: Count = 10
    """The number of clients that are sampled to train in each round. They are called the round's
    cohort."""
    task: Annotated[
        Named, Checked(fields.named("task", ["auto", *registry.TASKS])), Rule.SITES_AGREE
    ] = "auto"
    """What the model learns: `classification`, `multilabel`, `regression`, `next_token`,
    `instruction`, `segmentation`, or `module:Name` for your own task. `auto` infers the task from
    the data's targets."""
    transforms: Annotated[list[Named], list_of(_Transform), Rule.SITES_AGREE] = []
    """A list of your own `Transform` classes, each as `module:Name`. A client's update passes
    through them before it is sent."""
    secure_aggregation: Annotated[bool, Rule.SITES_AGREE] = False
    """Whether to use secure aggregation, under which the server learns only the sum of a round's
    updates."""
    topology: Annotated[Named | None, Checked(checked_topology), Rule.PATH] = None
    """Who exchanges models with whom. For `dfedavg`, give `ring`, `complete`,
    `{name: random, degree: 4}`, or a file of edges. For `hierfavg`, give a tree such as
    `{name: tree, groups: 5}`."""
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
        """Where each key was set, such as a file and a line, for use in error messages."""
        return self._origins

    def note_origins(self, origins: Origins) -> None:
        self._origins = origins

    @property
    def laid_out_for_rounds(self) -> str | None:
        """The name of the setting that depends on `rounds`, or None if there is none.

        A resume cannot change `rounds` if there is such a setting.
        """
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
    """The rules of a dotted key, which may be a declared key or an argument of a user's class."""
    home, _, name = key.partition(".")
    section, name = (SECTIONS[home], name) if home in SECTIONS and name else (Config, key)
    stated = section.model_fields[name].metadata if name in section.model_fields else []
    return next((each for each in stated if isinstance(each, Rule)), section.default_rule)
