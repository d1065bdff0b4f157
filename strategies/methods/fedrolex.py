"""FedRolex (Alam et al. 2022, arXiv 2212.01548).

    in round t = 0, 1, …, a client of width ρ gets the channels (i − t) mod C for i < ⌈ρ C⌉

FedRolex is for clients that are too weak to train the whole model. As in HeteroFL, each client
trains only some channels of each layer. In HeteroFL these are always the first channels, but here
the window of channels moves on by one in every round. So every channel trains equally often, and
the global model may be wider than every client's network.

C is the number of channels in a layer of the global model, and ρ is the fraction of them that the
client trains. i counts the client's channels from 0.
"""

import torch
from torch import Tensor

from clients.methods.heterofl import HeteroFlClient
from strategies.method import Method
from strategies.methods.heterofl import KEYS, HeteroFl


class FedRolex(HeteroFl):
    """FedRolex: `HeteroFl` with a window of channels that moves on by one in every round.

    It takes the same arguments as `HeteroFl`.
    """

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
