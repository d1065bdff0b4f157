"""Chooses a run's speed options, and finds out whether it can repeat bit for bit."""

import logging
import math
import os
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from clients import devices
from clients.batch import tensors_in
from clients.compatibility.traits import Trait
from clients.engine.lanes import MOST_LANES
from clients.engine.plain import only_takes_steps
from clients.engine.stacked_layers import StackedModel, Unstackable
from clients.faults import lacking_determinism
from clients.steps.kernels.routing import pooled_convolutions, routes
from clients.steps.options import SpeedOptions
from clients.terms import Term
from clients.transforms.noise import NoiseSource
from flwr_baselines.assembly.building import numerics
from flwr_baselines.assembly.building.clients import ClientMaker
from flwr_baselines.assembly.refusals.conflicts import RunTraits
from flwr_baselines.assembly.trials.lanes import with_lanes
from flwr_baselines.assembly.trials.self_check import SelfCheck
from flwr_baselines.config.schema import RuntimeConfig
from flwr_baselines.errors import KeyProblem
from flwr_baselines.host.resources import usable_cores

_log = logging.getLogger(__name__)

# Past this size a model fills the device with one client's batch, and stacking gains nothing.
_SMALL_MODEL = {"cpu": 100_000, "cuda": 1_000_000}
# A CPU's grouped convolutions get slower with more groups than this.
_STACK_WITH_CONVOLUTIONS = 5
# How many values a stack's weights may have, and a step's inputs. A CPU's should stay in its cache.
_STACK_WEIGHTS = {"cpu": 2**20, "cuda": 2**26}
_STACK_INPUTS = {"cpu": 2**20, "cuda": 2**24}
_LARGEST_STACK = 1000
# Two correct noise samples of this size are about 0.007 apart.
_NOISE_SAMPLE, _NOISE_TOLERANCE = 2**16, 0.03
# The options that change rounding for speed. Each is checked on top of those before it.
_TRADES = ("precision", "batch_clients", "conv_kernel", "compile", "gpu_kernels", "fused_adam")
_TRAITS = {"batch_clients": [Trait.STACKS], "conv_kernel": [Trait.CPU_KERNELS]}


@dataclass(frozen=True)
class Subject:
    """The clients that the options are chosen for."""

    maker: ClientMaker
    terms: tuple[Term, ...]
    traits: RunTraits


def choose_speed_options(
    runtime: RuntimeConfig, cohort: int, run: Subject, check: SelfCheck
) -> SpeedOptions:
    """Turns on each wanted speed option that has no conflict and passes the self-check.

    Choices that affect the results follow from the config and the hardware, never from a timing or
    from free memory.
    """
    options = plain = _numerics(runtime, run.maker.network.device, check)
    wanted = _wanted(runtime, cohort, run)
    for option in _TRADES:
        if (trial := replace(options, **{option: getattr(wanted, option)})) != options:
            known = _obstacle(option, run, runtime, options)
            if obstacle := known or check.disagreement(options, trial):
                name = "The fused Adam" if option == "fused_adam" else f"runtime.{option}"
                _log.warning("%s stays off: %s.", name, obstacle)
            else:
                options = trial
    if options != plain:
        used = (f"{k} {v}" for k, v in vars(options).items() if v != getattr(plain, k))
        _log.info("Trading the last bits for speed: %s.", ", ".join(used).lower())
    return with_lanes(options, runtime, cohort, run.maker.network.device, run.traits, check)


def with_device_noise(options: SpeedOptions, device: torch.device) -> SpeedOptions:
    """Draws privacy noise on the GPU, if the GPU's noise is normal and reproducible.

    The CPU takes longer to draw a large model's noise than a GPU takes for a whole round.
    """
    if device.type != "cuda":
        return options
    like = torch.zeros(_NOISE_SAMPLE, device=device)

    def drawn(on_device: bool) -> torch.Tensor:
        return NoiseSource(0, on_device=on_device).gaussian(np.random.default_rng(0), like)

    # Sorted, two samples of one distribution lie close together.
    distance = (drawn(True).sort().values - drawn(False).sort().values).abs().mean()
    if torch.equal(drawn(True), drawn(True)) and distance < _NOISE_TOLERANCE:
        return replace(options, device_noise=True)
    _log.warning(
        "Privacy's noise is drawn on the host: the GPU's is not normal, or does not repeat."
    )
    return options


def _numerics(runtime: RuntimeConfig, device: torch.device, check: SelfCheck) -> SpeedOptions:
    if not numerics.governs(device):
        return SpeedOptions()
    tf32 = runtime.tf32 and device.type == "cuda" and _is_ampere_or_later(device)
    options = SpeedOptions(tf32=tf32, deterministic=runtime.deterministic is not False)
    fault = check.fault(options) if options.deterministic else None
    if (operation := lacking_determinism(fault or "")) is None:
        return options
    problem = f"the model uses {operation}, which has no deterministic form on a GPU"
    if runtime.deterministic is True:
        raise KeyProblem("runtime.deterministic", f"{problem}; set it to auto to go on without")
    _log.warning("This run will not repeat bit for bit: %s.", problem)
    return replace(options, deterministic=False)


def _wanted(runtime: RuntimeConfig, cohort: int, run: Subject) -> SpeedOptions:
    device = run.maker.network.device
    fast_on_gpu = runtime.fast and devices.has_graphs(device)
    small = (
        sum(p.numel() for p in run.maker.network.model.parameters()) <= _SMALL_MODEL[device.type]
    )
    stack = runtime.batch_clients
    if stack == 1 and runtime.fast:
        in_lanes = fast_on_gpu and not (small and _stacks_beat_lanes(runtime, cohort, run))
        stack = 1 if in_lanes else "auto"
    precision, kernel, fused = runtime.precision, runtime.conv_kernel, runtime.gpu_kernels
    pays = runtime.fast and not small and _has_bf16(device)
    bf16 = precision == "bf16" or (precision == "auto" and (pays or fused is True))
    if fused == "auto":
        fused = fast_on_gpu and bf16 and not runtime.compile and stack in (1, "auto")
    if kernel == "auto":
        # bf16 beats the kernel for wide layers, but not the one for pooled layers.
        pays = not runtime.compile and (
            not bf16 or any(pooled_convolutions(run.maker.network.model))
        )
        possible = not _obstacle("conv_kernel", run, runtime, SpeedOptions())
        kernel = stack != 1 and pays and possible
    if precision == "auto":
        precision = "bf16" if bf16 and not kernel else "float32"
    if stack == "auto":
        # On a CPU, a stack must not take work away from a core that would then be idle.
        cores = max(usable_cores() // runtime.threads, 1) if device.type == "cpu" else 1
        stack = min(_largest_stack(run), math.ceil(cohort / cores)) if small else 1
        if stack == 1:
            cause = "there is a core for each" if small else "this model is too large to gain"
            _log.info("Clients are not stacked: %s.", cause)
    return SpeedOptions(
        batch_clients=min(int(stack), cohort),
        precision=precision,
        compile=runtime.compile,
        conv_kernel=bool(kernel),
        gpu_kernels=bool(fused),
        fused_adam=fast_on_gpu and stack == 1 and run.maker.settings.optimizer != "sgd",
    )


def _largest_stack(run: Subject) -> int:
    kind, model = run.maker.network.device.type, run.maker.network.model
    if kind == "cpu" and any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        return _STACK_WITH_CONVOLUTIONS
    weights = sum(parameter.numel() for parameter in model.parameters())
    rows = max(len(share.train) for share in run.maker.data.partition.clients)
    example = sum(tensor.shape[1:].numel() for tensor in tensors_in(run.maker.data.pool.inputs))
    inputs = max(min(run.maker.settings.batch_size, rows) * example, 1)
    fitting = min(_STACK_WEIGHTS[kind] // weights, _STACK_INPUTS[kind] // inputs)
    return max(min(fitting, _LARGEST_STACK), _STACK_WITH_CONVOLUTIONS)


def _stacks_beat_lanes(runtime: RuntimeConfig, cohort: int, run: Subject) -> bool:
    """Whether stacking the clients is expected to be faster than lanes on a GPU.

    Lanes run Python code for each client. A stack that is held as one matrix does not.
    """
    asked_for_lanes = bool(runtime.lanes) or True in (runtime.cuda_graphs, runtime.gpu_kernels)
    if asked_for_lanes or runtime.precision == "bf16" or cohort <= MOST_LANES:
        return False
    if _obstacle("batch_clients", run, runtime, SpeedOptions()):
        return False
    try:
        StackedModel(run.maker.network.model)
    except Unstackable:
        return False
    return only_takes_steps(run.maker.client(0, run.maker.network.model, None), run.terms)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return _is_ampere_or_later(device)
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def _is_ampere_or_later(gpu: torch.device) -> bool:
    return torch.cuda.get_device_capability(gpu)[0] >= 8


def _obstacle(
    option: str, run: Subject, runtime: RuntimeConfig, so_far: SpeedOptions
) -> str | None:
    """Returns why `option` conflicts with the run's features, machine or model, or None."""
    if conflict := run.traits.obstacle_to(Trait.TRADES_BITS, *_TRAITS.get(option, ())):
        return conflict
    network = run.maker.network
    on_cpu = network.device.type == "cpu"
    match option:
        case "conv_kernel" if not on_cpu or runtime.threads != 1:
            return "it is for a CPU, with runtime.threads 1"
        case "conv_kernel" if not routes(network.model):
            return "this model has no small pooled convolution, and no wide 3×3 one"
        case "gpu_kernels" if on_cpu and os.environ.get("TRITON_INTERPRET") != "1":
            return "there is no GPU"
        case "gpu_kernels" if so_far.precision != "bf16":
            return "they need the precision bf16"
        case "gpu_kernels" if so_far.batch_clients > 1 or so_far.compile or so_far.conv_kernel:
            return "they do not combine with batch_clients, compile or conv_kernel"
    return None
