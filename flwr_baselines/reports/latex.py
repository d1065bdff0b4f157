"""A table as LaTeX that needs only booktabs. It is plain ASCII, so that any engine compiles it."""

import logging
import unicodedata
from collections.abc import Collection

from flwr_baselines.reports.formats import Cells
from flwr_baselines.reports.naming import MATH

_log = logging.getLogger(__name__)

_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
_NAMES = {char: unicodedata.name(char).split()[-1].replace("LAMDA", "LAMBDA") for char in _GREEK}
_LETTERS = dict(
    zip("ßøØæÆœŒłŁı", ["ss", "o", "O", "ae", "AE", "oe", "OE", "l", "L", "i"], strict=True)
)
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{c: rf"$\{name.lower() if c.islower() else name.title()}$" for c, name in _NAMES.items()},
    **{char: rf"{{\{name}}}" for char, name in _LETTERS.items()},
    **{"µ": r"$\mu$", "≤": r"$\leq$", "≥": r"$\geq$", "→": r"$\to$", "−": "$-$", "—": "---"},
    **{"±": r"$\pm$", "×": r"$\times$", "–": "--", "†": r"$^\dagger$", MATH: "$"},
}


def to_latex(cells: Cells, bold: Collection[tuple[int, int]] = (), legend: str = "") -> str:
    lacking = {char for row in cells for cell in row for char in cell if _spelt(char) is None}
    if lacking:
        _log.warning(
            "results.tex has code points for %s, which LaTeX lacks.", "".join(sorted(lacking)[:20])
        )
    spelt = [list(map(_escaped, row)) for row in cells]
    for row, column in bold:
        spelt[row][column] = rf"\textbf{{{spelt[row][column]}}}"
    head, *body = (" & ".join(row) + r" \\" for row in spelt)
    columns = "l" + "r" * (len(cells[0]) - 1)
    lines = [r"% Needs \usepackage{booktabs}", rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
    lines[1:1] = [f"% {_escaped(legend)}"] if legend else []
    return "\n".join([*lines, head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def _escaped(text: str) -> str:
    """Escape text for LaTeX. The parts between `MATH` marks are typeset as mathematics."""
    parts = enumerate(text.split(MATH))
    return "$".join("".join(map(_in_math if k % 2 else _in_text, part)) for k, part in parts)


def _in_text(char: str) -> str:
    return _spelt(char) or f"(U+{ord(char):04X})"


def _in_math(char: str) -> str:
    return char if char.isascii() else rf"\mbox{{{_in_text(char)}}}"


def _spelt(char: str) -> str | None:
    if char in _LATEX or char.isascii():
        return _LATEX.get(char, char)
    letter, *marks = list(unicodedata.normalize("NFD", char))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return rf"\{_ACCENTS[marks[0]]}{{{letter}}}"
    return None
