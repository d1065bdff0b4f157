"""Reopening a stored run, to resume or to evaluate it."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from flwr_baselines.assembly.building.data import DataSource, read_dataset, remembering_datasets
from flwr_baselines.assembly.building.inherited import inheriting
from flwr_baselines.assembly.experiment import Experiment
from flwr_baselines.config import plugins
from flwr_baselines.config.schema import Config
from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.preprocessing import Preprocessing
from flwr_baselines.errors import InputError
from flwr_baselines.runtimes import hardware
from flwr_baselines.runtimes.backends import Backend
from flwr_baselines.storage import provenance
from flwr_baselines.storage.checkpoints import Progress
from flwr_baselines.storage.folder import RunFolder
from flwr_baselines.trained.description import Description
from flwr_baselines.training.request import require_continuable
from partitions import Partition

_log = logging.getLogger(__name__)


def reopen(
    folder: RunFolder, config: Config, device: torch.device, backend: Backend, any_code: bool
) -> Experiment:
    """The experiment of a stored run, if its data, partition and code are still the same."""
    if not folder.provenance_file.exists() and not folder.checkpoints.exists():
        # The run was killed while its folder was being set up.
        return backend.assemble(config, device, None)
    saved = folder.provenance()
    plugins.search_also([Path.cwd(), *provenance.code_folders(saved)])
    stored = None
    if folder.summary_file.exists() or any(folder.checkpoints.glob("manifest-*")):
        try:
            stored = Partition.from_json(folder.partition_file.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{folder.partition_file} is missing or damaged ({error})") from None
    with (
        remembering_datasets(),
        inheriting(_inherited_by(folder)),
        rules.following(_data_rules(saved, config, backend)),
    ):
        experiment = backend.assemble(config, device, stored)
    require_continuable(folder, experiment.config, complete=True, any_code=any_code)
    provenance.require_same(saved, provenance_of(experiment), folder.path, any_code)
    if experiment.data_rules == rules.FIRST:
        _log.warning(
            "The run in %s reads its data by the rules of the release that began it. A new run "
            "may read more of it: deeper pixels, and further folders and arrays.",
            folder.path,
        )
    return experiment


def _inherited_by(folder: RunFolder) -> Preprocessing | None:
    if not folder.description_file.exists():
        return None
    description = Description.read(folder)
    return description.preprocessing if description.is_inherited else None


def _data_rules(saved: dict[str, Any], config: Config, backend: Backend) -> int:
    """The version of the rules by which the run reads its data.

    A run that has recorded no version uses the latest rules if they give the same data.
    """
    if (known := backend.sites_rules() or saved.get("data_rules")) is not None:
        return int(known)
    with suppress(InputError):
        found = read_dataset(DataSource.of(config))
        if found is None or found.sha256 == saved["data_sha256"]:
            return rules.LATEST
    return rules.FIRST


def with_best_restored(saved: Progress, folder: RunFolder, device: torch.device) -> Progress:
    """Restore the best model from a finished run's model file, if the checkpoint has lost it."""
    is_lost = saved.weights and not saved.best_weights  # Some methods have no global model.
    if is_lost and saved.best and folder.summary_file.exists():
        with suppress(OSError, SafetensorError, KeyError):
            if folder.summary()["best"]["round"] == saved.best["round"]:
                found = load(folder.best_file.read_bytes())
                weights = {name: found[name].to(device) for name in saved.weights}
                _log.warning("The best model is restored from %s.", folder.best_file)
                return replace(saved, best_weights=weights)
    return saved


def provenance_of(experiment: Experiment) -> dict[str, Any]:
    machine = hardware.describe(experiment.network.device)
    return provenance.record(experiment.facts(), experiment.user_code, machine)
