"""Reads a user's table: one file, or a folder with a file for each split or for each site."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from flwr_baselines.config import tables
from flwr_baselines.config.tables import FileRole
from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.account import LEFT_OUT, FileEntry, Guess
from flwr_baselines.datasets.common.dataset import USES, Dataset, Format
from flwr_baselines.datasets.common.names import class_name
from flwr_baselines.datasets.records import Records, blamed_on_source, to_dataset, with_test
from flwr_baselines.datasets.text.tokens import CHARACTERS
from flwr_baselines.errors import InputError, KeyProblem
from flwr_baselines.host import extras

_LOOK_LIKE_DATA = (*tables.OTHER_ENDINGS, ".gz", ".zip", ".arff", ".data")
_MOST_NAMED = 10


def table(
    root: str,
    form: Format | None = None,
    one_site: bool = False,
    test: float | str | None = None,
    tokenizer: str = CHARACTERS,
    splits: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    **keys: Any,
) -> Dataset:
    extras.require("pyarrow", "data.name")
    from flwr_baselines.datasets.tables.cells import Dialect, Part
    from flwr_baselines.datasets.tables.files import read_sheet, require_within_limit
    from flwr_baselines.datasets.tables.roles import Roles, to_records
    from flwr_baselines.datasets.tables.stated_encoding import fitted_to, read_encoding

    written = {f.name: keys.pop(f.name) for f in fields(Dialect) if f.name in keys}
    roles, form = Roles(**keys, tokenizer=tokenizer), form or Format()
    if not (roles.named or roles.chats(form)):
        raise KeyProblem("data.target", "name the column to predict; or data.text, to learn a text")
    stated = None if encoding is None else read_encoding(encoding)
    if stated is not None:
        if form.encoding not in (None, stated):
            raise KeyProblem("data.encoding", f"{encoding} is not the encoding of the server")
        if form.targets not in (None, stated.targets):
            raise KeyProblem("data.encoding", f"the targets in {encoding} are not this task's")
        form = replace(form, encoding=stated, targets=stated.targets)
    dialect = Dialect(named=roles.named, chats=roles.chats(form), **written)
    files = _files(Path(root), Path(test) if isinstance(test, str) else None, splits or {})
    if one_site and len({file.site for file in files} - {None}) > 1:
        raise InputError(f"{root} has the files of several sites; a site takes its own")
    require_within_limit([file.path for file in files])
    parts = [Part(read_sheet(f.path, dialect), USES[f.split], f.site, f.path.parent) for f in files]
    records = to_records(parts, roles, form, one_site)
    del parts
    if stated is not None:
        records = fitted_to(stated, records, root)
    if Path(root).is_dir():
        _account_for_folder(Path(root), files, splits or {}, records)
    with blamed_on_source(root):
        return to_dataset(with_test(records, test, form), form)


def _files(root: Path, test: Path | None, splits: Mapping[str, Any]) -> list[FileRole]:
    """Returns the files to read, with the training files first."""
    for key, path in (("root", root), ("test", test)):
        if path is not None and not (path.is_file() or (key == "root" and path.is_dir())):
            raise KeyProblem(f"data.{key}", f"there is no file {path}")
    files = [FileRole(root, "train", None)]
    if root.is_dir():
        if not (inside := [path for path in tables.files_in(root) if path != test]):
            raise KeyProblem("data.root", f"{root} has no CSV, TSV, Excel, Parquet or JSON file")
        is_old = rules.are_before_third()
        found = tables.roles_by_whole_names(inside) if is_old else tables.roles_of(inside, splits)
        files = [replace(f, site=f.site and class_name(f.site)) for f in found if f.split in USES]
    files += [FileRole(test, "test", None)] if test else []
    if not files:
        raise KeyProblem("data.splits", "leaves no file to read")
    return sorted(files, key=lambda file: USES[file.split])


def _account_for_folder(
    root: Path, files: list[FileRole], splits: Mapping[str, Any], records: Records
) -> None:
    if not splits:
        records.account.guesses.append(
            Guess("A file's name tells its split or site", "data.splits")
        )
    read, ignored = {file.path for file in files}, set(tables.files_in(root))
    passed_over = [path for path in tables.visible_in(root) if path not in read]
    for path in passed_over:
        reason = "it is a folder" if path.is_dir() else "it is no table of this folder's kind"
        reason = "data.splits ignores it" if path in ignored else reason
        records.account.files.append(FileEntry(str(path), LEFT_OUT, reason=reason))
    doubtful = [p for p in passed_over if p.suffix.lower() in _LOOK_LIKE_DATA and p not in ignored]
    records.notes.extend(f"{path} is not used." for path in doubtful[:_MOST_NAMED])
