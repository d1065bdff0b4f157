"""Loads transformers from the Hugging Face hub or a folder, and adds LoRA (Hu et al. 2021).

The adapters come from the peft library.
"""

import math
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from clients.batch import Inputs
from clients.faults import is_machine_fault
from clients.features import evaluating
from clients.weights import keep_base_apart
from flwr_baselines.errors import KeyProblem, suggest
from flwr_baselines.host import extras
from flwr_baselines.models.classifier import Classifier
from flwr_baselines.models.pretrained import TensorAccount
from flwr_baselines.models.shared_base import SharedBase

_PLAIN_TOKEN = 4
_ALL_LINEAR = "all-linear"


class _MeanState(nn.Module):
    """The mean of the last layer's states over a text's real tokens."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Inputs) -> Tensor:
        states = self.network(**inputs).last_hidden_state.float()
        real = inputs["attention_mask"].unsqueeze(-1).to(states.dtype)
        mean: Tensor = (states * real).sum(1) / real.sum(1)
        return mean


class _LanguageModel(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network: Any = network

    def forward(self, inputs: Inputs) -> Tensor:
        logits: Tensor = self.network(**inputs, use_cache=False).logits
        return logits

    def continue_prompts(
        self, prompts: Sequence[Sequence[int]], most_tokens: int, end_token: int
    ) -> list[list[int]]:
        """Continues the prompts greedily, batching those with equal room for an answer.

        A prompt near the model's length limit gets a shorter answer.
        """
        limit = getattr(self.network.config, "max_position_embeddings", None) or math.inf
        rooms = [int(min(most_tokens, limit + 1 - len(prompt))) for prompt in prompts]
        answers: dict[int, list[int]] = {}
        for room in set(rooms):
            places = [place for place, own in enumerate(rooms) if own == room]
            found = self._generate([prompts[place] for place in places], room, end_token)
            answers.update(zip(places, found, strict=True))
        return [answers[place] for place in range(len(prompts))]

    def _generate(self, prompts: list[Sequence[int]], most: int, end: int) -> list[list[int]]:
        transformers, longest = extras.require("transformers", "model.name"), max(map(len, prompts))
        tokens = torch.tensor([[-1] * (longest - len(own)) + list(own) for own in prompts])
        tokens = tokens.to(self.network.device)
        # The model's own settings may ask for sampling, or for a penalty on repeats.
        self.network.generation_config = transformers.GenerationConfig(
            max_new_tokens=most, do_sample=False, eos_token_id=end, pad_token_id=end, use_cache=True
        )
        with quiet(transformers):
            found = self.network.generate(
                input_ids=tokens.where(tokens >= 0, end), attention_mask=(tokens >= 0).long()
            )
        return [row[: [*row, end].index(end)] for row in found[:, longest:].tolist()]


@dataclass(frozen=True)
class HubOptions:
    """The config's keys for an hf: model. `lora` has one rank."""

    pretrained: bool = True
    lora: dict[str, Any] | None = None
    dtype: str = "float32"
    gradient_checkpointing: bool = False


def hub_model(
    name: str,
    outputs: int,
    vocabulary: int,
    per_token: bool,
    options: HubOptions,
    base: SharedBase | None = None,
) -> Any:
    """Builds a model around a Hugging Face transformer.

    With `per_token`, the model keeps its own language head. Otherwise it gets a new linear head on
    the mean of the last hidden states.

    With `base`, the pretrained tensors are shared with other models and are never sent.
    """
    with quiet(transformers := extras.require("transformers", "model.name")):
        load = partial(_load, transformers, name, per_token, options)
        network, account = load() if base is None else base.copy(load)
        if options.gradient_checkpointing:
            _use_gradient_checkpointing(network, name)
    if (rows := network.get_input_embeddings().num_embeddings) < vocabulary:
        problem = f"has {vocabulary:,} tokens, but {name} only {rows:,}; remove this key"
        raise KeyProblem("data.tokenizer", problem)
    pretrained = {id(tensor) for tensor in network.state_dict(keep_vars=True).values()}
    if options.lora is not None:
        _add_adapters(network, options.lora)
    model: Any = _LanguageModel(network)
    if not per_token:
        # No one field of a config gives the width of every kind of model.
        width = _run_on_ones(body := _MeanState(network), length=2).shape[-1]
        model = Classifier(body, width, outputs)
        if account is not None:
            account.new.update(dict.fromkeys(("head.weight", "head.bias"), "the task's own head"))
    if base is not None:
        entries = model.state_dict(keep_vars=True).items()
        keep_base_apart(model, (name for name, tensor in entries if id(tensor) in pretrained))
    model.tensor_account = account
    return model


def transformer_in(model: Any) -> Any:
    """The library's own network inside a `hub_model`, or None for any other model."""
    inner = getattr(model, "body", model)
    return inner.network if isinstance(inner, _LanguageModel | _MeanState) else None


def _use_gradient_checkpointing(network: Any, name: str) -> None:
    if not network.supports_gradient_checkpointing:
        raise KeyProblem("model.gradient_checkpointing", f"{name} does not offer it")
    network.gradient_checkpointing_enable({"use_reentrant": False})
    # Remove the hook that serves reentrant checkpointing. It would ask for a needless gradient of
    # the embeddings.
    for layer in network.modules():
        if isinstance(layer, nn.Embedding):
            layer._forward_hooks.clear()  # noqa: SLF001


def save_architecture(name: str, folder: Path) -> None:
    """Saves what `hub_model` needs to build this model again, without the weights."""
    transformers = extras.require("transformers", "model.name")
    transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).save_pretrained(folder)


def longest_input(model: nn.Module, wanted: int) -> int:
    """Finds by trial how many tokens the model takes, up to `wanted`. It must be on the CPU."""

    def fails(length: int) -> bool:
        try:
            _run_on_ones(model, length)
        except (IndexError, RuntimeError, ValueError) as error:
            if is_machine_fault(error):
                raise
            return True
        return False

    return bisect_left(range(1, wanted), True, key=fails) if fails(wanted) else wanted


@torch.no_grad()
def _run_on_ones(model: nn.Module, length: int) -> Tensor:
    """Runs the model on `length` copies of a token that no usual tokenizer uses for padding.

    The model's mode and the random generator are left unchanged.
    """
    ones = torch.ones(1, length, dtype=torch.int64, device=next(model.parameters()).device)
    with evaluating(model), torch.random.fork_rng([]):
        outputs: Tensor = model({"input_ids": _PLAIN_TOKEN * ones, "attention_mask": ones})
    return outputs


def _load(
    transformers: Any, name: str, per_token: bool, wanted: HubOptions
) -> tuple[Any, TensorAccount | None]:
    kind = transformers.AutoModelForCausalLM if per_token else transformers.AutoModel
    options, facts = {"dtype": getattr(torch, wanted.dtype), "trust_remote_code": False}, None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if wanted.pretrained:
            options["output_loading_info"] = True
            network, facts = kind.from_pretrained(name, config=config, **options)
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
    used = network.get_encoder() if config.is_encoder_decoder and not per_token else network
    return used, facts and _account_for(name, network, used, facts)


def _account_for(source: str, network: Any, used: Any, facts: dict[str, Any]) -> TensorAccount:
    """Lists which tensors were loaded, which start at random and which are unused.

    transformers initialises missing tensors at random, and only logs that it did.
    """
    needed = {id(tensor) for tensor in used.state_dict(keep_vars=True).values()}
    entries, missing = network.state_dict(keep_vars=True), set(facts["missing_keys"])
    own = [name for name, tensor in entries.items() if id(tensor) in needed]
    unused = dict.fromkeys(sorted(facts["unexpected_keys"]), "this model has no such layer")
    unused |= dict.fromkeys(sorted(entries.keys() - own - missing), "only the encoder is used")
    spare = [name for name in own if name in missing and "pooler" in name.split(".")]
    lacking = [name for name in own if name in missing and name not in spare]
    new = dict.fromkeys(spare, "the pooler is not used") | dict.fromkeys(
        lacking, "it was not found"
    )
    fault = None
    if lacking:
        fault = (
            f"{len(lacking):,} of the {len(own):,} tensors of {source} would start at random: it "
        )
        fault += f"lacks {lacking[0]}"
        if renamed := next((name for name in unused if name.endswith(lacking[0])), None):
            fault += f", and has {renamed}; save the model itself, without torch.compile or peft"
    return TensorAccount(source, len(own) - len(new), new, unused, fault)


@torch.no_grad()
def _sees_ahead(network: Any) -> bool:
    """Whether a token's logits depend on later tokens, as in transformers' "causal" BERT."""
    first = network.eval()(input_ids=torch.tensor([[3, 4], [3, 5]]), use_cache=False).logits[:, 0]
    return not torch.allclose(first[0], first[1], rtol=1e-4, atol=1e-5)


def _add_adapters(network: Any, lora: dict[str, Any]) -> None:
    """Adds LoRA adapters and freezes everything else.

    By default they go on peft's usual layers for this model, or else on all linear layers.
    """
    peft, layers = extras.require("peft", "model.lora"), lora.get("layers")
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    if layers == [_ALL_LINEAR] or (layers is None and network.config.model_type not in usual):
        layers = _ALL_LINEAR
    elif layers is not None:
        paths = [f".{path}" for path, _ in network.named_modules()]
        for layer in (own for own in layers if not any(path.endswith(f".{own}") for path in paths)):
            weighted = (
                path.split(".")[-2]
                for path, p in network.named_parameters()
                if "." in path and p.ndim > 1
            )
            hint = suggest(layer, [*weighted, _ALL_LINEAR])
            raise KeyProblem("model.lora.layers", f"the model has no layer {layer}; {hint}")
    config = peft.LoraConfig(
        r=lora["rank"],
        lora_alpha=lora.get("alpha", 2 * lora["rank"]),
        lora_dropout=lora.get("dropout", 0.0),
        target_modules=layers,
    )
    try:
        # Peft warns about GPT-2's layers, but handles them.
        with warnings.catch_warnings(action="ignore"):
            peft.inject_adapter_in_model(config, network)
    except ValueError as error:
        raise KeyProblem("model.lora.layers", str(error).partition("\n")[0]) from None
    for name, parameter in network.named_parameters():
        if ".lora_" in name:  # peft gives adapters the dtype of the base.
            parameter.data = parameter.data.float()


@contextmanager
def quiet(transformers: Any) -> Iterator[None]:
    """Silences transformers' logs and progress bars.

    They would repeat, because every process loads the model, and some load it several times.
    """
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
