"""model.json: all that is needed to build a run's model again and to feed it, without any data."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError

from flwr_baselines import registry
from flwr_baselines.assembly.building.model import ModelFacts, ModelSpec, OtherInputs
from flwr_baselines.assembly.experiment import Experiment
from flwr_baselines.config import plugins
from flwr_baselines.config.schema import Config
from flwr_baselines.datasets.common.preprocessing import Preprocessing
from flwr_baselines.errors import InputError
from flwr_baselines.storage.folder import FORMAT, RunFolder, read_versioned

_SECTIONS = {"seed", "rounds", "task", "model", "client", "evaluation"}
# These say where the training data was, and which of it was tested on.
_OF_THE_TRAINING_DATA = ("test", "splits", "encoding", "subset")


class Network(BaseModel):
    """What the data and a trial of the model have told its builder."""

    classes: int
    other_inputs: OtherInputs | None
    output_axes: int
    channels_last: bool
    dtype: str | None
    outputs: int
    head: tuple[str, ...]
    self_changing: tuple[str, ...]
    output_shape: tuple[int, ...]

    @classmethod
    def of(cls, spec: ModelSpec) -> "Network":
        facts = vars(spec) | vars(spec.traits)
        facts["dtype"] = spec.traits.dtype and str(spec.traits.dtype).removeprefix("torch.")
        return cls(**{name: facts[name] for name in cls.model_fields})


class Description(BaseModel):
    format: int = FORMAT
    config: dict[str, Any]
    """The keys of the run that bear on using its model, with the method's choices filled in."""
    method: str
    data_rules: int
    preprocessing: Preprocessing
    is_inherited: bool
    """Whether the preprocessing has come with the weights that the run started from."""
    network: Network
    has_global_model: bool
    has_own_models: bool
    clients: int
    client_names: dict[int, str]
    code_folders: list[str]
    """Where the user's own modules were."""

    @classmethod
    def of(cls, experiment: Experiment) -> "Description":
        settled, plan = experiment.settled, experiment.score_plan
        config = settled.model_dump(mode="json", include=_SECTIONS)
        config["model"]["weights"] = None
        config["data"] = {"name": "none", **_table_keys(settled)}
        code = experiment.user_code.items()
        return cls(
            config=config,
            method=settled.strategy.name,
            data_rules=experiment.data_rules,
            preprocessing=Preprocessing.of(experiment.dataset),
            is_inherited=experiment.dataset.is_inherited,
            network=Network.of(experiment.network.spec),
            has_global_model=plan.has_global_model,
            has_own_models=experiment.has_own_models,
            clients=settled.partition.clients,
            client_names=dict(plan.site_names),
            code_folders=sorted({str(plugins.import_root(*each)) for each in code}),
        )

    @classmethod
    def read(cls, folder: RunFolder) -> "Description":
        try:
            return cls.model_validate(read_versioned(folder.description_file))
        except ValidationError as error:
            fault = error.errors()[0]
            problem = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
            raise InputError(f"{folder.description_file} is damaged ({problem})") from None

    def model_spec(self, config: Config, hub_files: Path) -> ModelSpec:
        """A transformer is built from the files that the run has kept, if they are there."""
        network, model = self.network, config.model
        if model.name.startswith(registry.HUB) and (kept := hub_files / "architecture").is_dir():
            model = model.model_copy(update={"name": f"{registry.HUB}{kept}", "pretrained": False})
        facts = ModelFacts(
            channels_last=network.channels_last,
            dtype=getattr(torch, network.dtype) if network.dtype else None,
            outputs=network.outputs,
            head=network.head,
            self_changing=network.self_changing,
            output_shape=network.output_shape,
        )
        form = self.preprocessing.channels, self.preprocessing.size
        spec = ModelSpec(model, network.classes, *form, config.seed, facts)
        return replace(spec, other_inputs=network.other_inputs, output_axes=network.output_axes)


def _table_keys(config: Config) -> dict[str, Any]:
    """Its columns' roles, and how its files are written. A user's own reader has other keys."""
    data = config.data
    keys = {} if data.names_own_code else data.further
    keys = {key: value for key, value in keys.items() if key not in _OF_THE_TRAINING_DATA}
    if config.model.name.startswith(registry.HUB):
        keys.setdefault("tokenizer", config.model.name.removeprefix(registry.HUB))
    return keys
