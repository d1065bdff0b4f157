"""Reads `data.encoding`, a file that states a table's columns, categories and scales in advance."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from clients.tasks.targets import Targets
from flwr_baselines.config.small_files import SmallFile, read_small_file
from flwr_baselines.datasets.common.account import LEFT_OUT, ColumnEntry
from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.common.encoding import Encoding, labels_in
from flwr_baselines.datasets.records import Records
from flwr_baselines.datasets.tables.cells import column_key
from flwr_baselines.errors import InputError


def _as_name(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("YAML reads this word as a truth value; put it in quotation marks")
    return str(value) if isinstance(value, int | float) else value


_Names = Annotated[list[Annotated[str, BeforeValidator(_as_name)]], Field(min_length=1)]


class _Scale(SmallFile):
    mean: FiniteFloat
    std: Annotated[FiniteFloat, Field(gt=0)]


class _File(SmallFile):
    numbers: dict[str, _Scale] = Field(default_factory=dict)
    categories: dict[str, _Names] = Field(default_factory=dict)
    classes: _Names | None = None
    labels: _Names | None = None
    targets: dict[str, _Scale] | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if sum(map(bool, (self.classes, self.labels, self.targets))) != 1:
            raise ValueError("it needs exactly one of classes, labels and targets")
        if not (self.numbers or self.categories):
            raise ValueError("it needs a column under numbers or categories")
        return self


def read_encoding(path: str) -> Encoding:
    """Reads the file. The inputs get the order that the table's own encoding would give them."""
    stated = read_small_file(Path(path), _File)
    numbers, targets = _scales(stated.numbers), _scales(stated.targets or {})
    categories = {
        column_key(column): sorted({column_key(name) for name in names})
        for column, names in stated.categories.items()
    }
    kind: Targets = "class" if stated.classes else "labels" if stated.labels else "standardised"
    return Encoding(
        inputs="columns",
        targets=kind,
        outputs=stated.classes or stated.labels or list(targets),
        target_scales=list(targets.values()),
        numbers=dict(sorted(numbers.items())),
        categories=dict(sorted(categories.items())),
        shape=(len(numbers) + sum(map(len, categories.values())),),
    )


def _scales(stated: Mapping[str, _Scale]) -> dict[str, tuple[float, float]]:
    return {column_key(column): (scale.mean, scale.std) for column, scale in stated.items()}


def fitted_to(encoding: Encoding, records: Records, source: str) -> Records:
    """Keeps only the columns that the encoding states, and warns about whatever it lacks."""
    inputs, targets = records.inputs, records.targets
    if not (isinstance(inputs, Mapping) and isinstance(targets, Mapping)):
        raise InputError(f"data.encoding is for columns of numbers and categories, unlike {source}")
    stated = [*encoding.numbers, *encoding.categories]
    for name in (name for name in stated if name not in inputs):
        raise InputError(f"data.encoding has the column {name}, which is no input in {source}")
    for name in (name for name in encoding.numbers if not inputs[name].is_numeric):
        raise InputError(f"data.encoding has {name} under numbers, but it is text in {source}")
    if unknown := unknown_targets(encoding, targets):
        raise InputError(f"data.encoding and {source} differ in the target {min(unknown)!r}")
    notes, account = list(records.notes), records.account
    if unused := [name for name in inputs if name not in stated]:
        notes.append(f"These columns are not in data.encoding, and not used: {', '.join(unused)}.")
    for name, known in encoding.categories.items():
        if strange := sorted({*inputs[name].as_names().present()} - {*known}):
            notes.append(
                f"The column {name} has {len(strange):,} values that data.encoding lacks, such as "
                f"{strange[0]!r}. They count as missing."
            )
    columns = [
        ColumnEntry(entry.name, LEFT_OUT, reason="data.encoding lacks it")
        if entry.name in unused
        else entry
        for entry in account.columns
    ]
    kept = {name: inputs[name] for name in stated}
    return replace(records, inputs=kept, notes=notes, account=replace(account, columns=columns))


def unknown_targets(encoding: Encoding, targets: Mapping[str, Column]) -> set[str]:
    """The classes, labels or target columns that the encoding has no place for."""
    first, known = next(iter(targets.values())), set(encoding.outputs)
    if encoding.targets == "class":
        in_any_case = {name.casefold() for name in known}
        strange = {n for n in first.as_names().present() if n.casefold() not in in_any_case}
    elif not first.is_numeric:
        strange = {label for cell in first.present() for label in labels_in(cell)} - known
    else:
        strange = targets.keys() ^ known
    return strange
