"""Writing a run's models so that they can be used without the run's data."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from clients.protocol import GLOBAL_NETWORK, Assignment, Tensors
from clients.weights import base_of
from flwr_baselines import registry
from flwr_baselines.assembly.experiment import Experiment
from flwr_baselines.datasets.common.preprocessing import METADATA_KEY
from flwr_baselines.datasets.text.tokens import Texts
from flwr_baselines.models.hub import save_architecture
from flwr_baselines.storage.checkpoints import serialise
from flwr_baselines.storage.files import write_whole
from flwr_baselines.storage.folder import RunFolder
from flwr_baselines.trained.description import Description
from flwr_baselines.trained.own_models import in_bounded_groups, pack_own_models


class ModelWriter:
    def __init__(self, experiment: Experiment, folder: RunFolder, **changes: bool) -> None:
        """`changes` replace fields of the run's `Description`."""
        self._folder = folder
        self._description = Description.of(experiment).model_copy(update=changes)
        is_saved = self._description.base and self._description.base.is_saved
        self._base = base_of(experiment.network.model) if is_saved else {}
        self._initial_local = experiment.client_spec.initial_local
        self._metadata = {METADATA_KEY: self._description.preprocessing.model_dump_json()}

    def describe(self) -> None:
        """Write model.json, and the files that a transformer would otherwise download again."""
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
        # Copy the tensors: safetensors refuses tensors that share memory, as tied weights do.
        base = {name: tensor.detach().to("cpu", copy=True) for name, tensor in self._base.items()}
        write_whole(file, serialise({**base, **weights}, self._metadata), durable=True)

    def keep_round(self, server_round: int, weights: Tensors) -> None:
        (file := self._folder.round_model_file(server_round)).parent.mkdir(exist_ok=True)
        self.save_weights(file, weights)

    def save_own_models(
        self, file: Path, model: Tensors, assignments: Sequence[Assignment], states: Path
    ) -> None:
        """Save what is needed to rebuild the clients' own models, if the method has any.

        `states` is the folder of the clients' states.
        """
        if not self._description.has_own_models:
            return
        place = states.relative_to(self._folder.path)
        for number, some in enumerate(in_bounded_groups(model, assignments)):
            part = file.with_stem(f"{file.stem}.{number}") if number else file
            write_whole(part, pack_own_models(model, some, self._initial_local, place))
        for stale in file.parent.glob(f"{file.stem}.*.safetensors"):
            if int(stale.suffixes[-2][1:]) > number:
                stale.unlink()


def save_at_site(experiment: Experiment, folder: RunFolder, assignment: Assignment) -> None:
    """Save the final model in a site's folder for the run, beside its clients' states."""
    model, network = assignment.instruction.tensors, assignment.instruction.network
    is_global = network == GLOBAL_NETWORK or not experiment.network.of_clients
    writer = ModelWriter(experiment, folder, **({} if is_global else {"has_global_model": False}))
    # Under IFCA the next client may write another model.safetensors.
    shared = {} if experiment.strategy.sends_several_models else model
    file = folder.own_models_file.with_stem(f"own-models-{assignment.client_id}")
    with FileLock(folder.path / ".model.lock"):  # Several processes may share the folder.
        writer.describe()
        writer.save_weights(folder.model_file, model)
        writer.save_own_models(file, shared, [assignment], folder.path)
