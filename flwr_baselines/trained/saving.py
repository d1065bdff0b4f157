"""Writing a run's models so that they can be used without the run's data."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from clients.protocol import Assignment, Tensors
from flwr_baselines import registry
from flwr_baselines.assembly.experiment import Experiment
from flwr_baselines.datasets.common.preprocessing import METADATA_KEY
from flwr_baselines.datasets.text.tokens import Texts
from flwr_baselines.models.hub import save_architecture
from flwr_baselines.storage.checkpoints import serialise
from flwr_baselines.storage.files import write_whole
from flwr_baselines.storage.folder import RunFolder
from flwr_baselines.trained.description import Description
from flwr_baselines.trained.own_models import pack_own_models


class ModelWriter:
    def __init__(self, experiment: Experiment, folder: RunFolder) -> None:
        self._folder, self._description = folder, Description.of(experiment)
        self._initial_local = experiment.client_spec.initial_local
        self._metadata = {METADATA_KEY: self._description.preprocessing.model_dump_json()}

    def describe(self) -> None:
        """Write model.json, and what a transformer would else need from the hub."""
        config, files = self._description.config, self._folder.hub_files
        if self._description.preprocessing.input_kind == "tokens":
            texts = Texts(np.empty(0, object), config["data"]["tokenizer"])
            texts.save_tokenizer(files / "tokenizer")
        if (name := config["model"]["name"]).startswith(registry.HUB):
            save_architecture(name.removeprefix(registry.HUB), files / "architecture")
        text = self._description.model_dump_json(indent=2) + "\n"
        write_whole(self._folder.description_file, text, durable=True)

    def save_weights(self, file: Path, weights: Tensors) -> None:
        """The file also holds the preprocessing, for a run that starts from it."""
        write_whole(file, serialise(weights, self._metadata), durable=True)

    def keep_round(self, server_round: int, weights: Tensors) -> None:
        (file := self._folder.round_model_file(server_round)).parent.mkdir(exist_ok=True)
        self.save_weights(file, weights)

    def save_own_models(
        self, file: Path, model: Tensors, assignments: Sequence[Assignment], states: Path
    ) -> None:
        """`states` is the folder of the clients' states. Most methods need no such file."""
        if self._description.has_own_models:
            place = states.relative_to(self._folder.path)
            write_whole(file, pack_own_models(model, assignments, self._initial_local, place))


def save_at_site(experiment: Experiment, folder: RunFolder, assignment: Assignment) -> None:
    """Into a site's folder for the run, which holds the states of one or more clients."""
    writer, model = ModelWriter(experiment, folder), assignment.instruction.tensors
    # Under IFCA the next client may write another model.safetensors.
    shared = {} if experiment.strategy.sends_several_models else model
    file = folder.own_models_file.with_stem(f"own-models-{assignment.client_id}")
    with FileLock(folder.path / ".model.lock"):  # Several processes may share the folder.
        writer.describe()
        writer.save_weights(folder.model_file, model)
        writer.save_own_models(file, shared, [assignment], folder.path)
