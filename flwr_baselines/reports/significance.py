"""Whether a row's difference from the baseline is more than the noise between seeds.

Runs with the same seed share their partition and their first weights, so they are compared in
pairs. With d the differences of n pairs and s their sample standard deviation:

    t = mean(d) / (s / √n), with n − 1 degrees of freedom

The p-value is two-sided, and corrected by Holm's method (1979) for all rows that share a baseline.
The 95% interval of the mean difference is not corrected.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

LEVEL = 0.05
COLUMNS = ("difference", "difference_low", "difference_high", "p_value")

BySeed = Mapping[int, float]


def compare(rows: Sequence[BySeed], baseline: BySeed) -> list[dict[str, float | None]]:
    """For each row, its `COLUMNS`. With fewer than two pairs there is no test."""
    found: list[dict[str, float | None]] = [dict.fromkeys(COLUMNS) for _ in rows]
    plain = {}
    for index, (row, columns) in enumerate(zip(rows, found, strict=True)):
        differences = [row[seed] - baseline[seed] for seed in sorted(row.keys() & baseline.keys())]
        if differences:
            columns["difference"] = mean = fmean(differences)
        if len(differences) > 1:
            reach = half_width(differences)
            columns |= {"difference_low": mean - reach, "difference_high": mean + reach}
            plain[index] = _p_value(differences)
    largest = 0.0
    for rank, index in enumerate(sorted(plain, key=plain.__getitem__)):
        found[index]["p_value"] = largest = min(
            max(largest, (len(plain) - rank) * plain[index]), 1.0
        )
    return found


def half_width(values: Sequence[float]) -> float:
    """Half the width of the 95% confidence interval of the values' mean, by Student's t."""
    from scipy import stats  # It takes a second to import, and most commands do without.

    quantile = float(stats.t.ppf(1 - LEVEL / 2, len(values) - 1))
    return quantile * stdev(values) / math.sqrt(len(values))


def _p_value(differences: list[float]) -> float:
    from scipy import stats

    if max(differences) - min(differences) <= 1e-12 * max(map(abs, differences)):
        return 0.0 if any(differences) else 1.0  # SciPy would divide by a deviation of 0.
    return float(stats.ttest_rel(differences, [0.0] * len(differences)).pvalue)


def is_significant(record: Mapping[str, float | None]) -> bool:
    return (p_value := record.get("p_value")) is not None and p_value < LEVEL
