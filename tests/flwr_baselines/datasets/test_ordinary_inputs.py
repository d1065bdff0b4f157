"""Files as people have them. Each gives the right data, or a message that names the cause."""

import json
from pathlib import Path

import made_up
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_the_fields_data import save_leaf

import flwr_baselines
from flwr_baselines import InputError
from flwr_baselines.assembly.building.data import DataSource, read_dataset

ROWS = made_up.patients(60)
COLUMNS = ["age", "dose", "ward", "ill"]
RNG = np.random.default_rng(0)


def config(root, task="auto", **keys):
    data = {"name": "table", "root": root, "target": "ill", **keys}
    data = {key: value for key, value in data.items() if value is not None}
    base = {"clients_per_round": 1, "partition.clients": 1, "model": "linear"}
    return flwr_baselines.load_config(base | {"data": data, "task": task})


def read(root, task="auto", **keys):
    """Whatever is read, the counts must add up."""
    dataset = read_dataset(DataSource.of(config(root, task, **keys)))
    account = dataset.account
    if account.rows_used is not None:
        left_out = sum(each.rows for each in account.left_out)
        assert sum(file.rows for file in account.files) == account.rows_used + left_out
    return dataset


def clean(rows=ROWS, name="clean.csv", **dialect):
    return made_up.write(name, rows, COLUMNS, lineterminator="\n", **dialect)


def text_of(dataset, row):
    letters = np.array([*"??", *dataset.encoding.alphabet, ""])
    return "".join(letters[dataset.arrays["x_train"][row]])


def json_lines(rows, name="t.jsonl"):
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


def parquet(rows, name="t.parquet"):
    pq.write_table(pa.Table.from_pylist(rows), name)
    return name


typed_formats = pytest.mark.parametrize("save", [json_lines, parquet])

# Splits


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("loans_train", "loans_test"),
        ("train-00000-of-00001", "test-00000-of-00001"),
        ("train", "test (1)"),
        ("train", "dev"),
        ("train", "holdout"),
        ("LoansTrainingSet", "LoansTestSet"),
        ("adult.train", "adult.test"),
    ],
)
def test_a_file_that_is_named_as_a_test_set_is_never_trained_on(train, test):
    for folder, names in (("plain", ("train", "test")), ("named", (train, test))):
        clean(ROWS[:40], f"{folder}/{names[0]}.csv"), clean(ROWS[40:], f"{folder}/{names[1]}.csv")
    found = read("named")
    assert found.sha256 == read("plain").sha256 and len(found.labels) == 40
    assert config("named").partition.kind != "natural"


def test_beside_a_test_file_dev_is_for_validation_and_shards_are_one_split():
    for name, rows in {"train-0-of-2": ROWS[:20], "train-1-of-2": ROWS[20:40]}.items():
        clean(rows, f"d/{name}.csv")
    clean(ROWS[40:45], "d/dev.csv"), clean(ROWS[45:], "d/test.csv")
    found = read("d")
    assert np.bincount(found.uses).tolist() == [40, 5] and "owner" not in found.arrays


def test_a_sites_own_test_file_is_its_test_share_and_a_stray_one_is_asked_about():
    parts = {"north": ROWS[:20], "north_test": ROWS[20:25], "south_train": ROWS[25:50]}
    for name, rows in parts.items():
        clean(rows, f"d/{name}.csv")
    found = read("d")
    assert found.arrays["owner"].tolist() == [0] * 20 + [1] * 25 + [0] * 5
    assert len(found.arrays["y_test"]) == 5 and config("d").partition.kind == "natural"
    clean(ROWS[50:], "d/test_lab.csv")
    with pytest.raises(
        InputError, match=r"data.splits: \S*test_lab.csv could be a test set or a site"
    ):
        read("d")
    assert read("d", splits={"train": "test_lab.csv"}).arrays["owner"].max() == 2
    assert read("d", splits={"ignore": "test_lab.csv"}).sha256 == found.sha256


def test_test_rows_of_which_no_class_was_trained_are_refused():
    clean(ROWS[:40], "d/train.csv")
    clean([row | {"ill": row["ill"] + "."} for row in ROWS[40:]], "d/test.csv")
    with pytest.raises(InputError, match=r"No test row has a class that was trained.*'(no|yes)\.'"):
        flwr_baselines.run(config("d"), "out", progress=False)
    assert not Path("out").exists()


def in_npz(y_train, y_test, **keys):
    x = RNG.integers(256, size=(len(y_train) + len(y_test), 8, 8), dtype=np.uint8)
    np.savez(
        "d.npz", x_train=x[: len(y_train)], y_train=y_train, x_test=x[len(y_train) :], y_test=y_test
    )
    return read("d.npz", name="npz", target=None, **keys)


def test_rows_with_the_label_minus_one_are_left_out_with_a_warning(caplog):
    found = in_npz([0, 1, 2, -1] * 5, [0, 1, -1])
    assert (found.classes, len(found.labels)) == (["0", "1", "2"], 15)
    assert "6 rows are left out for the label -1" in caplog.text
    assert not len(in_npz([0, 1] * 5, [-1] * 4).arrays["y_test"])
    assert in_npz([0, 1, 2, -1] * 5, [0], unlabelled="none").classes[0] == "-1"


def test_minus_one_stays_a_class_where_it_usually_is_one(caplog):
    assert in_npz([-1, 1] * 5, [1]).classes == ["-1", "1"] and not caplog.text
    assert in_npz([-1, 0, 1] * 5, [1]).classes == ["-1", "0", "1"]
    assert "set data.unlabelled to -1" in caplog.text
    assert in_npz([-1, 0, 1] * 5, [1], unlabelled=-1).classes == ["0", "1"]


def test_a_hub_test_split_without_labels_is_left_out(caplog):
    import datasets

    train = [{"text": f"text {k}", "label": k % 2} for k in range(20)]
    splits = {"train": train, "test": [row | {"label": -1} for row in train]}
    datasets.DatasetDict(
        {n: datasets.Dataset.from_list(r) for n, r in splits.items()}
    ).save_to_disk("d")
    assert read(None, name="hf:./d", target=None).classes == ["0", "1"]
    assert "20 rows are left out for the label -1" in caplog.text


def test_a_column_that_counts_the_rows_or_gives_the_target_away_is_named(caplog):
    rows = sorted(made_up.patients(200), key=lambda row: row["ill"])
    rows = [row | {"patient_id": k + 1, "bill": row["ill"][0]} for k, row in enumerate(rows)]
    read(made_up.write("t.csv", rows, [*COLUMNS, "patient_id", "bill", "level"]))
    assert [message.partition(";")[0] for message in caplog.messages] == [
        "The column patient_id counts the rows, so a model may learn the file's order",
        "The column bill alone gives the target away",
        "The column level alone gives the target away",
    ]
    caplog.clear()
    doubled = [row | {"double": 2 * row["level"]} for row in rows]
    read(made_up.write("t.csv", doubled, [*COLUMNS[:3], "level", "double"]), target="level")
    assert [message.split()[2] for message in caplog.messages] == ["double"]


def test_test_examples_that_are_also_training_examples_are_counted(caplog):
    clean(ROWS[:40], "d/train.csv"), clean(ROWS[30:], "d/test.csv")
    read("d")
    assert "10 of the 30 test examples are also training examples" in caplog.text


# Rows and cells


def test_a_tsv_without_quoting_keeps_every_row():
    texts = [f"review {k}" for k in range(60)]
    texts[5], texts[44] = '"great screen', 'it is a 27"'
    Path("t.tsv").write_text(
        "ill\ttext\n" + "".join(f"{k % 2}\t{t}\n" for k, t in enumerate(texts))
    )
    found = read("t.tsv", text="text", test=0)
    assert [text_of(found, k) for k in range(60)] == texts
    Path("t.csv").write_text(Path("t.tsv").read_text().replace("\t", ","))
    with pytest.raises(InputError, match=r"row 7: a quotation mark .* set data.quoting"):
        read("t.csv", text="text")
    assert read("t.csv", text="text", test=0, quoting=False).sha256 == found.sha256


@pytest.mark.parametrize("index", [True, False])
def test_the_header_of_a_data_frame_of_an_array_is_the_first_line(index):
    numbers = RNG.integers(4, size=(30, 4))
    pd.DataFrame(numbers).to_csv("t.csv", index=index)
    assert read("t.csv", target="3", test=0).labels.tolist() == numbers[:, 3].tolist()


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "  "])
def test_a_file_without_a_header_has_its_columns_counted_from_one(delimiter):
    rows = [[row["age"], row["dose"] or "?", row["ward"] or "?", row["ill"]] for row in ROWS]
    rows[7][0] = 4
    Path("t.data").write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows))
    expected = read(clean([row | {"age": own[0]} for row, own in zip(ROWS, rows, strict=True)]))
    assert read("t.data", target="4").sha256 == expected.sha256
    with pytest.raises(InputError, match="If the file has no header, name columns by their number"):
        read("t.data")


def test_a_workbook_and_an_array_of_records_are_read_and_arff_is_refused_by_name(caplog):
    frame, expected = pd.read_csv(clean()), read(clean()).sha256
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"about": ["this book"]}).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="Data", index=False, startrow=2)
    frame.to_json("t.json", orient="records", indent=1)
    assert read("t.xlsx").sha256 == read("t.json").sha256 == expected
    assert "only the sheet Data is read, and not Notes" in caplog.text
    with pytest.raises(InputError, match="has no column ill"):
        read("t.xlsx", sheet="Notes")
    Path("t.txt").write_text("% Title\n\n@RELATION x\n@attribute ill {a,b}\n@data\na\n")
    with pytest.raises(InputError, match="ARFF"):
        read("t.txt")


def test_totals_and_footnotes_are_left_out():
    frame = pd.read_csv(made_up.write("clean.csv", ROWS, ["age", "dose", "level"]))
    expected = read("clean.csv", target="level").sha256
    frame.loc["Total"] = frame.sum()
    frame.to_csv("index.csv")
    total = f"Total,{frame.dose['Total']},{frame.level['Total']}\n"
    for name, end in (("both", f"{total}\nSource: ONS\n"), ("note", "Source: ONS,,\n")):
        Path(f"{name}.csv").write_text(Path("clean.csv").read_text() + end)
    for name in ("index", "both", "note"):
        assert read(f"{name}.csv", target="level").sha256 == expected


def test_a_file_in_two_encodings_is_refused_with_the_row():
    text = "age,ill\n" + "".join(f"{k},{['négatif', 'positif'][k % 2]}\n" for k in range(9))
    Path("t.csv").write_bytes(text.encode() + "9,négatif\n".encode("cp1252"))
    with pytest.raises(InputError, match="row 11: is not UTF-8"):
        read("t.csv")
    Path("t.csv").write_bytes(text.replace("négatif", "陰性").encode("shift_jis"))
    assert read("t.csv", charset="shift_jis").classes == ["positif", "陰性"]


def test_between_tabs_a_point_may_group_thousands():
    Path("t.tsv").write_text("price\till\n680\ta\n1.445\tb\n")
    with pytest.raises(InputError, match=r"1.445 could be .* data.decimal"):
        read("t.tsv")
    assert read("t.tsv", decimal="comma", test=0).encoding.numbers["price"][0] == 1062.5
    Path("t.tsv").write_text("price\till\n0\ta\n1.445\tb\n")
    assert read("t.tsv", test=0).encoding.numbers["price"][0] == 1.445 / 2


def test_numbers_among_words_or_with_a_currency_never_become_categories(caplog):
    def prices(cell):
        rows = [{"price": cell(k, 7 * k % 100 + 0.5), "ill": k % 2} for k in range(100)]
        return read(made_up.write("t.csv", rows), test=0)

    plain, gaps = prices(lambda k, n: n), prices(lambda k, n: "" if k % 3 else n)
    assert prices(lambda k, n: f"₹{n}").sha256 == plain.sha256
    assert prices(lambda k, n: "n.a." if k % 3 else n).sha256 == gaps.sha256
    with pytest.raises(InputError, match="column price: 'not asked' is no number"):
        prices(lambda k, n: "not asked" if k % 3 else n)
    prices(lambda k, n: f"{n} kg")
    assert "The column price has numbers with units" in caplog.text


def test_a_list_of_labels_is_not_tidied_as_a_number():
    rows = [{"age": k, "ill": cell} for k, cell in enumerate(["2,0", "1", "0,00"])]
    found = read(made_up.write("t.csv", rows), "multilabel", test=0)
    assert found.classes == ["0", "00", "1", "2"] and found.labels[0].tolist() == [1, 0, 0, 1]


# What the file already says


@pytest.mark.parametrize("save", [json_lines, parquet, lambda rows: made_up.write("t.csv", rows)])
@pytest.mark.parametrize("task", ["auto", "multilabel"])
def test_lists_of_labels_are_multilabel(save, task):
    marks = [[1, 0, 1], [0, 0, 0], [0, 1, 1], [1, 0, 0]]
    names = [
        [n for n, on in zip(["fear", "joy, pure", "rage"], own, strict=True) if on] for own in marks
    ]
    for lists in (names, marks):
        found = read(save([{"age": k, "ill": own} for k, own in enumerate(lists)]), task, test=0)
        assert found.targets == "labels" and found.labels.tolist() == marks


@typed_formats
def test_stated_strings_stay_strings_and_lists_of_numbers_are_inputs(save):
    codes = [str(100 + 10 * k) for k in range(25)] + ["NA"]
    rows = [
        {"zip": f"0{k % 3}", "v": [k, 0.5], "n": 1.125, "ill": c} for k, c in enumerate(codes * 2)
    ]
    found = read(save(rows), test=0)
    assert sorted(found.classes) == sorted(codes)
    assert found.encoding.categories == {"zip": ["00", "01", "02"]}
    assert list(found.encoding.numbers) == ["n", "v[0]", "v[1]"]
    rows = [row | {"zip": str(k)} for k, row in enumerate(rows)]
    with pytest.raises(InputError, match=r"stores the column zip as text.*data.numeric"):
        read(save(rows))
    assert "zip" in read(save(rows), numeric="zip").encoding.numbers


@pytest.mark.parametrize("save", [json_lines, parquet, lambda rows: made_up.write("t.csv", rows)])
def test_a_chat_is_refused(save):
    rows = [{"messages": [{"role": "user", "content": f"hello {k}"}]} for k in range(5)]
    with pytest.raises(InputError, match=r"data.text: .* the turns of a chat"):
        read(save(rows), target=None, text="messages")


def test_a_class_label_is_a_class_whatever_its_names():
    import datasets

    names = [str(100 + 10 * k) for k in range(30)]
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=names)
    )
    rows = [{"text": f"text {k}", "label": k % 30} for k in range(90) if k % 30 != 4]
    saved = datasets.Dataset.from_list(rows, features)
    saved.save_to_disk("d"), saved.to_parquet("t.parquet")
    assert read(None, name="hf:./d", target=None).classes == names[:4] + names[5:]
    assert read("t.parquet", target="label", text="text").targets == "class"


def leaf(x, y):
    save_leaf("f/train/0.json", {"a": (x[::2], y[::2]), "b": (x[1::2], y[1::2])})
    return read("f", name="leaf", target=None, test=0)


def test_femnist_with_a_class_absent_is_classification():
    found = leaf(RNG.random((60, 784)).tolist(), [k % 30 + (k % 30 > 3) for k in range(60)])
    assert found.targets == "class" and found.has_images


def test_sent140_is_its_tweets_and_their_classes():
    tweets = [f"tweet number {k}" for k in range(8)]
    rows = [
        [str(k), "Mon", "NO_QUERY", "user", tweet, "training"] for k, tweet in enumerate(tweets)
    ]
    for x in (rows, tweets):
        found = leaf(x, ["0", "0", "1", "1"] * 2)
        assert found.classes == ["0", "1"] and text_of(found, 1) == tweets[2]


def test_leafs_reddit_and_celeba_are_refused_by_name_and_standardised_mnist_is_numbers():
    with pytest.raises(InputError, match="Reddit"):
        leaf(
            [[["<BOS>", "hi"]]] * 2, [{"target_tokens": [["hi", "<EOS>"]], "count_tokens": [2]}] * 2
        )
    with pytest.raises(InputError, match="CelebA"):
        leaf(["000001.jpg", "000002.jpg"], [0, 1])
    found = leaf(RNG.normal(size=(8, 784)).tolist(), [0.0, 1.0, 2.0, 3.0] * 2)
    assert found.encoding.shape == (784,) and found.classes == ["0", "1", "2", "3"]


def test_a_free_text_as_the_target_is_refused_with_the_right_task():
    rows = [{"age": k, "ill": f"the answer to question {k}"} for k in range(60)]
    with pytest.raises(InputError, match=r"Nearly every row has its own class.*next_token"):
        flwr_baselines.run(config(made_up.write("t.csv", rows)), "out", progress=False)


def test_many_unknown_tokens_get_a_warning(caplog):
    made_up.write("d/train.csv", [{"text": "plain words", "ill": k % 2} for k in range(4)])
    made_up.write("d/test.csv", [{"text": "ДРУГИЕ", "ill": 0}])
    read("d", text="text")
    assert "100% of the tokens are unknown" in caplog.text
