"""Builds the engine that trains a process's clients, using the run's speed options."""

from clients.engine.lanes import LaneEngine
from clients.engine.plain import ClientFactory, Engine
from clients.engine.stacks import StackEngine
from clients.steps.dp_sgd import DpSgd, PrivateStepper
from clients.steps.options import SpeedOptions
from clients.transforms.noise import NoiseSource
from flwr_baselines.assembly.building import numerics
from flwr_baselines.assembly.building.clients import ClientMaker


def build_engine(
    maker: ClientMaker, options: SpeedOptions, dp_sgd: DpSgd | None, on_trial: bool = False
) -> Engine:
    """Builds the engine, and sets the process's TF32 and determinism switches from `options`."""
    network = maker.network
    numerics.apply(network.device, options.tf32, options.deterministic)
    factory = ClientFactory(
        kind=maker.kind,
        client=maker.client,
        model=network.model,
        new_model=network.new_model,
        layout=network.layout,
        shares=maker.data.shares,
        scoring=maker.scoring,
        on_network=maker.on_network if network.of_clients else None,
    )
    if dp_sgd is not None:
        noise_source = NoiseSource(maker.seed, on_device=options.device_noise)
        return Engine(factory, options, PrivateStepper(dp_sgd, noise_source))
    if options.lanes:
        return LaneEngine(factory, options, on_trial)
    return StackEngine(factory, options) if options.batch_clients > 1 else Engine(factory, options)
