"""How a method is declared, and the types of the settings that several methods share.

A method's settings are its strategy's keyword arguments. A config's values are checked against the
type annotations of those arguments.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

Positive = Annotated[float, Field(gt=0, le=1e30)]
NonNegative = Annotated[float, Field(ge=0, le=1e30)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]

Rate = Annotated[Positive, Field(description="The server's learning rate.")]
Beta1 = Annotated[BelowOne, Field(description="The decay of the first moment.")]
Beta2 = Annotated[BelowOne, Field(description="The decay of the second moment.")]
Keras = Annotated[bool, Field(description="true steps as Keras does, as in Reddi et al.'s code.")]
Eps = Annotated[Positive, Field(description="Added to the root of the second moment.")]


@dataclass(frozen=True)
class Method:
    """The declaration of a federated method: its strategy, its client and its defaults.

    It is what `strategy: NAME` selects in a config. The method's settings are the keyword arguments
    of its strategy.
    """

    strategy: type | str = "strategies:FedAvg"
    """The class of the server's strategy. The default is FedAvg.

    It may also be given as a string, in the form "module:Class".
    """
    client: type | str = "clients:Client"
    """The class of the clients. The default client does ordinary local training.

    It may also be given as a string, in the form "module:Class".
    """
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Default values for config keys, by dotted name, such as `model.local`.

    Each applies if the config leaves that key out or sets it to `auto`.
    """
    summary: str = ""
    """A few words on what the method does, for lists of methods."""
    keys: tuple[str, ...] | None = None
    """The strategy's keyword arguments that a config may set. None offers all of them."""
    without: tuple[str, ...] = ()
    """Arguments of the strategy's base class that a config may not set.

    These are the arguments that the method decides itself, such as FedAdam's `optimizer`.
    """
    paper: str = ""
    """A short citation of the method's paper."""
