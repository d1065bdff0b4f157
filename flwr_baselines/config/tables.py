"""What a config needs to know of a table before it is read: its files' splits and sites."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr_baselines import registry
from flwr_baselines.config import values
from flwr_baselines.errors import KeyProblem, suggest

ENDINGS = (".csv", ".tsv", ".parquet", ".jsonl", ".ndjson")
# Beside files with the endings above, these are more likely notes than data.
OTHER_ENDINGS = (".xlsx", ".xlsm", ".xls", ".ods", ".json")
_SPLIT = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?))"
    r"(?:[-_ ]?(?:set|data|images))?"
)
_HELD_OUT = re.compile(r"(dev(el(opment)?)?|h[oe]ldout|eval(uation)?)(set|data)?")
_SHARD_OR_COPY = re.compile(r"[-_]\d+-of-\d+(-[0-9a-f]+)?$| ?\(\d+\)$| - copy$", re.IGNORECASE)


@dataclass(frozen=True)
class FileRole:
    path: Path
    split: str
    """train, val, test or ignore."""
    site: str | None


def split_named(name: str) -> str | None:
    """train, val or test, if the name means one."""
    found = _SPLIT.fullmatch(name.lower().strip())
    return found.lastgroup if found else None


def has_sites(data: Mapping[str, Any]) -> bool:
    """Whether the data is divided into sites, judged from the unvalidated `data` section."""
    name = str(data.get("name")).strip().lower()
    if name == "table" and not data.get("owner"):
        with suppress(ValueError, OSError, TypeError, AttributeError):
            files = files_in(Path(values.path(data.get("root"))))
            with suppress(ValueError):
                files = [path for path in files if path != Path(values.path(data.get("test")))]
            return any(role.site for role in roles_of(files, data.get("splits") or {}))
    takes_owner = name in ("table", "none") or name.startswith(registry.HUB)
    return name == "leaf" or (takes_owner and bool(data.get("owner")))


def visible_in(folder: Path) -> list[Path]:
    """A folder's entries, without hidden files and Excel's lock files."""
    return [path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "~$"))]


def files_in(folder: Path) -> list[Path]:
    """The files in a folder that are tables."""
    inside = [path for path in visible_in(folder) if path.is_file()]
    usual = [path for path in inside if path.suffix.lower() in ENDINGS]
    return usual or [path for path in inside if path.suffix.lower() in OTHER_ENDINGS]


def roles_by_whole_names(paths: Sequence[Path]) -> list[FileRole]:
    """A file that is named exactly as a split is that split, and any other is a site."""
    splits = [split_named(path.stem) for path in paths]
    return [
        FileRole(path, split or "train", None if split else path.stem)
        for path, split in zip(paths, splits, strict=True)
    ]


def roles_of(paths: Sequence[Path], stated: Mapping[str, Any]) -> list[FileRole]:
    """Find each file's split and site from its name.

    A word such as "test" gives the split. The rest of the name gives the site, if the training
    files differ in that part.

    Args:
        paths: A folder's tables.
        stated: The key `data.splits`: for each split, the names of its files.
    """
    given = _stated_splits(paths, stated)
    parsed = {path: _split_and_rest(path.stem) for path in paths}
    splits = {path: given.get(path) or split or "train" for path, (split, _) in parsed.items()}
    # Files named dev or holdout are the test set only if there is no other test file.
    held_out = "val" if "test" in splits.values() else "test"
    splits = {path: held_out if split == "held out" else split for path, split in splits.items()}
    plain = roles_by_whole_names(paths)
    is_sharded = any(_SHARD_OR_COPY.search(path.stem) and not parsed[path][1] for path in paths)
    if not is_sharded and all(role.split == splits[role.path] for role in plain):
        return plain
    training = [path for path in paths if splits[path] == "train"]
    sites = {
        _site_of(path, *parsed[path]).casefold(): _site_of(path, *parsed[path]) for path in training
    }
    roles = []
    for path in paths:
        own = _site_of(path, *parsed[path]).casefold()
        if len(sites) > 1 and own not in ("", "global", *sites) and path not in given:
            raise KeyProblem(
                "data.splits",
                f"{path} could be a {splits[path]} set or a site; name it here, as in "
                f"{{{splits[path]}: {path.name}}} or {{train: {path.name}}}",
            )
        is_shared = len(sites) < 2 or splits[path] == "ignore"
        roles.append(FileRole(path, splits[path], None if is_shared else sites.get(own) or None))
    return roles


def _site_of(path: Path, split: str | None, rest: str) -> str:
    return rest if split else path.stem


def _stated_splits(paths: Sequence[Path], stated: Mapping[str, Any]) -> dict[Path, str]:
    by_name, given = {path.name: path for path in paths}, {}
    for split, names in stated.items():
        for name in [names] if isinstance(names, str) else names:
            if name not in by_name:
                problem = f"the folder has no table {name}; {suggest(name, by_name)}"
                raise KeyProblem(f"data.splits.{split}", problem)
            given[by_name[name]] = split
    return given


def _split_and_rest(stem: str) -> tuple[str | None, str]:
    """The split that a word of the name stands for (or "held out"), and the remaining words."""
    name = re.sub(r"(?i)(h[oe]ld)[-_ ](out)", r"\1\2", _SHARD_OR_COPY.sub("", stem))
    words = [word for word in re.split(r"[-_ .]+|(?<=[a-z])(?=[A-Z\d])", name) if word]
    for place in reversed(range(len(words))):
        word = words[place].lower()
        if split := split_named(word) or (_HELD_OUT.fullmatch(word) and "held out"):
            others = words[:place] + words[place + 1 :]
            return split, "_".join(w for w in others if w.lower() not in ("set", "data", "split"))
    return None, name
