"""The server's side of a config's transforms and clock, around its strategy."""

from clients.transforms.flattener import Flattener
from clients.transforms.noise import NoiseSource
from flwr_baselines.assembly.building.clients import ClientMaker
from flwr_baselines.assembly.building.timing import build_schedule
from flwr_baselines.assembly.building.transforms import build_codec
from flwr_baselines.config.schema import Config
from strategies import TensorStrategy
from strategies.server import Server
from strategies.transforms.downlink import CompressedDownlink, Downlink
from strategies.transforms.ledger import Ledger


def build_server(
    config: Config,
    strategy: TensorStrategy,
    maker: ClientMaker,
    ledger: Ledger,
    noise_source: NoiseSource,
) -> Server:
    flattener = Flattener.trainable(maker.network.model, maker.network.layout)
    codec = build_codec(config.compression, "down", flattener)
    downlink = Downlink() if codec is None else CompressedDownlink(codec)
    schedule = build_schedule(config, strategy, maker.settings, maker.uplink)
    return Server(strategy, schedule, maker.uplink, downlink, ledger, noise_source)
