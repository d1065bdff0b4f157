import json
import os
import re
import sys
from pathlib import Path

import made_up
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pictures import fill
from sklearn.preprocessing import StandardScaler

import flwr_baselines
from flwr_baselines import InputError
from flwr_baselines.assembly.building.data import DataSource, read_dataset

ROWS = made_up.patients(40)
COLUMNS = [*made_up.FEATURES, "level"]


def read(root, task="auto", **keys):
    data = {"name": "table", "root": root, "target": "level", "owner": "site", **keys}
    return read_dataset(DataSource.of(flwr_baselines.load_config({"data": data, "task": task})))


def clean(rows=ROWS):
    return made_up.write("clean.csv", rows, COLUMNS, lineterminator="\n")


def test_the_encoding_is_of_the_training_rows_alone():
    dataset = read(clean())
    training, x = dataset.uses == 0, dataset.arrays["x_train"]
    numbers = np.array([[row[n] or np.nan for n in ("age", "dose", "level")] for row in ROWS])
    expected = np.nan_to_num(StandardScaler().fit(numbers[training]).transform(numbers))
    np.testing.assert_allclose(np.hstack([x[:, :2], dataset.labels]), expected, atol=1e-6)
    assert x[:, 2:].tolist() == [[row["ward"] == ward for ward in "abc"] for row in ROWS]
    assert np.array_equal(dataset.arrays["x_test"], x[~training])
    assert np.bincount(dataset.arrays["owner"][~training]).tolist() == [2, 2, 2]

    wild = {"age": 10**6, "ward": "z", "level": -5.5}
    other = read(
        clean(
            [row | (wild if k in np.flatnonzero(~training) else {}) for k, row in enumerate(ROWS)]
        )
    )
    assert other.encoding == dataset.encoding
    assert np.array_equal(other.arrays["x_train"][training], x[training])


def german(text):
    return re.sub(r"(?<=;)(\d)(\d{3},)", r"\1.\2", text.replace(",", ";").replace(".", ","))


def quoted(text):
    return "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in text.split())


SAVED_AS = {
    "semicolons and decimal commas": lambda t: german(t).encode("cp1252"),
    "a byte-order mark": lambda t: t.replace("\n", "\r\n").encode("utf-8-sig"),
    "Unicode text": lambda t: t.replace(",", "\t").encode("utf-16"),
    "an old Mac": lambda t: t.replace("\n", "\r").encode(),
    "a title": lambda t: f'sep=,\n"Levels", 2024,,,\nlevel\n,,,,\n{t}'.encode(),
    "empty rows": lambda t: t.replace("\n", "\n,,,,\n \n").encode(),
    "empty columns": lambda t: t.replace("\n", ",,\n").encode(),
    "NA": lambda t: t.replace(",,", ",NA,").encode(),
    "question marks": lambda t: t.replace(",,", ",?,").encode(),
    "spaces": lambda t: t.replace(",", " , ").encode(),
    "quotation marks": lambda t: re.sub(r'"(\d)(\d{3}\.)', r'"\1,\2', quoted(t)).encode(),
    "capitals": lambda t: t.upper().encode(),
    "two files joined": lambda t: t.replace("\nsouth", f"\n{t.split()[0]}\nsouth", 1).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_as_spreadsheets_save_it_is_the_clean_one(form, caplog):
    expected = read(clean())
    Path("saved.csv").write_bytes(SAVED_AS[form](Path("clean.csv").read_text()))
    assert read("saved.csv").sha256 == expected.sha256 and not caplog.text


def test_parquet_and_json_lines_are_the_clean_one():
    typed = [{name: row[name] or None for name in COLUMNS} for row in ROWS]
    pq.write_table(pa.Table.from_pylist(typed), "t.parquet", row_group_size=7)
    Path("t.jsonl").write_text("\n".join(map(json.dumps, typed)) + "\n\n", "utf-8-sig")
    assert read("t.parquet").sha256 == read("t.jsonl").sha256 == read(clean()).sha256


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("site,age,level\na,1,2\n\na,2,3\na,1O,4", r"t.csv, row 5, column age: '1O' is no number"),
        ("site,age,level\na,1,2\na,2,3\na,inf,4", r"row 4, column age: 'inf' is no number"),
        ("site,age,level\na,1,2\na,1,2,3", "row 3: has 4 cells, and the header 3"),
        ('site,age,level\na,1,2\na,"1,2\na,1,2', "row 3: its quotation marks do not match"),
        ("site;age;level\na;1.234;2\na;12;3", r"row 2, column age: 1.234 could be .* data.decimal"),
        ("site,age,level\na,1,2\n,1,2", "row 3, column site: is empty, so the row has no owner"),
        ("site,age,levels\na,1,2", r"has no column level; did you mean levels\?"),
        ("sites,age,level\na,1,2", r"data.owner: .* did you mean sites\?"),
        ("site,age,Age,level\na,1,2,3", "two columns named age"),
        ("site,level\na,1", "no column with values to learn from"),
        ("site,age,level\n", "has no rows"),
        ("", "is empty"),
        ("PK\x03\x04", "is an archive or a damaged workbook"),
        (
            "site,id,level\n" + "".join(f"a,p{k},1\n" for k in range(2000)),
            "id has 1,600 different .* data.ignore",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_fault_is_named_with_its_place(text, message):
    Path("t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read("t.csv")


def test_what_is_ambiguous_is_settled_by_a_key_or_by_the_other_columns():
    Path("t.csv").write_text("site;age;level\na;1.500;2\na;500;3")
    means = [read("t.csv", decimal=mark).encoding.numbers["age"][0] for mark in ("comma", "point")]
    Path("t.csv").write_text("site;age;level\na;1.500;2,5\na;500;3")
    assert means == [1000, 250.75] and read("t.csv").encoding.numbers["age"][0] == 1000
    assert read("t.csv", categorical="age").encoding.categories == {"age": ["1.500", "500"]}


def test_whatever_is_left_out_is_named(caplog):
    Path("t.csv").write_text(",site,age,note,level\n0,NA,1,,2.5\n1,NA,2,,?\n2,NA,3,,1\n3,NA,4")
    assert len(read("t.csv").labels) == 2
    for words in (
        "Column 1 of",
        "not used: note",
        "2 rows are left out",
        "row 3, column level",
        "such as row 5",
    ):
        assert words in caplog.text


@pytest.mark.parametrize(
    ("cells", "task", "targets", "outputs"),
    [
        (["b", "a", "b"], "auto", "class", ["a", "b"]),
        (["10", "2.0", "2"], "auto", "class", ["2", "10"]),
        ([*range(30)], "auto", "class", [*map(str, range(30))]),
        ([*range(20, 50)], "auto", "standardised", ["level"]),
        ([0.5, 1, 0.5], "auto", "standardised", ["level"]),
        ([0.5, 1, 0.5], "classification", "class", ["0.5", "1"]),
        ([0, 1, 0], "regression", "standardised", ["level"]),
        (["b|a", "", "c; a"], "multilabel", "labels", ["a", "b", "c"]),
    ],
)
def test_the_task_follows_from_the_target_unless_it_is_stated(cells, task, targets, outputs):
    rows = [{"site": "a", "age": k, "level": cell} for k, cell in enumerate(cells)]
    dataset = read(made_up.write("t.csv", rows), task)
    assert (dataset.targets, dataset.classes) == (targets, outputs)
    assert targets != "labels" or dataset.labels.tolist() == [[1, 1, 0], [0, 0, 0], [1, 0, 1]]


def test_a_table_past_the_limit_is_refused_unread():
    Path("t.csv").touch()
    os.truncate("t.csv", 3 * 10**9)
    with pytest.raises(InputError, match=r"has 3.0 GB. The limit is 2 GB"):
        read("t.csv")


def test_a_folder_has_splits_or_sites_and_an_owner_makes_the_partition_natural():
    for name, rows in {"train": ROWS[:30], "test": ROWS[30:]}.items():
        made_up.write(f"splits/{name}.csv", rows, COLUMNS)
    made_up.write("sites/east.csv", ROWS, COLUMNS)
    by_folder, by_key = read("splits"), read("splits/train.csv", test="splits/test.csv")
    assert by_folder.sha256 == by_key.sha256 and len(by_key.arrays["y_test"]) == 10

    def kind(data, overrides=None):
        config = {"data": {"name": "table", "target": "level", **data}}
        return flwr_baselines.load_config(config, overrides).partition.kind

    assert (kind({"root": "splits"}), kind({"root": "sites"})) == ("dirichlet", "natural")
    assert kind({"root": "splits"}, {"partition": "iid", "data.owner": "site"}) == "iid"
    assert flwr_baselines.load_config("banking77", {"data.owner": "x"}).partition.kind == "natural"


def test_a_column_of_paths_is_a_manifest_of_images(caplog):
    fill("d/images", ["cat", "dog"], 3, np.random.default_rng(0))
    paths = sorted(Path("d/images").rglob("*.png"))
    rows = [
        {"file": str(p.relative_to("d")).replace("/", "\\"), "level": p.parent.name, "age": 1}
        for p in paths
    ]
    listed = read(made_up.write("d/t.csv", rows), owner=None, test=0)
    folder = read_dataset(
        DataSource.of(flwr_baselines.load_config({"data": {"name": "folder", "root": "d/images"}}))
    )
    assert (listed.sha256, listed.mean) == (folder.sha256, folder.mean)
    assert "Beside images, these columns are not used: age" in caplog.text
    data = {"name": "table", "root": "d/t.csv", "target": "age"}
    config = {
        "data": data,
        "task": "regression",
        "model": "lenet",
        "partition": {"kind": "iid", "clients": 1},
    }
    config |= {"clients_per_round": 1, "rounds": 1, "runtime": "local"}
    assert flwr_baselines.run(config, "out", progress=False)["test_mae"] < 1
    paths[1].unlink()
    with pytest.raises(InputError, match=r"row 3, column file: there is no file .*1.png"):
        read("d/t.csv", owner=None)


def test_an_owners_texts_are_joined_and_cut_into_padded_windows():
    rows = [
        {"site": "a", "text": "to be"},
        {"site": "b", "text": "o"},
        {"site": "a", "text": "or\r\nnot"},
    ]
    dataset = read(made_up.write("t.csv", rows), target=None, text="text", window=5, test=0)
    letters = np.array([*"??", *dataset.encoding.alphabet, "_"])
    x, y = (["".join(row) for row in letters[dataset.arrays[f"{name}_train"]]] for name in "xy")
    assert (x, y) == (
        ["to be", "\nor\nn", "ot___", "o____"],
        ["o be\n", "or\nno", "t\n___", "\n____"],
    )
    assert dataset.arrays["owner"].tolist() == [0, 0, 0, 1]


def test_a_text_that_is_cut_is_counted(caplog):
    rows = made_up.messages()
    dataset = read(made_up.write("t.csv", rows), target="topic", text="text", window=20)
    assert f"{sum(len(row['text']) > 20 for row in rows)} texts are cut to 20" in caplog.text
    assert (dataset.arrays["x_train"] >= 0).sum(1).tolist() == [
        min(len(r["text"]), 20) for r in rows
    ]


def test_an_npz_may_have_rows_of_numbers_and_real_targets():
    numbers = np.array([[row[n] or np.nan for n in ("age", "dose", "level")] for row in ROWS])
    np.savez("d.npz", x_train=numbers[:, :2], y_train=numbers[:, 2])
    found = read_dataset(
        DataSource.of(flwr_baselines.load_config({"data": {"name": "npz", "root": "d.npz"}}))
    )
    expected = read(clean(), owner=None, ignore=["site", "ward"], test=0)
    assert all(
        np.array_equal(found.arrays[name], expected.arrays[name]) for name in expected.arrays
    )


def own_reader(target, test, window):
    assert (target, test, window) == (None, "half", -1)
    return {"x_train": np.zeros((4, 8, 8), np.uint8), "y_train": np.arange(4) % 2}


def test_a_users_reader_still_gets_keys_of_those_names_as_they_are():
    data = {"name": "test_tables:own_reader", "target": None, "test": "half", "window": -1}
    saved = flwr_baselines.load_config({"data": data}).model_dump()
    assert len(read_dataset(DataSource.of(flwr_baselines.load_config(saved))).labels) == 4
    with pytest.raises(InputError, match=r"data.target: is for tables, and digits does not"):
        flwr_baselines.load_config("quickstart", {"data.target": "x"})


@pytest.mark.parametrize(
    ("module", "overrides"),
    [
        ("pyarrow", {}),
        ("transformers", {"data.tokenizer": "any"}),
        ("datasets", {"data.name": "hf:any"}),
    ],
)
def test_a_missing_library_is_named_with_its_install_command(module, overrides, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f'needs {module}: pip install .*"{module}>='):
        made_up.run("text", "out", overrides)


def test_a_row_of_totals_is_left_out_and_a_site_of_that_name_is_not():
    expected = read(clean()).sha256
    total = dict.fromkeys(COLUMNS, "") | {"site": "Total", "level": sum(r["level"] for r in ROWS)}
    found = read(clean([*ROWS, total]))
    assert found.sha256 == expected and "Row 42 of" in found.notes[0]
    assert len(read(clean([*ROWS, ROWS[0] | {"site": "Total"}])).labels) == 41


def test_owners_that_are_spelt_almost_alike_are_named():
    found = read(clean([*ROWS, ROWS[0] | {"site": "North."}]))
    assert any("North. and north are spelt almost alike" in note for note in found.notes)
