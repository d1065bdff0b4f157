"""Finding a model in a run's folder, and building it."""

import random
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import nn

from clients import Client, Instruction, LocalTraining
from clients.batch import Inputs, for_each
from clients.outputs import logits_of
from clients.protocol import Tensors
from clients.vector import to_device
from clients.weights import Role, base_of, read_tensors, tensors_of
from flwr_baselines.assembly.building.clients import find_client
from flwr_baselines.assembly.building.examples import preparation, prepared
from flwr_baselines.assembly.building.flower_client import is_flower_client
from flwr_baselines.assembly.building.model import ModelSpec, has_lazy_tensors
from flwr_baselines.assembly.building.task import build_task
from flwr_baselines.config import objects, plugins
from flwr_baselines.config.loader import building, flatten, load_config
from flwr_baselines.config.schema import Config
from flwr_baselines.errors import InputError, suggest
from flwr_baselines.storage.folder import RunFolder
from flwr_baselines.trained.description import Description
from flwr_baselines.trained.inputs import tokenizer_in
from flwr_baselines.trained.model import Origin, Predictor
from flwr_baselines.trained.own_models import (
    AbsentExamples,
    own_model,
    read_own_parts,
)

_HOST = torch.device("cpu")

ClientWithData = Callable[[int, nn.Module], tuple[Client, Instruction, Tensors]]
"""A function that builds the client with a given id around a model. It returns the client, the last
instruction that the client got, and the client's state."""


@dataclass(frozen=True)
class Choice:
    """Which of a run's models is wanted."""

    which: str | int = "last"
    client: str | int | None = None
    device: str = "cpu"


def load_model(
    folder: RunFolder,
    description: Description,
    choice: Choice,
    overrides: Mapping[str, Any],
    with_data: ClientWithData | None = None,
) -> Predictor:
    """Build the chosen model and load its weights.

    Raises `NeedsExamples` if a client's own model needs that client's data and `with_data` is not
    given.
    """
    config = _config(description, overrides)
    file, origin = _find(folder, description, choice)
    device = _device(choice.device)
    plugins.search_also([Path.cwd(), *description.code_folders])
    with building(config), _generators_kept():
        blank, own = description.preprocessing.blank_dataset(), description.has_own_models
        task = build_task(config.task, blank, tokenizer_in(folder.hub_files, config.data))
        spec = description.model_spec(config, folder.hub_files, origin.client if own else None)
        if spec.base is not None:
            spec.base.move_to(device)
        model = spec.begin()
        if has_lazy_tensors(model):
            spec = replace(spec, traits=replace(spec.traits, sample=_sample(description, spec)))
        model = spec.finish(model, device, for_training=False)
        is_unlike = bool(description.client_networks) and origin.client is not None and own
        weights = _load_weights(file, model, spec, is_unlike)
        if origin.client is not None and with_data is not None:
            model = own_model(*with_data(origin.client, model))
        elif origin.client is not None and own:
            parts = read_own_parts(folder, origin.client, weights)
            if is_unlike:  # The network's initial local tensors are those it was built with.
                local = read_tensors(model, spec.layout(model).names(Role.LOCAL))
                parts = replace(parts, initial_local=local)
            none = AbsentExamples(torch.empty(0), torch.empty(0, device=device), task=task)
            client = _client(origin.client, config, spec, model, none, parts.initial_local)
            model = own_model(client, parts.instruction, parts.state).eval()
            with torch.no_grad():  # A trial pass, since `own_outputs` may need the examples too.
                logits_of(model, for_each(_sample(description, spec), torch.Tensor.to, device))
    return Predictor(model.eval(), task, spec, description, config, folder.hub_files, origin)


@contextmanager
def _generators_kept() -> Iterator[None]:
    """Restore the caller's global random generators, which building a model seeds."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _sample(description: Description, spec: ModelSpec) -> Inputs:
    blank = description.preprocessing.blank_dataset()
    return prepared(description.preprocessing.sample(2), preparation(blank, spec.traits), _HOST)


def _client(
    client_id: int,
    config: Config,
    spec: ModelSpec,
    model: nn.Module,
    data: AbsentExamples,
    initial_local: Tensors,
) -> Client:
    kind, further = find_client(config.strategy.name, config.client), {}
    # A Flower client has no hook for its own model, but it may have local tensors.
    if is_flower_client(kind):
        kind = Client
    else:
        further = plugins.arguments(kind, "client", config.client.further)
    keys = config.client.model_dump(include={field.name for field in fields(LocalTraining)})
    client: Client = kind(
        model,
        data,
        client_id=client_id,
        settings=LocalTraining(**keys, rounds=config.rounds),
        seed=config.seed,
        layout=spec.layout(model),
        initial_local=to_device(initial_local, data.labels.device),
        **further,
    )
    return client


def _config(description: Description, overrides: Mapping[str, Any]) -> Config:
    """The stored config with the overrides, except those that locate the training data."""
    given = {k: v for k, v in overrides.items() if k not in ("data.root", "data.test")}
    stored = {**description.config, "strategy": description.method}
    config = load_config(stored, given)
    needed = {k: v for k, v in flatten(config).items() if k.startswith(("model", "task"))}
    objects.require_at_hand(needed)
    return config


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--device {name}: {str(error).partition(chr(10))[0]}") from None


def _find(folder: RunFolder, description: Description, choice: Choice) -> tuple[Path, Origin]:
    which = str(choice.which).lower()
    if not re.fullmatch("last|best|[0-9]{1,9}", which):
        raise InputError(f"--which {choice.which}: expected last, best or the number of a round")
    client = None if choice.client is None else _client_id(choice.client, description, folder)
    if client is not None and which != "last":
        raise InputError("a client's own model is kept for the last round only; remove --which")
    if client is None and not description.has_global_model:
        raise InputError(
            f"under {description.method} a part of the model stays with each client, so there is "
            "no global model; choose a client with --client"
        )
    origin = Origin(which, None, client, description.method)
    if which.isdigit():
        if not (file := folder.round_model_file(int(which))).exists():
            raise InputError(
                f"{folder.path} has not kept the model of round {which}; a run keeps every round's "
                "under checkpoint.keep_models"
            )
        return file, replace(origin, round=int(which))
    if folder.holds_run():
        if not folder.summary_file.exists():
            raise InputError(f"the run in {folder.path} has not finished; `resume` finishes it")
        summary = folder.summary()
        if which == "best" and not summary["best"]:
            raise InputError(f"{folder.path} has no best model, since it has no validation score")
        scores = summary["best"] if which == "best" else summary
        number = scores["round"] if which == "best" else summary["rounds"]
        origin = replace(origin, round=number, scores=scores)
    return folder.best_file if which == "best" else folder.model_file, origin


def _client_id(given: str | int, description: Description, folder: RunFolder) -> int:
    """Find a client's id. A string is tried as a name first, and an integer is always an id."""
    names = {name: client_id for client_id, name in description.client_names.items()}
    if isinstance(given, str) and given in names:
        given = names[given]
    elif not re.fullmatch("[0-9]{1,9}", str(given)):
        hint = suggest(str(given), list(names)[:30]) if names else "its clients have only numbers"
        raise InputError(f"{folder.path} has no client {given}; {hint}")
    if folder.holds_run() and int(given) >= description.clients:
        raise InputError(f"{folder.path} has the clients 0 to {description.clients - 1}")
    if folder.sites_file.exists() and description.has_own_models:
        raise InputError(
            "in a deployment a client's own model stays at its site; load it there, from the "
            "folder that the client names when the run ends"
        )
    return int(given)


def _load_weights(file: Path, model: nn.Module, spec: ModelSpec, is_unlike: bool) -> Tensors:
    """Load the file into the model, and return its tensors without those of a base model.

    With `is_unlike`, the client's network differs from the global one. Nothing is loaded then,
    because the client's own weights are loaded later.
    """
    try:
        saved = load(file.read_bytes())
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file} cannot be read: {error}") from None
    if is_unlike:
        return saved
    local, base = spec.layout(model).names(Role.LOCAL), {} if spec.base_sha256 else base_of(model)
    shapes = {n: t.shape for n, t in (tensors_of(model) | base).items() if n not in local}
    for name in (*shapes, *saved):
        if name not in saved or saved[name].shape != shapes.get(name):
            raise InputError(
                f"{file} does not fit the model {spec.config.name} in the tensor {name}; has its "
                "code changed since the run?"
            )
    model.load_state_dict(saved, strict=False)
    return {name: saved[name] for name in shapes if name not in base}
