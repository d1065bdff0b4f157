"""Tiny language models with a tokenizer, and made-up instructions for them."""

import json
import random
from pathlib import Path

import pytest
import torch

import flwr_baselines

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black", "blood": "red"}
WORDS = [
    *("<s>", "</s>", "<unk>", "\n", "system", "user", "assistant", "###", "Instruction:"),
    *("Response:", "colour", "of", "say", "it", "is", "twice", "A", "Q"),
    *COLOURS,
    *COLOURS.values(),
]
START, END = 0, 1
SIZES = [9, 14, 20]


def ids(text):
    return [WORDS.index(word) for word in text.replace("\n", " \n ").split(" ") if word]


def save_tokenizer(folder, template=TEMPLATE):
    """One token for each word and line break. It pads with its end token."""
    import transformers
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({w: k for k, w in enumerate(WORDS)}, "<unk>"))
    splits = pre_tokenizers.Split(" ", "removed"), pre_tokenizers.Split(Regex("\n"), "isolated")
    words.pre_tokenizer = pre_tokenizers.Sequence(list(splits))
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="session")
def language_models(tmp_path_factory):
    """No adapted layer is square: Llama's q_proj is 24×16, v_proj 12×16, GPT-2's c_attn 48×16."""
    import transformers as hf

    folder, size = tmp_path_factory.mktemp("language-models"), {"vocab_size": len(WORDS)}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 12}
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    llama = hf.LlamaConfig(
        **size, **heads, **shape, initializer_range=0.3, tie_word_embeddings=True
    )
    calm = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    gpt = hf.GPT2Config(**size, **calm, n_embd=16, n_layer=1, n_head=2, n_positions=24)
    gpt.initializer_range = 0.3
    with torch.random.fork_rng():
        torch.manual_seed(0)
        hf.LlamaForCausalLM(llama).save_pretrained(folder / "llama")
        hf.GPT2LMHeadModel(gpt).save_pretrained(folder / "gpt")
    save_tokenizer(folder / "llama")
    save_tokenizer(folder / "gpt", template=None)
    return folder


def rows(count, seed):
    rng, found = random.Random(seed), []
    for thing in rng.choices(list(COLOURS), k=count):
        twice, colour = rng.random() < 0.4, COLOURS[thing]
        found.append(
            {
                "instruction": f"colour of {thing}",
                "context": "say it twice" if twice else "",
                "response": f"{colour} {colour}" if twice else f"it is {colour}",
                "category": "twice" if twice else "once",
            }
        )
    return found


def config(models, overrides=None, model="llama"):
    """Three sites of unequal size, in files that are laid out as Dolly's."""
    Path("data").mkdir(exist_ok=True)
    for k, size in enumerate(SIZES):
        Path(f"data/local_training_{k}.json").write_text(json.dumps(rows(size, k)))
    Path("data/global_test.json").write_text(json.dumps(rows(4, 9)))
    base = {
        "rounds": 3,
        "clients_per_round": 2,
        "task": {"name": "instruction", "max_new_tokens": 4},
        "data": {"name": "table", "root": "data", "ignore": "category"},
        "partition": {"holdout": 0.15},
        "model": {"name": f"hf:{models}/{model}", "lora": 2},
        "client": {"lr": 0.2, "batch_size": 4},
        "evaluation": {"every": 0},
        "runtime": {"engine": "local", "device": "cpu"},
    }
    return flwr_baselines.load_config(base, overrides)


def run(models, out, overrides=None, model="llama"):
    return flwr_baselines.run(config(models, overrides, model), out, progress=False)
