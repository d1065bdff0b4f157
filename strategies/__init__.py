"""The server side: Flower `Strategy` classes, and the parts that they are made of."""

from strategies.base import RoundReport, TensorStrategy
from strategies.centralised import Centralised
from strategies.composed import ComposedStrategy
from strategies.ditto import Ditto
from strategies.fedadam import Adam, FedAdam
from strategies.fedavg import FedAvg, Sgd
from strategies.fedavgm import FedAvgM, Momentum
from strategies.fedca import AccuracyFilter, FedCA, LossFilter
from strategies.fedcm import FedCM, Thompson, Ucb
from strategies.feddyn import FedDyn
from strategies.fednova import FedNova
from strategies.fedopt import Adagrad, FedAdagrad, FedYogi, Yogi
from strategies.fedprox import FedPdp, FedProx
from strategies.moon import Moon
from strategies.parts import Federation, Filter, Sampler, ServerOptimizer, ServerSet, Weighting
from strategies.robust import Median, TrimmedMean
from strategies.samplers import Uniform, Weighted
from strategies.scaffold import Scaffold
from strategies.weightings import Equal, Pdp, Samples, Stale, WeightedMean

__all__ = [
    "AccuracyFilter",
    "Adagrad",
    "Adam",
    "Centralised",
    "ComposedStrategy",
    "Ditto",
    "Equal",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedCA",
    "FedCM",
    "FedDyn",
    "FedNova",
    "FedPdp",
    "FedProx",
    "FedYogi",
    "Federation",
    "Filter",
    "LossFilter",
    "Median",
    "Momentum",
    "Moon",
    "Pdp",
    "RoundReport",
    "Sampler",
    "Samples",
    "Scaffold",
    "ServerOptimizer",
    "ServerSet",
    "Sgd",
    "Stale",
    "TensorStrategy",
    "Thompson",
    "TrimmedMean",
    "Ucb",
    "Uniform",
    "Weighted",
    "WeightedMean",
    "Weighting",
    "Yogi",
]
