"""The client side: Flower `NumPyClient` classes, local training and its losses."""

from clients.augment import Crop, CropFlip, Normalise
from clients.centralised import CentralisedClient
from clients.client import Client
from clients.context import Context
from clients.ditto import DittoClient
from clients.examples import Batch, Examples
from clients.feddyn import FedDynClient
from clients.fedetf import EtfHead, FedEtfClient
from clients.fednova import FedNovaClient
from clients.losses import cross_entropy
from clients.metrics import Auroc, BalancedAccuracy, MacroF1, Metric
from clients.moon import MoonClient
from clients.protocol import Assignment, Failure, Instruction, Layout, Role, Tensors, Update
from clients.scaffold import ScaffoldClient
from clients.scoring import Scoring, Tally
from clients.settings import LocalTraining
from clients.state import StateStore

__all__ = [
    "Assignment",
    "Auroc",
    "BalancedAccuracy",
    "Batch",
    "CentralisedClient",
    "Client",
    "Context",
    "Crop",
    "CropFlip",
    "DittoClient",
    "EtfHead",
    "Examples",
    "Failure",
    "FedDynClient",
    "FedEtfClient",
    "FedNovaClient",
    "Instruction",
    "Layout",
    "LocalTraining",
    "MacroF1",
    "Metric",
    "MoonClient",
    "Normalise",
    "Role",
    "ScaffoldClient",
    "Scoring",
    "StateStore",
    "Tally",
    "Tensors",
    "Update",
    "cross_entropy",
]
