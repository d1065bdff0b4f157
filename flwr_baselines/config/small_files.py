"""YAML files beside the config that have a fixed set of keys, such as a site's policy."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from flwr_baselines.config.yaml_reader import read_yaml
from flwr_baselines.errors import InputError, suggest


class SmallFile(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


T = TypeVar("T", bound=SmallFile)


def read_small_file(path: Path, kind: type[T]) -> T:
    """Read and validate a file. Raises `InputError` with the first error and its line number."""
    values, lines = read_yaml(path)
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        faults = error.errors()
    # A misspelt key also counts as a missing one, and the misspelling says more.
    fault = next((each for each in faults if each["type"] == "extra_forbidden"), faults[0])
    keys = tuple(str(key) for key in fault["loc"])
    problem = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if fault["type"] == "extra_forbidden":
        problem = "unknown key"
        if len(keys) == 1:
            problem += f"; {suggest(keys[0], kind.model_fields)}"
    place = f"{path}, line {lines[keys]}" if keys in lines else str(path)
    raise InputError(": ".join(filter(None, [place, ".".join(keys), problem])))
