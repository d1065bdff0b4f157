"""Turns a table into `Records`, by the role of each column.

A column may be the target, the owner, the text or the image. The other columns are inputs.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.account import LEFT_OUT, Account, ColumnEntry, FileEntry, Guess
from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.common.dataset import SKEW, TRAIN, USES, Format
from flwr_baselines.datasets.common.encoding import ITEM, MOST_CATEGORIES
from flwr_baselines.datasets.common.target_arrays import TargetArrays
from flwr_baselines.datasets.common.unlabelled import Unlabelled, unlabelled_rows
from flwr_baselines.datasets.images.manifest import decode_listed
from flwr_baselines.datasets.images.masks import decode_masks
from flwr_baselines.datasets.records import Ready, Records
from flwr_baselines.datasets.tables import parsing
from flwr_baselines.datasets.tables.cells import Part, Sheet, Stated, column_key
from flwr_baselines.datasets.tables.column_kinds import LISTS, ColumnReader, read_written_lists
from flwr_baselines.datasets.tables.conversations import USUAL_COLUMNS, ChatColumns
from flwr_baselines.datasets.tables.image_columns import files_in_column, holds_images, image_column
from flwr_baselines.datasets.tables.instructions import read_instructions
from flwr_baselines.datasets.tables.owners import client_names, doubts_about, numbered, owner_names
from flwr_baselines.datasets.tables.spare_rows import drop_spare_rows
from flwr_baselines.datasets.text.chats import ChatTokenizer, TokenisedChats
from flwr_baselines.datasets.text.tokens import CHARACTERS, Texts
from flwr_baselines.errors import InputError, KeyProblem, suggest

_USE_NAMES = {use: name for name, use in USES.items()}
_WRITTEN_CHAT = re.compile(r"""\[\s*\{\s*['"]\w+['"]\s*:.*\}\s*\]""", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Roles:
    """The config's keys that say what each column is for, and how to read it."""

    target: str | Sequence[str] = ()
    owner: str | None = None
    text: str | None = None
    prompt: str | Sequence[str] = ()
    response: str | None = None
    messages: str | None = None
    skew_by: str | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    decimal: str | None = None
    unlabelled: Unlabelled = None
    tokenizer: str = CHARACTERS
    window: int | None = None

    def keys(self, role: str) -> list[str]:
        given = getattr(self, role) or ()
        return [column_key(name) for name in ([given] if isinstance(given, str) else given)]

    @property
    def named(self) -> list[str]:
        return [*self.keys("target"), *self.keys("text"), *self.chat_columns.names]

    @property
    def chat_columns(self) -> ChatColumns:
        return ChatColumns(self.keys("prompt"), self.keys("response"), self.keys("messages"))

    def chats(self, form: Format) -> list[str]:
        """The columns that may hold chats. Empty unless the task is `instruction`."""
        if named := self.chat_columns.names:
            if form.targets not in (None, "response"):
                raise KeyProblem("task", "data with prompts or chats is for the task instruction")
        elif form.targets != "response":
            return []
        for key in (key for key in ("target", "text") if self.keys(key)):
            problem = "the task instruction takes data.prompt and data.response, or data.messages"
            raise KeyProblem(f"data.{key}", problem)
        return [*named, *USUAL_COLUMNS]

    def reader(self, sheets: Sequence[Sheet]) -> ColumnReader:
        mark = self.decimal and {"point": ".", "comma": ","}[self.decimal]
        return ColumnReader(sheets, {*self.keys("categorical")}, {*self.keys("numeric")}, mark)


def to_records(parts: Sequence[Part], roles: Roles, form: Format, one_site: bool) -> Records:
    sheets, account, has_chats = [part.sheet for part in parts], Account(), roles.chats(form)
    others = _other_columns(parts, roles, are_inputs=not has_chats)
    notes = [note for sheet in sheets for note in (*sheet.notes, *drop_spare_rows(sheet))]
    chats = _chats(sheets, others, roles, account, notes) if has_chats else None
    _drop_rows_without_target(parts, roles, form, account, notes)
    if not any(len(sheet.rows) for sheet in sheets):
        needed = "target" if roles.keys("target") else "text"
        raise InputError(f"{sheets[0].source} has no rows with a {needed}")

    uses = _uses(parts)
    owned = None if one_site else owner_names(parts, next(iter(roles.keys("owner")), None))
    owners = None if owned is None else numbered(owned, uses, sheets[0].source)
    notes += [] if owned is None else doubts_about(owned)

    inputs: Any = chats
    targets: dict[str, Column] | TargetArrays = {}
    if chats is None:
        inputs, image_files = _inputs(parts, others, roles, form, account, notes)
        if image_files and _has_masks(sheets, roles.keys("target"), form):
            targets = _masks(_files(parts, *roles.keys("target")), image_files, inputs, form)
            account.columns.append(ColumnEntry(roles.keys("target")[0], "target", "masks"))
        else:
            targets = _targets(sheets, roles, form, account)
    skew = None if one_site else _skew(parts, roles, account)
    _account_for_the_rest(parts, roles, account, notes)

    columns = {
        n: c for each in (inputs, targets) if isinstance(each, dict) for n, c in each.items()
    }
    columns |= {name: owned for name in roles.keys("owner") if owned is not None}
    columns |= {} if skew is None else {SKEW: skew}
    names = [] if owned is None else client_names(owned, uses)
    return Records(inputs, targets, uses, owners, notes, columns, account, names)


def _chats(
    sheets: Sequence[Sheet], others: Sequence[str], roles: Roles, account: Account, notes: list[str]
) -> TokenisedChats:
    tokenizer = ChatTokenizer(Texts(np.empty(0, object), roles.tokenizer, roles.window))
    chats = read_instructions(sheets, roles.chat_columns, tokenizer, account, notes)
    used = {*(entry.name for entry in account.columns), *roles.keys("skew_by")}
    if unused := [name for name in others if name not in used]:
        notes.append(f"Beside the prompts, these columns are not used: {', '.join(unused)}.")
    account.columns += [
        ColumnEntry(n, LEFT_OUT, reason="it is no part of a prompt") for n in unused
    ]
    return chats


def _skew(parts: Sequence[Part], roles: Roles, account: Account) -> Column | None:
    """Returns the column in `data.skew_by`, if any. A file of test rows need not have it."""
    if not roles.keys("skew_by"):
        return None
    (name,), cells = roles.keys("skew_by"), []
    for part in parts:
        if name in part.sheet.columns:
            cells += parsing.as_owners([part.sheet], name).cells().tolist()
        else:
            cells += [""] * len(part.sheet.rows)
    column = Column.of(cells)
    if (count := len(column.present())) > MOST_CATEGORIES:
        problem = f"{name} has {count:,} different values, and the limit is {MOST_CATEGORIES:,}"
        raise KeyProblem("data.skew_by", problem)
    if all(entry.name != name or entry.role == LEFT_OUT for entry in account.columns):
        account.columns.append(ColumnEntry(name, "skew", f"{count:,} groups"))
    return column


def _uses(parts: Sequence[Part]) -> NDArray[np.int8]:
    sizes = [len(part.sheet.rows) for part in parts]
    return np.repeat(np.array([part.use for part in parts], np.int8), sizes)


def _other_columns(parts: Sequence[Part], roles: Roles, are_inputs: bool) -> list[str]:
    first = parts[0].sheet
    for role in ("target", "text", "ignore", "categorical", "numeric", "skew_by"):
        for name in roles.keys(role):
            if role in ("target", "text") and any(name in part.sheet.nested for part in parts):
                raise KeyProblem(f"data.{role}", _holds_records(first.source, name))
            if name not in first.columns and name not in (*first.packed, *first.nested):
                hint = suggest(name, list(first.columns)[:30])
                raise KeyProblem(f"data.{role}", f"{first.source} has no column {name}; {hint}")
    aside = {*roles.keys("owner"), *roles.keys("ignore")}
    aside |= {name for part in parts for name in part.sheet.nested}
    each = [
        {*part.sheet.columns, *part.sheet.packed} - aside | {*roles.named} & {*part.sheet.columns}
        for part in parts
    ]
    if not are_inputs:
        return sorted(set[str]().union(*each) - {*roles.named})
    for part, own in zip(parts, each, strict=True):
        if odd := own ^ each[0]:
            problem = f"only one of them has the column {min(odd)}"
            raise InputError(f"{first.source} and {part.sheet.source} differ: {problem}")
    return sorted(each[0] - {*roles.named})


def _holds_records(source: str, name: str) -> str:
    return (
        f"each cell of the column {name} in {source} holds a list or records, such as the turns of "
        "a chat; name chats in data.messages, or give each row one text and one target"
    )


def _drop_rows_without_target(
    parts: Sequence[Part], roles: Roles, form: Format, account: Account, notes: list[str]
) -> None:
    """Leaves out the rows that lack a target or a text, with a warning in `notes`."""
    sheets, targets = [part.sheet for part in parts], roles.keys("target")
    targets = [name for name in targets if name not in sheets[0].packed]
    takes_lists = form.targets == "labels" and len(targets) == 1
    if len(targets) == 1 and form.targets != "class":
        read_written_lists(sheets, targets[0])

    def leave_out(sheet: Sheet, rows: NDArray[np.bool_], name: str, cause: str) -> None:
        if rows.any():
            first = sheet.place(rows, name)
            notes.append(f"{rows.sum():,} rows are left out for {cause}, as in {first}.")
            sheet.leave_out(rows, f"{cause} in the column {name}")

    for sheet in sheets:
        for name in targets:
            if not takes_lists or roles.reader([sheet]).stated(name) is Stated.LIST_OF_NUMBERS:
                columns = roles.reader([sheet]).as_target(name, form.targets).values()
                lacking = np.logical_or.reduce([column.lacks for column in columns])
                leave_out(sheet, lacking, name, "an empty cell")
        for name in roles.keys("text"):
            leave_out(sheet, sheet.columns[name].empty, name, "an empty cell")
    if len(targets) == 1 and form.targets in (None, "class"):
        column, *further = roles.reader(sheets).as_target(targets[0], form.targets).values()
        if column.is_numeric and not further:
            training = _uses(parts) == TRAIN
            rows = unlabelled_rows(column.cells(), training, roles.unlabelled, account, notes)
            ends = np.cumsum([len(sheet.rows) for sheet in sheets])[:-1]
            for sheet, own in zip(sheets, np.split(rows, ends), strict=True):
                leave_out(sheet, own, targets[0], f"the label {roles.unlabelled or -1}")


def _inputs(
    parts: Sequence[Part],
    others: Sequence[str],
    roles: Roles,
    form: Format,
    account: Account,
    notes: list[str],
) -> tuple[Any, list[Any]]:
    """Returns the inputs (a text, images, or else all other columns) and any image files."""
    sheets, inputs, files = [part.sheet for part in parts], dict[str, Column](), list[Any]()
    found: Any = inputs
    unused: dict[str, str] = {}
    if text := next(iter(roles.keys("text")), None):
        found = _texts(sheets, text, roles)
        account.columns.append(ColumnEntry(text, "input", "text"))
        unused, beside = dict.fromkeys(others, "the input is a text"), "a text"
    elif image := image_column(sheets, others):
        found = _images(files := _files(parts, image), _uses(parts), form, notes)
        account.columns.append(ColumnEntry(image, "input", "images"))
        account.guesses.append(Guess(f"The column {image} lists the inputs", "data.ignore"))
        unused, beside = {n: "the inputs are images" for n in others if n != image}, "images"
    else:
        reader, beside = roles.reader(sheets), "others with values"
        for name in others:
            inputs |= (own := reader.as_input(name))
            if all(column.lacks.all() for column in own.values()):
                unused[name] = "it has no values" if own else "its lists are no rows of numbers"
            else:
                account.columns.append(ColumnEntry(name, "input", _kind_of(own)))
        _note_guessed_kinds(reader, inputs.keys() & others - unused.keys(), inputs, account)
    unused = {name: why for name, why in unused.items() if name not in roles.keys("skew_by")}
    if unused:
        notes.append(f"Beside {beside}, these columns are not used: {', '.join(unused)}.")
    account.columns += [ColumnEntry(name, LEFT_OUT, reason=why) for name, why in unused.items()]
    return found, files


def _note_guessed_kinds(
    reader: ColumnReader, names: Collection[str], columns: dict[str, Column], account: Account
) -> None:
    guessed = {columns[name].is_numeric for name in names if reader.is_guessed(name)}
    if True in guessed:
        account.guesses.append(
            Guess("Cells that read as numbers are quantities", "data.categorical")
        )
    if False in guessed:
        account.guesses.append(Guess("Columns of other cells are categories", "data.numeric"))


def _kind_of(columns: dict[str, Column]) -> str:
    first, *others = columns.values()
    if others:
        return f"lists of {len(columns)} numbers"
    if first.is_numeric:
        return "numbers"
    names = first.present()
    return (
        "lists of labels" if names and names[0].startswith(ITEM) else f"{len(names):,} categories"
    )


def _texts(sheets: Sequence[Sheet], name: str, roles: Roles) -> Texts:
    texts = parsing.as_text(sheets, name).cells()
    are_chats = all(map(_WRITTEN_CHAT.fullmatch, texts[:20])) and not rules.are_before_third()
    if are_chats or roles.reader(sheets).stated(name) in LISTS:
        raise KeyProblem("data.text", _holds_records(sheets[0].source, name))
    return Texts(texts, roles.tokenizer, roles.window)


def _targets(
    sheets: Sequence[Sheet], roles: Roles, form: Format, account: Account
) -> dict[str, Column]:
    names, reader, found = roles.keys("target"), roles.reader(sheets), dict[str, Column]()
    for name in names:
        if name in sheets[0].packed:
            problem = f"{name} holds images, which are targets only as the masks of other images"
            raise KeyProblem("data.target", problem)
        takes_lists = form.targets == "labels" and len(names) == 1
        own = reader.as_label_lists(name) if takes_lists else reader.as_target(name, form.targets)
        account.columns.append(ColumnEntry(name, "target", _kind_of(own)))
        found |= own
    return found


def _account_for_the_rest(
    parts: Sequence[Part], roles: Roles, account: Account, notes: list[str]
) -> None:
    """Records the files, their rows and guesses, and the columns that are not inputs or targets."""
    entries = {entry.name: entry for entry in account.columns}
    for name in roles.keys("owner"):
        if any(name in part.sheet.columns for part in parts):
            entries.setdefault(name, ColumnEntry(name, "owner", "names"))
    for name in roles.keys("ignore"):
        entries.setdefault(name, ColumnEntry(name, LEFT_OUT, reason="data.ignore names it"))
    for part in parts:
        sheet = part.sheet
        account.files.append(
            FileEntry(sheet.source, _USE_NAMES[part.use], sheet.rows_read, part.site)
        )
        account.left_out += sheet.left_out
        account.guesses += sheet.guesses
        for name in (name for name in sheet.nested if name not in entries):
            entries[name] = ColumnEntry(name, LEFT_OUT, reason="its cells hold records")
            notes.append(f"The column {name} of {sheet.source} is nested, and is not used.")
        for name in (f"(number {number})" for number in sheet.unnamed):
            entries.setdefault(name, ColumnEntry(name, LEFT_OUT, reason="it has no name"))
    in_order = [name for name in (*parts[0].sheet.columns, *entries) if name in entries]
    account.columns = [entries[name] for name in dict.fromkeys(in_order)]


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
