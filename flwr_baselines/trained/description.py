"""model.json: all that is needed to build a run's model again and to feed it, without any data."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError

from flwr_baselines import registry
from flwr_baselines.assembly.building.model import ModelFacts, ModelSpec, OtherInputs, Variant
from flwr_baselines.assembly.experiment import Experiment
from flwr_baselines.assembly.networks import saves_base
from flwr_baselines.config import plugins
from flwr_baselines.config.model import ModelConfig
from flwr_baselines.config.schema import Config
from flwr_baselines.datasets.common.preprocessing import Preprocessing
from flwr_baselines.errors import InputError
from flwr_baselines.models.shared_base import SharedBase
from flwr_baselines.storage.folder import FORMAT, RunFolder, read_versioned

_SECTIONS = {"seed", "rounds", "task", "model", "client", "evaluation"}
# These keys describe only the training data and its test split, so model.json leaves them out.
_OF_THE_TRAINING_DATA = ("test", "splits", "encoding", "subset", "skew_by")


class Network(BaseModel):
    """The facts needed to rebuild a network, learnt from the data and a trial of the model."""

    classes: int
    other_inputs: OtherInputs | None
    output_axes: int
    channels_last: bool
    dtype: str | None
    outputs: int
    head: tuple[str, ...]
    self_changing: tuple[str, ...]
    output_shape: tuple[int, ...]
    variant: Variant = Variant()
    model: dict[str, Any] | None = None
    """Under `model.per_client`, the section that describes this network."""

    @classmethod
    def of(cls, spec: ModelSpec) -> "Network":
        facts = vars(spec) | vars(spec.traits)
        facts["dtype"] = spec.traits.dtype and str(spec.traits.dtype).removeprefix("torch.")
        facts["model"] = spec.config.model_dump(mode="json") if spec.variant.is_listed else None
        return cls(**{name: facts[name] for name in cls.model_fields})


class Base(BaseModel):
    """The pretrained model under a run's LoRA adapters, where it is not sent with the updates."""

    name: str
    sha256: str
    is_saved: bool
    """Whether the run's weight files also hold the base model."""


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
    client_networks: list[Network] = []
    """The networks that are assigned to the clients in turn. The list is empty if all clients have
    the global network."""
    base: Base | None = None

    @classmethod
    def of(cls, experiment: Experiment) -> "Description":
        settled, plan = experiment.settled, experiment.score_plan
        config = settled.model_dump(mode="json", include=_SECTIONS)
        config["model"]["weights"] = None
        config["data"] = {"name": "none", **_table_keys(settled)}
        code, spec, base = experiment.user_code.items(), experiment.network.spec, None
        if spec.base_sha256:
            name, is_saved = settled.model.name, saves_base(settled.model, experiment.task)
            base = Base(
                name=name.removeprefix(registry.HUB), sha256=spec.base_sha256, is_saved=is_saved
            )
        return cls(
            config=config,
            method=settled.strategy.name,
            data_rules=experiment.data_rules,
            preprocessing=Preprocessing.of(experiment.dataset),
            is_inherited=experiment.dataset.is_inherited,
            network=Network.of(spec),
            client_networks=list(map(Network.of, spec.of_clients)),
            base=base,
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

    def model_spec(
        self, config: Config, hub_files: Path, client_id: int | None = None
    ) -> ModelSpec:
        """The specification of the global network, or of the network of `client_id`.

        A transformer is built from the files in the run folder, if they hold all its weights.
        """
        network, others = self.network, self.client_networks
        if client_id is not None and others:
            network = others[client_id % len(others)]
        model = config.model if network.model is None else ModelConfig(**network.model)
        needed = None if self.base is None or self.base.is_saved else self.base.sha256
        is_kept = (kept := hub_files / "architecture").is_dir() and needed is None
        if model.name.startswith(registry.HUB) and is_kept:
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
        return replace(
            spec,
            other_inputs=network.other_inputs,
            output_axes=network.output_axes,
            variant=network.variant,
            base=SharedBase() if self.base else None,
            base_sha256=needed,
        )


def _table_keys(config: Config) -> dict[str, Any]:
    """The `data` keys that give the columns' roles and the files' format.

    A user's own reader has keys with other meanings, which are left out.
    """
    data = config.data
    keys = {} if data.names_own_code else data.further
    keys = {key: value for key, value in keys.items() if key not in _OF_THE_TRAINING_DATA}
    if config.model.name.startswith(registry.HUB):
        keys.setdefault("tokenizer", config.model.name.removeprefix(registry.HUB))
    return keys
