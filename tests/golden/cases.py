"""The golden cases, as a program that any release can run: `cases.py [NAME...]` prints JSON.

It uses only the public interface. To record them, put a release's source first on PYTHONPATH.
"""

import hashlib
import itertools
import json
import platform
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

import flwr_baselines

METHODS = """
    fedavg fedavgm fedadam fedyogi fedadagrad fedprox fedpdp fedca fedcm fedetf scaffold fednova
    fedbn fedper ditto feddyn moon local_only centralised""".split()  # noqa: SIM905
BASE = {
    "rounds": 3,
    "clients_per_round": 4,
    "data": {"name": "digits", "augment": "crop_flip"},
    "partition": {"clients": 6, "alpha": 0.5, "quantity_beta": 2.0, "keep": 0.25},
    "model": "golden.cases:Net",
    "client": {"lr": 0.05, "batch_size": 16, "momentum": 0.5, "weight_decay": 0.001},
    "evaluation": {"every": 2},
    "runtime": {"engine": "local", "device": "cpu"},
}
_SHORT = {"rounds": 2, "partition.keep": 0.05, "client.batch_size": 6, "evaluation.every": 0}
CASES = {
    **{name: {"strategy": name} for name in METHODS},
    **{
        weighting: {"strategy.weighting": weighting}
        for weighting in ("stale", "median", "trimmed_mean")
    },
    "server rate": {"strategy.lr": 0.7},
    "nesterov": {"strategy": {"name": "fedavgm", "nesterov": True}},
    "uncorrected adam": {
        "strategy": {"name": "fedadam", "bias_correction": False, "weight_decay": 0.01}
    },
    "flower's fedavgm": {
        "strategy": {"name": "flwr.server.strategy:FedAvgM", "server_momentum": 0.9}
    },
    "local adamw": {"client": {"optimizer": "adamw", "lr": 0.001, "lr_schedule": "cosine"}},
    "clipped parts": {"client": {"clip_norm": 0.5, "micro_batches": 3, "epochs": 2, "wsm": True}},
    "frozen": {"strategy": "fedadam", "model.freeze": "norm", "evaluation.after_training": True},
    "tied": {"strategy": "scaffold", "model": "golden.cases:tied"},
    "cnn": {**_SHORT, "model": "cnn"},
    "resnet20": {**_SHORT, "model": "resnet20", "strategy": "fedadam"},
    "stacked": {"strategy": "scaffold", "runtime.batch_clients": 3},
    "stacked etf": {**_SHORT, "strategy": "fedetf", "model": "lenet", "runtime.batch_clients": 2},
    "wide kernel": {**_SHORT, "model": "vgg11", "rounds": 1, "runtime.conv_kernel": True},
    "bf16": {"runtime.precision": "bf16"},
}


class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        layers = [nn.Conv2d(1, 4, 4, 4), nn.ReLU(), nn.Conv2d(4, 4, 2, 2), nn.BatchNorm2d(4)]
        self.body = nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Dropout(0.2))
        self.head = nn.Linear(64, classes)

    def features(self, images):
        return self.body(images)

    def forward(self, images):
        return self.head(self.features(images))


def tied(classes):
    twice = nn.Linear(classes, classes)
    return nn.Sequential(nn.Flatten(), nn.Linear(1024, classes), twice, nn.Tanh(), twice)


def outcome(name, uncounted=0):
    """Hashes of all that the run found. The weights alone would miss what stays at a client.

    The first release also counted frozen tensors, and tied ones twice: `uncounted` bytes in
    each message.
    """
    with tempfile.TemporaryDirectory() as out:
        summary = flwr_baselines.run(BASE, out, overrides=CASES[name], progress=False)
        lines = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
        scores = [{k: v for k, v in line.items() if k != "seconds"} for line in lines]
        for line, key in itertools.product(scores, ("bytes_up", "bytes_down")):
            line[key] += uncounted * len(set(line["clients"]))
        states = hashlib.sha256()
        for folder in sorted(Path(out, "checkpoint/clients").glob("*")):
            newest = max(folder.iterdir(), key=lambda path: int(path.stem))
            for key, tensor in sorted(load_file(newest).items()):
                states.update(key.encode() + tensor.numpy().tobytes())
    found = json.dumps([scores, summary.get("personalised")], sort_keys=True)
    return {
        "weights": summary["weights_sha256"],
        "states": states.hexdigest()[:16],
        "scores": hashlib.sha256(found.encode()).hexdigest()[:16],
    }


def machine():
    """What the last bits depend on."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return {
        "cpu": sorted({" ".join(x.split()) for x in lines if x.startswith(("model", "cpu fam"))}),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "torch": torch.__version__,
    }


if __name__ == "__main__":
    results = {name: outcome(name) for name in sys.argv[1:] or CASES}
    print(json.dumps({"machine": machine(), "cases": results}, indent=1))
