"""Where each key of a config was set, so that a message can point there."""

from dataclasses import dataclass, field

from flwr_baselines.errors import InputError, KeyProblem


@dataclass(frozen=True)
class Origins:
    """Where a config and its keys came from. This is ignored when configs are compared."""

    source: str = field(default="config", compare=False)
    places: dict[str, str] = field(default_factory=dict, compare=False)
    folders: tuple[str, ...] = field(default=(), compare=False)

    def locate(self, problem: KeyProblem) -> InputError:
        parts = problem.key.split(".")
        keys = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
        place = next((self.places[key] for key in keys if key in self.places), self.source)
        return InputError(f"{place}: {problem}")
