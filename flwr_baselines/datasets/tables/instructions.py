"""Tokenises a table's chats for the task `instruction`, leaving out the unusable rows."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from flwr_baselines.datasets.common.account import Account, ColumnEntry, Guess
from flwr_baselines.datasets.tables.cells import Sheet
from flwr_baselines.datasets.tables.conversations import ChatColumns, has_exchange
from flwr_baselines.datasets.text.chats import Chat, ChatTokenizer, TokenisedChats, UnfitChat
from flwr_baselines.errors import InputError


def read_instructions(
    sheets: Sequence[Sheet],
    stated: ChatColumns,
    tokenizer: ChatTokenizer,
    account: Account,
    notes: list[str],
) -> TokenisedChats:
    """Tokenises the sheets' chats, and removes from the sheets any row with no token to learn."""

    def leave_out(rows: NDArray[np.bool_], cause: str, advice: str = "") -> None:
        ends = np.cumsum([len(sheet.rows) for sheet in sheets])[:-1]
        places = []
        for sheet, own in zip(sheets, np.split(rows, ends), strict=True):
            places += [f"{sheet.source}, row {sheet.rows[own.argmax()]}"] if own.any() else []
            sheet.leave_out(own, cause)
        if places:
            notes.append(
                f"{rows.sum():,} rows are left out for {cause}, as in {places[0]}{advice}."
            )

    columns = stated.completed(sheets[0])
    chats: list[Chat] = [c for sheet in sheets for c in columns.completed(sheet).chats_in(sheet)]
    usable = np.array(list(map(has_exchange, chats)), bool)
    leave_out(~usable, "an empty prompt or response")
    if not usable.any():
        raise InputError(f"{sheets[0].source} has no row with a prompt and a response")
    try:
        found = tokenizer.for_training([c for c, kept in zip(chats, usable, strict=True) if kept])
    except UnfitChat as error:
        places = [f"{sheet.source}, row {row}" for sheet in sheets for row in sheet.rows]
        raise InputError(f"{places[error.place]}: {error}") from None

    fits, window = found.labels.max(axis=1) >= 0, tokenizer.window
    if not fits.any():
        raise InputError(
            f"every prompt in {sheets[0].source} fills the {window:,} tokens of data.window"
        )
    leave_out(~fits, f"a prompt of over {window:,} tokens", "; data.window takes more")
    found = found.at(fits)
    if cut := int(found.is_cut.sum()):
        notes.append(f"{cut:,} examples are cut to {window:,} tokens; data.window takes more.")
    _account_for(columns, stated, tokenizer, account)
    return found


def _account_for(
    columns: ChatColumns, stated: ChatColumns, tokenizer: ChatTokenizer, account: Account
) -> None:
    for key, role in (("prompt", "input"), ("response", "target"), ("messages", "input")):
        names = getattr(columns, key)
        kind = "chats" if key == "messages" else "text"
        account.columns += [ColumnEntry(name, role, kind) for name in names]
        if names and not getattr(stated, key):
            account.guesses.append(Guess(f"The {key} is {' and '.join(names)}", f"data.{key}"))
    if not tokenizer.has_template:
        guess = "The tokenizer has no chat template, so the plain one is used"
        account.guesses.append(Guess(guess, "data.tokenizer"))
