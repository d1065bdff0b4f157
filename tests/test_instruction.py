"""The task `instruction`: what is read, what counts in the loss, its scores, and its model."""

import csv
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import chats
import numpy as np
import pandas as pd
import pytest
import sampled
import tiny
import torch
import yaml
from chats import ids
from hypothesis import given
from hypothesis import strategies as st
from processes import ends
from safetensors.torch import load_file, save_file

import flwr_baselines
from flwr_baselines import InputError, RougeL
from flwr_baselines.assembly.experiment import assemble

CHAT = [
    {"role": "system", "content": "say it twice"},
    {"role": "user", "content": "colour of sky"},
    {"role": "assistant", "content": "blue blue"},
    {"role": "user", "content": "of coal"},
    {"role": "assistant", "content": "black"},
]
TEXT_SCORES = {"evaluation.metrics": ["rouge_l", "exact_match"]}


def read(models, root, overrides=None, model="llama"):
    keys = {"data": {"root": root, "ignore": None, "test": 0}, "clients_per_round": 1}
    keys |= {"partition": {"kind": "iid", "clients": 1, "holdout": 0, "min_samples": 1}}
    config = flwr_baselines.load_config(chats.config(models, keys, model), overrides)
    return assemble(config, torch.device("cpu"))


def lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def assert_counts(made, row, *pieces):
    """The pieces alternate between what does not count and what does."""
    tokens = [token for piece in pieces for token in ids(piece)]
    counted = [t if k % 2 else -1 for k, piece in enumerate(pieces) for t in ids(piece)]
    batch = made.data.pool.batch_of_rows(np.arange(len(made.data.pool)), None)
    padding = batch.labels.shape[1] - len(tokens) + 1
    assert batch.inputs["input_ids"][row].tolist() == tokens[:-1] + [chats.END] * padding
    assert batch.inputs["attention_mask"][row].tolist() == [1] * len(tokens[:-1]) + [0] * padding
    assert batch.labels[row].tolist() == counted[1:] + [-1] * padding


def test_only_responses_and_their_end_token_count_though_that_token_also_pads(language_models):
    made = read(language_models, lines("c.jsonl", [{"messages": CHAT}, {"messages": CHAT[3:]}]))
    assert made.dataset.encoding.pad_token == chats.END
    first = "<s> system\nsay it twice </s>\n<s> user\ncolour of sky </s>\n<s> assistant\n"
    second = "<s> user\nof coal </s>\n<s> assistant\n"
    assert_counts(made, 0, first, "blue blue </s>", f"\n{second}", "black </s>")
    assert_counts(made, 1, second, "black </s>")


def test_without_a_chat_template_the_plain_one_is_used(language_models):
    made = read(
        language_models, lines("c.jsonl", [{"messages": CHAT[1:]}]), {"data.window": 24}, "gpt"
    )
    asked = "### Instruction:\ncolour of sky\n\n### Response:\n"
    again = "\n\n### Instruction:\nof"
    batch = next(made.data.pool.in_order(1))
    tokens = ids(f"{asked} blue blue </s> {again} coal\n\n### Response:\nblack </s>")
    assert batch.inputs["input_ids"][0].tolist() == tokens[:24]
    assert batch.labels[0].tolist() == [-1] * 10 + ids("blue blue </s>") + [-1] * 11


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.role }} {{ m.content }}\n{% endfor %}",  # No end token.
        "{% for m in messages %}{{ m.role }} {{ m.content | trim }} </s>{% endfor %}",
    ],
)
def test_other_templates_end_a_response_with_the_end_token_too(language_models, template):
    chats.save_tokenizer("own", template)
    made = read(
        language_models, lines("c.jsonl", [{"messages": CHAT[1:]}]), {"data.tokenizer": "./own"}
    )
    labels = made.dataset.labels[0]
    assert labels[labels >= 0].tolist() == ids("blue blue </s> black </s>")


def test_a_template_that_writes_the_date_gets_a_fixed_one(language_models):
    turns = "{% for m in messages %}{{ m.role }} {{ m.content }} </s>{% endfor %}"
    dated = "{{ 'blue' if strftime_now('%d %b %Y') == '26 Jul 2024' else 'black' }} "
    chats.save_tokenizer("own", dated + turns)
    file = lines("c.jsonl", [{"messages": CHAT[1:]}])
    batch = next(read(language_models, file, {"data.tokenizer": "./own"}).data.pool.in_order(1))
    assert batch.inputs["input_ids"][0, :1].tolist() == ids("blue")


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_commas_in_a_response_are_not_taken_for_the_delimiter(language_models, delimiter):
    rows = [("instruction", "output"), ("colour of sky", "blue , blue , black , blue")]
    Path("t.csv").write_text("".join(delimiter.join(row) + "\n" for row in rows))
    clean = lines("t.jsonl", [dict(zip(*rows, strict=True))])
    found, expected = (read(language_models, name).dataset.labels for name in ("t.csv", clean))
    assert found.tolist() == expected.tolist()


def test_the_usual_forms_of_file_read_alike(language_models):
    dolly = chats.rows(12, 0)
    asked = ["\n\n".join(filter(None, [r["instruction"], r["context"]])) for r in dolly]
    pairs = list(zip(asked, (row["response"] for row in dolly), strict=True))
    turns = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs
    ]
    alpaca = [
        {"instruction": r["instruction"], "input": r["context"], "output": r["response"]}
        for r in dolly
    ]
    Path("alpaca.json").write_text(json.dumps(alpaca, indent=4))
    pd.DataFrame({"messages": turns}).to_parquet("chats.parquet")
    pd.DataFrame({"messages": turns}).to_csv("chats.csv", index=False)
    pd.DataFrame(pairs, columns=["Q", "A"]).to_excel("own.xlsx", index=False)
    shared = [[{"from": "human", "value": q}, {"from": "gpt", "value": a}] for q, a in pairs]
    forms = {
        lines("dolly.jsonl", dolly): {},
        "alpaca.json": {},
        "chats.parquet": {},
        "chats.csv": {"task": "auto", "data.messages": "messages"},
        "own.xlsx": {"task": "auto", "data.prompt": "q", "data.response": "a"},
        lines("sharegpt.jsonl", [{"conversations": each} for each in shared]): {},
        lines("trl.jsonl", [{"prompt": t[:1], "completion": t[1:]} for t in turns]): {},
    }
    hashes = {read(language_models, root, keys).dataset.sha256 for root, keys in forms.items()}
    assert len(hashes) == 1


def test_it_says_how_many_examples_were_cut_or_left_out(language_models):
    rows = [{"prompt": "sky", "completion": "blue"}] * 3 + [{"prompt": "sky", "completion": ""}]
    rows += [{"prompt": "sky", "completion": "blue " * 20}] * 2
    rows += [{"prompt": "sky " * 20, "completion": "blue"}]
    made = read(language_models, lines("t.jsonl", rows), {"data.window": 12})
    assert [note.partition(",")[0].partition(";")[0] for note in made.dataset.notes] == [
        "1 rows are left out for an empty prompt or response",
        "1 rows are left out for a prompt of over 12 tokens",
        "2 examples are cut to 12 tokens",
    ]
    assert made.dataset.labels.shape == (5, 12)


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        ([{"a": "sky", "b": "blue"}], {}, "data.prompt: name the prompt's column"),
        ([{"prompt": "sky", "b": "blue"}], {}, "data.response: name the response's column"),
        (chats.rows(2, 0), {"data.prompt": "instrution"}, r"did you mean instruction\?"),
        ([{"messages": "sky"}], {}, "row 1, column messages: expected a chat"),
        ([{"messages": [{"role": "tool", "content": "x"}]}], {}, "the role 'tool'"),
        ([{"messages": CHAT[:2]}], {}, "no row with a prompt and a response"),
        (chats.rows(2, 0), {"data.window": 2}, "every prompt in .* fills the 2 tokens"),
        (chats.rows(2, 0), {"data.target": "response"}, "takes data.prompt and data.response"),
        (
            chats.rows(2, 0),
            {"data.prompt": "context", "task": "next_token"},
            "is for the task instr",
        ),
        (chats.rows(2, 0), {"model": "lstm", "model.lora": None}, "needs a tokenizer"),
        (chats.rows(2, 0), {"evaluation.metrics": "macro_f1"}, "has no classes"),
    ],
)
def test_bad_input_is_refused_by_name(language_models, rows, overrides, message):
    with pytest.raises(InputError, match=message):
        read(language_models, lines("t.jsonl", rows), overrides)


def test_a_chat_that_the_template_refuses_is_named_by_its_row(language_models):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    chats.save_tokenizer("own", refusal + chats.TEMPLATE)
    with pytest.raises(
        InputError, match=r"c.jsonl, row 2: the chat template refuses it \(no system"
    ):
        rows = [{"messages": CHAT[1:]}, {"messages": CHAT}]
        read(language_models, lines("c.jsonl", rows), {"data.tokenizer": "./own"})


def test_scores_of_generated_text_are_refused_for_other_tasks():
    with pytest.raises(InputError, match="rouge_l scores generated answers"):
        tiny.run("out", {"evaluation.metrics": "rouge_l"})


@pytest.mark.parametrize("task", ["instruction", "classification", "next_token"])
def test_a_partition_skews_by_a_column(language_models, task):
    keys = {"task": task, "data.skew_by": "category", "data.window": 20}
    keys |= {} if task == "instruction" else {"data.text": "instruction"}
    keys |= {"data.target": "response"} if task == "classification" else {}
    skewed = {"partition.kind": "shards", "partition.clients": 5, "partition.shards_per_client": 1}
    made = read(language_models, lines("t.jsonl", chats.rows(200, 0)), keys | skewed)
    category = made.dataset.columns["data.skew_by"].cells()
    assert sum(len({*category[share.train]}) == 1 for share in made.partition.clients) >= 4


@given(*[st.text("ab1 é,-C\n", max_size=30)] * 2)
def test_rouge_l_is_googles(generated, reference):
    from rouge_score.rouge_scorer import RougeScorer

    expected = RougeScorer(["rougeL"]).score(f"{reference} z", generated)["rougeL"].fmeasure
    assert RougeL().compare(generated, f"{reference} z") == pytest.approx(expected)


def test_rouge_l_compares_words_of_other_scripts():
    assert RougeL().compare("небо синее", "небо очень синее") == pytest.approx(0.8)


@pytest.fixture(scope="module")
def tuned(language_models, tmp_path_factory):
    """A run that has learnt some of the answers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("tuned"))
        client = {"optimizer": "adam", "lr": 0.03, "epochs": 3}
        keys = {"strategy": "fedit", "client": client, "rounds": 6, "data.splits": None}
        chats.run(language_models, "out", keys | TEXT_SCORES | {"model.lora.layers": "all-linear"})
    shutil.move(folder / "data/global_test.json", folder)
    shutil.rmtree(folder / "data")
    return folder


def test_predict_and_evaluate_reproduce_the_scores_without_the_training_data(tuned):
    from rouge_score.rouge_scorer import RougeScorer

    summary, wanted = tiny.summary(tuned / "out"), [row["response"] for row in chats.rows(4, 9)]
    flwr_baselines.predict(tuned / "out", tuned / "global_test.json", "p.csv")
    with Path("p.csv").open() as file:
        rows = list(csv.DictReader(file))
    answers, scorer = [row["prediction"] for row in rows], RougeScorer(["rougeL"])
    rouge = np.mean(
        [scorer.score(*pair)["rougeL"].fmeasure for pair in zip(wanted, answers, strict=True)]
    )
    loss = np.average([float(r["loss"]) for r in rows], weights=[int(r["tokens"]) for r in rows])
    assert summary["test_rouge_l"] == pytest.approx(rouge) and 0 < rouge < 1
    assert summary["test_exact_match"] == np.mean(np.array(answers) == wanted)
    assert summary["test_loss"] == pytest.approx(loss, rel=1e-5)
    assert summary["test_perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    again = flwr_baselines.evaluate(tuned / "out", data=tuned / "global_test.json")["last"]
    assert again["test_rouge_l"] == summary["test_rouge_l"]
    saved = tiny.lines(tuned / "out", "generations.jsonl")
    assert [(s["response"], s["generated"]) for s in saved] == list(
        zip(wanted, answers, strict=True)
    )


def test_answers_are_greedy_whatever_the_form_of_the_input(tuned):
    trained, prompts = flwr_baselines.load(tuned / "out"), ["colour of sky", "of snow say it twice"]
    expected = []
    for prompt in prompts:
        tokens = ids(f"<s> user\n{prompt} </s>\n<s> assistant\n")
        for _ in range(4):
            inputs = {"input_ids": torch.tensor([tokens])}
            tokens.append(int(trained.model(inputs)[0, -1].argmax()))
        answer = [*tokens[-4:], chats.END]
        expected.append(" ".join(chats.WORDS[t] for t in answer[: answer.index(chats.END)]))
    as_chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    for given_as in (prompts, {"instruction": prompts}, as_chats):
        assert trained.predict(given_as).tolist() == expected
    trained.model.continue_prompts = None  # As a user's own model would be.
    assert trained.predict(prompts).tolist() == expected


def test_an_answer_stops_at_the_models_own_limit(language_models):
    chats.run(language_models, "out", TEXT_SCORES | {"task.max_new_tokens": 50, "rounds": 1}, "gpt")
    for line in tiny.lines("out", "generations.jsonl"):
        assert len(line["generated"].split()) <= 24 - 10


def test_the_folder_holds_only_what_was_trained_and_names_its_base(tuned, language_models):
    for file in (tuned / "out").rglob("*.safetensors"):
        assert all("lora_" in name or name.isdigit() for name in load_file(file)), file
    shutil.copytree(language_models / "llama", "moved")
    elsewhere = {"model.name": "hf:./moved"}
    assert flwr_baselines.load(tuned / "out", overrides=elsewhere).predict(["colour of sky"])[0]
    weights = load_file("moved/model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] + 1
    save_file(weights, "moved/other.safetensors", {"format": "pt"})
    Path("moved/other.safetensors").replace("moved/model.safetensors")
    with pytest.raises(InputError, match="are not those that this run began with"):
        flwr_baselines.load(tuned / "out", overrides=elsewhere)


@pytest.mark.parametrize("strategy", ["flora", "ditto"])
def test_all_models_of_a_process_share_one_base(language_models, strategy):
    lora = [4, 2, 1] if strategy == "flora" else 2
    made = assemble(
        chats.config(language_models, {"strategy": strategy, "model.lora": lora}),
        torch.device("cpu"),
    )
    models = [
        made.network.model,
        made.network.new_model(),
        *(n.model for n in made.network.of_clients),
    ]
    assert len({m.network.get_input_embeddings().weight.data_ptr() for m in models}) == 1
    assert not any("embed" in name for name in made.strategy.weights)


def test_gradient_checkpointing_changes_no_bit_and_keeps_fewer_activations(language_models):
    kept = {}
    for is_on in (False, True):
        keys, kept[is_on] = {"model.gradient_checkpointing": is_on, "model.lora.dropout": 0.2}, []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, own=kept[is_on]: own.append(0) or t, lambda t: t
        ):
            chats.run(language_models, str(is_on), keys)
    assert tiny.outcome("True") == tiny.outcome("False") and len(kept[True]) < len(kept[False]) / 2


STRANGER = """
import json, sys, peft, torch, transformers
base, tokens, found = sys.argv[1], torch.tensor([[0, 5, 3, 10, 11, 18]]), {}
for folder in sys.argv[2:]:
    transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(base if "peft" in folder else folder)
    model = peft.PeftModel.from_pretrained(model, folder) if "peft" in folder else model
    found[folder] = model(tokens).logits.tolist()
assert not {"flwr_baselines", "clients"} & set(sys.modules)
print(json.dumps(found))
"""


@pytest.mark.parametrize("model", ["llama", pytest.param("gpt", marks=pytest.mark.slow)])
def test_exports_give_the_runs_logits_in_a_process_without_this_package(language_models, model):
    expected, tokens = {}, {"input_ids": torch.tensor([[0, 5, 3, 10, 11, 18]])}
    for method in tiny.LORA:
        ranks = [3, 1] if method in ("flora", "flexlora") else 2
        chats.run(language_models, method, {"strategy": method, "model.lora": ranks}, model)
        client = 2 if method == "fedsa_lora" else None
        for form in ("peft", "hf"):
            if form == "peft" and method in ("flora", "fedex_lora"):
                with pytest.raises(
                    InputError, match="has changed the base itself; take --format hf"
                ):
                    flwr_baselines.export(method, "refused", format=form)
                continue
            card = flwr_baselines.export(method, f"{method}-{form}", format=form, client=client)
            assert "from_pretrained" in card.read_text()
            expected[f"{method}-{form}"] = flwr_baselines.load(method, client=client).model(tokens)
    command = [sys.executable, "-c", STRANGER, language_models / model, *expected]
    for folder, logits in json.loads(subprocess.check_output(command)).items():
        torch.testing.assert_close(torch.tensor(logits), expected[folder], rtol=1e-4, atol=1e-4)
    assert not Path("refused").exists()


def in_other_runtimes(method):
    ranks = [3, 1, 2] if method in ("flora", "flexlora") else 2
    return TEXT_SCORES | {"strategy": method, "model.lora": {"rank": ranks, "dropout": 0.1}}


@pytest.mark.parametrize("method", sampled.mostly_slow(tiny.LORA))
def test_a_resume_on_ray_gives_the_local_result(language_models, method, warm_ray):
    overrides = in_other_runtimes(method)
    chats.run(language_models, "local", overrides)
    chats.run(language_models, "ray", overrides | {"rounds": 1})
    tiny.resume("ray", rounds=3, runtime={"engine": "ray", "workers": 1})
    assert tiny.outcome("ray") == tiny.outcome("local")
    assert tiny.timeless("ray") == tiny.timeless("local")


@pytest.mark.parametrize("method", tiny.LORA)
def test_the_gpu_gives_the_cpus_loss(language_models, method, gpu):
    overrides = in_other_runtimes(method) | {"model.lora.dropout": 0, "rounds": 2}
    on_cpu = chats.run(language_models, "cpu", overrides)
    on_gpu = chats.run(language_models, "gpu", overrides | {"runtime.device": gpu})
    assert on_gpu["logged"] == pytest.approx(on_cpu["logged"], rel=1e-3) and not on_gpu["left_out"]


@pytest.mark.parametrize("method", tiny.LORA)
@pytest.mark.slow
def test_sites_with_their_own_files_give_the_simulations_result(language_models, method, deploy):
    config, deployment = chats.config(language_models, in_other_runtimes(method)), deploy()
    stated = flwr_baselines.load_config(
        config, {"partition": {"kind": "natural", "clients": 3}, "data.test": 0}
    )
    Path(deployment.config).write_text(yaml.safe_dump(stated.model_dump(exclude_unset=True)))
    processes = [deployment.server("--set", "data=none")]
    processes += [deployment.client(k, "--data", f"data/local_training_{k}.json") for k in range(3)]
    expected = flwr_baselines.run(config, "local", progress=False)
    for process in processes:
        ends(process)
    assert tiny.outcome("out")[0::2] == tiny.outcome("local")[0::2]
    score = "personal_val_rouge_l" if method == "fedsa_lora" else "val_rouge_l"
    assert tiny.summary("out")[score] == pytest.approx(expected[score])
