"""Turns texts into rows of tokens: characters, or the tokens of a Hugging Face tokenizer."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_baselines import registry
from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.account import Guess
from flwr_baselines.datasets.common.encoding import PADDING, Encoding, Profile
from flwr_baselines.errors import KeyProblem
from flwr_baselines.host import extras

Tokens = NDArray[np.int32]

CHARACTERS = "characters"
_WINDOW, _LONGEST = 80, 512
_END = "\n"
_TEXTS_AT_ONCE = 10_000
_MANY_UNKNOWN = 0.1


@dataclass(frozen=True)
class Texts:
    texts: NDArray[Any]
    tokenizer: str = CHARACTERS
    window: int | None = None

    def profile(self, training: NDArray[np.bool_], **others: Any) -> Profile:
        if self.tokenizer == CHARACTERS:
            alphabet = "".join(sorted({_END}.union(*self.texts[training])))
            return Profile("characters", alphabet=alphabet, dtype="int32", **others)
        own = self.library
        pad = own.pad_token_id if own.pad_token_id is not None else own.eos_token_id or 0
        return Profile("tokens", vocabulary=len(own), pad_token=pad, dtype="int32", **others)

    def with_texts(self, texts: NDArray[Any]) -> "Texts":
        """Returns a copy with other texts that reuses the loaded tokenizer."""
        other = replace(self, texts=texts)
        if self.tokenizer != CHARACTERS:
            vars(other)["library"] = self.library
        return other

    def longest(self, encoding: Encoding) -> int:
        """Returns the most tokens that an example may have."""
        is_short = self.tokenizer == CHARACTERS or encoding.targets == "token"
        return self.window or (_WINDOW if is_short else self.limit)

    def endings(self, encoding: Encoding) -> Tokens:
        """Returns the last window of each text, for a model to continue from."""
        first = [] if (start := self.start_token()) is None else [start]
        room = max(self.longest(encoding) - len(first), 1)
        rows = self._tokens(self.texts, encoding, special=False)
        # An empty text becomes the end token, which is what precedes any new text.
        rows = [row if len(row) else self._end(encoding) for row in rows]
        return padded([np.array([*first, *row[-room:]], np.int32) for row in rows])

    def each_alone(self, encoding: Encoding) -> tuple[Tokens, int]:
        """Returns one padded row of tokens for each text, and how many texts were cut."""
        window = self.longest(encoding)
        rows = self._tokens(self.texts, encoding)
        long = [index for index, row in enumerate(rows) if len(row) > window]
        for index, row in zip(long, self._tokens(self.texts[long], encoding, window), strict=True):
            rows[index] = row
        return padded(rows), len(long)

    def in_windows(
        self, groups: Sequence[NDArray[Any]], encoding: Encoding
    ) -> tuple[Tokens, NDArray[np.int64], list[int]]:
        """Joins each group's texts and cuts them into windows.

        Returns the inputs, their next tokens, and each group's number of windows. Every text is
        followed by an end token, so even the shortest gives a window. If the tokenizer has a start
        token, every window begins with it.
        """
        window = self.window or _WINDOW
        rows, end = self._tokens(self.texts, encoding, special=False), self._end(encoding)
        first_token = self.start_token()
        inputs, labels, counts = list[Tokens](), list[Tokens](), []
        for group in groups:
            joined = np.concatenate([part for index in group for part in (rows[index], end)])
            if first_token is None:
                starts = range(0, len(joined) - 1, window)
                inputs += [joined[:-1][start : start + window] for start in starts]
                labels += [joined[1:][start : start + window] for start in starts]
            else:
                starts = range(0, len(joined), window)
                labels += (own := [joined[start : start + window] for start in starts])
                inputs += [np.insert(following[:-1], 0, first_token) for following in own]
            counts.append(len(starts))
        return padded(inputs), padded(labels).astype(np.int64), counts

    def doubts(self, splits: Sequence[Tokens]) -> list[str]:
        """A warning if many tokens of a split are unknown."""
        unknown = 1 if self.tokenizer == CHARACTERS else self.library.unk_token_id
        if self.tokenizer != CHARACTERS and unknown == self.library.eos_token_id:
            return []  # Such a tokenizer has a token for every byte.
        share = max(np.count_nonzero(own == unknown) / max((own >= 0).sum(), 1) for own in splits)
        if share < _MANY_UNKNOWN:
            return []
        return [f"{share:.0%} of the tokens are unknown to the tokenizer; see data.tokenizer."]

    def guesses(self, longest: int) -> list[Guess]:
        guesses = [Guess(f"Texts are read as tokens of: {self.tokenizer}", "data.tokenizer")]
        if self.window is None:
            guesses.append(Guess(f"An example has up to {longest:,} tokens", "data.window"))
        return guesses

    def shown(self, tokens: Tokens, encoding: Encoding) -> dict[str, Any]:
        """Returns an example's tokens and their decoded text."""
        real = tokens[tokens >= 0].tolist()
        if self.tokenizer == CHARACTERS:
            text = "".join(f"\ufffd\ufffd{encoding.alphabet}"[token] for token in real)
        else:
            text = self.library.decode(real)
        return {"text": text, "tokens": real}

    def decode(self, tokens: Sequence[int]) -> str:
        """Decodes tokens to text, skipping ids beyond the vocabulary, which a model may output."""
        known = [token for token in tokens if token < len(self.library)]
        return str(self.library.decode(known)).strip()

    def save_tokenizer(self, folder: Path) -> None:
        self.library.save_pretrained(folder)

    def start_token(self) -> int | None:
        """Returns the token that the tokenizer puts before a text, if any."""
        if self.tokenizer == CHARACTERS or rules.are_before_third():
            return None
        plain, marked = (
            self.library("a", add_special_tokens=s)["input_ids"] for s in (False, True)
        )
        return int(marked[0]) if marked[:1] != plain[:1] else None

    def _tokens(
        self, texts: Any, encoding: Encoding, most: int | None = None, special: bool = True
    ) -> list[Tokens]:
        if self.tokenizer == CHARACTERS:
            known = _code_points(encoding.alphabet)
            table = np.ones(0x110000, np.int32)
            table[known] = 2 + np.arange(len(known))
            return [table[_code_points(text[:most])] for text in texts]
        options = {"truncation": bool(most), "max_length": most, "add_special_tokens": special}
        found = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = list(texts[start : start + _TEXTS_AT_ONCE])
            found += self.library(some, verbose=False, **options)["input_ids"]
        # A text of nothing but control characters must not become an empty sequence.
        return [np.array(ids or [encoding.pad_token], np.int32) for ids in found]

    def _end(self, encoding: Encoding) -> Tokens:
        if self.tokenizer != CHARACTERS:
            for token in (self.library.eos_token_id, self.library.sep_token_id):
                if token is not None:
                    return np.array([token], np.int32)
        return self._tokens([_END], encoding, special=False)[0]

    @property
    def limit(self) -> int:
        return int(min(self.library.model_max_length, _LONGEST))

    @cached_property
    def library(self) -> Any:
        transformers = extras.require("transformers", "data.tokenizer")
        name = self.tokenizer.removeprefix(registry.HUB)
        try:
            own = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # The hub's client fails in many ways.
            cause = str(error).strip().partition("\n")[0]
            problem = f"there is no tokenizer that can be loaded in {name} ({cause})"
            raise KeyProblem("data.tokenizer", problem) from None
        if len(own) <= len(own.all_special_ids) + 1 and not rules.are_before_third():
            problem = (
                f"there is no tokenizer in {name}, so every word would be unknown; save it there "
                "with tokenizer.save_pretrained, or name it here"
            )
            raise KeyProblem("data.tokenizer", problem)
        if (self.window or 0) > own.model_max_length:
            raise KeyProblem("data.window", f"{name} takes at most {own.model_max_length} tokens")
        return own


def tidy_text(text: str) -> str:
    """Normalises line ends and Unicode, so a text is the same whichever system saved it."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n"))


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def padded(rows: Sequence[Tokens]) -> Tokens:
    filled = np.full((len(rows), max([1, *map(len, rows)])), PADDING, np.int32)
    for place, row in zip(filled, rows, strict=True):
        place[: len(row)] = row
    return filled
