"""The config's JSON Schema, its reference page and the methods' tables, for `make reference`."""

import json
import sys
from pathlib import Path
from typing import Any

import yaml

from flwr_baselines import registry
from flwr_baselines.config import catalogue
from flwr_baselines.config.method_pages import method_pages
from flwr_baselines.config.schema import SECTIONS, Config, rule_of
from flwr_baselines.config.section import OptionalSection, Section
from flwr_baselines.config.values import describe

_OWN_CODE = {"type": "string", "pattern": ":"}
# PyYAML, and editors that follow it, read 1e-3 as text.
_EXPONENT = {"type": "string", "pattern": r"^[0-9.]+[eE][-+]?[0-9]+$"}
_METHODS_PAGE = "docs/reference/methods.md"
_BEGIN, _END = "<!-- `make reference` writes these tables. -->\n", "<!-- End of the tables. -->"
_INTRODUCTION = """\
# Config reference

<!-- `make reference` writes this page. -->

Each key is listed with its default and its [rules](../how-to/configs.md#rules), such as whether it
may change on a resume. [Write a config](../how-to/configs.md) explains files, `extends` and
`--set`. The keys of `strategy` that a method takes, and their defaults, are on
[that method's page](methods.md).
"""


def json_schema() -> dict[str, Any]:
    keys = {name: _key(Config, name) for name in Config.model_fields if name not in SECTIONS}
    keys["extends"] = {"type": "string", "description": "A file or a recipe to start from."}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "flwr-baselines config",
        "type": "object",
        "properties": keys | {name: _section(section) for name, section in SECTIONS.items()},
        "patternProperties": {rf"^({'|'.join(SECTIONS)})\.": {}},
        "additionalProperties": False,
    }


def reference_page() -> str:
    parts = [_INTRODUCTION]
    sections: dict[str, type[Section]] = {"Top level": Config, **SECTIONS}
    for name, section in sections.items():
        parts.append(f"## {name}\n")
        for key, info in section.model_fields.items():
            if not isinstance(info.default, Section):
                dotted = key if section is Config else f"{name}.{key}"
                default = yaml.safe_dump([info.default], default_flow_style=True).strip()[1:-1]
                rules = [str(rule.name).lower().replace("_", " ") for rule in rule_of(dotted)]
                facts = "; ".join([f"default `{default}`", *rules])
                parts.append(f"**`{dotted}`** ({facts})\\\n{_description(section, key)}\n")
    return "\n".join(parts)


def methods_tables() -> str:
    """A row for each method. Defaults that are FedAvg's, 0 or false are left out."""
    rows, usual = [], catalogue.METHODS["fedavg"]["keys"]
    for kind, names in registry.METHODS_BY_KIND.items():
        rows += [f"| {kind} | What it does | Defaults | Paper |", "|---|---|---|---|"]
        for name in names.split():
            method = catalogue.METHODS[name]
            own = {
                key: schema["default"]
                for key, schema in method["keys"].items()
                if schema.get("default") not in (None, 0, usual.get(key, {}).get("default"))
            }
            defaults = (f"`{k}` {describe(v)}" for k, v in (own | method["defaults"]).items())
            link = f"[`{name}`](methods/{name}.md)"
            rows.append(
                f"| {link} | {method['summary']} | {', '.join(defaults)} | {method['paper']} |"
            )
        rows.append("")
    return "\n".join(rows)


def generated_files(root: Path) -> dict[str, str]:
    before, _, rest = (root / _METHODS_PAGE).read_text("utf-8").partition(_BEGIN)
    return {
        _METHODS_PAGE: f"{before}{_BEGIN}\n{methods_tables()}\n{_END}{rest.partition(_END)[2]}",
        "configs/schema.json": json.dumps(json_schema(), indent=1, ensure_ascii=False) + "\n",
        "docs/reference/config.md": reference_page(),
        **method_pages(root),
    }


def _section(section: type[Section]) -> dict[str, Any]:
    keys = {name: _key(section, name) for name in section.model_fields}
    if "lam" in keys:
        keys["lambda"] = keys["lam"]
    mapping: dict[str, Any] = {"type": ["object", "null"], "properties": keys}
    closed = {"propertyNames": {"enum": list(keys)}}
    if section.selector is None:
        return mapping | closed
    if not section.checked_by_config:
        named = {"properties": {section.selector: _OWN_CODE}, "required": [section.selector]}
        mapping |= {"if": named, "else": closed}
    off = [{"enum": ["none", False]}] * issubclass(section, OptionalSection)
    return {"anyOf": [keys[section.selector], mapping, *off]}


def _key(section: type[Section], name: str) -> dict[str, Any]:
    plain = section.model_json_schema()["properties"][name]
    options = plain.get("anyOf") or [{k: v for k, v in plain.items() if k in ("type", "items")}]
    if (section, name) == (SECTIONS["strategy"], "terms"):
        options = [{"type": ["array", "object", "string", "null"]}]
    if names := getattr(_check(section, name), "names", None):
        others = [option for option in options if option.get("type") not in ("string", "array")]
        options = [{"enum": list(names)}, *[_OWN_CODE] * _check(section, name).or_import, *others]
    if any(option.get("type") == "number" for option in options):
        options = [*options, _EXPONENT]
    options += [option["items"] for option in options if option.get("type") == "array"]
    return {
        "description": _description(section, name),
        "default": plain.get("default"),
        "anyOf": options,
    }


def _check(section: type[Section], name: str) -> Any:
    return next((getattr(each, "func", None) for each in section.model_fields[name].metadata), None)


def _description(section: type[Section], name: str) -> str:
    return " ".join((section.model_fields[name].description or "").split())


if __name__ == "__main__":
    for file, text in generated_files(Path(sys.argv[1])).items():
        Path(sys.argv[1], file).write_text(text, "utf-8")
