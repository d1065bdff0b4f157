"""Recognises the names of classes and splits, however people spell them."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from flwr_baselines.config.tables import split_named
from flwr_baselines.datasets.common import rules
from flwr_baselines.host.terminal import readable


def split_of(name: str) -> str | None:
    if rules.are_first() and name.lower() not in ("train", "val", "valid", "validation", "test"):
        return None
    return split_named(name)


def class_name(name: str) -> str:
    """Normalises a class name: joins accents that macOS stores apart, and strips outer spaces."""
    if rules.are_first():
        return name
    return unicodedata.normalize("NFC", readable(name)).strip() or name


def in_class_order(names: Iterable[str]) -> list[str]:
    """Sorts distinct names alphabetically, or by value if all are numbers, so 10 follows 9."""
    ordered = sorted(set(names))
    try:
        return sorted(ordered, key=int)
    except ValueError:
        return ordered


def positions_in(classes: Sequence[str], names: Iterable[str]) -> list[int]:
    """Returns each name's index in `classes`, which `unify` must have made from these names."""
    exact = {name: label for label, name in enumerate(classes)}
    in_any_case = {name.casefold(): label for name, label in exact.items()}
    return [exact.get(name, in_any_case[name.casefold()]) for name in names]


def unify(parties: Sequence[Collection[str]]) -> tuple[dict[str, str], list[str]]:
    """Maps each party's names to common classes. Returns that mapping, and warnings.

    Names that differ only in letter case are one class, unless one party has both: a dataset of
    letters has a and A. Either way there is a warning.
    """
    meaning = {name: name for own in parties for name in own}
    alike, notes = defaultdict(list), []
    for name in () if rules.are_first() else sorted(meaning):
        alike[name.casefold()].append(name)
    apart = [n for n in alike.values() if any(len({*n} & {*own}) > 1 for own in parties)]
    if apart:
        notes.append(
            f"{' and '.join(apart[0])} differ only in letter case, and are separate classes; "
            "rename them if they are one."
        )
    for names in (n for n in alike.values() if len(n) > 1 and n not in apart):
        meaning |= dict.fromkeys(names, names[-1])
        notes.append(f"The sites' {' and '.join(names)} are read as one class, {names[-1]}.")
    if not (apart or rules.are_first()) and (similar := lookalikes(set(meaning.values()))):
        notes.append(f"The classes {similar} are spelt almost alike, but are not one class.")
    return meaning, notes


def lookalikes(names: Iterable[str]) -> str | None:
    """Finds names that differ only in letter case, character width or punctuation at the ends."""
    spellings = defaultdict(list)
    for name in sorted(names):
        spellings[unicodedata.normalize("NFKC", name).casefold().strip(".,;: ")].append(name)
    return next((" and ".join(own) for own in spellings.values() if len(own) > 1), None)
