"""A run in this process: open or create its folder, train the rounds that remain, sum up."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from clients.faults import NoKernel, is_out_of_memory
from flwr_baselines.assembly.building.numerics import Determinism
from flwr_baselines.assembly.building.task import name_of as name_of_task
from flwr_baselines.assembly.data_summary import summarise
from flwr_baselines.assembly.experiment import Experiment
from flwr_baselines.config.loader import building, name_of, to_yaml
from flwr_baselines.config.schema import Config
from flwr_baselines.errors import Diverged, InputError, RunError
from flwr_baselines.host.logged_warnings import keeping_warnings
from flwr_baselines.host.signals import interruptible
from flwr_baselines.reports.doubts import fall_from_best, nobody_answered
from flwr_baselines.reports.figures.run import draw_curves, draw_partition
from flwr_baselines.runtimes import hardware
from flwr_baselines.runtimes.backends import Backend, Simulated
from flwr_baselines.runtimes.base import Runtime
from flwr_baselines.storage.checkpoints import Checkpoints, Progress
from flwr_baselines.storage.files import to_json, write_whole
from flwr_baselines.storage.folder import FORMAT, RunFolder, require_absent
from flwr_baselines.storage.trees import weights_sha256
from flwr_baselines.trained.saving import ModelWriter
from flwr_baselines.training.display import Display
from flwr_baselines.training.evaluation import Evaluator
from flwr_baselines.training.loop import RoundLoop, last_logged
from flwr_baselines.training.reopening import provenance_of, reopen, with_best_restored
from flwr_baselines.training.request import Request
from flwr_baselines.training.trackers import Trackers

_log = logging.getLogger(__name__)

_FACTS = ("task", "partition_sha256", "data_sha256", "selection", "tuning", "versions", "hardware")


def train_run(request: Request, backend: Backend | None = None) -> dict[str, Any]:
    """Returns the run's summary. Without a backend, the clients are simulated."""
    config, folder = request.config, request.folder
    with ExitStack() as stack:
        stack.enter_context(interruptible())
        stack.enter_context(building(config))
        stack.enter_context(_memory_explained())
        device = stack.enter_context(hardware.own_device(config.runtime))
        backend = backend or Simulated(config)
        if folder is not None and request.continues:
            stack.enter_context(folder.locked())
            with keeping_warnings() as warnings:
                experiment = reopen(folder, config, device, backend, request.allow_changed_code)
        else:
            with keeping_warnings() as warnings:
                experiment = backend.assemble(config, device, None)
            folder = folder or RunFolder.fresh(name_of(config))
            stack.enter_context(folder.locked())
            folder.require_unused()
            require_absent(*map(folder.further_model_file, experiment.strategy.further_models()))
            if config.checkpoint.keep_models:
                require_absent(folder.round_model_file(1).parent)

        stack.callback(experiment.engine.close)
        checkpoints = Checkpoints(folder, backend.store(folder), backend.checkpoint_every)
        stack.enter_context(closing(checkpoints))
        # A finished run's checkpoints may have been deleted. It then cannot be extended, but it
        # still counts as finished.
        if folder.summary_file.exists() and not folder.checkpoints.exists():
            done, saved = folder.summary()["rounds"], None
        else:
            done = saved.round if (saved := checkpoints.load(device)) else 0
        if done > config.rounds:
            raise InputError(f"rounds: {config.rounds} is fewer than the {done} already run")
        display = stack.enter_context(Display(request.progress, experiment.task.main_score))
        if _is_finished(folder, done, config.rounds):
            summary = folder.summary()
        else:
            if done and not saved:
                raise InputError(f"{folder.checkpoints} is gone, so this run cannot be extended")
            stack.enter_context(_faults_explained(folder))
            saved = saved and with_best_restored(saved, folder, device)
            writer = ModelWriter(experiment, folder)
            _prepare_folder(folder, experiment, writer, saved)
            data_summary = _stored_data_summary(folder, experiment, warnings)
            if saved:  # A site is admitted only if it has the state that the checkpoint expects.
                experiment.strategy.adopt_state_versions(saved.state_versions)
            title = f"{_title(experiment)} {backend.where}"
            display.announce(title, data_summary, folder.path, done, config.rounds)
            trackers = stack.enter_context(closing(Trackers(config.tracking, folder)))
            listeners = [display.round, trackers.log, *filter(None, [request.on_round])]
            with backend.connect(experiment, folder) as runtime:
                server = runtime.adapt(experiment.server)
                evaluator = Evaluator(server, runtime, experiment.score_plan)
                required = config.runtime.deterministic is True
                determinism = Determinism(required, partial(_note_as_unrepeatable, folder))
                keep = writer.keep_round if config.checkpoint.keep_models else None
                loop = RoundLoop(
                    server, runtime, evaluator, folder, checkpoints, listeners, determinism, keep
                )
                loop.start_from(saved)
                loop.fit(config.rounds, timeout=None)
                summary = _summary(loop, evaluator, folder, config, data_summary["warnings"])
                _save_models(loop, evaluator, runtime, writer, folder)
                draw_curves(folder.metrics(), experiment.task.main_score, folder.curves_figure)
                write_whole(folder.summary_file, to_json(summary, 2), durable=True)
                summary = folder.summary()
        display.conclude(summary, folder.path, folder.curves_figure)
        return summary


def _is_finished(folder: RunFolder, done: int, rounds: int) -> bool:
    if not folder.summary_file.exists() or (summary := folder.summary())["rounds"] != done:
        return False
    return done == rounds or bool(summary["stopped_early"])


def _prepare_folder(
    folder: RunFolder, experiment: Experiment, writer: ModelWriter, saved: Progress | None
) -> None:
    if done := saved.round if saved else 0:
        folder.rewind(done)
    folder.summary_file.unlink(missing_ok=True)  # It marks a run as finished.
    folder.diverged_file.unlink(missing_ok=True)
    write_whole(folder.config_file, to_yaml(experiment.config), durable=True)
    if not done:
        write_whole(folder.partition_file, experiment.partition_json, durable=True)
        if (counts := experiment.score_plan.class_counts).any():
            names = experiment.score_plan.all_site_names
            draw_partition(counts, experiment.groups[1], folder.partition_figure, names=names)
    writer.describe()
    write_whole(folder.provenance_file, to_json(provenance_of(experiment), 2), durable=True)
    folder.rewind(done)
    if saved and done:
        folder.set_last_scores(saved.scores, experiment.score_plan.scores_an_attack)


def _stored_data_summary(
    folder: RunFolder, experiment: Experiment, warnings: list[str]
) -> dict[str, Any]:
    """The data summary from the start of the run. It is written here if the folder has none."""
    try:
        summary: dict[str, Any] = json.loads(folder.data_summary_file.read_bytes())
    except (FileNotFoundError, ValueError):
        summary = summarise(experiment, warnings)
        write_whole(folder.data_summary_file, to_json(summary, 2), durable=True)
    return summary


def _note_as_unrepeatable(folder: RunFolder) -> None:
    facts = folder.provenance()
    facts["tuning"]["deterministic"] = False
    write_whole(folder.provenance_file, to_json(facts, 2), durable=True)


def _summary(
    loop: RoundLoop, evaluator: Evaluator, folder: RunFolder, config: Config, warnings: list[str]
) -> dict[str, Any]:
    progress = loop.result()
    model, personalised = progress.scored or progress.weights, None
    if evaluator.plan.config.personalise:
        personalise = partial(evaluator.personalise, progress.round, model)
        personalised = loop.determinism.attempt(personalise)
    facts = folder.provenance()
    summary = {
        "format": FORMAT,
        "rounds": progress.round,
        "stopped_early": progress.round < config.rounds,
        "test_accuracy": None,
        **progress.scores,
        "best": progress.best
        and {**progress.best, "test_accuracy": progress.best.get("test_accuracy")},
        "weights_sha256": weights_sha256(model),
        **{key: facts[key] for key in _FACTS},
        "logged": last_logged(metrics := folder.metrics()),
        "left_out": sum(len(line.get("failed", ())) for line in metrics),
        "wall_seconds": progress.seconds,
    }
    doubts = [nobody_answered(metrics), fall_from_best(metrics, facts["selection"])]
    if unscored := evaluator.unscored():
        summary["unscored_clients"] = unscored
        doubts.append(
            f"The last scores do not cover the clients {', '.join(map(str, unscored))}, which were "
            "away or have withheld their scores."
        )
    for doubt in filter(None, doubts):
        _log.warning("%s", doubt)
    summary["warnings"] = [*warnings, *filter(None, doubts)]
    if loop.server.schedule.devices and "clock" in metrics[-1]:
        summary["clock"] = metrics[-1]["clock"]
    if loop.server.is_private:
        summary |= {"epsilon": metrics[-1]["epsilon"], "privacy": loop.server.ledger.facts()}
    if evaluator.plan.has_personal_scores:
        summary["states_sha256"] = evaluator.states_sha256()
    if config.runtime.profile:
        summary["profile"] = loop.time_per_round()
    if personalised is not None:
        summary["personalised"] = personalised
    return summary


def _save_models(
    loop: RoundLoop, evaluator: Evaluator, runtime: Runtime, writer: ModelWriter, folder: RunFolder
) -> None:
    progress = loop.result()
    model = progress.scored or progress.weights
    writer.save_weights(folder.model_file, model)
    for name, further in loop.strategy.further_models().items():
        writer.save_weights(folder.further_model_file(name), further)
    if progress.best and (progress.best_weights or not progress.weights):
        writer.save_weights(folder.best_file, progress.best_weights)
    else:
        folder.best_file.unlink(missing_ok=True)
    assignments = evaluator.own_model_assignments(progress.round, model)
    if not folder.sites_file.exists():  # Else the clients' states are at their sites.
        writer.save_own_models(folder.own_models_file, model, assignments, folder.client_states)
    runtime.hand_over(assignments)


@contextmanager
def _memory_explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).rpartition("DefaultCPUAllocator: ")[2].partition(".")[0]
        raise RunError(
            f"out of memory ({cause or 'host'}); lower runtime.workers, "
            "runtime.batch_clients, evaluation.batch_size or client.batch_size, "
            "or raise client.micro_batches"
        ) from error


@contextmanager
def _faults_explained(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Diverged as error:
        write_whole(folder.diverged_file, f"{error}\n")
        raise
    except NoKernel as error:
        raise RunError(
            f"runtime.conv_kernel fails on a worker: {error}; mend that, or set it to false"
        ) from error
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise RunError(f"{error.filename}: {cause}" if error.filename else cause) from error


def _title(experiment: Experiment) -> str:
    config, task = experiment.settled, name_of_task(experiment.task)
    named = f" ({task})" if experiment.dataset.encoding else ""
    model, spec = config.model.name, experiment.network.spec
    if spec.of_clients:
        names = ", ".join(dict.fromkeys(each.variant.name for each in spec.of_clients))
        model = names if spec.variant.is_listed else f"{model} ({names.replace('_', ' ')})"
    return (
        f"{config.strategy.name}, {model} on {config.data.name}{named}: "
        f"{config.clients_per_round} of {config.partition.clients} clients a round"
    )
