"""What programs may rely on, line by line, so that nothing joins or leaves it by accident."""

import dataclasses
import inspect
from enum import Enum
from pathlib import Path

import typer

import flwr_baselines
from flwr_baselines import cli, registry
from flwr_baselines.config.flags import FLAGS
from flwr_baselines.config.loader import flatten
from flwr_baselines.config.recipes import recipes
from flwr_baselines.config.schema import SECTIONS

RECORD = Path(__file__).with_name("public-interface.txt")
OURS = ("clients.", "flwr_baselines.", "partitions.", "strategies.")


def call(name, function):
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("=Ellipsis", "=…")


def members(name, kind):
    """Those of a public base class are listed under that class."""
    bases = [b for b in kind.__mro__[1:] if b.__name__ in flwr_baselines.__all__]
    yield f"class {name}({', '.join(base.__name__ for base in bases)})"
    for owner in kind.__mro__:
        if owner.__module__.startswith(OURS) and not any(issubclass(b, owner) for b in bases):
            fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
            for member in {*vars(owner), *(field.name for field in fields)}:
                value = getattr(owner, member, None)
                if member == "__init__" and not issubclass(owner, Enum):
                    yield call(name, value)
                elif not member.startswith(("_", "model_")):
                    full = f"{name}.{member}"
                    yield (
                        call(full, value)
                        if inspect.isfunction(value) or inspect.ismethod(value)
                        else full
                    )


def interface():
    for name in flwr_baselines.__all__:
        value = getattr(flwr_baselines, name)
        if inspect.isclass(value):
            yield from members(name, value)
        else:
            yield call(name, value) if inspect.isfunction(value) else name
    for name, command in typer.main.get_command(cli.app).commands.items():
        options = [o for parameter in command.params for o in parameter.opts if o[0] == "-"]
        yield from (f"command {name} {option}".strip() for option in ("", *options))
    names = {
        "flag": FLAGS,
        "key": {
            *flatten(flwr_baselines.Config()),
            *(f"{name}.{key}" for name, own in SECTIONS.items() for key in own.model_fields),
        },
        "strategy": registry.METHODS,
        "model": registry.MODELS,
        "data": registry.DATASETS,
        "partition": registry.PARTITIONS,
        "recipe": recipes(),
        **registry.PARTS,
    }
    yield from (f"{kind} {name}" for kind, each in names.items() for name in each)


def test_the_public_interface_is_the_recorded_one():
    found, recorded = set(interface()), set(RECORD.read_text("utf-8").splitlines())
    assert not recorded - found, "programs written against a release may use these"
    assert not found - recorded, f"give these an underscore, or add them to {RECORD.name}"
