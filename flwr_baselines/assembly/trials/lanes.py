"""Whether a run's clients train in lanes, and in how many."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from clients import Client
from clients.engine import streams
from clients.engine.lanes import MOST_LANES
from clients.engine.plain import declares
from clients.steps.options import SpeedOptions
from flwr_baselines.assembly.building.clients import ClientFactory
from flwr_baselines.assembly.trials.self_check import TRIAL_LANES, SelfCheck
from flwr_baselines.config.schema import RuntimeConfig

_log = logging.getLogger(__name__)

# The rest is for the server, evaluation and the updates that wait to be averaged.
_SHARE_OF_FREE_MEMORY = 0.5


def with_lanes(
    options: SpeedOptions,
    runtime: RuntimeConfig,
    cohort: int,
    factory: ClientFactory,
    check: SelfCheck,
) -> SpeedOptions:
    device = factory.device
    on_gpu, wanted, key = streams.has_graphs(device), runtime.lanes, "lanes"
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
    if obstacle := _obstacle(trial, factory) or check.disagreement(options, trial):
        _log.warning("runtime.%s stays off: %s.", key, obstacle)
        return options
    if wanted == "auto":
        trial = replace(trial, lanes=max(min(count, room()), 1))
    _log.info("Clients train in %d lane%s.", trial.lanes, "s" * (trial.lanes > 1))
    return trial


def _obstacle(trial: SpeedOptions, factory: ClientFactory) -> str | None:
    kind = factory.client_class
    if trial.batch_clients > 1:
        return "the clients train in stacks"
    if factory.spec.dp_sgd:
        return "DP-SGD takes its own steps"
    if not (declares(kind, "replayable") or declares(kind, "stackable")):
        return f"{kind.__name__} does not declare itself replayable"
    if kind.run_round is not Client.run_round:
        return f"{kind.__name__} has its own run_round"
    if trial.cuda_graphs and factory.pool.lengths is not None and factory.task.targets != "token":
        return "a graph needs batches of one shape, and these texts differ in length"
    if trial.cuda_graphs and factory.settings.optimizer != "sgd" and not trial.fused_adam:
        return "the form of Adam that a graph can hold rounds differently; runtime.fast takes it"
    return None


def _gauge(device: torch.device) -> Callable[[], int]:
    """Asked after the trial: how many lanes like those fit. The allocator still holds theirs."""
    if device.type != "cuda":
        return lambda: MOST_LANES
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(device)

    def room() -> int:
        each = max(torch.cuda.memory_reserved(device) - before, 1) / TRIAL_LANES
        torch.cuda.empty_cache()
        return int(_SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0] / each)

    return room
