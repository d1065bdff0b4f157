"""The docs' page of what combines, written from the compatibility table by `make reference`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from clients.compatibility.table import REFUSED_BY_TOPIC, STAYS_OFF, Conflict

PAGE = "docs/reference/compatibility.md"
_INTRODUCTION = """\
# What combines

Methods, their parts, tasks, privacy, compression, attacks and the clock all combine, except for
the pairs on this page. Such a pair is refused before any training, with the reason that is given
here. A method may also need a certain model, as FedBN needs norm layers, and its message says so.

Your own class joins these rules by
[the traits that it declares](../how-to/extending.md#declare-traits).
`make reference` writes this page from `clients/compatibility/table.py`.
"""
_SPEED = """\
## Options for speed that stay off

The run goes on without the option, and a warning gives the reason.
[Speed](../how-to/speed.md#when-an-option-cannot-be-used) has the reasons that lie in the machine.
"""


def compatibility_page() -> str:
    parts = [_INTRODUCTION]
    for topic, conflicts in REFUSED_BY_TOPIC.items():
        parts += [f"## {topic}\n", _listed(conflicts)]
    return "\n".join([*parts, _SPEED, _listed(STAYS_OFF)])


def _listed(conflicts: Sequence[Conflict]) -> str:
    entries = []
    for conflict in conflicts:
        reason = conflict.explain("A", "B")
        entries.append(
            f"- **A:** {conflict.first.value}.\\\n"
            f"  **B:** {conflict.second.value}.\\\n"
            f"  **Reason:** {reason}.\n"
        )
    return "\n".join(entries)


if __name__ == "__main__":
    Path(sys.argv[1], PAGE).write_text(compatibility_page(), "utf-8")
