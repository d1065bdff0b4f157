"""The 1,797 handwritten digits of Alpaydin and Kaynak that ship inside scikit-learn."""

import numpy as np

from flwr_baselines.datasets.common.cache import cached
from flwr_baselines.datasets.common.dataset import Dataset


def digits() -> Dataset:
    return cached("digits", None, [], lambda _: _decode())


def _decode() -> Dataset:
    from sklearn.datasets import load_digits

    source = load_digits()
    levels = np.rint(source.images * 255 / 16).astype(np.uint8)
    images, labels = levels.repeat(4, axis=1).repeat(4, axis=2)[..., None], source.target
    # Every fifth example of each class is for testing, whatever the seed.
    test = np.zeros(len(labels), bool)
    test[np.argsort(labels, kind="stable")[::5]] = True
    arrays = {
        "x_train": images[~test],
        "y_train": labels[~test].astype(np.int64),
        "x_test": images[test],
        "y_test": labels[test].astype(np.int64),
    }
    return Dataset.of(arrays, list("0123456789"))
