"""The client side: Flower `NumPyClient` classes, local training and its losses."""

import sys as _sys

from clients.augment import Crop, CropFlip, Normalise
from clients.batch import Batch
from clients.client import Client
from clients.context import Context
from clients.examples import Examples
from clients.features import features_and_logits, features_by_class
from clients.losses import cross_entropy
from clients.methods.apfl import ApflClient
from clients.methods.ccvr import CcvrClient
from clients.methods.centralised import CentralisedClient
from clients.methods.ditto import DittoClient
from clients.methods.fedbabu import FedBabuClient
from clients.methods.feddecorr import Decorrelation
from clients.methods.feddyn import FedDynClient
from clients.methods.fedetf import EtfHead, FedEtfClient
from clients.methods.fedgh import FedGhClient
from clients.methods.fedlc import Calibration
from clients.methods.fedmd import FedMdClient
from clients.methods.fednova import FedNovaClient
from clients.methods.fedntd import Distillation
from clients.methods.fedproto import FedProtoClient
from clients.methods.fedprox import Proximal
from clients.methods.fedrep import FedRepClient
from clients.methods.fedrod import FedRodClient
from clients.methods.fedrs import Restriction
from clients.methods.fedsam import Sharpness
from clients.methods.fedtgp import FedTgpClient
from clients.methods.heterofl import HeteroFlClient
from clients.methods.mimelite import MimeLiteClient
from clients.methods.moon import MoonClient
from clients.methods.per_fedavg import PerFedAvgClient
from clients.methods.pfedme import PFedMeClient
from clients.methods.qffl import QFflClient
from clients.methods.scaffold import ScaffoldClient
from clients.metrics import (
    Auroc,
    BalancedAccuracy,
    CalibrationError,
    MacroF1,
    Metric,
    Sensitivity,
    Specificity,
)
from clients.protocol import Assignment, Failure, Instruction, Tensors, Update
from clients.scoring import Scoring, Tally
from clients.settings import LocalTraining
from clients.state import StateStore
from clients.tasks.base import Task
from clients.tasks.classification import Classification
from clients.tasks.instruction import InstructionTuning
from clients.tasks.multilabel import Multilabel
from clients.tasks.next_token import NextToken
from clients.tasks.regression import Regression
from clients.tasks.segmentation import Segmentation
from clients.terms import Term
from clients.text_metrics import ExactMatch, RougeL, TextMetric
from clients.transforms.attacks import Alie, Backdoor, Ipm, LabelFlip, Noise, SignFlip
from clients.transforms.base import Attack, Compressor, Transform, TransformContext
from clients.transforms.compressors import Float16, Quantise, RandK, Sign, TopK
from clients.update_stack import UpdateStack
from clients.weights import Layout, Role

Passage = TransformContext
"""Another name for `TransformContext`, which programs may also import."""

__all__ = [
    "Alie",
    "ApflClient",
    "Assignment",
    "Attack",
    "Auroc",
    "Backdoor",
    "BalancedAccuracy",
    "Batch",
    "Calibration",
    "CalibrationError",
    "CcvrClient",
    "CentralisedClient",
    "Classification",
    "Client",
    "Compressor",
    "Context",
    "Crop",
    "CropFlip",
    "Decorrelation",
    "Distillation",
    "DittoClient",
    "EtfHead",
    "ExactMatch",
    "Examples",
    "Failure",
    "FedBabuClient",
    "FedDynClient",
    "FedEtfClient",
    "FedGhClient",
    "FedMdClient",
    "FedNovaClient",
    "FedProtoClient",
    "FedRepClient",
    "FedRodClient",
    "FedTgpClient",
    "Float16",
    "HeteroFlClient",
    "Instruction",
    "InstructionTuning",
    "Ipm",
    "LabelFlip",
    "Layout",
    "LocalTraining",
    "MacroF1",
    "Metric",
    "MimeLiteClient",
    "MoonClient",
    "Multilabel",
    "NextToken",
    "Noise",
    "Normalise",
    "PFedMeClient",
    "Passage",
    "PerFedAvgClient",
    "Proximal",
    "QFflClient",
    "Quantise",
    "RandK",
    "Regression",
    "Restriction",
    "Role",
    "RougeL",
    "ScaffoldClient",
    "Scoring",
    "Segmentation",
    "Sensitivity",
    "Sharpness",
    "Sign",
    "SignFlip",
    "Specificity",
    "StateStore",
    "Tally",
    "Task",
    "Tensors",
    "Term",
    "TextMetric",
    "TopK",
    "Transform",
    "TransformContext",
    "Update",
    "UpdateStack",
    "cross_entropy",
    "features_and_logits",
    "features_by_class",
]

# Programs and saved configs may import these methods as `clients.NAME`, so those names work too.
_MOVED = """centralised ditto feddyn fedetf fednova moon scaffold"""
_sys.modules |= {f"{__name__}.{name}": _sys.modules[__name__] for name in _MOVED.split()}
