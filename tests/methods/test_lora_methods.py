"""The LoRA methods against a plain loop of transformers and peft, on layers that are not square."""

import copy
import json
import math
from pathlib import Path

import chats
import pytest
import tiny
import torch
from safetensors.torch import load_file

import flwr_baselines
from clients.protocol import generator
from flwr_baselines import InputError
from flwr_baselines.assembly.experiment import assemble

LR, STEPS, ALPHA = 0.3, 2, 4
# Whole batches, so that the oracle needs nothing of our batch order.
PLAIN = {"client": {"lr": LR, "epochs": STEPS, "batch_size": 99}, "partition.holdout": 0}
LAYERS = {"llama": ["q_proj", "v_proj"], "gpt": ["c_attn"]}


def batch_of(rows, model):
    """By hand: the prompt does not count, and the response and its end token do."""
    texts = []
    for row in rows:
        asked = "\n\n".join(filter(None, [row["instruction"], row["context"]]))
        prompt = f"### Instruction:\n{asked}\n\n### Response:\n"
        if model == "llama":
            prompt = f"<s> user\n{asked} </s>\n<s> assistant\n"
        texts.append((chats.ids(prompt), chats.ids(f"{row['response']} </s>")))
    longest = max(len(prompt + answer) for prompt, answer in texts)

    def filled(rows, value):
        return torch.tensor([row + [value] * (longest - len(row)) for row in rows])

    return {
        "input_ids": filled([prompt + answer for prompt, answer in texts], chats.END),
        "attention_mask": filled([[1] * len(prompt + answer) for prompt, answer in texts], 0),
        "labels": filled([[-100] * len(prompt) + answer for prompt, answer in texts], -100),
    }


class Oracle:
    def __init__(self, models, model, start, ranks):
        import transformers

        self.base = transformers.AutoModelForCausalLM.from_pretrained(models / model)
        self.model, self.ranks = model, ranks
        self.paths = [n for n, _ in self.base.named_modules() if n.split(".")[-1] in LAYERS[model]]
        self.a = {p: start[f"network.{p}.lora_A.default.weight"].clone() for p in self.paths}
        self.b = {p: start[f"network.{p}.lora_B.default.weight"].clone() for p in self.paths}

    def train(self, k, a, b, trains_a=True):
        import peft

        rank, keys = self.ranks[k], {"fan_in_fan_out": self.model == "gpt"}
        config = peft.LoraConfig(
            r=rank, lora_alpha=ALPHA, target_modules=LAYERS[self.model], **keys
        )
        model = peft.get_peft_model(copy.deepcopy(self.base), config)
        layers = {p: model.base_model.model.get_submodule(p) for p in self.paths}
        for p, layer in layers.items():
            layer.lora_A.default.weight = torch.nn.Parameter(a[p].clone(), trains_a)
            layer.lora_B.default.weight = torch.nn.Parameter(b[p].clone())
        optimiser = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], LR)
        for _ in range(STEPS):
            optimiser.zero_grad()
            model(**batch_of(chats.rows(chats.SIZES[k], k), self.model)).loss.backward()
            optimiser.step()
        return [
            {p: getattr(layer, factor).default.weight.detach() for p, layer in layers.items()}
            for factor in ("lora_A", "lora_B")
        ]

    def mean(self, each, shares):
        return {p: sum(shares[k] * own[p] for k, own in each.items()) for p in self.paths}

    def product(self, a, b, rank):
        return {p: ALPHA / rank * b[p] @ a[p] for p in self.paths}

    def add(self, change, base=None):
        for p in self.paths:
            weight = (base or self.base).get_submodule(p).weight
            weight.data += change[p].T if self.model == "gpt" else change[p]

    def logits_with(self, change):
        self.add(change, merged := copy.deepcopy(self.base))
        return merged(**batch_of(chats.rows(4, 9), self.model))


def by_oracle(oracle, method, cohorts):
    """What the test rows get from the last model; under FedSA-LoRA, from client 2's."""
    o, own_b, summed = oracle, {}, None
    for number, cohort in enumerate(cohorts, 1):
        total = sum(chats.SIZES[k] for k in cohort)
        shares = {k: chats.SIZES[k] / total for k in cohort}
        if method == "fedex_lora":
            shares = dict.fromkeys(cohort, 1 / len(cohort))
        trained = {}
        for k in cohort:
            a, b, rank = o.a, own_b.get(k, o.b), o.ranks[k]
            if method == "flora":
                rng, widths = generator(0, "flora", number, k), {p: a[p].shape[1] for p in o.paths}
                drawn = {p: rng.uniform(-1, 1, (rank, n)) / math.sqrt(n) for p, n in widths.items()}
                a = {p: torch.tensor(each).float() for p, each in drawn.items()}
            elif method == "flexlora" and summed is not None:
                svd = {p: torch.linalg.svd(summed[p], full_matrices=False) for p in o.paths}
                a = {p: v for p, (_, _, v) in svd.items()}
                b = {p: u * sigma / (ALPHA / rank) for p, (u, sigma, _) in svd.items()}
            a, b = {p: a[p][:rank] for p in a}, {p: b[p][:, :rank] for p in b}
            trained[k] = o.train(k, a, b, trains_a=method != "ffa_lora")
        summed = o.mean({k: o.product(*own, o.ranks[k]) for k, own in trained.items()}, shares)
        if method == "flora":
            o.add(summed)
        elif method != "flexlora":
            o.a = o.mean({k: a for k, (a, _) in trained.items()}, shares)
            if method == "fedsa_lora":
                own_b |= {k: b for k, (_, b) in trained.items()}
            else:
                o.b = o.mean({k: b for k, (_, b) in trained.items()}, shares)
        if method == "fedex_lora":
            averaged = o.product(o.a, o.b, o.ranks[0])
            o.add({p: summed[p] - averaged[p] for p in o.paths})
    if method == "flexlora":
        return o.logits_with(summed)
    return o.logits_with(o.product(o.a, own_b.get(2, o.b), o.ranks[0]))


def settings(method, **more):
    ranks = [3, 1, 2] if method in ("flora", "flexlora") else [2, 2, 2]
    lora = {"rank": ranks if len(set(ranks)) > 1 else 2, "alpha": ALPHA}
    return ranks, PLAIN | {"strategy": method, "model.lora": lora} | more


@pytest.mark.parametrize("model", LAYERS)
@pytest.mark.parametrize("method", tiny.LORA)
def test_three_rounds_agree_with_plain_peft(language_models, method, model):
    ranks, overrides = settings(method)
    config = chats.config(language_models, overrides, model)
    start = assemble(config, torch.device("cpu")).network.model.state_dict()
    summary = flwr_baselines.run(config, "out", progress=False)
    oracle = Oracle(language_models, model, start, ranks)
    untuned = oracle.logits_with(oracle.product(oracle.a, oracle.b, 1)).logits
    expected = by_oracle(oracle, method, [line["clients"] for line in tiny.lines("out")])

    ours = flwr_baselines.load("out", client=2 if method == "fedsa_lora" else None).model
    batch = batch_of(chats.rows(4, 9), model)
    found = ours({name: batch[name] for name in ("input_ids", "attention_mask")})
    torch.testing.assert_close(found, expected.logits, rtol=1e-3, atol=2e-4)
    assert (found - untuned).abs().max() > 0.1
    if method != "fedsa_lora":
        assert summary["test_loss"] == pytest.approx(expected.loss.item(), rel=1e-4)


def one_round(models, method, **more):
    """The strategy after a round, with what it had before, what it sent and what came back."""
    made = assemble(
        chats.config(models, settings(method, clients_per_round=3, **more)[1]), torch.device("cpu")
    )
    strategy = made.strategy
    strategy.start(chats.SIZES)
    before, sent = strategy.weights, strategy.plan(1)
    updates = [made.engine.train_alone(a.instruction, (a.client_id, {}))[0] for a in sent]
    assert not strategy.aggregate(1, updates).failed
    return strategy, before, updates


PATH = "network.model.layers.0.self_attn.q_proj"
A, B, CHANGE = (
    f"{PATH}.lora_A.default.weight",
    f"{PATH}.lora_B.default.weight",
    f"{PATH}.base_change",
)
SHARES = [size / sum(chats.SIZES) for size in chats.SIZES]


def summed_products(updates, shares=SHARES):
    each = zip(shares, (update.tensors for update in updates), strict=True)
    return sum(share * ALPHA / len(own[A]) * own[B] @ own[A] for share, own in each)


def test_fedit_is_fedavg_on_the_adapters_and_errs_by_their_covariance(language_models):
    hashes = [
        chats.run(language_models, m, {"strategy": m})["weights_sha256"]
        for m in ("fedit", "fedavg")
    ]
    assert hashes[0] == hashes[1]
    strategy, _, updates = one_round(language_models, "fedit")
    a, b = strategy.weights[A], strategy.weights[B]
    each = zip(SHARES, updates, strict=True)
    covariance = 2 * sum(p * (u.tensors[B] - b) @ (u.tensors[A] - a) for p, u in each)
    torch.testing.assert_close(summed_products(updates) - 2 * b @ a, covariance, rtol=0, atol=1e-7)
    assert covariance.abs().max() > 1e-5


def test_ffa_lora_is_exact_and_a_keeps_its_bits(language_models):
    strategy, before, updates = one_round(language_models, "ffa_lora")
    assert torch.equal(strategy.weights[A], before[A])
    torch.testing.assert_close(2 * strategy.weights[B] @ before[A], summed_products(updates))


def test_fedsa_lora_is_fedavg_with_b_local(language_models):
    chats.run(language_models, "fedsa", {"strategy": "fedsa_lora"})
    chats.run(language_models, "fedavg", {"model.local": "*.lora_B"})
    assert tiny.outcome("fedsa") == tiny.outcome("fedavg")


def test_flora_adds_the_exact_sum_for_any_ranks(language_models):
    strategy, before, updates = one_round(language_models, "flora")
    assert [len(update.tensors[A]) for update in updates] == [3, 1, 2]
    torch.testing.assert_close(strategy.weights[CHANGE] - before[CHANGE], summed_products(updates))
    assert not strategy.weights[B].any()


def test_fedex_lora_gives_the_exact_mean_of_the_layers(language_models):
    strategy, _, updates = one_round(language_models, "fedex_lora")
    new = strategy.weights
    expected = summed_products(updates, [1 / 3] * 3)
    torch.testing.assert_close(new[CHANGE] + 2 * new[B] @ new[A], expected, rtol=0, atol=1e-7)
    assert new[CHANGE].abs().max() > 1e-5


def test_flexlora_loses_exactly_the_dropped_singular_values(language_models):
    strategy, _, updates = one_round(language_models, "flexlora")
    summed, whole = summed_products(updates), strategy.weights
    torch.testing.assert_close(ALPHA / len(whole[A]) * whole[B] @ whole[A], summed)
    for assignment, rank in zip(strategy.plan(2), [3, 1, 2], strict=True):
        view = assignment.instruction.tensors
        lost = (summed - ALPHA / rank * view[B] @ view[A]).square().sum()
        dropped = torch.linalg.svdvals(summed)[rank:].square().sum()
        torch.testing.assert_close(lost, dropped, rtol=1e-3, atol=0)


@pytest.mark.parametrize("method", ["flora", "fedex_lora"])
def test_the_bytes_count_what_a_client_has_missed(language_models, method):
    ranks, overrides = settings(method, rounds=8)
    chats.run(language_models, "out", overrides)
    shapes, added, held, seen = [(24, 16), (12, 16)], 0, [0, 0, 0], set()
    for line in tiny.lines("out"):
        adapters = [4 * ranks[k] * sum(map(sum, shapes)) for k in line["clients"]]
        missed = [added - held[k] for k in line["clients"]]
        behind = sum(4 * min(m * (o + i), o * i) for m in missed for o, i in shapes)
        assert line["bytes_up"] == sum(adapters)
        assert line["bytes_down"] == behind + (0 if method == "flora" else sum(adapters))
        for k in line["clients"]:
            held[k] = added
        added += sum(ranks[k] for k in line["clients"]) if method == "flora" else 2
        seen |= {*missed}
    assert len(seen) > 2


@pytest.mark.parametrize("method", ["flora", "fedex_lora"])
def test_a_change_too_small_for_bfloat16_is_kept(language_models, method):
    overrides = {"strategy": method, "model.dtype": "bf16", "client.lr": 1e-4}
    chats.run(language_models, "out", overrides)
    change = load_file("out/model.safetensors")[CHANGE]
    weight = flwr_baselines.load("out").model.get_parameter(f"{PATH}.base_layer.weight")
    assert (change.dtype, weight.dtype) == (torch.float32, torch.bfloat16)
    assert change.any() and ((weight + change).bfloat16() == weight).float().mean() > 0.9


@pytest.mark.parametrize("method", tiny.LORA)
def test_each_classifies_texts_and_keeps_its_whole_model(language_models, method):
    rows = [
        {"text": r["instruction"], "label": r["response"].split()[-1]} for r in chats.rows(90, 0)
    ]
    Path("texts.json").write_text(json.dumps(rows))
    config = {
        "rounds": 5,
        "clients_per_round": 3,
        "data": {"name": "table", "root": "texts.json", "text": "text", "target": "label"},
        "partition": {"kind": "iid", "clients": 3},
        "model": {"name": f"hf:{language_models}/llama", "lora": settings(method)[1]["model.lora"]},
        "strategy": method,
        "client": {"optimizer": "adam", "lr": 0.02, "batch_size": 8, "epochs": 3},
        "runtime": {"engine": "local", "device": "cpu"},
    }
    summary = flwr_baselines.run(config, "out", progress=False)
    assert (summary["test_accuracy"] or summary["personal_val_accuracy"]) > 0.9
    assert "body.network.embed_tokens.weight" in load_file("out/model.safetensors")
    client = 0 if method == "fedsa_lora" else None
    # The saved model needs no base.
    trained = flwr_baselines.load("out", client=client, overrides={"model.name": "hf:./gone"})
    assert trained.predict(["colour of sky", "colour of coal"]).tolist() == ["blue", "black"]
    if method == "fedit":
        apart = flwr_baselines.run(
            config, "apart", overrides={"model.save_base": False}, progress=False
        )
        assert apart["test_loss"] == summary["test_loss"]
        assert all("lora" in n or "head" in n for n in load_file("apart/model.safetensors"))
        assert flwr_baselines.evaluate("out")["last"]["test_loss"] == summary["test_loss"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"strategy": "fedit", "model.lora": [2, 4]}, "fedit averages one network"),
        ({"strategy": "fedex_lora", "model.lora": [2, 4]}, "cannot take unlike ranks"),
        ({"strategy": "flora", "model.lora": [2, 4], "compression.up": "topk"}, "of one shape"),
        ({"strategy": "flora", "model.global_lora": "plain"}, "needs model.global_lora merged"),
        ({"strategy": "flexlora", "model.global_lora": "plain"}, "model.global_lora stacked"),
        ({"strategy": "ffa_lora", "model.freeze": []}, "never trains A"),
        ({"strategy": "flora", "model.lora.layers": "embed_tokens"}, "LoRA on linear layers"),
        ({"model.lora": [2, 0]}, "model.lora.rank: must be at least 1"),
    ],
)
def test_what_cannot_work_is_refused(language_models, overrides, message):
    with pytest.raises(InputError, match=message):
        chats.run(language_models, "out", overrides)


@pytest.mark.parametrize("method", tiny.LORA)
def test_a_model_without_adapters_is_refused(method):
    with pytest.raises(InputError, match="works on LoRA adapters, and this model has none"):
        tiny.run("out", {"strategy": method, "model": "lenet", "model.freeze": []})
