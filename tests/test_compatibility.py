"""Any two features either train together, or are refused with a reason from the one table."""

import itertools
import random
import re
from pathlib import Path

import made_up
import pytest
import shapes
import tiny

import flwr_baselines
from clients.compatibility.table import REFUSED, STAYS_OFF
from clients.compatibility.traits import Trait
from flwr_baselines import InputError, registry
from flwr_baselines.config import catalogue

IN_CI, UNDER_SLOW = 60, 600
NOISE = {"clip": 0.3, "noise_multiplier": 0.05}
TASKS = ("multilabel", "regression", "text", "next_token", "segmentation")
FEATURES = {
    **{name: {"strategy.name": name} for name in registry.METHODS},
    "widths": {"strategy.name": "heterofl", "model.widths": [1, 0.5]},
    "networks": {"strategy.name": "feddf", "model.per_client": ["lenet", "mlp"]},
    "flower's strategy": {"strategy.name": "flwr.server.strategy:FedAvg"},
    **{f"task {name}": {"task": name} for name in TASKS},
    **{name: {"strategy.sampler": name} for name in ("oort", "weighted", "ucb")},
    **{f"filter {name}": {"strategy.filter": name} for name in ("loss", "accuracy")},
    **{name: {"strategy.weighting": name} for name in ("median", "stale")},
    "term fedrs": {"strategy.terms": "fedrs"},
    "mu": {"strategy.mu": 0.1},
    **{
        f"{level} privacy": {"privacy": NOISE | {"level": level}} for level in ("client", "example")
    },
    "compression up": {"compression.up": "topk"},
    "compression down": {"compression.down": "sign"},
    **{
        name: {"attack": {"name": name, "share": 0.4}}
        for name in ("label_flip", "alie", "backdoor")
    },
    "transform": {"transforms": ["updates:Smoothed"]},
    "secure aggregation": {"secure_aggregation": True, "clients_per_round": 3},
    "clock": {"system.speed": "lognormal"},
    "over-selection": {"system.over_select": 1.5},
    "wsm": {"client.wsm": True},
    "local adam": {"client.optimizer": "adam"},
    "micro-batches": {"client.micro_batches": 2},
    "local head": {"model.local": "head"},
    "metric": {"evaluation.metrics": "macro_f1"},
    "after training": {"evaluation.after_training": True},
    "personalise": {"evaluation.personalise": True},
    "label noise": {"partition.noisy_clients": 0.5},
    "unseen": {"partition.unseen": 0.3},
    "stacks": {"runtime.batch_clients": 2},
    "lanes": {"runtime.lanes": 2},
    "bf16": {"runtime.precision": "bf16"},
}
# The config's own rules refuse these. They are two values of one choice, not two features.
ALTERNATIVES = [
    {"stacks", "lanes"},
    {"secure aggregation", "client privacy"},  # These cohorts are too small for that.
    {"fedrs", "term fedrs"},
    {"fedbabu", "local head"},
    *({"fedbn", f"task {name}"} for name in ("multilabel", "regression", "text", "next_token")),
    *({name, "task multilabel"} for name in ("fedrep", "fedbabu")),  # `linear` is all head.
    {"backdoor", "task text"},
]


def can_be_stated_together(first, second):
    keys = FEATURES[first] | FEATURES[second]
    if FEATURES[first].keys() & FEATURES[second].keys() or {first, second} in ALTERNATIVES:
        return False
    needs_images = {"widths", "networks", *tiny.LORA} & {first, second}
    if needs_images and "task" in keys:  # test_instruction.py has adapters on texts.
        return False
    offered = catalogue.METHODS.get(keys.get("strategy.name", "fedavg"), {"keys": {}})["keys"]
    parts = {key.removeprefix("strategy.") for key in keys if key.startswith("strategy.")}
    return parts - {"name"} <= offered.keys()


def sample():
    pairs = [each for each in itertools.combinations(FEATURES, 2) if can_be_stated_together(*each)]
    random.Random(0).shuffle(pairs)
    for place, pair in enumerate(pairs[:UNDER_SLOW]):
        marks = () if place < IN_CI else pytest.mark.slow
        yield pytest.param(*pair, id=" + ".join(pair), marks=marks)


def config_with(first, second):
    keys = {
        "rounds": 1,
        "client.max_steps": 1,
    }
    keys |= FEATURES[first] | FEATURES[second]
    if (task := keys.pop("task", None)) is None:
        model = tiny.choosing(keys.get("strategy.name"), "updates:GroupNet")
        del model["strategy"]
        return flwr_baselines.load_config(tiny.CONFIG, model | keys)
    if task == "segmentation":
        return shapes.config(keys)
    return made_up.config(task, keys | {"partition.server_per_class": 1})


def reasons_in(message, table):
    patterns = (re.escape(row.explain("\0", "\0")).replace("\0", ".+") for row in table)
    return [pattern for pattern in patterns if re.search(pattern, message)]


@pytest.mark.parametrize(("first", "second"), list(sample()))
def test_a_pair_trains_or_is_refused_with_the_tables_reason(first, second, caplog):
    config = config_with(first, second)
    try:
        summary = flwr_baselines.run(config, "out", progress=False)
    except InputError as error:
        assert reasons_in(str(error), REFUSED), error
        assert not Path("out/metrics.jsonl").exists()
        return
    assert summary["rounds"] == 1 and summary["left_out"] == 0
    for warning in (message for message in caplog.messages if "stays off" in message):
        assert reasons_in(warning, STAYS_OFF) or "a stack" in warning, warning


def test_every_trait_is_in_the_table_and_no_pair_is_there_twice():
    pairs = [frozenset((row.first, row.second)) for row in (*REFUSED, *STAYS_OFF)]
    assert len(set(pairs)) == len(pairs) and set().union(*pairs) == set(Trait)
