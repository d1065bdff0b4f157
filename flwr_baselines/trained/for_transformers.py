"""`export --format peft` and `hf`: folders that Hugging Face's libraries load."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clients.lora import LoraLayer, lora_layers
from flwr_baselines import registry
from flwr_baselines.errors import InputError
from flwr_baselines.host import extras
from flwr_baselines.models.hub import quiet, transformer_in
from flwr_baselines.storage.checkpoints import serialise
from flwr_baselines.trained.model import Predictor

HEAD_FILE = "head.safetensors"


def write_folder(predictor: Predictor, form: str, folder: Path) -> float:
    """Write the folder, and return how far its model's outputs differ from the run's.

    If the outputs exceed 1, the difference is relative to the largest output.
    """
    model, network = predictor.model, transformer_in(predictor.model)
    if network is None:
        name = predictor.config.model.name
        raise InputError(f"--format {form} is for hf:NAME with its own outputs, and this is {name}")
    transformers = extras.require("transformers", "--format")
    folder.mkdir()
    with quiet(transformers):
        if form == "hf":  # In a 16-bit dtype, merging would round the adapters away.
            model.float()
        loaded = (_write_adapter if form == "peft" else _write_merged)(predictor, network, folder)
        predictor.reader.texts.save_tokenizer(folder)
    if hasattr(model, "head"):
        (folder / HEAD_FILE).write_bytes(serialise(model.get_submodule("head").state_dict()))
    return _difference(predictor, network, loaded.eval())


def _write_adapter(predictor: Predictor, network: Any, folder: Path) -> Any:
    config, tensors = predictor.config.model, network.state_dict()
    if not config.lora:
        raise InputError("this run has no adapters; take --format hf")
    if config.global_lora == "merged":
        raise InputError(f"{predictor.origin.method} has changed the base itself; take --format hf")
    peft, name = extras.require("peft", "--format"), config.name.removeprefix(registry.HUB)
    if not config.pretrained or network.config.is_encoder_decoder:
        raise InputError(f"peft cannot load this run's base from {name}; take --format hf")
    settings = copy.deepcopy(network.peft_config["default"])
    settings.base_model_name_or_path, settings.inference_mode = name, True
    settings.task_type = "CAUSAL_LM" if network.can_generate() else "FEATURE_EXTRACTION"
    settings.save_pretrained(folder)
    factors = {
        f"base_model.model.{name.replace('.default.', '.')}": tensor
        for name, tensor in tensors.items()
        if ".lora_" in name
    }
    (folder / "adapter_model.safetensors").write_bytes(serialise(factors, {"format": "pt"}))
    base = type(network).from_pretrained(name, dtype=getattr(torch, config.dtype or "float32"))
    return peft.PeftModel.from_pretrained(base, str(folder))


def _write_merged(predictor: Predictor, network: Any, folder: Path) -> Any:
    merged = copy.deepcopy(network)
    try:
        layers = lora_layers(merged)
    except ValueError as error:
        raise InputError(f"--format hf: {error}; take --format peft") from None
    tensors = merged.state_dict()
    for layer in layers:
        plain = (adapted := merged.get_submodule(layer.path)).base_layer
        change = _change_of(layer, tensors)
        weight = plain.weight + (change.T if adapted.fan_in_fan_out else change)
        # Once merged, the output layer differs from the input embedding.
        if adapted is merged.get_output_embeddings():
            merged.config.tie_word_embeddings = False
        plain.weight = torch.nn.Parameter(weight.float())
        merged.set_submodule(layer.path, plain)
    vars(merged).pop("peft_config", None)
    merged.config.dtype = torch.float32
    if merged.can_generate():
        merged.generation_config = type(merged.generation_config).from_model_config(merged.config)
        if predictor.reader.chats:
            merged.generation_config.eos_token_id = predictor.reader.chats.end_token
    merged.save_pretrained(folder)
    del merged, tensors
    return type(network).from_pretrained(folder, dtype=torch.float32)


def _change_of(layer: LoraLayer, tensors: dict[str, Tensor]) -> Tensor:
    product = layer.scale * tensors[layer.b].double() @ tensors[layer.a].double()
    return product + tensors.get(layer.change, 0)


def _difference(predictor: Predictor, ours: Any, theirs: Any) -> float:
    tokens = torch.from_numpy(predictor.preprocessing.sample(2)).long()
    wanted, found = (each(input_ids=tokens)[0].double() for each in (ours, theirs))
    return float(((found - wanted).abs().max() / wanted.abs().max().clamp(min=1)).nan_to_num(1e9))
