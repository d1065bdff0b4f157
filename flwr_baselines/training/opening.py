"""Opening a finished run's model.

The run's data is needed only if the folder has no model.json, or if the method makes a client's own
model from that client's examples.
"""

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import nn

from clients import Client, Instruction, StateStore
from clients.protocol import Tensors
from clients.steps.step import Stepper
from flwr_baselines.assembly.experiment import Experiment
from flwr_baselines.config import objects
from flwr_baselines.config.loader import building, flatten, load_config
from flwr_baselines.errors import InputError
from flwr_baselines.runtimes.backends import Backend, Simulated
from flwr_baselines.storage.checkpoints import Checkpoints
from flwr_baselines.storage.folder import RunFolder
from flwr_baselines.trained.description import Description
from flwr_baselines.trained.loading import Choice, load_model
from flwr_baselines.trained.model import Predictor
from flwr_baselines.trained.own_models import NeedsExamples, read_state
from flwr_baselines.training.evaluation import Evaluator
from flwr_baselines.training.link import ClientLink
from flwr_baselines.training.profile import Profile
from flwr_baselines.training.reopening import reopen

_HOST = torch.device("cpu")
_IN_THIS_PROCESS = {"engine": "local", "device": "cpu", "address": None}


def open_model(
    folder: RunFolder, choice: Choice, overrides: Mapping[str, Any], deployed: Backend | None
) -> Predictor:
    """Load the chosen model. `deployed` is the backend of a deployed run without model.json."""
    if folder.description_file.exists():
        try:
            return load_model(folder, Description.read(folder), choice, overrides)
        except NeedsExamples:
            if not folder.holds_run():
                raise
            need = "this method makes a client's own model from its training examples"
    else:
        need = "this run is from a release that did not save its preprocessing"
    config = load_config(load_config(folder.config(), overrides), {"runtime": _IN_THIS_PROCESS})
    objects.require_at_hand(flatten(config))
    try:
        with building(config):
            experiment = reopen(folder, config, _HOST, deployed or Simulated(config), any_code=True)
    except InputError as error:
        raise InputError(f"{need}, so its data is needed (--set data.root=PATH): {error}") from None
    description = Description.of(experiment)
    with_data = partial(_client_with_data, experiment, folder)
    return load_model(
        folder, description, choice, {}, with_data if description.has_own_models else None
    )


def _client_with_data(
    experiment: Experiment, folder: RunFolder, client_id: int, model: nn.Module
) -> tuple[Client, Instruction, Tensors]:
    backend, store = Simulated(experiment.config), StateStore(folder.client_states)
    with closing(Checkpoints(folder, store)) as checkpoints:
        progress = checkpoints.load(_HOST)
    assert progress is not None
    with closing(experiment.engine), backend.connect(experiment, folder) as runtime:
        link = ClientLink(experiment.server, runtime, experiment.score_plan, Profile())
        link.start()
        link.go_back_to(progress)
        evaluator = Evaluator(experiment.server, runtime, experiment.score_plan)
        scored = experiment.strategy.model_to_score(progress.round)
        assignment = evaluator.own_model_assignments(progress.round, scored)[client_id]
    client = experiment.engine.client(client_id)
    client.model, client.stepper = model, Stepper()
    return client, assignment.instruction, read_state(store, client_id, assignment.state_version)
