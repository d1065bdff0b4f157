"""What programs may rely on, line by line, so that nothing joins or leaves it by accident."""

import ast
import dataclasses
import inspect
from enum import Enum
from pathlib import Path

import pytest
import typer

import flwr_baselines
from flwr_baselines import cli, registry
from flwr_baselines.config import catalogue
from flwr_baselines.config.flags import FLAGS
from flwr_baselines.config.loader import flatten
from flwr_baselines.config.recipes import recipes
from flwr_baselines.config.schema import SECTIONS

RECORD = Path(__file__).with_name("public-interface.txt")
OURS = ("clients.", "flwr_baselines.", "partitions.", "strategies.")
# These have plain names because other files use them. No program may rely on them.
INTERNAL = {
    *("adopt_state_versions", "adopt_weights", "cohort_instruction", "draw_among_free"),
    *("draw_from_sampler", "plan_among", "restrict_to", "round_trained_in", "screen_replies"),
    *("simulated_round_seconds", "start_with", "steps_without_updates", "take_arrivals"),
    *("take_server_step", "use_private_parts", "weights_from_mean", "loss_terms"),
    "step_under_way",
    *("batch_of_rows", "copies", "for_purpose", "held", "reply_to_question", "target_kind"),
    *("trains_a_part", "wire_uplink"),
    *("default_rule", "laid_out_for_rounds", "names_own_code", "note_origins", "optional_keys"),
    *("origins", "whole_config", "drawn_numbers"),
    *("use_server_set", "bytes_to_receive", "texts_per_pass", "blocks", "parts"),
    *("besides_factors", "bytes_of_view", "layers_of", "rank_of", "summed_products"),
    *("with_base_changed", "received_examples", "generated_texts", "references", "prompts"),
    *("end_token", "classes_to_predict"),
}


def call(name, function):
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("=Ellipsis", "=…")


def members(name, kind, inherited):
    """Those of a public base class are listed under that class, unless `inherited`."""
    bases = [b for b in kind.__mro__[1:] if b.__name__ in flwr_baselines.__all__]
    yield f"class {name}({', '.join(base.__name__ for base in bases)})"
    for owner in kind.__mro__:
        if owner.__module__.startswith(OURS) and (
            inherited or not any(issubclass(b, owner) for b in bases)
        ):
            fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
            for member in {*vars(owner), *(field.name for field in fields)}:
                value = getattr(kind, member, None)
                if member == "__init__" and not issubclass(owner, Enum):
                    yield call(name, value)
                elif not member.startswith(("_", "model_")) and member not in INTERNAL:
                    full = f"{name}.{member}"
                    yield (
                        call(full, value)
                        if inspect.isfunction(value) or inspect.ismethod(value)
                        else full
                    )


def interface(inherited=False):
    for name in flwr_baselines.__all__:
        value = getattr(flwr_baselines, name)
        if inspect.isclass(value):
            yield from members(name, value, inherited)
        else:
            yield call(name, value) if inspect.isfunction(value) else name
    for name, command in typer.main.get_command(cli.app).commands.items():
        options = [o for parameter in command.params for o in parameter.opts if o[0] == "-"]
        yield from (f"command {name} {option}".strip() for option in ("", *options))
    names = {
        "flag": FLAGS,
        "key": {
            *flatten(flwr_baselines.Config()),
            *(flwr_baselines.Config.model_fields.keys() - SECTIONS.keys()),
            *(f"{name}.{key}" for name, own in SECTIONS.items() for key in own.model_fields),
        },
        "strategy": registry.METHODS,
        "model": registry.MODELS,
        "data": registry.DATASETS,
        "partition": registry.PARTITIONS,
        "recipe": recipes(),
        **{kind: catalogue.PARTS[kind] for kind in registry.PART_KINDS},
    }
    yield from (f"{kind} {name}" for kind, each in names.items() for name in each)


def parse(line):
    """A function's name and arguments. Any other line is all name."""
    name, bracket, rest = line.partition("(")
    if not bracket or line.startswith("class "):
        return line, None
    return name, ast.parse(f"def f({rest.replace('…', '...')}: pass").body[0].args


def required(arguments):
    positional = [*arguments.posonlyargs, *arguments.args]
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    without_default = positional[: len(positional) - len(arguments.defaults)]
    return {each.arg for each in (*without_default, *(k for k, v in keywords if v is None))}


def takes_every_call(new, old):
    """Optional arguments may join, as long as no old one moves or becomes required."""
    if new is None or old is None:
        return new is old
    before, after = ([each.arg for each in (*a.posonlyargs, *a.args)] for a in (old, new))
    by_name = [{each.arg for each in (*a.args, *a.kwonlyargs)} for a in (old, new)]
    return (
        (after if old.vararg else after[: len(before)]) == before
        and by_name[0] <= by_name[1]
        and required(new) <= required(old)
        and all(getattr(new, rest) for rest in ("vararg", "kwarg") if getattr(old, rest))
    )


def inherits_what_it_passed_on(line):
    """A constructor that only handed its arguments to its base class may go."""
    name = line.removesuffix("(*args, **options)")
    return name != line and "__init__" not in vars(getattr(flwr_baselines, name))


def test_the_public_interface_is_the_recorded_one():
    found, lines = dict(map(parse, interface())), RECORD.read_text("utf-8").splitlines()
    reachable = dict(map(parse, interface(inherited=True)))
    broken = [
        line
        for line, (name, arguments) in zip(lines, map(parse, lines), strict=True)
        if not inherits_what_it_passed_on(line)
        and (name not in reachable or not takes_every_call(reachable[name], arguments))
    ]
    assert not broken, "programs written against a release may use these"
    unrecorded = found.keys() - dict(map(parse, lines)).keys()
    assert not unrecorded, f"give these an underscore, or add them to {RECORD.name} or to INTERNAL"


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("f(a, b=…, *, c, d=…)", True),
        ("f(a, b=…, new=…, *, c, d=…)", True),
        ("f(a=…, b=…, *, new=…, d=…, c=…)", True),
        ("f(a, new=…, b=…, *, c, d=…)", False),
        ("f(a, b=…, *, c, d=…, new)", False),
        ("f(a, b, *, c, d=…)", False),
        ("f(a, *, b=…, c, d=…)", False),
        ("f(a, b=…, *, c)", False),
        ("f(a, /, b=…, *, c, d=…)", False),
        ("f", False),
    ],
)
def test_only_a_new_optional_argument_is_no_break(new, compatible):
    assert takes_every_call(parse(new)[1], parse("f(a, b=…, *, c, d=…)")[1]) == compatible
