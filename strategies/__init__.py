"""The server side: Flower `Strategy` classes, and the parts that they are made of."""

import sys as _sys

from strategies.asynchronous import AsyncStrategy
from strategies.base import RoundReport, TensorStrategy
from strategies.composed import ComposedStrategy
from strategies.method import Method
from strategies.methods.apfl import Apfl
from strategies.methods.ccvr import Ccvr
from strategies.methods.centralised import Centralised
from strategies.methods.dfedavg import DFedAvg
from strategies.methods.ditto import Ditto
from strategies.methods.fedacg import FedACG
from strategies.methods.fedadagrad import Adagrad, FedAdagrad
from strategies.methods.fedadam import Adam, FedAdam
from strategies.methods.fedasync import FedAsync
from strategies.methods.fedavg import FedAvg, Sgd
from strategies.methods.fedavgm import FedAvgM, Momentum
from strategies.methods.fedbabu import FedBabu
from strategies.methods.fedbuff import FedBuff
from strategies.methods.fedca import AccuracyFilter, FedCA, LossFilter
from strategies.methods.fedcm import FedCM, Thompson, Ucb
from strategies.methods.feddecorr import FedDecorr
from strategies.methods.feddf import FedDf
from strategies.methods.feddyn import FedDyn
from strategies.methods.fedex_lora import FedExLora
from strategies.methods.fedexp import Extrapolated, FedExP
from strategies.methods.fedgh import FedGh
from strategies.methods.fedit import FedIT
from strategies.methods.fedlc import FedLC
from strategies.methods.fedmd import FedMd
from strategies.methods.fednova import FedNova
from strategies.methods.fedntd import FedNTD
from strategies.methods.fedpdp import FedPdp
from strategies.methods.fedproto import FedProto
from strategies.methods.fedprox import FedProx
from strategies.methods.fedrep import FedRep
from strategies.methods.fedrolex import FedRolex
from strategies.methods.fedrs import FedRS
from strategies.methods.fedsa_lora import FedSaLora
from strategies.methods.fedsam import FedSam
from strategies.methods.fedtgp import FedTgp
from strategies.methods.fedyogi import FedYogi, Yogi
from strategies.methods.ffa_lora import FfaLora
from strategies.methods.flexlora import FlexLora
from strategies.methods.flora import FLora
from strategies.methods.heterofl import HeteroFl
from strategies.methods.hierfavg import HierFAvg
from strategies.methods.ifca import Ifca
from strategies.methods.mimelite import MimeLite
from strategies.methods.moon import Moon
from strategies.methods.per_fedavg import PerFedAvg
from strategies.methods.pfedme import PFedMe
from strategies.methods.power_of_choice import HighestLoss, PowerOfChoice
from strategies.methods.qffl import QFfl
from strategies.methods.scaffold import Scaffold
from strategies.model_file import ModelFile
from strategies.networks import ClientNetwork
from strategies.own_mean import RunningMean
from strategies.parts import Federation, Filter, Sampler, ServerOptimizer, ServerSet, Weighting
from strategies.parts.by_clipping import CenteredClipping, NormBound
from strategies.parts.by_distance import Bulyan, GeometricMedian, Krum
from strategies.parts.oort import Oort
from strategies.parts.robust import Median, TrimmedMean
from strategies.parts.samplers import BySize, Uniform, Weighted
from strategies.parts.weightings import Equal, Pdp, Samples, Stale, WeightedMean
from strategies.topology import Graph, Topology, Tree

__all__ = [
    "AccuracyFilter",
    "Adagrad",
    "Adam",
    "Apfl",
    "AsyncStrategy",
    "Bulyan",
    "BySize",
    "Ccvr",
    "CenteredClipping",
    "Centralised",
    "ClientNetwork",
    "ComposedStrategy",
    "DFedAvg",
    "Ditto",
    "Equal",
    "Extrapolated",
    "FLora",
    "FedACG",
    "FedAdagrad",
    "FedAdam",
    "FedAsync",
    "FedAvg",
    "FedAvgM",
    "FedBabu",
    "FedBuff",
    "FedCA",
    "FedCM",
    "FedDecorr",
    "FedDf",
    "FedDyn",
    "FedExLora",
    "FedExP",
    "FedGh",
    "FedIT",
    "FedLC",
    "FedMd",
    "FedNTD",
    "FedNova",
    "FedPdp",
    "FedProto",
    "FedProx",
    "FedRS",
    "FedRep",
    "FedRolex",
    "FedSaLora",
    "FedSam",
    "FedTgp",
    "FedYogi",
    "Federation",
    "FfaLora",
    "Filter",
    "FlexLora",
    "GeometricMedian",
    "Graph",
    "HeteroFl",
    "HierFAvg",
    "HighestLoss",
    "Ifca",
    "Krum",
    "LossFilter",
    "Median",
    "Method",
    "MimeLite",
    "ModelFile",
    "Momentum",
    "Moon",
    "NormBound",
    "Oort",
    "PFedMe",
    "Pdp",
    "PerFedAvg",
    "PowerOfChoice",
    "QFfl",
    "RoundReport",
    "RunningMean",
    "Sampler",
    "Samples",
    "Scaffold",
    "ServerOptimizer",
    "ServerSet",
    "Sgd",
    "Stale",
    "TensorStrategy",
    "Thompson",
    "Topology",
    "Tree",
    "TrimmedMean",
    "Ucb",
    "Uniform",
    "Weighted",
    "WeightedMean",
    "Weighting",
    "Yogi",
]

# Programs and saved configs may name the modules that these were first released in.
_MOVED = """centralised ditto fedadam fedavg fedavgm fedca fedcm feddyn fednova fedopt fedprox moon
robust samplers scaffold weightings"""
_sys.modules |= {f"{__name__}.{name}": _sys.modules[__name__] for name in _MOVED.split()}
