"""Decides whether a run's clients train side by side in lanes, and in how many lanes."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from clients import devices
from clients.compatibility.traits import Trait
from clients.engine.lanes import MOST_LANES
from clients.steps.options import SpeedOptions
from flwr_baselines.assembly.refusals.conflicts import RunTraits
from flwr_baselines.assembly.trials.self_check import TRIAL_LANES, SelfCheck
from flwr_baselines.config.schema import RuntimeConfig

_log = logging.getLogger(__name__)

# Lanes may take this share of a GPU's free memory. The rest is for the server, evaluation and the
# updates that wait to be averaged.
_SHARE_OF_FREE_MEMORY = 0.5


def with_lanes(
    options: SpeedOptions,
    runtime: RuntimeConfig,
    cohort: int,
    device: torch.device,
    traits: RunTraits,
    check: SelfCheck,
) -> SpeedOptions:
    on_gpu, wanted, key = devices.has_graphs(device), runtime.lanes, "lanes"
    if runtime.cuda_graphs is True and not on_gpu:
        _log.warning("runtime.cuda_graphs stays off: there is no GPU.")
    # `auto` is to be the default once `make gpu-check` has passed on a real GPU.
    if wanted is None and runtime.fast and options.batch_clients == 1:
        wanted = "auto"
    elif not wanted and runtime.cuda_graphs is True and on_gpu:
        wanted, key = 1, "cuda_graphs"
    if not wanted or (wanted == "auto" and not on_gpu):
        return options
    count = min(MOST_LANES if wanted == "auto" else wanted, cohort, MOST_LANES)
    trial = replace(options, lanes=count, cuda_graphs=on_gpu and runtime.cuda_graphs is not False)
    room = _gauge(device)
    if obstacle := _obstacle(trial, traits) or check.disagreement(options, trial):
        _log.warning("runtime.%s stays off: %s.", key, obstacle)
        return options
    if wanted == "auto":
        trial = replace(trial, lanes=max(min(count, room()), 1))
    _log.info("Clients train in %d lane%s.", trial.lanes, "s" * (trial.lanes > 1))
    return trial


def _obstacle(trial: SpeedOptions, traits: RunTraits) -> str | None:
    if trial.batch_clients > 1:
        return traits.obstacle_to(Trait.LANES, Trait.STACKS)
    wanted = [Trait.LANES]
    if trial.cuda_graphs:
        wanted += [Trait.GRAPHS] if trial.fused_adam else [Trait.GRAPHS, Trait.EXACT_GRAPHS]
    return traits.obstacle_to(*wanted)


def _gauge(device: torch.device) -> Callable[[], int]:
    """Returns a function to call after the trial, which estimates how many lanes fit in memory.

    At that point the allocator still holds the memory of the trial's lanes.
    """
    if device.type != "cuda":
        return lambda: MOST_LANES
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(device)

    def room() -> int:
        each = max(torch.cuda.memory_reserved(device) - before, 1) / TRIAL_LANES
        torch.cuda.empty_cache()
        return int(_SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0] / each)

    return room
