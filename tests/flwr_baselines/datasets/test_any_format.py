"""A random table in every format and dialect: it reads back as itself, or is refused."""

import csv
import io
import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from flwr_baselines import InputError
from flwr_baselines.datasets.common.dataset import Format
from flwr_baselines.datasets.tables.cells import Dialect, Part
from flwr_baselines.datasets.tables.files import read_sheet
from flwr_baselines.datasets.tables.roles import Roles, to_records

TABLES = 150
WORDS = [
    *("plain", "two words", "a,b", "a;b", "a|b", "it's", 'say "hi" now', '"open', 'inch 27"'),
    *(
        "négatif",
        "straße",
        "€uro",
        "50%ish",
        "back\\slash",
        "#hash",
        "label",
        "x=1",
        "a\tb",
        "a\nb",
    ),
]
NUMBERS = [
    lambda rng: rng.randint(-50, 50),
    lambda rng: rng.choice([rng.randint(1, 999), rng.randint(1000, 99_999)]),
    lambda rng: round(rng.uniform(-5, 5), 2),
    lambda rng: round(rng.uniform(1, 9), 3),
    lambda rng: rng.uniform(1, 9) * 10.0 ** rng.randint(-12, 12),
]


def random_table(rng):
    count, columns = rng.randint(3, 12), {}
    for place in range(rng.randint(1, 3)):
        draw = rng.choice(NUMBERS)
        columns[f"n{place}"] = [
            draw(rng) if k < 2 or rng.random() > 0.2 else None for k in range(count)
        ]
    for name in ["label", "words"][: rng.randint(1, 2)]:
        columns[name] = [rng.choice(own) for own in [rng.sample(WORDS, 3)] * count]
    return {name: columns[name] for name in rng.sample(list(columns), len(columns))}


def records_of(table):
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def as_delimited(table, rng):
    delimiter = rng.choice(",;\t|")
    decimal = rng.choice(".,") if delimiter in ";\t" else "."
    # Between commas, 1.445 is a fraction by rule. Elsewhere thousands may be grouped.
    group = rng.choice(["", ".,".replace(decimal, "")])

    def cell(value):
        if value is None:
            return missing
        if isinstance(value, str):
            return value
        return (
            (f"{value:_}" if abs(value) >= 1 else repr(value))
            .replace(".", decimal)
            .replace("_", group)
        )

    missing = rng.choice(["", "NA", "?", "n.a."])
    rows = [list(table), *([*map(cell, row.values())] for row in records_of(table))]
    text, end = io.StringIO(newline=""), rng.choice(["\n", "\r\n"])
    if rng.random() < 0.2:
        text.write(f"Results of 2024{end}{end}")
    is_plain = not any({"\t", "\n"} & set(each) for row in rows for each in row)
    if delimiter == "\t" and is_plain and rng.random() < 0.5:
        text.writelines("\t".join(row) + end for row in rows)
    else:
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=end).writerows(rows)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    Path("t.csv").write_bytes(text.getvalue().encode(encoding))
    return "t.csv"


def as_json(table, rng):
    rows, options = records_of(table), {"ensure_ascii": rng.random() < 0.5}
    lines = "\n".join(json.dumps(row, **options) for row in rows)
    Path("t.json").write_text(rng.choice([lines, json.dumps(rows, indent=1, **options)]), "utf-8")
    return "t.json"


def as_parquet(table, rng):
    pq.write_table(pa.table(table), "t.parquet", row_group_size=rng.choice([2, 100]))
    return "t.parquet"


def as_workbook(table, rng):
    book = openpyxl.Workbook()
    for row in [["A title"], []] * rng.randint(0, 1) + [list(table)]:
        book.active.append(row)
    for row in records_of(table):
        book.active.append(list(row.values()))
    book.save("t.xlsx")
    return "t.xlsx"


def read_back(name):
    sheet = read_sheet(Path(name), Dialect(named=["label"]))
    records = to_records([Part(sheet)], Roles(target="label"), Format(), one_site=False)
    return {name: column.cells() for name, column in records.columns.items()}


def is_same(found, table):
    """Runs of white space in a name count as one space, and an input's letter case not at all."""
    if found.keys() != table.keys():
        return False
    for name, cells in table.items():
        if name.startswith("n"):
            wanted = np.array(cells, float)
            same_form = found[name].dtype == float and found[name].shape == wanted.shape
            if not (same_form and np.allclose(found[name], wanted, 1e-14, 0, equal_nan=True)):
                return False
        elif [str(f).casefold() for f in found[name]] != [
            " ".join(c.casefold().split()) for c in cells
        ]:
            return False
    return True


def test_no_file_reads_as_another_table():
    outcomes = Counter()
    for seed in range(TABLES):
        table = random_table(rng := random.Random(seed))
        for save in (*[as_delimited] * 5, as_json, as_parquet, as_workbook):
            try:
                found = read_back(name := save(table, rng))
            except InputError as error:
                assert save is as_delimited, "a file that states its types is never ambiguous"
                is_ambiguous = "set data.decimal" in str(error)
                assert is_ambiguous, error
                outcomes["refused"] += 1
                continue
            assert is_same(found, table), (seed, Path(name).read_bytes()[:600], found)
            outcomes["read"] += 1
    assert outcomes["read"] > 10 * outcomes["refused"] > 0
