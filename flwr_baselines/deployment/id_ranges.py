"""Parses and formats sets of client ids, such as 0-9,15."""

import re
from collections.abc import Iterable
from itertools import groupby

from flwr_baselines.errors import InputError

MOST_PER_PROCESS = 1000


def parse_ids(text: str, option: str = "--id") -> list[int]:
    ids: set[int] = set()
    for piece in text.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", piece)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span:
            raise InputError(
                f"{option} {text}: expected a number, a range or a list, such as 0-9,15"
            )
        ids.update(span[: MOST_PER_PROCESS + 1])
    if len(ids) > MOST_PER_PROCESS:
        raise InputError(f"{option} {text}: one process hosts at most {MOST_PER_PROCESS:,} clients")
    return sorted(ids)


def format_ids(ids: Iterable[int]) -> str:
    pieces = []
    for _, pairs in groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0]):
        run = [client_id for _, client_id in pairs]
        pieces.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ",".join(pieces)
