"""The `model` section, including the keys that give different clients different networks."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator as Checked
from pydantic import Field, model_validator

from flwr_baselines import registry
from flwr_baselines.config import fields, values
from flwr_baselines.config.fields import Auto, Count, File, Named, Rule, Text, list_of, one_of
from flwr_baselines.config.section import AS_IT_IS, Section
from flwr_baselines.errors import KeyProblem

_FOR_THE_HUB = ("lora", "dtype", "gradient_checkpointing", "save_base")
FOR_ANY_MODEL = ("global_lora", "widths", "server_width", "per_client", "common_features")
"""The framework reads these keys even for a user's own model, unless that model takes an argument
of the same name."""
_MOST_NETWORKS = 1000
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def _dtype(value: Any) -> str | None:
    name = str(value).lower().removeprefix("torch.")
    return value and values.Choice(list(_SHORT_DTYPES.values()))(_SHORT_DTYPES.get(name, name))


def _dealt(item: Any) -> Checked:
    kind = Annotated[list[Any], list_of(item, 1)]

    def check(value: Any) -> Any:
        if isinstance(value, list) and len(value) > _MOST_NETWORKS:
            raise ValueError(f"has {len(value):,} entries, and the limit is {_MOST_NETWORKS:,}")
        return None if value is None else values.read_as(kind, value)

    return Checked(check)


_Network = Annotated[Any, Checked(fields.named("model", registry.MODELS))]


class ModelConfig(Section):
    selector, default_rule = "name", Rule.SITES_AGREE
    optional_keys = (*_FOR_THE_HUB, *FOR_ANY_MODEL)
    name: Annotated[str, one_of(*registry.MODELS, or_import=True)] = "resnet18"
    """The network: `lenet`, `lenet_norm`, `cnn`, `simple_cnn`, `vgg11`, `resnet18` (or 20, 34, 50,
    101, 152), `vit`, `swin`, `unet`, `linear`, `mlp` or `lstm`. Use `timm:NAME`, `torchvision:NAME`
    or `hf:NAME` for a library's model, and `module:Name` for your own."""
    norm: Annotated[str, one_of("group", "batch", "instance", "none")] = "group"
    """The normalisation layer of `lenet_norm`, VGG and the ResNets: `group`, `batch`, `instance` or
    `none`."""
    head: Annotated[str, one_of("auto", "linear", "etf", "frozen")] = "auto"
    """The model's last layer: `linear`, `etf` for a fixed simplex equiangular tight frame, or
    `frozen`, which adds the head to `model.freeze`. `auto` lets the method decide."""
    width: Annotated[int, Field(ge=1, le=64)] = 2
    """A multiplier for the size of the network. ResNets other than `resnet20` start with 32·width
    channels, and the hidden layers of `mlp` have 100·width units."""
    etf_dim: Count | None = None
    """The feature dimension of the `etf` head. By default, the number of classes."""
    weights: Annotated[File | None, Rule.PATH] = None
    """A safetensors file with the weights to start training from."""
    pretrained: bool = True
    """Whether a timm, torchvision or Hugging Face model starts from its published weights."""
    local: Auto | Annotated[list[str], list_of(Text)] = "auto"
    """The tensors that stay with each client and are not averaged: `norm`, `head`, `all_but_head`,
    or patterns of tensor names. `auto` lets the method decide."""
    freeze: Annotated[list[str], list_of(Text)] = Field(default=[])
    """The tensors that never change in training: `norm`, `head`, `all_but_head`, or patterns of
    tensor names."""
    lora: Annotated[dict[str, Any] | None, Checked(fields.lora), AS_IT_IS] = None
    """Train only LoRA adapters on an `hf:NAME` model. The keys are `rank` (default 8), `alpha`
    (twice the rank), `dropout` (0) and `layers` (chosen by peft). A list of ranks is assigned to
    the clients in turn."""
    global_lora: Annotated[
        Annotated[str, one_of("plain", "stacked", "merged")] | None, AS_IT_IS
    ] = None
    """The form of the server's LoRA adapters, which each LoRA method sets for itself. `plain`
    adapters are like the clients', and `stacked` adapters have room for the ranks of all clients of
    a round. `merged` keeps a float32 change to the base model's weights."""
    dtype: Annotated[str | None, Checked(_dtype), AS_IT_IS] = None
    """The data type of an `hf:NAME` model's own weights: `float32` (the default), `bfloat16` or
    `float16`. LoRA adapters and a new head stay in float32."""
    gradient_checkpointing: Annotated[bool | None, AS_IT_IS, Rule.MAY_CHANGE] = None
    """Whether an `hf:NAME` model saves memory by computing each layer again in the backward
    pass."""
    save_base: Annotated[bool | None, AS_IT_IS] = None
    """Whether the model files of a LoRA run also hold the frozen base model. By default they do,
    except for the task `instruction`."""
    widths: Annotated[list[float] | None, _dealt(fields.PositiveFraction), AS_IT_IS] = None
    """The fractions of the network's channels that clients train under `heterofl` or `fedrolex`,
    such as `[1, 0.5, 0.25]`. The entries are assigned to the clients in turn."""
    server_width: Annotated[fields.PositiveFraction | None, AS_IT_IS] = None
    """The fraction of the network's channels that the global model has when `model.widths` is set.
    By default, it is as wide as the widest client, unless the method sets another width."""
    per_client: Annotated[list[Named] | None, _dealt(_Network), AS_IT_IS] = None
    """A list of different networks for the clients, such as `[lenet, cnn]`, in place of
    `model.name`. The entries are assigned to the clients in turn."""
    common_features: Annotated[Annotated[int, Field(ge=1, le=2**14)] | None, AS_IT_IS] = None
    """If the networks in `model.per_client` have feature vectors of different lengths, the length
    to which all are pooled. The default is 512."""

    @model_validator(mode="after")
    def _keys_suit_the_model(self) -> Self:
        if self.names_own_code:
            return self
        for key in () if self.name.startswith(registry.HUB) else _FOR_THE_HUB:
            if getattr(self, key) not in (None, False):
                raise KeyProblem(key, f"is for hf:NAME, not for {self.name}")
        if self.per_client and self.name.startswith(registry.NOT_IMPORT_PATHS):
            raise KeyProblem("per_client", f"takes the place of model.name; remove {self.name}")
        return self
