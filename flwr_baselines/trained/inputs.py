"""Raw inputs of any form, turned piece by piece into the arrays that the run trained on."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from flwr_baselines.config.schema import DataConfig
from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.images.listing import files_under, image_endings
from flwr_baselines.datasets.records import as_matrix, blamed_on_source
from flwr_baselines.datasets.text.chats import USER, Chat, ChatTokenizer, UnfitChat
from flwr_baselines.datasets.text.tokens import CHARACTERS, Texts, padded, tidy_text
from flwr_baselines.errors import InputError
from flwr_baselines.host import extras
from flwr_baselines.trained.arrays import arrays_in_file, as_given, columns_of_matrix, from_pixels
from flwr_baselines.trained.description import Description
from flwr_baselines.trained.images import as_image_file, decoded

_log = logging.getLogger(__name__)

_VALUES_AT_ONCE = 2**21
_MOST_ROWS_AT_ONCE = 10_000


@dataclass(frozen=True)
class Piece:
    raw: NDArray[Any]
    """The inputs, in the form of a dataset's `x_train`."""
    places: Mapping[str, Sequence[Any]]
    """Columns that say where each input came from: its `row`, or its `file`."""
    sizes: Sequence[tuple[int, int]] = ()
    """For images that came as files, their height and width before resizing."""
    texts: NDArray[Any] = field(default_factory=lambda: np.empty(0, object))
    chats: Sequence[Chat] = ()
    """The whole chats, for prompts that came with their responses."""

    def at(self, rows: slice) -> "Piece":
        raw, places = self.raw[rows], {name: own[rows] for name, own in self.places.items()}
        if len(texts := self.texts[rows]):
            raw = raw[:, : (raw >= 0).sum(1).max()]
        return Piece(raw, places, self.sizes[rows], texts, self.chats[rows])


def tokenizer_in(hub_files: Path, keys: DataConfig) -> Texts:
    """The run's tokenizer, from the copy in the run folder if there is one."""
    kept = hub_files / "tokenizer"
    name = str(kept) if kept.is_dir() else keys.tokenizer or CHARACTERS
    return Texts(np.empty(0, object), name, keys.window)


class InputReader:
    def __init__(self, description: Description, keys: DataConfig, hub_files: Path) -> None:
        self.preprocessing, self.keys = description.preprocessing, keys
        self._rules, self._kind = description.data_rules, description.preprocessing.input_kind
        self.texts, encoding = tokenizer_in(hub_files, keys), self.preprocessing.encoding
        self.chats = (
            ChatTokenizer(self.texts) if encoding and encoding.targets == "response" else None
        )
        values = max(self.preprocessing.sample(1).size, 1)
        self._rows_at_once = min(max(_VALUES_AT_ONCE // values, 1), _MOST_ROWS_AT_ONCE)
        self._told: set[str] = set()

    def pieces(self, inputs: Any) -> Iterator[Piece]:
        """Yield the inputs in pieces, so that only one piece is in memory at a time."""
        self._told.clear()
        with rules.following(self._rules):
            is_path = isinstance(inputs, str | os.PathLike)
            pieces = self._in_path(Path(inputs).expanduser()) if is_path else self._given(inputs)
        while True:
            with rules.following(self._rules):
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece

    def token_as_text(self, token: int) -> str:
        encoding = self.preprocessing.encoding
        if encoding is None or not encoding.is_text:
            return str(token)
        return str(
            self.texts.shown(np.array([min(token, encoding.vocabulary - 1)]), encoding)["text"]
        )

    def _in_path(self, path: Path) -> Iterator[Piece]:
        if not os.path.exists(path):  # noqa: PTH110 (unlike Path's, it takes a long text too)
            hint = "; give texts as a list" if self._kind in ("characters", "tokens") else ""
            raise InputError(f"there is no file or folder {str(path)[:200]}{hint}")
        if path.suffix.lower() in (".npz", ".npy"):
            return self._arrays(arrays_in_file(path), str(path))
        if self._kind == "given":
            raise InputError(
                f"this model was trained on ready-made tensors, so it cannot read {path}; give it "
                "such tensors, as arrays or in an npz file"
            )
        if path.is_dir() or path.suffix.lower() in image_endings():
            if self._kind != "pixels":
                raise InputError(f"{path} is no table, and this model does not take images")
            return self._images_in(path)
        if self._kind in ("characters", "tokens") and path.suffix.lower() == ".txt":
            return self._lines_in(path)
        return self._table(path)

    def _given(self, inputs: Any) -> Iterator[Piece]:
        if isinstance(inputs, np.ndarray | torch.Tensor) and not _holds_text(inputs):
            return self._arrays(inputs, "the input")
        if self._kind == "given":
            return self._arrays(inputs, "the input")
        is_table = isinstance(inputs, Mapping) or hasattr(inputs, "columns")
        listed = [] if is_table else list(inputs)
        if is_table or (listed and isinstance(listed[0], Mapping)):
            return self._table(listed or inputs)
        if self._kind == "pixels" and all(isinstance(i, str | Path | Image.Image) for i in listed):
            files = [as_image_file(each, number) for number, each in enumerate(listed, 1)]
            return self._images(files, {"row": range(1, len(files) + 1)})
        if self.chats and listed and all(isinstance(each, list) for each in listed):
            return self._table({self.keys.messages or "messages": listed}, are_chats=True)
        if self._kind in ("characters", "tokens"):
            if not all(isinstance(text, str) for text in listed):
                raise InputError("this model takes texts, so each input must be a string")
            return self._texts(iter(listed))
        return self._arrays(listed, "the input")

    def _table(self, table: Any, are_chats: bool = False) -> Iterator[Piece]:
        extras.require("pyarrow", "data.name")
        from flwr_baselines.trained import tables

        encoding, keys = self.preprocessing.encoding, self.keys
        if are_chats:
            keys = keys.model_copy(update={"prompt": None, "response": None})
        for sheet, folder in tables.pieces_of(table, keys, encoding, self._rows_at_once):
            rows = {"row": sheet.rows.tolist()}
            if sheet.notes:
                self._tell_once("the file", sheet.notes[0])
            if self._kind == "pixels":
                yield from self._images(tables.image_files(sheet, self.keys, folder), rows)
            elif self._kind == "columns":
                assert encoding is not None
                yield self._encoded(tables.input_columns(sheet, self.keys, encoding), rows)
            elif self.chats:
                yield self._prompts(*tables.chats_in(sheet, keys), rows)
            else:
                yield self._tokenised(tables.texts_in(sheet, self.keys), rows)

    def _encoded(self, columns: Mapping[str, Column], places: Mapping[str, Sequence[Any]]) -> Piece:
        encoding = self.preprocessing.encoding
        assert encoding is not None
        for name, known in encoding.categories.items():
            if strange := {*columns[name].as_names().present()} - {*known}:
                note = f"The model does not know {min(strange)!r} in the column {name}."
                self._tell_once(f"column {name}", f"{note} Such values count as missing.")
        if (blank := np.logical_and.reduce([column.lacks for column in columns.values()])).any():
            note = f"Row {places['row'][int(blank.argmax())]} has no value that the model takes."
            self._tell_once(
                "blank rows", f"{note} Such rows get the prediction for all values missing."
            )
        return Piece(as_matrix(columns, np.ones(len(places["row"]), bool), encoding), places)

    def _lines_in(self, path: Path) -> Iterator[Piece]:
        try:
            with path.open(encoding=self.keys.charset or "utf-8-sig") as file:
                yield from self._texts(line.removesuffix("\n") for line in file)
        except UnicodeError as error:
            raise InputError(f"{path} cannot be decoded ({error}); set data.charset") from None

    def _texts(self, texts: Iterator[str]) -> Iterator[Piece]:
        first = 1
        while some := list(islice(texts, self._rows_at_once)):
            tidied = np.array([tidy_text(text.strip()) for text in some], object)
            yield self._tokenised(tidied, {"row": range(first, first + len(some))})
            first += len(some)

    def _tokenised(self, texts: NDArray[Any], places: Mapping[str, Sequence[Any]]) -> Piece:
        encoding = self.preprocessing.encoding
        assert encoding is not None
        if self.chats:
            return self._prompts([[{"role": USER, "content": t}] for t in texts], False, places)
        own = self.texts.with_texts(texts)
        if encoding.targets == "token":
            return Piece(own.endings(encoding), places, texts=texts)
        tokens, cut = own.each_alone(encoding)
        if cut:
            self._tell_once(
                "cut", f"Long texts are cut to {tokens.shape[1]} tokens, as in training."
            )
        tokens[tokens[:, 0] < 0, 0] = encoding.pad_token  # An empty text is one token of padding.
        return Piece(tokens, places, texts=texts)

    def _prompts(
        self, chats: list[Chat], has_responses: bool, places: Mapping[str, Sequence[Any]]
    ) -> Piece:
        assert self.chats is not None
        try:
            prompts, window = self.chats.prompts(chats), self.chats.window
        except UnfitChat as error:
            raise InputError(f"row {places['row'][error.place]}: {error}") from None
        if max(map(len, prompts)) > window:
            self._tell_once("cut", f"Of a long prompt, the model gets the last {window} tokens.")
        tokens = padded([prompt[-window:] for prompt in prompts])
        return Piece(tokens, places, chats=chats if has_responses else ())

    def _images_in(self, path: Path) -> Iterator[Piece]:
        found, endings = files_under(path) if path.is_dir() else [path], image_endings()
        files = [file for file in found if file.suffix.lower() in endings]
        if not files:
            raise InputError(f"{path} holds no images")
        if others := [file for file in found if file.suffix.lower() not in endings]:
            _log.warning(
                "Skipped %d files that are not images, such as %s.", len(others), others[0]
            )
        root = path if path.is_dir() else path.parent
        return self._images(files, {"file": [file.relative_to(root).as_posix() for file in files]})

    def _images(self, files: Sequence[Any], places: Mapping[str, Sequence[Any]]) -> Iterator[Piece]:
        for start in range(0, len(files), self._rows_at_once):
            some = slice(start, start + self._rows_at_once)
            pixels, sizes = decoded(files[some], self.preprocessing)
            yield Piece(pixels, {name: own[some] for name, own in places.items()}, sizes)

    def _arrays(self, given: Any, source: str) -> Iterator[Piece]:
        with blamed_on_source(source):
            if self._kind == "given":
                whole = as_given(given, self.preprocessing)
            elif self._kind == "pixels":
                whole = from_pixels(given, self.preprocessing)
            elif self._kind == "columns":
                columns = columns_of_matrix(given, self.preprocessing)
                count = len(next(iter(columns.values())).codes)
                whole = self._encoded(columns, {"row": range(1, count + 1)}).raw
            else:
                raise ValueError("it holds numbers, and this model takes texts")
        yield Piece(whole, {"row": range(1, len(whole) + 1)})

    def _tell_once(self, topic: str, warning: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            _log.warning("%s", warning)


def _holds_text(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.ndim == 1 and array.dtype.kind in "OU"
