"""Draws a "lot" for each row: a random number that depends only on the row's own content.

DP-SGD's ε compares two files that differ in one row. If hold-outs and test shares were drawn by
position, that one row would change which other rows are trained on. Drawing by lot avoids this.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Lots = NDArray[np.float64]
"""Rows × 2, from 0 to 1: one lot for the test share and one for the hold-out."""
FOR_TEST, FOR_HOLDOUT = 0, 1


def lots_of(contents: Iterable[bytes], owners: Iterable[int]) -> Lots:
    """Returns each row's lots. An owner's duplicate rows are numbered, so their lots differ."""
    seen, digests = Counter[tuple[int, bytes]](), []
    for content, owner in zip(contents, owners, strict=True):
        key = owner, hashlib.blake2b(content, digest_size=16).digest()
        seen[key] += 1
        digests.append(hashlib.blake2b(key[1] + b"%d" % seen[key], digest_size=8).digest())
    return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2) / 2**32
