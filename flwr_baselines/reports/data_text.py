"""A data summary as lines of text: in full for `inspect`, and in short at the start of a run."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from flwr_baselines.host.terminal import printable

_MOST_LISTED = 30
_LONGEST = 160
_DEALT = {
    "train": "to train on",
    "holdout": "held out",
    "personal_test": "in personal test shares",
    "server": "on the server",
    "not_dealt": "not dealt",
}


def short_form(summary: dict[str, Any]) -> str:
    rows, columns = summary["rows"], summary["columns"]
    facts = [f"{rows['used']:,} of {rows['read']:,} rows used"]
    if columns:
        inputs = sum(column["role"] == "input" for column in columns)
        facts.append(f"{inputs:,} of {len(columns):,} columns as inputs")
    if summary["classes"]:
        facts.append(f"{len(summary['classes']):,} classes")
    facts.append(f"{summary['examples']['test']:,} test examples")
    return f"Data: {', '.join(facts)}. `inspect` shows more."


def full_form(summary: dict[str, Any]) -> str:
    sections = {
        "Files": _files(summary["files"]),
        "Rows": _rows(summary["rows"]),
        "Columns": _table(
            [each["name"], each["role"], each["kind"] or each["reason"]]
            for each in summary["columns"]
        ),
        "Task": [summary["task"]],
        "Classes": _table(
            [each["name"], f"{each['train']:,} train", f"{each['test']:,} test"]
            for each in summary["classes"]
        ),
        "Examples": _examples(summary["examples"]) if "examples" in summary else [],
        "The first training examples, as the model gets them": _samples(summary["first_examples"]),
        "Pretrained tensors": _pretrained(summary.get("pretrained")),
        "Guesses, each with the key that overrides it": _table(
            [each["key"], each["text"]] for each in summary["guesses"]
        ),
        "Warnings": summary["warnings"],
    }
    lines = []
    for title, own in sections.items():
        if body := [f"  {printable(line)}" for line in own]:
            lines += [title, *body, ""]
    return "\n".join(lines).rstrip()


def _table(rows: Iterable[Sequence[str]]) -> list[str]:
    every = list(rows)
    shown = [[_cut(cell) for cell in row] for row in every[:_MOST_LISTED]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    if len(every) > len(shown):
        lines.append(f"and {len(every) - len(shown):,} more; --json lists all")
    return lines


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 1]}…"


def _files(files: list[dict[str, Any]]) -> list[str]:
    def detail(file: dict[str, Any]) -> str:
        rows = f"{file['rows']:,} rows" if file["rows"] else ""
        return str(
            file["reason"] or (f"{rows} of the site {file['site']}" if file["site"] else rows)
        )

    return _table([file["path"], file["role"], detail(file)] for file in files)


def _rows(rows: dict[str, Any]) -> Iterator[str]:
    yield f"{rows['read']:,} read, {rows['used']:,} used"
    for each in rows["left_out"]:
        yield f"{each['rows']:,} left out: {each['reason']}"


def _examples(counts: dict[str, int]) -> Iterator[str]:
    dealt = (f"{counts[name]:,} {words}" for name, words in _DEALT.items() if counts[name])
    yield f"{counts['clients']:,} clients: {', '.join(dealt)}"
    yield f"{counts['test']:,} in the test set"


def _samples(examples: list[dict[str, Any]]) -> Iterator[str]:
    for number, example in enumerate(examples, 1):
        for name, start in (("input", f"{number}."), ("target", "  ")):
            yield f"{start} {name:<6}  {_cut(json.dumps(example[name], ensure_ascii=False))}"


def _pretrained(account: dict[str, Any] | None) -> Iterator[str]:
    if account:
        yield f"{account['loaded']:,} loaded from {account['source']}"
        for kind, verdict in (("new", "start at random"), ("unused", "are not used")):
            for reason in dict.fromkeys(account[kind].values()):
                names = [name for name, own in account[kind].items() if own == reason]
                yield f"{len(names):,} {verdict}, such as {names[0]}: {reason}"
