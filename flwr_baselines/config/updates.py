"""The sections that wrap any method: privacy, compression and attack."""

from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator as Checked
from pydantic import Field, model_validator

from flwr_baselines import registry
from flwr_baselines.config import fields
from flwr_baselines.config.fields import (
    Auto,
    Count,
    Fraction,
    Named,
    NonNegative,
    Positive,
    PositiveFraction,
    Rule,
    Whole,
    one_of,
)
from flwr_baselines.config.section import AS_IT_IS, OptionalSection
from flwr_baselines.errors import KeyProblem

_Inside = Annotated[float, Field(gt=0, lt=1)]
_FOR_CLIENTS = ("clip_quantile", "count_noise", "noise_cohort", "population")


class PrivacyConfig(OptionalSection):
    selector, default_rule = "level", Rule.SITES_AGREE
    level: Annotated[str, one_of("client", "example")] = "client"
    """Whom ε protects: a whole client (DP-FedAvg), or each example (DP-SGD)."""
    clip: Positive = 1.0
    """The greatest length of a client's update, or of an example's gradient."""
    noise_multiplier: Annotated[float, Field(ge=0, le=10**6)] | None = None
    """The noise's deviation, in multiples of clip."""
    epsilon: Annotated[float, Field(gt=0, le=1000)] | None = None
    """In its place: the ε to spend by the last round."""
    delta: _Inside = 1e-5
    """The δ of (ε, δ)."""
    accountant: Annotated[str, one_of("rdp", "pld")] = "rdp"
    """rdp; or pld, whose ε is tighter and takes longer to find."""
    clip_quantile: _Inside | None = None
    """A number switches adaptive clipping on: clip then follows this quantile of the lengths."""
    clip_rate: Annotated[float, Field(gt=0, le=10)] = 0.2
    """How fast it follows."""
    count_noise: Positive | None = None
    """The deviation of its count. By default a twentieth of the cohort, or the multiplier if that
    is more."""
    noise_cohort: Count | None = None
    """Simulate this larger cohort: its noise, scaled down, and its ε."""
    population: Count | None = None
    """Simulate this number of clients, for ε."""

    @property
    def protects_examples(self) -> bool:
        return self.is_on and self.level == "example"

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.is_on and self.epsilon is None and self.noise_multiplier is None:
            raise KeyProblem("noise_multiplier", "is missing; give it, or privacy.epsilon")
        if self.epsilon is not None and self.noise_multiplier is not None:
            raise KeyProblem("epsilon", "follows from privacy.noise_multiplier; set one to null")
        for key in _FOR_CLIENTS if self.level == "example" else ():
            if getattr(self, key) is not None:
                raise KeyProblem(key, "is for the level client")
        if self.clip_quantile is None and (self.count_noise or self.clip_rate != 0.2):
            raise KeyProblem("clip_quantile", "is missing, so there is no adaptive clipping to set")
        return self


def _compressor(value: Any) -> Any:
    check = fields.named("compression", ["none", *registry.COMPRESSORS])
    found = "none" if value is None or value is False else check(value)
    return "none" if isinstance(found, dict) and found["name"] == "none" else found


class CompressionConfig(OptionalSection):
    selector, default_rule = "up", Rule.SITES_AGREE
    up: Annotated[Named, Checked(_compressor)] = "none"
    """From the clients: topk or randk (share), quantise (bits), sign, float16, or module:Name."""
    down: Annotated[Named, Checked(_compressor)] = "none"
    """From the server, likewise."""
    error_feedback: bool | Auto = "auto"
    """Add what was lost to the next change. auto does for topk and sign."""

    @property
    def names_own_code(self) -> bool:
        return False  # A compressor's keys are beside its name.


class AttackConfig(OptionalSection):
    selector, default_rule, optional_keys = (
        "name",
        Rule.SITES_AGREE,
        ("scale", "target", "poisoned"),
    )
    name: Annotated[str, one_of("none", *registry.ATTACKS, or_import=True)] = "none"
    """label_flip, sign_flip, noise, alie, ipm, backdoor, or module:Name."""
    share: Fraction = 0.2
    """The share of the clients that attack."""
    scale: Annotated[NonNegative | None, AS_IT_IS] = None
    """The attack's strength: by default 1, and for alie the paper's z."""
    target: Annotated[Whole | None, AS_IT_IS] = None
    """The number of the class that a backdoor leads to: by default 0."""
    poisoned: Annotated[PositiveFraction | None, AS_IT_IS] = None
    """The share of an attacker's images that get the backdoor: by default 0.5."""

    @property
    def is_on(self) -> bool:
        return self.name != "none" and self.share > 0

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if self.is_given and "name" not in self.model_fields_set:
            raise KeyProblem("name", f"is missing; choose from {', '.join(registry.ATTACKS)}")
        return self


class Updates(NamedTuple):
    """What a config does to an update between a client's training and the wire."""

    transforms: list[Named]
    attack: AttackConfig
    compression: CompressionConfig
