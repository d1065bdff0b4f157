"""The filter's subset search, against the ten `lenet` passes that feed it, on one core."""

import resource
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from clients import Examples
from clients.steps.step import Stepper
from flwr_baselines.models.plain import lenet
from flwr_baselines.runtimes.hardware import compute_alike
from strategies import AccuracyFilter, LossFilter
from strategies.parts.subset_search import best_subset

CLIENTS, EXAMPLES = 10, 5000


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    compute_alike(1, torch.device("cpu"))
    # The larger case comes first, while the process's peak is still that of its imports.
    for classes in (100, 10):
        before = peak_megabytes()
        logits, labels = (
            torch.randn(CLIENTS, EXAMPLES, classes),
            torch.randint(classes, (EXAMPLES,)),
        )
        for kind in (LossFilter, AccuracyFilter):
            taken = seconds(partial(best_subset, logits, labels, kind.cost, 12))
            print(f"{classes} classes, {kind.__name__}: {taken:.2f} s")
        if classes == 100:
            print(
                f"100 classes: {peak_megabytes() - before:.0f} MB more at the peak, with the logits"
            )
    images = torch.randn(EXAMPLES, 32, 32, 3).permute(0, 3, 1, 2)
    model = lenet(10, 3, (32, 32)).to(memory_format=torch.channels_last)
    one_pass = seconds(partial(Stepper().predict, model, Examples(images, labels), 250))
    print(f"{CLIENTS} lenet passes: {CLIENTS * one_pass:.2f} s")


if __name__ == "__main__":
    main()
