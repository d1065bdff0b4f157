"""The options that trade the last bits for speed: which to use, and whether each works here."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from clients import Instruction, protocol
from clients.conv_pool import pooled_convolutions
from clients.stacking import opts_in
from flwr_baselines.assembly.clients import ClientFactory, Tuning
from flwr_baselines.config.schema import Config
from flwr_baselines.runtimes.hardware import usable_cores
from partitions import Partition, Share

_log = logging.getLogger(__name__)

# Past this size a model fills the device with one client's batch, and stacking gains nothing.
_SMALL_MODEL = {"cpu": 100_000, "cuda": 1_000_000}
_STACK = {"cpu": 5, "cuda": 10}
# How far, as a share of its length, an option's update may lie from the plain one.
_TOLERANCE = 0.05
_TOLERANCE_BF16 = 0.5


def choose_tuning(config: Config, factory: ClientFactory) -> Tuning:
    """It follows from the config and the hardware, never from a timing, so it is repeatable."""
    wanted, tuning = _wanted(config, factory), Tuning()
    for option in ("precision", "batch_clients", "conv_kernel", "compile", "cuda_graphs"):
        if (trial := replace(tuning, **{option: getattr(wanted, option)})) != tuning:
            if obstacle := _obstacle(option, factory, config) or _disagreement(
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
    kernel = runtime.conv_kernel
    if kernel == "auto":
        kernel = (
            stack != 1 and not runtime.compile and not _obstacle("conv_kernel", factory, config)
        )
    if stack == "auto":
        # On a CPU, a stack must not take work away from a core that would then be idle.
        lanes = max(usable_cores() // runtime.threads, 1) if device.type == "cpu" else 1
        stack = (
            min(_STACK[device.type], math.ceil(config.clients_per_round / lanes)) if small else 1
        )
        if stack == 1:
            cause = "there is a core for each" if small else "this model is too large to gain"
            _log.info("Clients train one at a time: %s.", cause)
    precision, graphs = runtime.precision, runtime.cuda_graphs
    if precision == "auto":
        pays = not small and not kernel and _has_bf16(device)
        precision = "bf16" if runtime.fast and pays else "float32"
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
    if option == "conv_kernel" and not any(pooled_convolutions(factory.model)):
        return "this model has no small convolution with 2×2 max pooling behind it"
    if option == "cuda_graphs" and factory.device.type != "cuda":
        return "there is no GPU"
    if option == "cuda_graphs" and factory.settings.optimizer != "sgd":
        return "it needs the local optimizer sgd"
    if option == "batch_clients" and factory.settings.micro_batches > 1:
        return "micro-batches ask for less at a time, not more"
    if option in ("batch_clients", "cuda_graphs") and not opts_in(factory.client_class):
        return f"{factory.client_class.__name__} does not declare itself stackable"
    return None


def _disagreement(factory: ClientFactory, plain: Tuning, trial: Tuning) -> str | None:
    """Train two small clients both ways."""
    with _without_dropout(factory.model):
        expected = _probe(factory, plain)
        try:
            found = _probe(factory, trial)
        except Exception as error:  # Whatever the cause, the plain path still works.
            return str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
    distance = float((found - expected).norm() / expected.norm().clamp(min=1e-30))
    if not distance <= (_TOLERANCE_BF16 if trial.precision == "bf16" else _TOLERANCE):
        return f"its update lies {distance:.0%} from the plain one"
    return None


def _probe(factory: ClientFactory, tuning: Tuning) -> Tensor:
    recipe, size = factory.recipe, factory.settings.batch_size
    rng = np.random.default_rng(0)
    pool = next((s.train for s in recipe.partition.clients if len(s.train)), None)
    if pool is None:
        return torch.zeros(1)  # A server without data trains nothing.
    shares = [Share(rng.choice(pool, count), pool[:0]) for count in (size, max(size - 1, 1))]
    one_step = recipe.client.model_copy(update={"epochs": 1, "wsm": False})
    probe = replace(recipe, partition=Partition(shares, pool[:0]), client=one_step, tuning=tuning)
    start = protocol.read_tensors(factory.model, factory.layout.roles)
    instruction = Instruction(1, {name: start[name] for name in factory.layout.shared})
    try:
        results = factory.like(probe).train(instruction, [(0, {}), (1, {})])
    finally:
        protocol.write_tensors(factory.model, start)
    names = factory.layout.names(protocol.Role.TRAINABLE)
    moves = [(u.tensors[name] - start[name]).flatten() for u, _ in results for name in names]
    return torch.cat(moves).double() if moves else torch.zeros(1)


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """The two paths draw different masks."""
    rates = {m: m.p for m in model.modules() if isinstance(m, nn.modules.dropout._DropoutNd)}
    for layer in rates:
        layer.p = 0.0
    try:
        yield
    finally:
        for layer, rate in rates.items():
            layer.p = rate
