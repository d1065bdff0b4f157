"""A user's table: one file, or a folder with a file for each split or for each site."""

from pathlib import Path
from typing import Any

from flwr_baselines.config.tables import files_in
from flwr_baselines.datasets.common.dataset import TEST, TRAIN, USES, Dataset, Format
from flwr_baselines.datasets.common.names import class_name, split_of
from flwr_baselines.datasets.records import blamed_on_source, to_dataset, with_test
from flwr_baselines.datasets.text.tokens import CHARACTERS
from flwr_baselines.errors import InputError, KeyProblem
from flwr_baselines.host import extras


def table(
    root: str,
    form: Format | None = None,
    one_site: bool = False,
    test: float | str | None = None,
    tokenizer: str = CHARACTERS,
    **keys: Any,
) -> Dataset:
    extras.require("pyarrow", "data.name")
    from flwr_baselines.datasets.tables.files import read_sheet, require_within_limit
    from flwr_baselines.datasets.tables.roles import Part, Roles, to_records

    roles, form = Roles(**keys, tokenizer=tokenizer), form or Format()
    if not roles.named:
        raise KeyProblem("data.target", "name the column to predict; or data.text, to learn a text")
    files, unused = _files(Path(root), Path(test) if isinstance(test, str) else None)
    if one_site and sum(site is not None for _, _, site in files) > 1:
        raise InputError(f"{root} has the files of several sites; a site takes its own")
    require_within_limit([path for path, _, _ in files])
    parts = [Part(read_sheet(p, roles.named), use, site, p.parent) for p, use, site in files]
    records = to_records(parts, roles, form, one_site)
    del parts
    records.notes.extend(f"{path} is no table, and is not used." for path in unused[:10])
    with blamed_on_source(root):
        return to_dataset(with_test(records, test), form)


def _files(root: Path, test: Path | None) -> tuple[list[tuple[Path, int, str | None]], list[Path]]:
    """Each with its use and its site; and whatever else is in the folder."""
    for key, path in (("root", root), ("test", test)):
        if path is not None and not (path.is_file() or (key == "root" and path.is_dir())):
            raise KeyProblem(f"data.{key}", f"there is no file {path}")
    files: list[tuple[Path, int, str | None]] = [(root, TRAIN, None)]
    unused: list[Path] = []
    if root.is_dir():
        if not (inside := [path for path in files_in(root) if path != test]):
            raise KeyProblem("data.root", f"{root} has no CSV, TSV, Parquet or JSON lines file")
        splits = [split_of(path.stem) for path in inside]
        files = [
            (path, USES[split or "train"], None if split else class_name(path.stem))
            for path, split in zip(inside, splits, strict=True)
        ]
        others = (path for path in sorted(root.iterdir()) if path not in (*inside, test))
        unused = [
            p for p in others if p.suffix.lower() in (".xlsx", ".xls", ".ods", ".json", ".gz")
        ]
    files += [(test, TEST, None)] if test else []
    return sorted(files, key=lambda file: file[1]), unused
