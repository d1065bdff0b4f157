"""FedRolex (Alam et al. 2022, arXiv 2212.01548): HeteroFL with a window of channels that rolls.

    in round t = 0, 1, …, a client of width ρ gets the channels (i − t) mod C for i < ⌈ρ C⌉

So every channel trains equally often, and the global model may be wider than every client.
"""

import torch
from torch import Tensor

from clients.methods.heterofl import HeteroFlClient
from strategies.method import Method
from strategies.methods.heterofl import KEYS, HeteroFl


class FedRolex(HeteroFl):
    def kept_channels(self, server_round: int, channels: int, count: int) -> Tensor:
        return (torch.arange(count) - (server_round - 1)) % channels


METHOD = Method(
    FedRolex,
    HeteroFlClient,
    {"model.server_width": 1.0},
    summary="A narrow client's channels roll on each round",
    keys=KEYS,
    paper="Alam et al. 2022, arXiv 2212.01548",
)
