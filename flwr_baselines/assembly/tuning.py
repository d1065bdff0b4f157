"""The options that trade the last bits for speed: which of them a run uses."""

import logging
import math
from dataclasses import replace

import torch

from clients.kernels.routing import pooled_convolutions, routes
from clients.stacking import opts_in
from flwr_baselines.allowance import usable_cores
from flwr_baselines.assembly.clients import ClientFactory, Tuning
from flwr_baselines.assembly.self_check import disagreement
from flwr_baselines.config.schema import Config

_log = logging.getLogger(__name__)

# Past this size a model fills the device with one client's batch, and stacking gains nothing.
_SMALL_MODEL = {"cpu": 100_000, "cuda": 1_000_000}
_STACK = {"cpu": 5, "cuda": 10}


def choose_tuning(config: Config, factory: ClientFactory) -> Tuning:
    """It follows from the config and the hardware, never from a timing, so it is repeatable."""
    wanted, tuning = _wanted(config, factory), Tuning()
    for option in ("precision", "batch_clients", "conv_kernel", "compile", "cuda_graphs"):
        if (trial := replace(tuning, **{option: getattr(wanted, option)})) != tuning:
            if obstacle := _obstacle(option, factory, config) or disagreement(
                factory, tuning, trial
            ):
                _log.warning("runtime.%s stays off: %s.", option, obstacle)
            else:
                tuning = trial
    if tuning != Tuning():
        used = (f"{k} {v}" for k, v in vars(tuning).items() if v != getattr(Tuning(), k))
        _log.info("Trading the last bits for speed: %s.", ", ".join(used).lower())
    return tuning


def _wanted(config: Config, factory: ClientFactory) -> Tuning:
    runtime, device = config.runtime, factory.device
    small = sum(p.numel() for p in factory.model.parameters()) <= _SMALL_MODEL[device.type]
    stack = "auto" if runtime.fast and runtime.batch_clients == 1 else runtime.batch_clients
    precision, kernel = runtime.precision, runtime.conv_kernel
    bf16 = precision == "bf16" or (
        precision == "auto" and runtime.fast and not small and _has_bf16(device)
    )
    if kernel == "auto":
        # bf16 beats the kernel for wide layers, but not the one for pooled layers.
        pays = not runtime.compile and (not bf16 or any(pooled_convolutions(factory.model)))
        kernel = stack != 1 and pays and not _obstacle("conv_kernel", factory, config)
    if precision == "auto":
        precision = "bf16" if bf16 and not kernel else "float32"
    if stack == "auto":
        # On a CPU, a stack must not take work away from a core that would then be idle.
        lanes = max(usable_cores() // runtime.threads, 1) if device.type == "cpu" else 1
        stack = (
            min(_STACK[device.type], math.ceil(config.clients_per_round / lanes)) if small else 1
        )
        if stack == 1:
            cause = "there is a core for each" if small else "this model is too large to gain"
            _log.info("Clients train one at a time: %s.", cause)
    graphs = runtime.cuda_graphs
    if graphs == "auto":
        steady_rate = config.client.lr_schedule in ("constant", "step")
        graphs = runtime.fast and device.type == "cuda" and steady_rate
    return Tuning(
        min(int(stack), config.clients_per_round),
        precision,
        runtime.compile,
        bool(graphs),
        bool(kernel),
    )


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def _obstacle(option: str, factory: ClientFactory, config: Config) -> str | None:
    if option == "conv_kernel" and (factory.device.type, config.runtime.threads) != ("cpu", 1):
        return "it is for a CPU, with runtime.threads 1"
    if option == "conv_kernel" and not routes(factory.model):
        return "this model has no small pooled convolution, and no wide 3×3 one"
    if option == "cuda_graphs" and factory.device.type != "cuda":
        return "there is no GPU"
    if option == "cuda_graphs" and factory.settings.optimizer != "sgd":
        return "it needs the local optimizer sgd"
    if option == "batch_clients" and factory.settings.micro_batches > 1:
        return "micro-batches ask for less at a time, not more"
    if option in ("batch_clients", "cuda_graphs") and not opts_in(factory.client_class):
        return f"{factory.client_class.__name__} does not declare itself stackable"
    return None
