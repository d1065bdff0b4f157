"""Count the tensor operations that a steady round of `fedadam` issues outside graph replays.

Each costs the host some microseconds, however fast the GPU is. Views launch nothing, and are
counted apart. Without a GPU, it counts what `benchmarks.host` times.
"""

import argparse
from collections import Counter
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import flwr_baselines
from benchmarks.host import STEADY_ROUND, narrow_fedadam, run_rounds, without_replays
from benchmarks.watch import scratch
from benchmarks.workloads import write_generated_images

TARGET = 200
_READS = (Tensor.tolist, Tensor.item, Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.cpu)


@dataclass
class Count:
    by_name: Counter[str] = field(default_factory=Counter)
    views: int = 0
    waits: int = 0

    @property
    def operations(self) -> int:
        return self.by_name.total()


class _Operations(TorchDispatchMode):
    def __init__(self, count: Count) -> None:
        super().__init__()
        self._count = count

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._count.views += func.is_view
        self._count.by_name.update([] if func.is_view else [func.overloadpacket.__name__])
        return func(*args, **kwargs or {})


class _Waits(TorchFunctionMode):
    def __init__(self, count: Count) -> None:
        super().__init__()
        self._count = count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._count.waits += func in _READS
        return func(*args, **kwargs or {})


def steady_round(config: flwr_baselines.Config) -> Count:
    """From the end of one round to the end of the next, so the server's part is in it."""
    count = Count()
    with ExitStack() as counting:

        def on_round(number: int) -> None:
            if number == STEADY_ROUND - 1:
                counting.enter_context(_Operations(count))
                counting.enter_context(_Waits(count))
            elif number == STEADY_ROUND:
                counting.close()

        run_rounds(config, STEADY_ROUND, on_round)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lanes", type=int, default=10, help="0 counts the plain path")
    lanes = parser.parse_args().lanes
    on_gpu = torch.cuda.is_available()
    with scratch() as folder, nullcontext() if on_gpu else without_replays():
        config = narrow_fedadam(write_generated_images(folder / "data.npz"))
        keys = {"runtime": {"device": "auto", "lanes": lanes}}
        count = steady_round(flwr_baselines.load_config(config, keys))
    print(f"On {torch.cuda.get_device_name() if on_gpu else 'a CPU'}, with {lanes} lanes:")
    print(", ".join(f"{number} {name}" for name, number in count.by_name.most_common()))
    print(
        f"{count.operations} operations outside replays (target: at most {TARGET}), "
        f"{count.views} views, and {count.waits} waits for the device."
    )


if __name__ == "__main__":
    main()
