"""The sections that can be added to any method: privacy, compression and attack."""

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
    """What differential privacy protects: `client` for a client's whole data (DP-FedAvg), or
    `example` for each single example (DP-SGD)."""
    clip: Positive = 1.0
    """The clipping bound. It is the maximum L2 norm of a client's update at the level `client`, and
    of an example's gradient at the level `example`."""
    noise_multiplier: Annotated[float, Field(ge=0, le=10**6)] | None = None
    """The standard deviation of the Gaussian noise, as a multiple of `privacy.clip`. Give either
    this key or `privacy.epsilon`."""
    epsilon: Annotated[float, Field(gt=0, le=1000)] | None = None
    """The privacy budget ε to spend by the last round, from which the noise is calculated. Give
    either this key or `privacy.noise_multiplier`."""
    delta: _Inside = 1e-5
    """The δ of the (ε, δ) differential privacy guarantee."""
    accountant: Annotated[str, one_of("rdp", "pld")] = "rdp"
    """The privacy accountant that computes ε: `rdp` (Rényi differential privacy) or `pld` (privacy
    loss distributions). `pld` gives a tighter ε but is slower."""
    clip_quantile: _Inside | None = None
    """Switches on adaptive clipping. The clipping bound then starts at `privacy.clip` and follows
    this quantile of the norms of the clients' updates."""
    clip_rate: Annotated[float, Field(gt=0, le=10)] = 0.2
    """The learning rate of adaptive clipping, which sets how fast the bound follows
    `privacy.clip_quantile`."""
    count_noise: Positive | None = None
    """The standard deviation of the noise that adaptive clipping adds to its count of the updates
    within the bound. The default is a twentieth of the number of clients in a round, or the noise
    multiplier if that is larger."""
    noise_cohort: Count | None = None
    """Simulate the privacy of a run with this larger number of clients per round. The noise is
    multiplied by `clients_per_round` divided by this number. The reported ε is that of the larger
    run, not of this run."""
    population: Count | None = None
    """Compute ε as if there were this many clients in total. The reported ε is that of the
    simulated population, not of this run."""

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
                raise KeyProblem(key, "applies only when privacy.level is client")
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
    """How clients compress their updates: `none`, `topk` or `randk` (with the key `share`),
    `quantise` (with the key `bits`), `sign`, `float16`, or `module:Name` for your own
    compressor."""
    down: Annotated[Named, Checked(_compressor)] = "none"
    """How the server compresses the changes to the global model that it sends to the clients. The
    choices are those of `compression.up`."""
    error_feedback: bool | Auto = "auto"
    """Whether to add the part of an update that compression has lost to the next update. `auto`
    does so for `topk` and `sign`."""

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
    """The attack that malicious clients carry out in a simulation: `label_flip`, `sign_flip`,
    `noise`, `alie`, `ipm`, `backdoor`, or `module:Name` for your own."""
    share: Fraction = 0.2
    """The fraction of the clients that attack."""
    scale: Annotated[NonNegative | None, AS_IT_IS] = None
    """The strength of the attack. The default is 1, except that `alie` uses the value z from Baruch
    et al. (2019)."""
    target: Annotated[Whole | None, AS_IT_IS] = None
    """The index of the class that the `backdoor` attack makes the model predict. The default is
    0."""
    poisoned: Annotated[PositiveFraction | None, AS_IT_IS] = None
    """The fraction of an attacker's images that get the trigger pattern of the `backdoor` attack.
    The default is 0.5."""

    @property
    def is_on(self) -> bool:
        return self.name != "none" and self.share > 0

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if self.is_given and "name" not in self.model_fields_set:
            raise KeyProblem("name", f"is missing; choose from {', '.join(registry.ATTACKS)}")
        return self


class Updates(NamedTuple):
    """The settings that change an update after a client has trained and before it is sent."""

    transforms: list[Named]
    attack: AttackConfig
    compression: CompressionConfig
