"""What the server asks in each phase of secure aggregation, and what a site answers."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from strategies.transforms.secure_sum import SumPlan

KEY = "secure_aggregation"
"""In Flower's config, and in its metrics."""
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
    """The list that an earlier attempt at this round has bound the site to."""


class AskShares(_Request):
    phase: Literal["shares"] = "shares"
    keys: dict[int, PublicKeys]


class Shares(_Message):
    by_id: dict[int, bytes]
    """In phase 2, sealed and by receiver. In phase 4, plain and by whose secret it is."""


class AskMasked(_Request):
    """It comes with the model to train."""

    phase: Literal["mask"] = "mask"
    sealed: dict[int, bytes]
    """By sender."""


class AskUnmask(_Request):
    phase: Literal["unmask"] = "unmask"
    survivors: list[int]
    dropouts: list[int]


Request = AskKeys | AskShares | AskMasked | AskUnmask
REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="phase")])


class Attempt(_Message):
    """What a site remembers between phases. A SuperNode starts a new process for each."""

    asked: AskKeys
    share_secret: bytes
    mask_secret: bytes
    seed: bytes
    keys: dict[int, PublicKeys] | None = None
    sealed: dict[int, bytes] = Field(default_factory=dict)
    held: dict[int, bytes] = Field(default_factory=dict)
    """By owner, this site's share of the seed, and then of the mask secret."""
    masked_sha256: str | None = None
