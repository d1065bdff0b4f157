"""Masks as targets: how they are read and augmented, their scores, and one hash everywhere."""

import io
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapes
import tiny
import torch
import yaml
from PIL import Image
from processes import ROOT, ends
from safetensors.torch import load_file
from sklearn.metrics import f1_score, jaccard_score
from torch.nn import functional

import flwr_baselines
from flwr_baselines import Crop, CropFlip, Examples, InputError, LocalTraining, Segmentation
from flwr_baselines.assembly.experiment import assemble


def built(overrides=None, data=None):
    return assemble(shapes.config(overrides, data), torch.device("cpu"))


def table(images, masks, **options):
    root = shapes.as_files(images, masks, **options)
    return {"name": "table", "root": root, "target": "mask", "ignore": "site", "test": 0}


def test_the_scores_are_scikit_learns_over_all_pixels_without_the_background():
    summary, made = shapes.run("out", {"rounds": 25, "client.momentum": 0.5}), built()
    made.network.model.load_state_dict(load_file("out/model.safetensors"))
    (batch,) = made.data.test.in_order(1000)
    with torch.no_grad():
        logits = made.network.model.eval()(batch.inputs)
    pixels = batch.labels.flatten(), logits.argmax(1).flatten()
    expected = {
        "test_dice": f1_score(*pixels, labels=[1, 2], average="macro"),
        "test_iou": jaccard_score(*pixels, labels=[1, 2], average="macro"),
        "test_loss": functional.cross_entropy(logits, batch.labels).item(),
    }
    assert {name: summary[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert 0.7 < summary["test_iou"] < summary["test_dice"]
    assert summary["selection"]["score"] == "val_dice"


def test_a_class_that_occurs_nowhere_is_left_out_of_the_mean():
    masks, task = torch.tensor([[[0, 1], [1, 1]]]), Segmentation()
    said = functional.one_hot(torch.tensor([[[1, 1], [1, 0]]]), 4).permute(0, 3, 1, 2).float()
    (tally,) = task.tally_examples(task.condense_outputs(said, masks), masks, [1], [])
    scores = task.scores_of_tally(tally)
    assert (scores["dice"], scores["iou"]) == pytest.approx((2 * 2 / 6, 2 / 4))


def with_palette(colours):
    def save(mask):
        image = Image.fromarray(mask).convert("P")
        image.putpalette(colours)
        return image

    return save


def transparent_background(mask):
    return Image.fromarray(np.stack([np.full_like(mask, 255)] * 3 + [mask * 255], axis=2))


@pytest.mark.parametrize(
    "save",
    [
        lambda mask: Image.fromarray(mask),
        lambda mask: Image.fromarray(mask * 255),
        lambda mask: Image.fromarray(mask > 0),
        lambda mask: Image.fromarray(mask * 255).convert("RGB"),
        lambda mask: Image.fromarray(mask * 255).convert("RGBA"),
        lambda mask: Image.fromarray(mask.astype(np.uint16) * 65535),
        lambda mask: Image.fromarray(mask[..., None] * np.array([200, 0, 30], np.uint8)),
        lambda mask: with_palette([255, 255, 255, 0, 0, 0])(1 - mask),
        with_palette([68, 1, 84, 253, 231, 37]),
        transparent_background,
    ],
)
def test_a_mask_of_two_classes_reads_alike_however_it_was_saved(save):
    images, masks = shapes.pictures(12, classes=2)
    dataset = built(data=table(images, masks, save=save)).dataset
    assert len(dataset.classes) == 2 and np.array_equal(dataset.labels, masks)


def test_without_a_background_no_class_is_left_unscored():
    images, masks = shapes.pictures(12)
    assert built(data=table(images, masks + 1)).dataset.classes == ["0", "1", "2", "3"]


def test_masks_that_mix_1_and_255_get_a_warning(caplog):
    images, masks = shapes.pictures(12, classes=2)
    masks[::2] *= 255
    built(data=table(images, masks))
    assert "the values 0, 1 and 255, which count as three classes" in caplog.text


class Pairs(torch.utils.data.Dataset):
    def __init__(self, form):
        (self.images, self.masks), self.form = shapes.pictures(12), form

    def __len__(self):
        return len(self.images)

    def __getitem__(self, k):
        image, mask = Image.fromarray(self.images[k]), self.masks[k]
        if self.form == "dictionary":
            return {"image": image, "mask": torch.from_numpy(mask).float()[None]}
        return image, with_palette([0, 0, 0, 128, 0, 0, 0, 128, 0])(mask)


def in_npz(images, masks):
    np.savez("d.npz", train_images=images, train_masks=masks[..., None] * 100)
    return {"name": "npz", "root": "d.npz"}


def in_parquet(images, masks):
    def packed(array):
        Image.fromarray(array).save(file := io.BytesIO(), "png")
        return {"bytes": file.getvalue(), "path": None}

    columns = {"image": [*map(packed, images)], "mask": [*map(packed, masks)]}
    pq.write_table(pa.table(columns), "d.parquet")
    return {"name": "table", "root": "d.parquet", "target": "mask", "test": 0}


SOURCES = {
    "table": table,
    "npz": in_npz,
    "parquet": in_parquet,
    "pairs": lambda *_: {"name": Pairs("pairs")},
    "dictionaries": lambda *_: {"name": Pairs("dictionary")},
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("side", [16, 11, 32])
def test_every_source_gives_the_masks_and_resizes_them_by_nearest_neighbour(source, side):
    images, masks = shapes.pictures(12)
    made = built({"data.size": side}, SOURCES[source](images, masks))
    resized = [Image.fromarray(m).resize((side, side), Image.Resampling.NEAREST) for m in masks]
    assert np.array_equal(made.dataset.labels, resized) and isinstance(made.task, Segmentation)


def test_a_mask_of_the_wrong_size_or_a_jpeg_is_refused_by_its_name():
    data = table(*shapes.pictures(12))
    Image.new("L", (16, 15)).save("shapes/7-mask.png")
    with pytest.raises(InputError, match=r"7-mask\.png is 15×16, but its image \S*7\.png is 16×16"):
        built({"data.size": 8}, data)
    Image.new("L", (16, 16)).save("shapes/7-mask.png", "jpeg")
    with pytest.raises(InputError, match=r"7-mask\.png is a JPEG"):
        built(data=data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda masks: masks[:, 1:], "each target is 15×16, but a mask must be 16×16"),
        (lambda masks: masks / 2, "must hold a whole number"),
        (lambda masks: masks * 0, "only one class"),
        (lambda masks: masks[:, 0, 0], "a mask must be 16×16"),
    ],
)
def test_arrays_that_are_no_masks_are_refused(change, message):
    images, masks = shapes.pictures(12)
    np.savez("d.npz", x_train=images, y_train=change(masks))
    with pytest.raises(InputError, match=message):
        built({"task": "segmentation"}, {"name": "npz", "root": "d.npz"})


def test_a_classifier_is_refused_with_the_shape_that_is_needed():
    with pytest.raises(InputError, match=r"this task needs \(2, 3, 16, 16\); unet has"):
        built({"model": "cnn"})


@pytest.mark.parametrize("augment", [Crop(3), CropFlip(4), CropFlip(4, reflect=True)])
def test_a_mask_moves_with_its_image(augment):
    """The image is its own mask, so they must stay equal."""
    masks = torch.from_numpy(shapes.pictures(20)[1])
    examples = Examples(masks[:, None].repeat(1, 3, 1, 1), masks, augment=augment)
    (batch,) = examples.shuffled(LocalTraining(batch_size=20), np.random.default_rng(0))
    assert torch.equal(batch.inputs[:, 1].long(), batch.labels)
    assert not any(torch.equal(batch.labels.sum(0), m.sum(0)) for m in (masks, masks.flip(2)))


class Turned(CropFlip):
    def __call__(self, images, rng):
        return images.flip(2)


@pytest.mark.parametrize("augment", [Turned, "test_segmentation:upside_down"])
def test_an_augmentation_that_would_leave_the_masks_behind_is_refused(augment):
    with pytest.raises(InputError, match="would move the images but not their masks"):
        built({"data.augment": augment})


def upside_down(images, rng):
    return images.flip(2)


@pytest.mark.slow
def test_one_hash_after_a_resume_on_ray_and_over_grpc_with_each_sites_own_files(deploy):
    keys = {"strategy": "scaffold", "data.augment": "crop_flip"}
    expected, config = shapes.run("whole", keys), shapes.config(keys)
    shapes.run("resumed", keys | {"rounds": 1})
    tiny.resume("resumed", rounds=3, runtime={"engine": "ray", "workers": 2})
    assert tiny.outcome("resumed") == tiny.outcome("whole")

    header, *rows = Path("shapes/shapes.csv").read_text().splitlines()
    deployment = deploy()
    Path(deployment.config).write_text(yaml.safe_dump(config.model_dump()))
    server = deployment.server("--set", "data=none")
    for k in range(3):
        Path(f"shapes/{k}.csv").write_text("\n".join([header, *rows[k::3]]))
        deployment.client(k, "--data", f"shapes/{k}.csv")
    assert expected["weights_sha256"] in ends(server)
    for name in ("val_dice", "personal_test_dice"):
        assert tiny.summary("out")[name] == pytest.approx(expected[name], abs=1e-3)


def test_lanes_change_no_bit(gpu):
    keys = {"runtime.device": gpu, "data.augment": "crop_flip"}
    shapes.run("plain", keys)
    assert shapes.run("lanes", keys | {"runtime.lanes": 2})["tuning"]["lanes"] == 2
    assert tiny.timeless("lanes") == tiny.timeless("plain")


@pytest.mark.figures
def test_a_partition_skews_by_the_share_of_foreground_and_a_report_goes_by_dice():
    data = table(*shapes.pictures(60))
    shapes.run("out", {"partition": {"kind": "dirichlet", "alpha": 0.1}}, data)
    counts = np.array([line["train"] for line in tiny.lines("out", "clients.jsonl")])
    assert counts.shape == (3, 10) and (counts == 0).mean() > 0.2
    flwr_baselines.report("out", "report")
    assert "dice" in Path("report/report.html").read_text().lower()


def test_no_shared_code_names_the_task_outside_its_docstrings():
    packages = ("clients", "flwr_baselines", "partitions", "strategies")
    paths = (path for package in packages for path in (ROOT / package).rglob("*.py"))
    codes = {path: re.sub(r'(?s)""".*?"""', "", path.read_text("utf-8")) for path in paths}
    naming = {path.name for path, code in codes.items() if "segmentation" in code.lower()}
    assert naming == {"segmentation.py", "__init__.py", "registry.py"}
