"""Records which tensors of a pretrained model were loaded, newly initialised or left unused."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class TensorAccount:
    source: str
    loaded: int
    new: dict[str, str] = field(default_factory=dict)
    """The model's tensors that start at random, each with the reason."""
    unused: dict[str, str] = field(default_factory=dict)
    """The source's tensors that the model has no place for, each with the reason."""
    fault: str | None = None
    """Why a new run must not start from these weights, or None if it may."""
