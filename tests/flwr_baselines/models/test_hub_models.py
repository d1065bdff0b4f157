"""Transformers, from folders that the test fills with small ones."""

import shutil
from pathlib import Path

import made_up
import pytest
import tiny
import torch
import yaml
from processes import ends
from safetensors.torch import load_file, save_file

import flwr_baselines
from flwr_baselines import InputError
from flwr_baselines.assembly.experiment import assemble

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [*SPECIAL, "!", *" ".join(made_up.WORDS.values()).split()]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    import transformers as hf

    folder, size = tmp_path_factory.mktemp("hub"), len(WORDS)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    tokenizer = hf.BertTokenizer.from_pretrained(folder, model_max_length=32)
    bert = hf.BertConfig(
        vocab_size=size,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    gpt = hf.GPT2Config(vocab_size=size + 3, n_embd=16, n_layer=1, n_head=2, n_positions=32)
    small = {"vocab_size": size, "max_position_embeddings": 6}
    distil = hf.DistilBertConfig(vocab_size=size, dim=16, n_layers=1, n_heads=2, hidden_dim=16)
    # Its last state is narrower than `hidden_size`,.
    opt = hf.OPTConfig(
        **small,
        hidden_size=16,
        word_embed_proj_dim=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        ffn_dim=8,
    )
    torch.manual_seed(0)
    models = {"bert": hf.BertModel(bert), "gpt": hf.GPT2LMHeadModel(gpt)}
    models |= {"distil": hf.DistilBertModel(distil), "opt": hf.OPTForCausalLM(opt)}
    for name, model in models.items():
        model.save_pretrained(folder / f"{name} alone")
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


def test_a_text_gets_the_librarys_mean_state_whatever_is_padded(saved):
    import transformers as hf

    config = made_up.config("text", {"model": {"name": f"hf:{saved}/bert", "lora": 2}})
    made = assemble(config, torch.device("cpu"))
    stock, tokenizer = (k.from_pretrained(saved / "bert") for k in (hf.AutoModel, hf.AutoTokenizer))
    alone = [tokenizer(row["text"], return_tensors="pt") for row in made_up.messages()[:9]]
    batch = next(made.data.pool.in_order(9))
    expected = torch.cat([stock.eval()(**each).last_hidden_state.mean(1) for each in alone])
    torch.testing.assert_close(made.network.model.eval().features(batch.inputs), expected)
    assert batch.inputs["input_ids"].shape[1] == max(each["input_ids"].shape[1] for each in alone)


def test_lora_learns_and_only_the_adapters_and_the_head_travel(saved, deploy):
    overrides = {"model": {"name": f"hf:{saved}/bert", "lora": {"rank": 2}}, "rounds": 12}
    config = made_up.config("text", overrides | {"client": {"optimizer": "adamw", "lr": 0.02}})
    deployment = deploy()
    Path(deployment.config).write_text(yaml.safe_dump(config.model_dump()))
    processes = deployment.server(), deployment.client("0-2")
    flwr_baselines.run(config, "cut", overrides={"rounds": 5}, progress=False)
    summary = tiny.resume("cut", rounds=12)
    assert summary["test_accuracy"] > 0.9 and summary["weights_sha256"] in ends(processes[0])
    adapters, head = 2 * 2 * 2 * 16, 17 * 3
    assert tiny.lines("cut")[-1]["bytes_up"] == 2 * 4 * (adapters + head)
    before, after = load_file(saved / "bert/model.safetensors"), load_file("cut/model.safetensors")
    after = {
        n.removeprefix("body.network.").replace(".base_layer", ""): t for n, t in after.items()
    }
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items())


@pytest.mark.parametrize("lora", [None, 2])
def test_a_causal_model_learns_the_next_token(saved, lora):
    overrides = {"model": {"name": f"hf:{saved}/gpt", "lora": lora}, "evaluation.every": 1}
    # Adapters on a random network can do little, and need a high rate for that.
    client = {"optimizer": "adam", "lr": 0.2 if lora else 0.01}
    trained = made_up.run("next_token", "out", overrides | {"client": client, "rounds": 6})
    untrained = made_up.run("next_token", "idle", overrides | {"client.lr": 1e-12, "rounds": 1})
    assert trained["test_perplexity"] < 0.995 * untrained["test_perplexity"] < 2 * len(WORDS)


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        ("next_token", {}, "sees the tokens that it should predict"),
        ("text", {"data.tokenizer": "characters"}, "it needs a tokenizer, not characters"),
        ("text", {"data.window": 33}, "takes at most 32 tokens"),
        ("text", {"model.lora.layers": "nowhere"}, "model.lora.layers: .*nowhere"),
        (
            "text",
            {"model.lora.layers": ["query", "valeu"]},
            r"no layer valeu; did you mean value\?",
        ),
        ("text", {"model.lora.ranc": 2}, r"model.lora.ranc: unknown key; did you mean rank\?"),
        ("regression", {}, "is not for these inputs"),
    ],
)
def test_what_cannot_work_is_refused(saved, task, overrides, message):
    with pytest.raises(InputError, match=message):
        made_up.run(task, "out", {"model": f"hf:{saved}/bert", **overrides})


@pytest.mark.parametrize("prefix", ["_orig_mod.", "base_model.model."])
def test_weights_that_would_not_load_are_refused(saved, prefix):
    shutil.copytree(saved / "bert", "renamed")
    tensors = {prefix + name: t for name, t in load_file(saved / "bert/model.safetensors").items()}
    save_file(tensors, "renamed/model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=f"would start at random: it lacks .*, and has {prefix}"):
        made_up.run("text", "out", {"model": {"name": "hf:./renamed", "lora": 2}})


def test_each_pretrained_tensor_is_accounted_for(saved):
    account = flwr_baselines.inspect(made_up.config("text", {"model": f"hf:{saved}/bert"}))[
        "pretrained"
    ]
    assert account["loaded"] == len(load_file(saved / "bert/model.safetensors"))
    assert (list(account["new"]), account["unused"]) == (["head.weight", "head.bias"], {})


@pytest.mark.parametrize(("task", "name"), [("text", "bert"), ("next_token", "gpt")])
def test_a_folder_without_a_tokenizer_is_refused(saved, task, name):
    with pytest.raises(InputError, match="there is no tokenizer"):
        made_up.run(task, "out", {"model": f"hf:{saved}/{name} alone"})


def test_every_window_begins_with_the_tokenizers_start_token(saved):
    made = assemble(made_up.config("next_token", {"model": f"hf:{saved}/gpt"}), torch.device("cpu"))
    inputs, labels = made.dataset.arrays["x_train"], made.dataset.labels
    assert (inputs[:, 0] == WORDS.index("[CLS]")).all()
    assert (inputs[:, 1:] == labels[:, :-1])[inputs[:, 1:] >= 0].all()
    assert labels[0, 0] == WORDS.index(made_up.messages()[0]["text"].split()[0].strip("!é"))


def test_a_models_window_and_width_are_measured(saved):
    with pytest.raises(InputError, match=r"data.window: .* takes at most 6 tokens, not 16"):
        made_up.run("next_token", "out", {"model": f"hf:{saved}/opt"})
    summary = made_up.run(
        "text", "out", {"model": f"hf:{saved}/opt", "data.window": 6, "rounds": 1}
    )
    assert summary["left_out"] == 0


@pytest.mark.parametrize(("name", "lora"), [("distil", 2), ("bert", {"layers": "all-linear"})])
def test_lora_takes_all_linear_layers(saved, name, lora):
    made_up.run("text", "out", {"model": {"name": f"hf:{saved}/{name}", "lora": lora}, "rounds": 1})
    trained = load_file("out/model.safetensors")
    assert sum("lora_B" in name and bool(tensor.any()) for name, tensor in trained.items()) == 6


@pytest.mark.parametrize(("task", "name"), [("text", "bert"), ("next_token", "gpt")])
def test_a_trained_transformer_needs_neither_its_folder_nor_its_tokenizers(saved, task, name):
    shutil.copytree(saved / name, "base")
    test = made_up.write("test.csv", made_up.messages(12, seed=1), made_up.TASKS[task][1])
    keys = {"model": {"name": "hf:base", "lora": 2}, "data.test": test, "rounds": 1}
    summary = made_up.run(task, "out", keys)
    shutil.rmtree("base")
    scored = flwr_baselines.evaluate("out", data=test)["last"]
    assert scored["test_loss"] == pytest.approx(summary["test_loss"], abs=1e-5)
    said = flwr_baselines.load("out").predict(["card lost", "fee"])
    assert len(said) == 2 and set(said) <= {*made_up.WORDS, *WORDS}
