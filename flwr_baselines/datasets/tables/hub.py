"""Reads a Hugging Face dataset, from the hub or from a local copy, as a table."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from flwr_baselines.datasets.common import download, rules
from flwr_baselines.datasets.common.account import LEFT_OUT, FileEntry, Guess
from flwr_baselines.datasets.common.dataset import USES, Dataset, Format
from flwr_baselines.datasets.common.names import split_of
from flwr_baselines.datasets.records import blamed_on_source, to_dataset, with_test
from flwr_baselines.datasets.text.tokens import CHARACTERS
from flwr_baselines.errors import KeyProblem
from flwr_baselines.host import extras
from flwr_baselines.host.resources import free_memory

_USUAL_TARGETS = ("label", "labels", "fine_label", "target")
_USUAL_TEXTS = ("text", "sentence", "content")


def hub(
    repository: str,
    root: str | None = None,
    form: Format | None = None,
    one_site: bool = False,
    test: float | str | None = None,
    subset: str | None = None,
    tokenizer: str = CHARACTERS,
    **keys: Any,
) -> Dataset:
    library = extras.require("datasets", "data.name")
    from flwr_baselines.datasets.tables.cells import Part
    from flwr_baselines.datasets.tables.roles import Roles, to_records
    from flwr_baselines.datasets.tables.typed import from_arrow

    if isinstance(test, str):
        raise KeyProblem(
            "data.test", "must be a fraction here, not a file; a test split is found by its name"
        )
    source, form = root or repository, form or Format()
    splits = _load(library, source, subset)
    if not (known := {name: split_of(name) for name in splits if split_of(name)}):
        raise KeyProblem("data.name", f"{source} has no train split, only {', '.join(splits)}")
    if (size := sum(splits[name].data.nbytes for name in known)) > free_memory() / 3:
        problem = f"{source} has {size / 1e9:,.1f} GB, over a third of the free memory"
        raise KeyProblem("data.name", problem)
    usual = _usual_roles(library, splits[next(iter(known))].features, form)
    for key in keys.keys() - {field.name for field in fields(Roles)}:
        raise KeyProblem(f"data.{key}", "is for files, and a hub dataset does not take it")
    if chats := Roles(**keys).chats(form):
        usual = {}
    roles = Roles(**usual | keys, tokenizer=tokenizer)
    if not (roles.named or chats):
        raise KeyProblem("data.target", f"name the column of {source} to predict")
    parts = [
        Part(
            from_arrow(f"{source} ({name})", *_named(library, splits[name]), chats), USES[str(use)]
        )
        for name, use in sorted(known.items(), key=lambda pair: USES[str(pair[1])])
    ]
    records = to_records(parts, roles, form, one_site)
    for role in usual.keys() - keys.keys():
        records.account.guesses.append(Guess(f"The {role} is {usual[role]}", f"data.{role}"))
    for name in (name for name in splits if name not in known):
        records.notes.append(f"The split {name} of {source} is not used.")
        reason = "it is not named train, validation or test"
        records.account.files.append(FileEntry(f"{source} ({name})", LEFT_OUT, reason=reason))
    with blamed_on_source(source):
        return to_dataset(with_test(records, test, form), form)


def _load(library: Any, source: str, subset: str | None) -> dict[str, Any]:
    local = Path(source).expanduser()
    if not local.exists():
        download.require_allowed(source)
    try:
        if any((local / name).is_file() for name in ("dataset_dict.json", "state.json")):
            found = library.load_from_disk(str(local))
        else:
            found = library.load_dataset(str(local) if local.exists() else source, subset)
    except Exception as error:  # The hub's client fails in many ways.
        cause = " ".join(str(error).split())[:300]
        problem = f"cannot load {source} ({cause}); data.root takes a local copy"
        raise KeyProblem("data.name", problem) from None
    return dict(found) if isinstance(found, dict) else {"train": found}


def _usual_roles(library: Any, features: Any, form: Format) -> dict[str, Any]:
    classes = [name for name, kind in features.items() if isinstance(kind, library.ClassLabel)]
    targets = [name for name in _USUAL_TARGETS if name in features] or classes * (len(classes) == 1)
    pictured = any(isinstance(kind, library.Image) for kind in features.values())
    texts = [name for name in _USUAL_TEXTS if name in features and not pictured]
    found = {"target": [] if form.targets == "token" else targets, "text": texts}
    return {role: names[0] for role, names in found.items() if names}


def _named(library: Any, split: Any) -> tuple[Any, list[str]]:
    """Returns a split's Arrow table with class names for numbers, and its `ClassLabel` columns."""
    import pyarrow as pa
    import pyarrow.compute as pc

    table, classes = split.with_format("arrow")[:], []
    for name, kind in split.features.items():
        if isinstance(kind, library.ClassLabel):
            numbers = pc.if_else(
                pc.less(table[name], 0), None, table[name]
            )  # −1 is a hidden label.
            names = pa.array(kind.names).take(numbers)
            classes.append(name)
        elif isinstance(item := getattr(kind, "feature", None), library.ClassLabel):
            if rules.are_before_third():
                continue
            lists = (own and item.int2str(own) for own in table[name].to_pylist())
            names = pa.array(lists, pa.list_(pa.string()))
        else:
            continue
        table = table.set_column(table.column_names.index(name), name, names)
    return table, classes
