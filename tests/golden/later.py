"""Golden cases that the first release cannot run: `python -m golden.later NAME...` prints JSON.

A record never changes. New cases go into a further file, later-N.json.
So does a corrected result, and the highest N then counts.
"""

import json
import sys
import tempfile

from golden import cases

import flwr_baselines

_TIMED = {"clients_per_round": 2, "system": {"speed": "lognormal", "dropout": 0.2}, "rounds": 5}
_PRIVATE = {"model": "updates:GroupNet", "privacy.noise_multiplier": 0.05}
METHODS = """
    fedsam fedlc fedrs fedntd feddecorr fedexp fedacg mimelite qffl power_of_choice ccvr fedrep
    fedbabu lg_fedavg apfl pfedme per_fedavg fedrod fedproto ifca""".split()  # noqa: SIM905
_LORA = ("fedit", "ffa_lora", "fedsa_lora", "fedex_lora", "flora", "flexlora")
_WIDTHS = {"name": "lenet_norm", "norm": "batch", "widths": [1, 0.5]}
_NETWORKS = {"per_client": ["lenet", "mlp"], "common_features": 16}
_FOUND = ("weights_sha256", "states_sha256", "test_loss", "personal_val_loss")
CASES = {
    "fedbuff": _TIMED | {"strategy": {"name": "fedbuff", "concurrency": 4}},
    "fedasync": _TIMED | {"strategy": "fedasync"},
    "oort": _TIMED | {"strategy.sampler": "oort", "system.over_select": 1.5},
    "client privacy": _PRIVATE | {"privacy.clip_quantile": 0.5},
    "example privacy": _PRIVATE | {"privacy.level": "example"},
    "secure aggregation": {"secure_aggregation": True, "clients_per_round": 3},
    "compression": {"compression": {"up": "randk", "down": "float16"}, "client.lr": 0.01},
    "attack": {"attack": "noise", "strategy.weighting": "geometric_median"},
    **{name: {"strategy": name} for name in METHODS},
    **{name: {"strategy": name, "model": "tiny:adapted"} for name in _LORA},
    **{name: {"strategy": name, "model": _WIDTHS} for name in ("heterofl", "fedrolex")},
    **{
        name: {"strategy": name, "model": _NETWORKS}
        for name in ("fedgh", "fedtgp", "feddf", "fedmd")
    },
    **{name: {"strategy": name} for name in ("dfedavg", "hierfavg")},
}


def outcome(name):
    with tempfile.TemporaryDirectory() as out:
        summary = flwr_baselines.run(cases.BASE, out, overrides=CASES[name], progress=False)
    return {key: summary[key] for key in _FOUND if key in summary}


if __name__ == "__main__":
    results = {name: outcome(name) for name in sys.argv[1:] or CASES}
    print(json.dumps({"machine": cases.machine(), "cases": results}, indent=1))
