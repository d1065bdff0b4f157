"""YAML as people save it, read into plain values with the line of every key.

Scalars follow YAML 1.2 rather than PyYAML: `1e-3` is a number, `010` is ten, `1:30` is text.
"""

import re
from json import detect_encoding
from pathlib import Path
from typing import Any

import yaml
from bs4 import UnicodeDammit

from flwr_baselines.errors import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 100_000

KeyPath = tuple[str, ...]

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WHOLE = re.compile(r"[-+]?[0-9]{1,100}(_[0-9]{3}){0,30}")
_DECIMAL = re.compile(r"[-+]?([0-9]+(_[0-9]{3})*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[KeyPath, int]]:
    """The file's top-level mapping, and the line of each key."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path}: has {path.stat().st_size:,} bytes; the limit is {MAX_BYTES:,}")
    reader = _Reader(str(path))
    values = reader.read(decode_text(raw))
    # A failed save can leave an empty file, and the defaults would then train the wrong thing.
    if values is None:
        raise InputError(f"{path}: holds no settings; write {{}} to take every default")
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected lines of the form `key: value`")
    return values, reader.lines


def parse_value(text: str, source: str) -> Any:
    """A value from the command line: a scalar, or YAML in brackets or quotes."""
    text = text.strip()
    return _Reader(source).read(text) if text[:1] in tuple("[{\"'") else parse_scalar(text)


def parse_scalar(text: str) -> Any:
    word = text.lower().replace("−", "-")
    if word in ("", "~", "null"):
        return None
    if word in _WORDS:
        return _WORDS[word]
    if _WHOLE.fullmatch(word):
        return int(word)
    return float(word) if _DECIMAL.fullmatch(word) else text


def decode_text(raw: bytes) -> str:
    text = str(UnicodeDammit(raw, user_encodings=[detect_encoding(raw), "cp1252"]).unicode_markup)
    # Text pasted from a web page is indented with no-break spaces; DOS ends a file with Ctrl-Z.
    text = text.replace("\u00a0", " ").replace("\u200b", "").removesuffix("\x1a")
    return "\n".join(line.rstrip(" \t") for line in re.split(r"\r*\n|\r", text))


class _Reader:
    def __init__(self, source: str) -> None:
        self.source = source
        self.lines: dict[KeyPath, int] = {}
        self._values = 0

    def read(self, text: str) -> Any:
        try:
            root = yaml.compose(text, Loader=yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            problem = " ".join(filter(None, [error.context, error.problem]))
            if "'\\t'" in problem:
                problem = "YAML allows no tabs here; use spaces"
            elif "'`'" in problem:
                problem = "a backtick cannot start a value; remove any Markdown fences"
            elif "double-quoted" in problem and "escape" in problem:
                problem = "a backslash in double quotes starts an escape; use single quotes"
            elif "mapping values are not allowed" in problem:
                problem += "; check the indentation, and for a space after each colon"
            raise self._error(mark.line if mark else 0, problem) from None
        except RecursionError:
            raise self._error(0, f"is nested over {MAX_DEPTH} levels deep") from None
        except (yaml.YAMLError, ValueError, OverflowError) as error:
            raise self._error(0, f"is not YAML: {str(error).splitlines()[0]}") from None
        return None if root is None else self._convert(root, (), 0)

    def _convert(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self._values += 1
        line = node.start_mark.line
        if depth > MAX_DEPTH:
            raise self._error(line, f"is nested over {MAX_DEPTH} levels deep")
        if self._values > MAX_VALUES:
            raise self._error(line, f"expands to over {MAX_VALUES:,} values")
        if not re.fullmatch(r"tag:yaml.org,2002:(str|seq|map|int|float|bool|null)", node.tag):
            raise self._error(line, f"the tag {node.tag} is not supported; write a plain value")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else parse_scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, path, depth + 1) for item in node.value]
        return self._mapping(node, path, depth)

    def _mapping(self, node: yaml.Node, path: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, line = key_node.value, key_node.start_mark.line
            if not isinstance(key, str):
                raise self._error(line, "a key must be a plain word")
            if key == "<<":
                bases = self._convert(value_node, path, depth + 1)
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise self._error(line, "<< takes a mapping")
                    merged = base | merged
                continue
            if key in own:
                dotted, first = ".".join((*path, key)), self.lines[*path, key]
                raise self._error(line, f"{dotted}: is also given on line {first}; keep one")
            self.lines[*path, key] = line + 1
            own[key] = self._convert(value_node, (*path, key), depth + 1)
        return merged | own

    def _error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.source}:{line + 1}: {problem}")
