"""Ways to split a training set over clients.

A partition rule takes the labels, the number of clients and a random generator. It returns one
array of example indices for each client.
"""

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
