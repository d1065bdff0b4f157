"""Ways to split a training set over clients: labels and a generator in, index lists out."""

from partitions.label_skew import dirichlet, dirichlet_per_class, iid, shards
from partitions.noise import corrupt_labels
from partitions.partition import Partition, Share, split

__all__ = [
    "Partition",
    "Share",
    "corrupt_labels",
    "dirichlet",
    "dirichlet_per_class",
    "iid",
    "shards",
    "split",
]
