"""A site's own limits on what it does and sends. No server or config can loosen them."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, StrictBool, field_validator

from flwr_baselines.config.schema import Config
from flwr_baselines.config.small_files import SmallFile, read_small_file
from flwr_baselines.errors import InputError


class Refusal(InputError):
    """The site will not do or send something. The server is told why, but not the `detail`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}. {detail}" if detail else reason)
        self.reason = reason


class Policy(SmallFile):
    """A site's limits, as read from its policy file. docs/how-to/security.md explains the keys."""

    max_rounds: Annotated[int, Field(ge=0, strict=True)] | None = None
    max_epsilon: Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)] | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    min_count: Annotated[int, Field(ge=1, strict=True)] = 1
    require_secure_aggregation: StrictBool = False
    min_sites: Annotated[int, Field(ge=3, strict=True)] = 3
    send_statistics: StrictBool | None = None
    """None sends everything except, under privacy, the counts behind `evaluation.metrics`."""

    @field_validator("*", mode="before")
    @classmethod
    def _has_a_value(cls, value: object) -> object:
        """Rejects a key without a value, so that a forgotten number does not lift the limit."""
        if value is None:
            raise ValueError("has no value; give one, or remove the key")
        return value

    @classmethod
    def read(cls, path: Path | None) -> "Policy":
        return cls() if path is None else read_small_file(path, cls)

    @property
    def is_stated(self) -> bool:
        return bool(self.model_fields_set)

    def require_allows(self, config: Config) -> None:
        """Refuses a config that conflicts with the policy, before the site connects."""
        if self.max_epsilon is not None and not config.privacy.protects_examples:
            raise Refusal(
                "this site's policy has max_epsilon, which needs privacy.level example: a site "
                "cannot verify noise that the server adds"
            )
        if self.require_secure_aggregation and not config.secure_aggregation:
            raise Refusal("this site's policy requires secure_aggregation, and the config lacks it")
        if config.secure_aggregation and config.clients_per_round < self.min_sites:
            raise Refusal(
                f"this site's policy has min_sites {self.min_sites}, and clients_per_round is "
                f"only {config.clients_per_round}"
            )
        if config.evaluation.after_training and (
            self.send_statistics is False or self.min_count > 1
        ):
            raise Refusal(
                "this site's policy does not allow the counts that evaluation.after_training sends"
            )
