"""The client side: Flower `NumPyClient` classes, local training and its losses."""

from clients.augment import Crop, CropFlip, Normalise
from clients.client import Client
from clients.context import Context
from clients.examples import Batch, Examples
from clients.fedetf import EtfHead, FedEtfClient
from clients.fednova import FedNovaClient
from clients.losses import cross_entropy
from clients.protocol import Failure, Instruction, Layout, Role, Update
from clients.scaffold import ScaffoldClient
from clients.settings import LocalTraining
from clients.state import StateStore

__all__ = [
    "Batch",
    "Client",
    "Context",
    "Crop",
    "CropFlip",
    "EtfHead",
    "Examples",
    "Failure",
    "FedEtfClient",
    "FedNovaClient",
    "Instruction",
    "Layout",
    "LocalTraining",
    "Normalise",
    "Role",
    "ScaffoldClient",
    "StateStore",
    "Update",
    "cross_entropy",
]
