"""The commands that examine data or a run without training: `inspect`, `partition`, `evaluate`."""

import logging
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from clients.protocol import Tensors
from flwr_baselines.assembly.building.data import DataSource, load_dataset, remembering_datasets
from flwr_baselines.assembly.building.method import complete, find_method
from flwr_baselines.assembly.building.task import build_task
from flwr_baselines.assembly.data_summary import first_examples, summarise, summarise_data
from flwr_baselines.assembly.experiment import assemble
from flwr_baselines.config.loader import building
from flwr_baselines.config.schema import Config, RuntimeConfig
from flwr_baselines.errors import InputError
from flwr_baselines.host.logged_warnings import keeping_warnings
from flwr_baselines.reports.figures.run import draw_partition
from flwr_baselines.runtimes import hardware
from flwr_baselines.runtimes.backends import Backend, Simulated
from flwr_baselines.storage.checkpoints import Checkpoints, Progress
from flwr_baselines.storage.files import write_whole
from flwr_baselines.storage.folder import RunFolder, writable
from flwr_baselines.training.evaluation import Evaluator
from flwr_baselines.training.link import ClientLink
from flwr_baselines.training.profile import Profile
from flwr_baselines.training.reopening import reopen
from partitions import Partition
from strategies import ComposedStrategy, TensorStrategy

_log = logging.getLogger(__name__)


def inspect_data(config: Config) -> dict[str, Any]:
    """The data summary. If the data can be read but a run would be refused, `refused` says why."""
    with building(config), remembering_datasets(), keeping_warnings() as warnings:
        config = complete(config, find_method(config.strategy.name))
        dataset = load_dataset(DataSource.of(config))
        task = build_task(config.task, dataset)
        # The speed options do not affect the data, and checking them would take long.
        plain = config.model_copy(update={"runtime": RuntimeConfig()})
        try:
            summary = summarise(assemble(plain, torch.device("cpu")), warnings) | {"refused": None}
        except InputError as error:
            summary = summarise_data(config, dataset, task) | {"refused": str(error)}
        return summary | {"first_examples": first_examples(dataset, task)}


def write_partition(config: Config, folder: RunFolder) -> Partition:
    experiment = assemble(config, torch.device("cpu"))
    with writable(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
        write_whole(folder.partition_file, experiment.partition_json)
        counts = experiment.score_plan.class_counts
        names = experiment.score_plan.all_site_names
        draw_partition(counts, experiment.groups[1], folder.partition_figure, names=names)
    return experiment.partition


def score_stored_run(folder: RunFolder, config: Config, deployed: Backend | None) -> dict[str, Any]:
    with building(config), hardware.own_device(config.runtime) as device:
        backend = deployed or Simulated(config)
        experiment = reopen(folder, config, device, backend, any_code=True)
        progress = _last_checkpoint(folder, backend, device)
        if progress is not None:
            experiment.strategy.adopt_state_versions(progress.state_versions)
        elif not folder.summary_file.exists():
            raise InputError(f"{folder.path} has no model yet")
        elif not experiment.score_plan.has_global_model:
            raise InputError(
                f"this method's models are partly the clients' own, and {folder.checkpoints} no "
                "longer has them"
            )
        elif experiment.score_plan.has_personal_scores and not deployed:
            _log.warning("The personal scores need the last round's %s.", folder.checkpoints)
        with closing(experiment.engine), backend.connect(experiment, folder) as runtime:
            evaluator, scores = Evaluator(experiment.server, runtime, experiment.score_plan), {}
            finished = folder.summary_file.exists()
            if (
                progress
                and not (deployed and finished)
                and _scores_by_its_state(experiment.strategy)
            ):
                link = ClientLink(experiment.server, runtime, experiment.score_plan, Profile())
                link.start()
                link.go_back_to(progress)
                if not finished:
                    model = experiment.strategy.model_to_score(progress.round)
                    progress = replace(progress, weights=model)
            for name, (number, stored) in _stored_models(folder, progress, device).items():
                weights = {n: t for n, t in stored.items() if n in experiment.network.layout.roles}
                # The clients' own models are kept for the last round only, and in simulation only.
                personal = name == "last" and progress is not None and not deployed
                scores[name] = {"round": number, **evaluator.score(number, weights, personal)[0]}
                if experiment.with_own_data:  # Those sites' hold-outs are not here.
                    scores[name] = {k: v for k, v in scores[name].items() if "val_" not in k}
            return scores


def _scores_by_its_state(strategy: TensorStrategy) -> bool:
    kind, plain = type(strategy), (TensorStrategy, ComposedStrategy)
    hooks = ("model_to_score", "instruct_for_scores")
    own = (getattr(kind, hook) not in [getattr(each, hook) for each in plain] for hook in hooks)
    return (
        any(own) or strategy.sends_several_models or getattr(strategy, "briefs_for_scores", False)
    )


def _last_checkpoint(folder: RunFolder, backend: Backend, device: torch.device) -> Progress | None:
    """The newest checkpoint, or None.

    A finished run has its model files, so a damaged or outdated checkpoint is no error there.
    """
    finished = folder.summary_file.exists()
    try:
        with closing(Checkpoints(folder, backend.store(folder))) as checkpoints:
            progress = checkpoints.load(device)
    except InputError:
        if not finished:
            raise
        return None
    return (
        None if finished and progress and progress.round != folder.summary()["rounds"] else progress
    )


def _stored_models(
    folder: RunFolder, progress: Progress | None, device: torch.device
) -> dict[str, tuple[int, Tensors]]:
    """The last and the best model, each with its round.

    They come from the model files if the run is finished, and else from the newest checkpoint.
    """
    if progress is not None and not folder.summary_file.exists():
        models = {"last": (progress.round, progress.weights)}
        if progress.best and progress.best_weights:
            models["best"] = progress.best["round"], progress.best_weights
        return models
    summary, models = folder.summary(), {}
    files = {"last": (summary["rounds"], folder.model_file)}
    if summary["best"]:
        files["best"] = summary["best"]["round"], folder.best_file
    for name, (number, path) in files.items():
        try:
            models[name] = number, {n: t.to(device) for n, t in load(path.read_bytes()).items()}
        except (OSError, SafetensorError) as error:
            if name == "last":
                raise InputError(f"{path} cannot be read: {error}") from None
            _log.warning("%s cannot be read (%s), so the best model is not scored.", path, error)
    return models
