"""The server's side of a config's transforms and clock, around its strategy."""

from clients import Role
from clients.transforms.noise import NoiseSource
from flwr_baselines.assembly.building.clients import ClientFactory
from flwr_baselines.assembly.building.privacy import make_private
from flwr_baselines.assembly.building.timing import build_schedule
from flwr_baselines.assembly.building.transforms import build_codec, flattener_for
from flwr_baselines.config.schema import Config
from flwr_baselines.errors import KeyProblem
from strategies import ComposedStrategy, TensorStrategy
from strategies.round import Chain
from strategies.transforms.downlink import Downlink


def build_chain(config: Config, strategy: TensorStrategy, factory: ClientFactory) -> Chain:
    downlink, noise_source = None, NoiseSource(config.seed)
    if config.compression.down != "none":
        if not isinstance(strategy, ComposedStrategy) or strategy.sends_several_models:
            problem = f"{config.strategy.name} decides for itself which model a client gets"
            raise KeyProblem("compression.down", problem)
        flattener = flattener_for("compression", factory.model, factory.layout)
        codec = build_codec(config.compression, "down", flattener)
        downlink = Downlink(codec) if codec else None
    if config.attack.is_on and factory.client_class.holds_all_data:
        raise KeyProblem("attack", "this method has one client only, which holds everyone's data")
    if factory.triggered is not None:
        if factory.layout.names(Role.LOCAL):
            problem = "its success is scored on a global model, but model.local keeps a part away"
            raise KeyProblem("attack.name", problem)
        if not factory.triggered and len(factory.pool):
            raise KeyProblem(
                "attack.name", "its success is scored on a test set, and there is none"
            )
    schedule = build_schedule(config, strategy, factory)
    ledger = make_private(config, strategy, factory, noise_source)
    return Chain(strategy, schedule, factory.uplink, downlink, ledger, noise_source)
