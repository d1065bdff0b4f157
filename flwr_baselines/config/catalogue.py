"""The settings of the built-in methods and parts, for checking a config without importing torch.

`make reference` generates catalogue.json from the declarations of those methods and parts.
"""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from flwr_baselines import registry
from flwr_baselines.config import plugins
from flwr_baselines.config.values import SCHEMA_LIMITS, read_as

Schema = dict[str, Any]

FILE = Path(__file__).with_name("catalogue.json")
FROM_THE_CONFIG = (
    *("model", "clients", "clients_per_round", "seed", "layout"),
    *("server_set", "private_parts", "client_networks", "topology"),
)
METHODS, PARTS = json.loads(FILE.read_bytes()).values()
_DECLARED = ("summary", "paper", "defaults")
_TYPES = {"number": float, "integer": int, "boolean": bool, "string": str}


def annotation(schema: Schema) -> Any:
    limits = {own: schema[name] for own, name in SCHEMA_LIMITS.items() if name in schema}
    return Annotated[_TYPES[schema["type"]], Field(**limits)]


def read(schema: Schema, value: Any) -> Any:
    """Check a value against its schema, without turning an integer into a float.

    The names of a sweep's runs depend on how a number is spelt, so 1 must not become 1.0.
    """
    found = read_as(annotation(schema), value)
    return value if (type(value), type(found)) == (int, float) else found


def declared() -> str:
    """The text that catalogue.json should hold, generated from the declarations."""
    methods, parts = {}, {}
    for name, path in registry.METHODS.items():
        method = plugins.resolve(path, name)
        found = _schemas(plugins.resolve(method.strategy, name))
        keys = [k for k in found if k not in (*FROM_THE_CONFIG, *method.without)]
        offered = {key: found[key] for key in (keys if method.keys is None else method.keys)}
        methods[name] = {"keys": offered, **{key: getattr(method, key) for key in _DECLARED}}
    for kind, base in registry.PART_KINDS.items():
        ours = plugins.resolve(base, kind).named.items()
        parts[kind] = {
            n: _schemas(c) for n, c in sorted(ours) if c.__module__.startswith("strategies.")
        }
    parts["filter"] = {"none": {}, **parts["filter"]}
    others = {"augment": registry.AUGMENTATIONS, "compression": registry.COMPRESSORS}
    for kind, paths in (others | {"terms": registry.TERMS}).items():
        parts[kind] = {name: _schemas(plugins.resolve(path, name)) for name, path in paths.items()}
    return json.dumps({"methods": methods, "parts": parts}, indent=1, ensure_ascii=False) + "\n"


def _schemas(target: type) -> dict[str, Schema]:
    schemas = {}
    for name, setting in plugins.parameters_of(target)[0].items():
        schema = {} if setting.annotation is Any else TypeAdapter(setting.annotation).json_schema()
        schemas[name] = schema.get("anyOf", [schema])[0]
        if isinstance(setting.default, int | float | str):
            schemas[name]["default"] = setting.default
    return schemas


if __name__ == "__main__":
    FILE.write_text(declared(), "utf-8")
