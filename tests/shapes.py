"""Small images with a bright square and a dim bar, and masks that mark the two."""

from pathlib import Path

import numpy as np
from made_up import SITES, write
from PIL import Image

import flwr_baselines

SIDE = 16


def pictures(count=48, seed=0, classes=3):
    """N×H×W×3 bytes, and N×H×W masks in which the square is 1 and the bar 2."""
    rng, masks = np.random.default_rng(seed), np.zeros((count, SIDE, SIDE), np.uint8)
    for mask in masks:
        top, left, row = rng.integers(SIDE - 6, size=3)
        mask[top : top + rng.integers(3, 7), left : left + 5] = 1
        if classes > 2:
            mask[row : row + 2, 2:12] = 2
    colours = np.array([[30, 30, 60], [220, 200, 40], [60, 160, 200]])
    noise = rng.integers(-25, 25, size=(*masks.shape, 3))
    return (colours[masks] + noise).astype(np.uint8), masks


def as_files(images, masks, save=lambda mask: Image.fromarray(mask), folder="shapes"):
    """Writes them with a table that lists them, and returns that table's path."""
    Path(folder).mkdir(exist_ok=True)
    rows = []
    for k, (image, mask) in enumerate(zip(images, masks, strict=True)):
        Image.fromarray(image).save(f"{folder}/{k}.png")
        save(mask).save(f"{folder}/{k}-mask.png")
        rows.append({"site": SITES[k % 3], "image": f"{k}.png", "mask": f"{k}-mask.png"})
    return write(f"{folder}/shapes.csv", rows)


def config(overrides=None, data=None):
    data = data or {
        "name": "table",
        "root": as_files(*pictures()),
        "target": "mask",
        "owner": "site",
    }
    base = {"rounds": 3, "clients_per_round": 2, "client": {"lr": 0.2, "batch_size": 4}}
    base |= {"data": data, "partition": {"holdout": 0.2, "clients": 3}, "evaluation.every": 2}
    base |= {"model": {"name": "unet", "width": 1}, "runtime": {"engine": "local", "device": "cpu"}}
    return flwr_baselines.load_config(base, overrides)


def run(out, overrides=None, data=None):
    return flwr_baselines.run(config(overrides, data), out, progress=False)
