"""Transformers of the Hugging Face hub, or of a folder, with LoRA (Hu et al. 2021) by peft."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from clients.batch import Inputs
from flwr_baselines.errors import KeyProblem
from flwr_baselines.host import extras
from flwr_baselines.models.classifier import Classifier


class _MeanState(nn.Module):
    """The mean of the last layer's states over a text's real tokens."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Inputs) -> Tensor:
        states = self.network(**inputs).last_hidden_state
        real = inputs["attention_mask"].unsqueeze(-1).to(states.dtype)
        mean: Tensor = (states * real).sum(1) / real.sum(1)
        return mean


class _LanguageModel(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Inputs) -> Tensor:
        logits: Tensor = self.network(**inputs, use_cache=False).logits
        return logits


def hub_model(
    name: str,
    outputs: int,
    vocabulary: int,
    per_token: bool,
    pretrained: bool,
    lora: dict[str, Any] | None,
) -> nn.Module:
    """A new linear head on the mean state; or, `per_token`, the model's own language head."""
    with _quiet(transformers := extras.require("transformers", "model.name")):
        network = _load(transformers, name, per_token, pretrained)
    if (rows := network.get_input_embeddings().num_embeddings) < vocabulary:
        problem = f"has {vocabulary:,} tokens, but {name} only {rows:,}; remove this key"
        raise KeyProblem("data.tokenizer", problem)
    if lora is not None:
        _add_adapters(network, lora)
    if per_token:
        return _LanguageModel(network)
    return Classifier(_MeanState(network), network.config.hidden_size, outputs)


def _load(transformers: Any, name: str, per_token: bool, pretrained: bool) -> Any:
    kind = transformers.AutoModelForCausalLM if per_token else transformers.AutoModel
    options = {"dtype": torch.float32, "trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if pretrained:
            network = kind.from_pretrained(name, config=config, **options)
        else:
            network = kind.from_config(config, **options)
    except Exception as error:  # The hub's client fails in many ways.
        cause = str(error).strip().partition("\n")[0]
        raise KeyProblem("model.name", f"cannot load {name} ({cause})") from None
    if network.main_input_name != "input_ids":
        raise KeyProblem("model.name", f"{name} is not for text; for images, take timm:NAME")
    if per_token and _sees_ahead(network):
        raise KeyProblem(
            "model.name", f"{name} sees the tokens that it should predict; take a causal one"
        )
    return network.get_encoder() if config.is_encoder_decoder and not per_token else network


@torch.no_grad()
def _sees_ahead(network: Any) -> bool:
    """The library also builds a "causal" BERT, which is not."""
    first = network.eval()(input_ids=torch.tensor([[3, 4], [3, 5]]), use_cache=False).logits[:, 0]
    return not torch.allclose(first[0], first[1], rtol=1e-4, atol=1e-5)


def _add_adapters(network: nn.Module, lora: dict[str, Any]) -> None:
    """All else is frozen. peft knows the usual layers of most kinds of model."""
    peft = extras.require("peft", "model.lora")
    config = peft.LoraConfig(
        r=lora["rank"],
        lora_alpha=lora.get("alpha", 2 * lora["rank"]),
        lora_dropout=lora.get("dropout", 0.0),
        target_modules=lora.get("layers"),
    )
    try:
        with warnings.catch_warnings(action="ignore"):  # Of GPT-2's layers, which it then handles.
            peft.inject_adapter_in_model(config, network)
    except ValueError as error:
        raise KeyProblem("model.lora.layers", str(error).partition("\n")[0]) from None


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Every process loads the model, some several times."""
    log = transformers.utils.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()
