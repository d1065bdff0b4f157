import zipfile
from pathlib import Path

import numpy as np
import pytest
from pictures import picture
from PIL import Image

from flwr_baselines import InputError
from flwr_baselines.datasets.arrays.npz import npz
from flwr_baselines.datasets.images import folder as folder_module
from flwr_baselines.datasets.images.folder import folder

RNG = np.random.default_rng(0)
CLEAN = {
    "x_train": RNG.integers(256, size=(9, 8, 6, 3), dtype=np.uint8),
    "y_train": np.arange(9) % 3,
    "x_test": RNG.integers(256, size=(2, 8, 6, 3), dtype=np.uint8),
    "y_test": np.array([2, 1]),
}


def saved(images=None, labels=None, **replaced):
    changes = {"x": images or (lambda x: x), "y": labels or (lambda y: y)}
    arrays = {name: changes[name[0]](array) for name, array in CLEAN.items()} | replaced
    np.savez("data.npz", **{name: array for name, array in arrays.items() if array is not None})
    return npz(str(Path("data.npz").resolve()))


@pytest.mark.parametrize(
    "form",
    [
        {"images": lambda x: x.transpose(0, 3, 1, 2)},
        {"images": lambda x: x / 255},
        {"images": lambda x: (x / 255).astype(np.float16)},
        {"images": lambda x: x.astype(np.float32)},
        {"images": lambda x: np.asfortranarray(x.astype(np.int64))},
        {"labels": lambda y: y[:, None]},
        {"labels": lambda y: y + 1},
        {"labels": lambda y: y.astype(np.float32)},
        {"labels": lambda y: np.eye(3)[y]},
        {"labels": lambda y: np.array(["ant", "bee", "cat"])[y]},
    ],
)
def test_an_npz_in_any_usual_form_reads_as_the_clean_one(form):
    arrays = saved(**form).arrays
    for name, expected in CLEAN.items():
        assert np.array_equal(arrays[name], expected) and arrays[name].dtype == expected.dtype


@pytest.mark.parametrize("grey", [lambda x: x[..., 0], lambda x: x[:, None, :, :, 0]])
def test_grey_arrays_get_one_channel(grey):
    assert np.array_equal(saved(grey).arrays["x_train"], CLEAN["x_train"][..., :1])


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"images": lambda x: x / 128 - 1}, "not normalised"),
        ({"images": lambda x: x / 100}, "not normalised"),
        ({"images": lambda x: x * np.nan}, "runs from nan"),
        ({"images": lambda x: x[:, :3]}, "could be first or last"),
        ({"images": lambda x: x[:, None]}, "expected N×H×W"),
        ({"x_test": CLEAN["x_test"] / 255}, "runs from 0 to 1, the other to 255"),
        ({"labels": lambda y: y + np.nan}, "a class, a finite number"),
        ({"labels": lambda y: y.astype(object)}, "plain arrays"),
        ({"y_test": np.array([1, 3])}, "the label 3, which y_train never has"),
        ({"y_train": np.arange(8) % 3}, "9 images, but y_train 8 labels"),
        ({"y_test": None}, "lacks y_test"),
        ({"x_val": CLEAN["x_test"]}, "lacks y_val"),
    ],
)
def test_an_ambiguous_npz_is_refused_with_the_cause(form, message):
    with pytest.raises(InputError, match=message):
        saved(**form)


def test_an_npz_that_cannot_fit_in_memory_is_refused_with_the_numbers_unread():
    with zipfile.ZipFile("data.npz", "w") as file:
        file.writestr("x_train.npy", "not read")
        file.getinfo("x_train.npy").file_size = 5 * 10**13
    with pytest.raises(
        InputError, match=r"^data.npz unpacks to 50,000\.0 GB .* GB of memory is free"
    ):
        npz("data.npz")


def test_a_messy_folder_reads_as_a_person_would_expect(tmp_path):
    picture("train/ant/1.png", (10, 20, 30))
    picture("train/ant/2.JPG", 70, "L")
    picture("train/ant/3.png", 257 * 90, "I;16")
    picture("train/bee/1.png", (1, 2, 3, 255), "RGBA", (20, 5))
    picture("train/bee/more/2.png", (1, 2, 3, 0), "RGBA")
    picture("train/cat/1.bmp", (4, 5, 6))
    picture("Test/cat/1.png", (7, 8, 9))
    picture("train/.ipynb_checkpoints/1.png", (0, 0, 0))
    for litter in (
        "train/.DS_Store",
        "train/ant/Thumbs.db",
        "train/ant/._1.png",
        "train/notes.txt",
    ):
        Path(litter).write_text("x")
    dataset = folder(str(tmp_path))
    assert dataset.classes == ["ant", "bee", "cat"] and dataset.size == (8, 8)
    colours = [[10, 20, 30], [70] * 3, [90] * 3, [1, 2, 3], [255] * 3, [4, 5, 6]]
    assert dataset.arrays["x_train"][:, 4, 4].tolist() == colours
    assert dataset.labels.tolist() == [0, 0, 0, 1, 1, 2]
    assert dataset.arrays["y_test"].tolist() == [2]


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture("train/ant/1.jpg", 0, "L", (12, 8), exif=exif)
    assert folder(str(tmp_path)).arrays["x_train"].shape == (1, 12, 8, 1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("train/ant/broken.png", "broken.png cannot be read as an image"),
        ("train/loose.png", "loose.png has no class"),
        ("test/Ant/1.png", "Ant has no training images; did you mean ant"),
    ],
)
def test_a_fault_in_a_folder_is_named(tmp_path, name, message):
    picture("train/ant/1.png", (0, 0, 0))
    picture(name, (0, 0, 0))
    if "broken" in name:
        Path(name).write_bytes(Path(name).read_bytes()[:45])
    with pytest.raises(InputError, match=message):
        folder(str(tmp_path))


def test_the_cache_is_used_until_it_is_outdated_or_damaged(tmp_path, monkeypatch):
    decodes, decode = [], folder_module._decode
    monkeypatch.setattr(folder_module, "_decode", lambda *a: decodes.append(1) or decode(*a))

    def first_pixel():
        return folder(str(tmp_path)).arrays["x_train"][0, 0, 0].tolist(), len(decodes)

    picture("train/ant/1.png", (1, 1, 1))
    assert first_pixel() == first_pixel() == ([1, 1, 1], 1)
    picture("train/ant/1.png", (2, 3, 4))
    assert first_pixel() == ([2, 3, 4], 2)
    file = folder(str(tmp_path)).home / "x_train.npy"
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert first_pixel() == ([2, 3, 4], 3)


def test_data_is_read_even_where_no_cache_can_be_written(tmp_path, monkeypatch, caplog):
    Path("file").touch()
    monkeypatch.setenv("FLWR_BASELINES_CACHE", str(tmp_path / "file"))
    assert np.array_equal(saved().arrays["x_train"], CLEAN["x_train"])
    assert "cannot be cached" in caplog.text


def test_an_image_too_large_to_train_on_is_refused_with_the_numbers(tmp_path):
    picture("train/ant/1.png", 0, "L", (5000, 2))
    with pytest.raises(InputError, match=r"2×5000 .* 4,096\. Set data\.size"):
        folder(str(tmp_path))
