"""The section that describes the model, and the networks of clients that train unlike ones."""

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
"""These are ours also beside a user's model, unless that takes an argument of the same name."""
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
    """lenet, lenet_norm, cnn, simple_cnn, vgg11, resnet18, 20, 34, 50, 101 or 152, vit, swin,
    linear, mlp, lstm, timm:NAME, torchvision:NAME, hf:NAME, or module:Name."""
    norm: Annotated[str, one_of("group", "batch", "instance", "none")] = "group"
    """group, batch, instance or none; for lenet_norm, VGG and the ResNets."""
    head: Annotated[str, one_of("auto", "linear", "etf", "frozen")] = "auto"
    """linear; etf; or frozen, which adds it to `freeze`. auto is the method's choice."""
    width: Annotated[int, Field(ge=1, le=64)] = 2
    """ResNets other than resnet20 start with 32·width channels; mlp has layers of 100·width."""
    etf_dim: Count | None = None
    """The dimension of the ETF head. By default, the number of classes."""
    weights: Annotated[File | None, Rule.PATH] = None
    """A safetensors file to start from."""
    pretrained: bool = True
    """Whether a timm, torchvision or hf model starts from its published weights."""
    local: Auto | Annotated[list[str], list_of(Text)] = "auto"
    """Tensors that stay with each client: norm, head, all_but_head, or name patterns. auto is the
    method's."""
    freeze: Annotated[list[str], list_of(Text)] = Field(default=[])
    """Tensors that never change, named likewise."""
    lora: Annotated[dict[str, Any] | None, Checked(fields.lora), AS_IT_IS] = None
    """For an hf: model, train adapters only: rank (8, or a list that is dealt over the clients),
    alpha (twice the rank), dropout (0) and layers (peft's choice)."""
    global_lora: Annotated[
        Annotated[str, one_of("plain", "stacked", "merged")] | None, AS_IT_IS
    ] = None
    """The server's adapters, which a LoRA method chooses: plain, as the clients have them; stacked,
    with room for a whole cohort's ranks; or merged into a float32 change of the base."""
    dtype: Annotated[str | None, Checked(_dtype), AS_IT_IS] = None
    """Of an hf: model's own weights: float32 (the default), bfloat16 or float16. Adapters and a new
    head stay float32."""
    gradient_checkpointing: Annotated[bool | None, AS_IT_IS, Rule.MAY_CHANGE] = None
    """For an hf: model: save memory by computing each layer again in the backward pass."""
    save_base: Annotated[bool | None, AS_IT_IS] = None
    """Whether the saved models of a LoRA run hold the base too. By default they do, except for the
    task instruction."""
    widths: Annotated[list[float] | None, _dealt(fields.PositiveFraction), AS_IT_IS] = None
    """Shares of the channels, such as [1, 0.5, 0.25], dealt over the clients."""
    server_width: Annotated[fields.PositiveFraction | None, AS_IT_IS] = None
    """The global model's share of the channels. By default it is the widest client's."""
    per_client: Annotated[list[Named] | None, _dealt(_Network), AS_IT_IS] = None
    """Networks, such as [lenet, cnn], dealt over the clients in place of `name`."""
    common_features: Annotated[Annotated[int, Field(ge=1, le=2**14)] | None, AS_IT_IS] = None
    """The length that those networks' features are pooled to, if they differ. By default 512."""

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
