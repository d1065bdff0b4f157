"""Turns a table's prompts and responses, or its column of chats, into one chat for each row."""

import ast
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from flwr_baselines.datasets.common.encoding import ITEM
from flwr_baselines.datasets.tables.cells import Sheet
from flwr_baselines.datasets.text.chats import ASSISTANT, SYSTEM, USER, Chat
from flwr_baselines.datasets.text.tokens import tidy_text
from flwr_baselines.errors import InputError, KeyProblem, suggest

_USUAL_CHATS = ("messages", "conversations", "conversation")
_USUAL_PROMPTS = ("instruction", "prompt", "question")
_USUAL_CONTEXTS = ("input", "context")
_USUAL_RESPONSES = ("output", "response", "completion", "answer")
USUAL_COLUMNS = (*_USUAL_CHATS, *_USUAL_PROMPTS, *_USUAL_CONTEXTS, *_USUAL_RESPONSES)
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), USER),
    **dict.fromkeys(("assistant", "gpt", "bot", "model"), ASSISTANT),
    **dict.fromkeys(("system", "developer"), SYSTEM),
}


@dataclass(frozen=True)
class ChatColumns:
    """Names either a column of whole chats, or the prompt's columns and the response's column."""

    prompt: Sequence[str] = ()
    response: Sequence[str] = ()
    messages: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [*self.prompt, *self.response, *self.messages]

    def completed(self, sheet: Sheet, needs_response: bool = True) -> "ChatColumns":
        """Fills in unnamed columns, by looking for the names that Alpaca, Dolly and TRL use."""

        def usual(names: Collection[str]) -> list[str]:
            return [name for name in names if name in sheet.columns and name not in self.names][:1]

        found = self
        if not self.names and usual(_USUAL_CHATS):
            found = ChatColumns(messages=usual(_USUAL_CHATS))
        elif not self.messages:
            prompt = self.prompt or [*usual(_USUAL_PROMPTS), *usual(_USUAL_CONTEXTS)]
            response = (self.response or usual(_USUAL_RESPONSES)) if needs_response else ()
            found = ChatColumns(prompt, response)
            for key in ("prompt", "response") if needs_response else ("prompt",):
                if not getattr(found, key):
                    problem = (
                        f"name the {key}'s column in {sheet.source}, or data.messages for chats"
                    )
                    raise KeyProblem(f"data.{key}", problem)
        for key in ("prompt", "response", "messages"):
            for name in (name for name in getattr(found, key) if name not in sheet.columns):
                hint = suggest(name, list(sheet.columns)[:30])
                raise KeyProblem(f"data.{key}", f"{sheet.source} has no column {name}; {hint}")
        return found

    def chats_in(self, sheet: Sheet) -> list[Chat]:
        """Returns each row's chat. Empty turns are dropped, so it may lack a prompt or response."""
        columns = {name: sheet.columns[name].texts.to_pylist() for name in self.names}
        chats = []
        for row, number in enumerate(sheet.rows.tolist()):
            chat: Chat = []
            for name, texts in columns.items():
                try:
                    self._extend(chat, name, texts[sheet.columns[name].codes[row]])
                except ValueError as error:
                    raise InputError(
                        f"{sheet.source}, row {number}, column {name}: {error}"
                    ) from None
            chats.append(chat)
        return chats

    def _extend(self, chat: Chat, name: str, cell: str) -> None:
        if not cell.strip(ITEM):
            return
        if (turns := _turns_in(cell, must_be_chat=name in self.messages)) is not None:
            chat += turns
        elif cell.startswith(ITEM):
            raise ValueError("it holds a list, where a text or a chat is needed")
        elif name in self.response:
            chat.append({"role": ASSISTANT, "content": tidy_text(cell)})
        elif chat and chat[-1]["role"] == USER:
            chat[-1]["content"] += f"\n\n{tidy_text(cell)}"
        else:
            chat.append({"role": USER, "content": tidy_text(cell)})


def has_exchange(chat: Chat) -> bool:
    """Whether a response comes after a prompt."""
    roles = [turn["role"] for turn in chat]
    return USER in roles and ASSISTANT in roles[roles.index(USER) :]


def _turns_in(cell: str, must_be_chat: bool) -> Chat | None:
    """Parses a cell as a chat: a list of records, in JSON or as pandas writes it to a CSV."""
    records: Any = None
    for read in (json.loads, ast.literal_eval) if cell.startswith("[") else ():
        try:
            records = read(cell)
            break
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    is_list = isinstance(records, list) and records and all(isinstance(r, dict) for r in records)
    if not (
        is_list
        and all({"role", "content"} <= r.keys() or {"from", "value"} <= r.keys() for r in records)
    ):
        if must_be_chat:
            raise ValueError("expected a chat, which is a list of turns with a role and a content")
        return None
    turns = [_turn(record) for record in records]
    return [turn for turn in turns if turn["content"]]


def _turn(record: dict[str, Any]) -> dict[str, str]:
    role = str(record.get("role") or record.get("from")).strip().lower()
    content = record.get("content") or record.get("value") or ""
    if role not in _ROLES:
        raise ValueError(f"it has the role {role[:40]!r}; expected user, assistant or system")
    if isinstance(content, list):
        if not all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            raise ValueError("a turn has a part that is no text")
        content = "".join(part["text"] for part in content)
    return {"role": _ROLES[role], "content": tidy_text(str(content)).strip()}
