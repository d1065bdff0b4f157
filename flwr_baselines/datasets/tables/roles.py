"""Which column is the target, the owner, the text or the image; the others are inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.common.dataset import TEST, TRAIN, Format
from flwr_baselines.datasets.common.names import in_class_order, lookalikes
from flwr_baselines.datasets.common.target_arrays import TargetArrays
from flwr_baselines.datasets.images.manifest import decode_listed
from flwr_baselines.datasets.images.masks import decode_masks
from flwr_baselines.datasets.records import NOBODY, Ready, Records
from flwr_baselines.datasets.tables import parsing
from flwr_baselines.datasets.tables.cells import Sheet, column_key
from flwr_baselines.datasets.tables.image_columns import files_in_column, holds_images, image_column
from flwr_baselines.datasets.tables.spare_rows import drop_spare_rows
from flwr_baselines.datasets.text.tokens import CHARACTERS, Texts
from flwr_baselines.errors import InputError, KeyProblem, suggest


@dataclass(frozen=True)
class Part:
    sheet: Sheet
    use: int = TRAIN
    site: str | None = None
    folder: Path = Path()
    """Where its image paths count from."""


@dataclass(frozen=True, kw_only=True)
class Roles:
    """The config's keys."""

    target: str | Sequence[str] = ()
    owner: str | None = None
    text: str | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    decimal: str | None = None
    tokenizer: str = CHARACTERS
    window: int | None = None

    def keys(self, role: str) -> list[str]:
        given = getattr(self, role) or ()
        return [column_key(name) for name in ([given] if isinstance(given, str) else given)]

    @property
    def named(self) -> list[str]:
        return [*self.keys("target"), *self.keys("text")]


def to_records(parts: Sequence[Part], roles: Roles, form: Format, one_site: bool) -> Records:
    sheets = [part.sheet for part in parts]
    targets, text = roles.keys("target"), next(iter(roles.keys("text")), None)
    others = _other_columns(parts, roles)
    notes = [note for sheet in sheets for note in (*sheet.notes, *_drop_rows(sheet, roles, form))]
    if not any(len(sheet.rows) for sheet in sheets):
        raise InputError(f"{sheets[0].source} has no rows with a {'target' if targets else 'text'}")
    uses = np.repeat(np.array([part.use for part in parts], np.int8), [len(s.rows) for s in sheets])
    owned = None if one_site else _owner_names(parts, roles)
    owners = None if owned is None else _numbered(owned, uses, sheets[0].source)
    notes += [] if owned is None else _lookalikes(owned)
    inputs: Any
    masks = None
    if text is not None:
        inputs = Texts(parsing.as_text(sheets, text).cells(), roles.tokenizer, roles.window)
        unused, instead = others, "a text"
    elif image := image_column(sheets, others):
        inputs = _images(files := _files(parts, image), uses, form, notes)
        if _has_masks(sheets, targets, form):
            masks, targets = _masks(_files(parts, targets[0]), files, inputs, form), []
        unused, instead = [name for name in others if name != image], "images"
    else:
        inputs = {name: _column(sheets, name, roles, any_case=True) for name in others}
        unused, instead = (
            [name for name in others if inputs[name].lacks.all()],
            "others with values",
        )
    if unused:
        notes.append(f"Beside {instead}, these columns are not used: {', '.join(unused)}.")
    for name in (name for name in targets if name in sheets[0].packed):
        problem = f"{name} holds images, which are targets only as the masks of other images"
        raise KeyProblem("data.target", problem)
    lists = form.targets == "labels" and len(targets) == 1
    found = {name: _column(sheets, name, roles, as_names=lists) for name in targets}
    columns = (inputs if isinstance(inputs, dict) else {}) | found
    columns |= {name: owned for name in roles.keys("owner") if owned is not None}
    return Records(inputs, masks or found, uses, owners, notes, columns)


def _other_columns(parts: Sequence[Part], roles: Roles) -> list[str]:
    first = parts[0].sheet
    for role in ("target", "text", "ignore", "categorical"):
        for name in (
            name for name in roles.keys(role) if name not in (*first.columns, *first.packed)
        ):
            hint = suggest(name, list(first.columns)[:30])
            raise KeyProblem(f"data.{role}", f"{first.source} has no column {name}; {hint}")
    aside = {*roles.keys("owner"), *roles.keys("ignore")}
    each = [
        {*part.sheet.columns, *part.sheet.packed} - aside | {*roles.named} & {*part.sheet.columns}
        for part in parts
    ]
    for part, own in zip(parts, each, strict=True):
        if odd := own ^ each[0]:
            problem = f"only one of them has the column {min(odd)}"
            raise InputError(f"{first.source} and {part.sheet.source} differ: {problem}")
    return sorted(each[0] - {*roles.named})


def _drop_rows(sheet: Sheet, roles: Roles, form: Format) -> list[str]:
    """With a note, those that lack what is learnt."""
    notes = drop_spare_rows(sheet)
    for name in roles.named:
        if name in roles.keys("text"):
            lacking = sheet.columns[name].empty
        elif name in sheet.packed:
            continue
        elif form.targets == "labels" and len(roles.keys("target")) == 1:
            continue  # An empty list of labels is one too.
        else:
            lacking = _column([sheet], name, roles).lacks
        if lacking.any():
            first = sheet.place(lacking, name)
            notes.append(f"{lacking.sum():,} rows are left out for an empty cell, as in {first}.")
            sheet.keep(~lacking)
    return notes


def _column(
    sheets: Sequence[Sheet], name: str, roles: Roles, any_case: bool = False, as_names: bool = False
) -> Column:
    numbers = None
    if not (as_names or name in roles.keys("categorical")):
        mark = roles.decimal and {"point": ".", "comma": ","}[roles.decimal]
        numbers = parsing.as_numbers(sheets, name, mark)
    if numbers is None:
        names = parsing.as_names(sheets, name, any_case)
        if {*names.values} <= {"true", "false", ""}:
            return Column(
                np.select([names.values == "true", names.values == "false"], [1.0, 0.0], np.nan),
                names.codes,
            )
        return names
    return numbers


def _owner_names(parts: Sequence[Part], roles: Roles) -> Column | None:
    name, each = next(iter(roles.keys("owner")), None), []
    if name is None and all(part.site is None for part in parts):
        return None
    for part in parts:
        sheet = part.sheet
        if name is not None and name in sheet.columns:
            each.append(own := parsing.as_owners([sheet], name))
            if part.use != TEST and own.lacks.any():
                raise InputError(
                    f"{sheet.place(own.lacks, name)}: is empty, so the row has no owner"
                )
        elif part.site is None and part.use != TEST:
            hint = suggest(name or "", list(sheet.columns)[:30])
            raise KeyProblem("data.owner", f"{sheet.source} has no column {name}; {hint}")
        else:
            each.append(
                Column(np.array([part.site or ""], object), np.zeros(len(sheet.rows), np.int8))
            )
    return parsing.joined([own.values for own in each], [own.codes for own in each])


def _lookalikes(owned: Column) -> list[str]:
    alike = lookalikes(owned.present())
    return [f"The owners {alike} are spelt almost alike, but are not one client."] if alike else []


def _numbered(owned: Column, uses: NDArray[np.int8], source: str) -> NDArray[np.int32]:
    """In the order of their names. One who has only test rows is no client."""
    names = in_class_order(owned.at(uses == TRAIN).present())
    number = {name: index for index, name in enumerate(names)}
    owners: NDArray[np.int32] = np.array([number.get(n, NOBODY) for n in owned.values], np.int32)[
        owned.codes
    ]
    if (stray := (owners == NOBODY) & (uses != TEST)).any():
        raise InputError(f"{source}: {owned.at(stray).cells()[0]} has no training rows")
    return owners


def _files(parts: Sequence[Part], name: str) -> list[Any]:
    return [file for part in parts for file in files_in_column(part.sheet, name, part.folder)]


def _images(files: list[Any], uses: NDArray[np.int8], form: Format, notes: list[str]) -> Ready:
    images = decode_listed(files, uses == TRAIN, form)
    notes += images.notes
    return Ready(images.arrays["x_train"], True, {"sizes": images.sizes, "depth": images.depth})


def _has_masks(sheets: Sequence[Sheet], targets: Sequence[str], form: Format) -> bool:
    takes_arrays = form.targets in (None, "mask", "number")
    return takes_arrays and len(targets) == 1 and holds_images(sheets, targets[0])


def _masks(files: list[Any], image_files: list[Any], images: Ready, form: Format) -> TargetArrays:
    size = images.array.shape[1:3]
    values = decode_masks(files, image_files, size)
    read = TargetArrays.numbers if form.targets == "number" else TargetArrays.masks
    return read(values, size)
