"""Tokenises chats, with labels for the assistant's responses only.

The template is rendered with a marker in place of each response. That shows where the responses
lie in any template, and which token ends them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_baselines.datasets.common.encoding import PADDING, Profile
from flwr_baselines.datasets.text.tokens import CHARACTERS, Texts, Tokens, padded
from flwr_baselines.errors import KeyProblem

Turn = dict[str, str]
"""One turn of a chat, with the keys `role` and `content`."""
Chat = list[Turn]

USER, ASSISTANT, SYSTEM = "user", "assistant", "system"
_MARKER = "\ue001"
_PLAIN_HEADINGS = {SYSTEM: "", ASSISTANT: "### Response:\n"}
_CHATS_AT_ONCE = 1000
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<form>.*?)\1\s*\)""")
_FIXED_DATE = date(2024, 7, 26)


class UnfitChat(ValueError):
    """The chat template refuses the chat with the index `place`."""

    def __init__(self, place: int, cause: str) -> None:
        super().__init__(cause)
        self.place = place


@dataclass(frozen=True)
class TokenisedChats:
    """`labels[i, t]` is the token after `inputs[i, t]` if that is part of a response, else −1."""

    inputs: Tokens
    labels: NDArray[np.int64]
    is_cut: NDArray[np.bool_]
    tokenizer: "ChatTokenizer"

    def at(self, rows: NDArray[np.bool_]) -> "TokenisedChats":
        return replace(
            self, inputs=self.inputs[rows], labels=self.labels[rows], is_cut=self.is_cut[rows]
        )

    def profile(self) -> Profile:
        found = self.tokenizer.texts.profile(np.empty(0, bool), wanted="response")
        return replace(found, end_token=self.tokenizer.end_token)


class ChatTokenizer:
    def __init__(self, texts: Texts) -> None:
        if texts.tokenizer == CHARACTERS:
            problem = "instruction tuning needs a tokenizer; name one here, or take an hf: model"
            raise KeyProblem("data.tokenizer", problem)
        self.texts, self._library = texts, texts.library
        self.window = texts.window or texts.limit
        self.has_template = bool(self._library.chat_template)
        if not self._library.is_fast:
            problem = (
                f"{texts.tokenizer} cannot say where its tokens lie in a text; take a fast one"
            )
            raise KeyProblem("data.tokenizer", problem)

    @cached_property
    def end_token(self) -> int:
        return int(self._library.convert_tokens_to_ids(self._ending[0].strip()))

    def for_training(self, chats: Sequence[Chat]) -> TokenisedChats:
        """Tokenises each chat up to the end of its last response, cut to the window."""
        inputs, labels, is_cut = [], [], []
        for start in range(0, len(chats), _CHATS_AT_ONCE):
            for tokens, counts in self._tokenise(chats[start : start + _CHATS_AT_ONCE], start):
                is_cut.append(len(tokens) - 1 > self.window)
                inputs.append(tokens[:-1][: self.window])
                labels.append(np.where(counts, tokens, PADDING)[1:][: self.window])
        wide = padded(labels).astype(np.int64)
        return TokenisedChats(padded(inputs), wide, np.array(is_cut, bool), self)

    def prompts(self, chats: Sequence[Chat]) -> list[Tokens]:
        """Returns the tokens before each chat's last response, or before its missing response."""
        answered = [
            chat if chat[-1]["role"] == ASSISTANT else [*chat, {"role": ASSISTANT, "content": "A"}]
            for chat in chats
        ]
        each = self._tokenise(answered, 0)
        return [tokens[: np.flatnonzero(~counts)[-1] + 1] for tokens, counts in each]

    def _tokenise(
        self, chats: Sequence[Chat], first: int
    ) -> list[tuple[Tokens, NDArray[np.bool_]]]:
        """Each chat's tokens, and whether each of those counts in the loss."""
        laid_out = []
        for place, chat in enumerate(chats, first):
            try:
                laid_out.append(self._text_and_responses(chat))
            except KeyProblem:
                raise
            except Exception as error:  # A template raises what it likes.
                raise UnfitChat(place, f"the chat template refuses it ({error})") from None
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        found = self._library([text for text, _ in laid_out], **options)
        each = zip(found["input_ids"], found["offset_mapping"], laid_out, strict=True)
        return [_with_mask(tokens, offsets, spans) for tokens, offsets, (_, spans) in each]

    def _text_and_responses(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        """Renders a chat. Returns the text, and the span of each response with its end token."""
        responses = [turn["content"] for turn in chat if turn["role"] == ASSISTANT]
        text, *after = self._around_responses(chat)
        (ending, is_in_template), spans = self._ending, []
        for response, following in zip(responses, after, strict=True):
            spans.append((len(text), len(text) + len(response) + len(ending)))
            text += response + (following if is_in_template else ending + following)
        return text[: spans[-1][1]], spans

    def _around_responses(self, chat: Chat) -> list[str]:
        marked = [
            {
                **turn,
                "content": _MARKER
                if turn["role"] == ASSISTANT
                else turn["content"].replace(_MARKER, ""),
            }
            for turn in chat
        ]
        if self.has_template:
            text = self._library.apply_chat_template(
                marked, tokenize=False, chat_template=self._template
            )
        else:
            text = self._start + "\n\n".join(
                _PLAIN_HEADINGS.get(turn["role"], "### Instruction:\n") + turn["content"]
                for turn in marked
            )
        pieces: list[str] = text.split(_MARKER)
        return pieces

    @cached_property
    def _template(self) -> str:
        """The tokenizer's template with a fixed date in place of today's, so that runs repeat."""

        def fixed(call: re.Match[str]) -> str:
            return repr(_FIXED_DATE.strftime(call["form"]))

        return _TODAY.sub(fixed, self._library.get_chat_template())

    @cached_property
    def _start(self) -> str:
        token = self.texts.start_token()
        return "" if token is None else str(self._library.convert_ids_to_tokens(token))

    @cached_property
    def _ending(self) -> tuple[str, bool]:
        """The text of the end token with any space before it, and whether the template has it."""
        probe = [{"role": USER, "content": "Q"}, {"role": ASSISTANT, "content": "A"}]
        after = self._around_responses(probe)[-1]
        special: Any = {*self._library.all_special_tokens, *self._library.get_added_vocab()}
        for token in sorted((each for each in special if each.strip()), key=len, reverse=True):
            if found := re.match(rf"\s*{re.escape(token)}", after):
                return found[0], True
        if (token := self._library.eos_token or self._library.sep_token) is None:
            problem = f"{self.texts.tokenizer} has no end token, so an answer could never stop"
            raise KeyProblem("data.tokenizer", problem)
        return str(token), False


def _with_mask(
    tokens: list[int], offsets: list[tuple[int, int]], spans: list[tuple[int, int]]
) -> tuple[Tokens, NDArray[np.bool_]]:
    """Returns the tokens and their loss mask. A token counts if it ends inside a response."""
    ends, counts = np.array(offsets)[:, 1], np.zeros(len(tokens), bool)
    for start, end in spans:
        counts |= (ends > start) & (ends <= end)
    return np.array(tokens, np.int32), counts
