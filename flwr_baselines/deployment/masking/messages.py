"""Defines the server's request and a site's answer for each phase of secure aggregation."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from strategies.transforms.secure_sum import SumPlan

KEY = "secure_aggregation"
"""The key under which these messages travel in Flower's config and metrics."""
MASKED = ("masked weights", "masked buffers")
"""The names of a masked update's two arrays."""


class _Message(BaseModel):
    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex", extra="forbid")


class _Request(_Message):
    attempt: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    """A round that is run again is a new attempt, with new keys."""


class PublicKeys(_Message):
    for_shares: Annotated[bytes, Field(min_length=32, max_length=32)]
    for_masks: Annotated[bytes, Field(min_length=32, max_length=32)]


class AskKeys(_Request):
    phase: Literal["keys"] = "keys"
    plan: SumPlan


class Keys(_Message):
    keys: PublicKeys
    survivors: list[int] | None
    """The survivors that the site committed to in an earlier attempt at this round, if any."""


class AskShares(_Request):
    phase: Literal["shares"] = "shares"
    keys: dict[int, PublicKeys]


class Shares(_Message):
    by_id: dict[int, bytes]
    """In phase 2, encrypted shares by receiver. In phase 4, plain shares by the secret's owner."""


class AskMasked(_Request):
    """Asks for the masked update. This request is sent together with the model to train."""

    phase: Literal["mask"] = "mask"
    sealed: dict[int, bytes]
    """The encrypted shares for this site, by sender."""


class AskUnmask(_Request):
    phase: Literal["unmask"] = "unmask"
    survivors: list[int]
    dropouts: list[int]


Request = AskKeys | AskShares | AskMasked | AskUnmask
REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="phase")])


class Attempt(_Message):
    """What a site remembers between phases. A SuperNode starts a new process for each phase."""

    asked: AskKeys
    share_secret: bytes
    mask_secret: bytes
    seed: bytes
    keys: dict[int, PublicKeys] | None = None
    sealed: dict[int, bytes] = Field(default_factory=dict)
    held: dict[int, bytes] = Field(default_factory=dict)
    """By owner: this site's share of the owner's seed, followed by its share of the mask secret."""
    masked_sha256: str | None = None
