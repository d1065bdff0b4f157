"""Small experiments for `benchmarks.kills`. Together they use every kind of lasting state."""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.workloads import write_generated_table

_DIGITS = {
    "data": "digits",
    "model": "lenet",
    "clients_per_round": 3,
    "partition": {"clients": 8, "keep": 0.1, "server_per_class": 1},
    "client.max_steps": 2,
}
_NARROW = _DIGITS | {"model": {"name": "lenet_norm", "widths": [1, 0.5, 0.25]}}
_UNLIKE = _DIGITS | {"model": {"per_client": ["lenet", "mlp"], "common_features": 16}}
_CHATS = {
    "task": {"name": "instruction", "max_new_tokens": 3},
    "data": {"name": "table", "root": "chats.json"},
    "model": {"name": "hf:language-model", "lora": {"rank": 2, "dropout": 0.1}},
    "clients_per_round": 3,
    "partition": {"kind": "iid", "clients": 8},
    "client": {"lr": 0.1, "batch_size": 4},
    "evaluation.metrics": ["rouge_l"],
}
_UNEQUAL_RANKS = _CHATS | {"model.lora.rank": [3, 1, 2]}

# Their paths are relative to the folder that `write_inputs` fills.
CASES: dict[str, dict[str, Any]] = {
    # Client state, a bandit, a filter and a server optimiser.
    "scaffold": _DIGITS
    | {
        "strategy": {"name": "scaffold", "sampler": "thompson", "filter": "loss"},
        "strategy.optimizer": "adam",
    },
    # Clients are still training when the run is killed.
    "fedbuff": _DIGITS
    | {
        "strategy": {"name": "fedbuff", "concurrency": 5, "optimizer": "adam", "sampler": "oort"},
        "system": {"speed": "lognormal", "dropout": 0.1},
        "compression": "topk",
    },
    "secure-aggregation": _DIGITS | {"secure_aggregation": True, "clients_per_round": 4},
    "unseen-clients": _DIGITS | {"partition.unseen": 0.25, "checkpoint.keep_models": True},
    "matrix-of-clients": {
        "data": {"name": "npz", "root": "table.npz"},
        "model": "linear",
        "clients_per_round": 40,
        "partition": {"kind": "iid", "clients": 60},
        "strategy": "fedadam",
        "runtime.fast": True,
    },
    "segmentation": {
        "task": "segmentation",
        "data": {"name": "npz", "root": "masks.npz"},
        "model": {"name": "unet", "width": 1},
        "clients_per_round": 3,
        "partition": {"kind": "iid", "clients": 8},
    },
    "heterofl": _NARROW | {"strategy": "heterofl"},
    "fedrolex": _NARROW | {"strategy": "fedrolex"},
    "fedgh": _UNLIKE | {"strategy": "fedgh"},
    "fedtgp": _UNLIKE | {"strategy": {"name": "fedtgp", "server_epochs": 2}},
    "feddf": _UNLIKE | {"strategy": {"name": "feddf", "distil_steps": 2}},
    "fedmd": _UNLIKE | {"strategy": {"name": "fedmd", "pretrain_epochs": 1}},
    "dfedavg": _DIGITS | {"strategy": "dfedavg", "topology": "ring"},
    "hierfavg": _DIGITS | {"strategy": "hierfavg", "topology": {"name": "tree", "groups": 2}},
    **{name: _CHATS | {"strategy": name} for name in ("fedit", "ffa_lora", "fedsa_lora")},
    "fedex_lora": _CHATS | {"strategy": "fedex_lora"},
    "flora": _UNEQUAL_RANKS | {"strategy": "flora"},
    "flexlora": _UNEQUAL_RANKS | {"strategy": "flexlora"},
}
SIMULATION_ONLY = {"unseen-clients", "matrix-of-clients"}


def write_inputs(folder: Path) -> None:
    write_generated_table(folder / "table.npz", 1200)
    _write_masks(folder / "masks.npz")
    _write_chats_and_their_model(folder)


def _write_masks(file: Path) -> None:
    """Images of noise, whose masks mark the pixels with much red."""
    images = np.random.default_rng(0).integers(256, size=(56, 16, 16, 3), dtype=np.uint8)
    masks = (images[..., 0] > 180).astype(np.uint8)
    np.savez(file, x_train=images[8:], y_train=masks[8:], x_test=images[:8], y_test=masks[:8])


def _write_chats_and_their_model(folder: Path) -> None:
    """Prompts of three digits that are to be sorted, and a random GPT-2 of one layer."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    rng = random.Random(0)
    prompts = [rng.sample("0123456789", 3) for _ in range(80)]
    rows = [{"prompt": " ".join(each), "response": " ".join(sorted(each))} for each in prompts]
    (folder / "chats.json").write_text(json.dumps(rows))

    words = ["<end>", "<unknown>", *"0123456789"]
    splitter = Tokenizer(models.WordLevel({word: k for k, word in enumerate(words)}, "<unknown>"))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="<end>")
    tokenizer.save_pretrained(folder / "language-model")
    torch.manual_seed(0)
    shape = transformers.GPT2Config(
        vocab_size=len(words), n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(shape).save_pretrained(folder / "language-model")
