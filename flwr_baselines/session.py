"""One sitting of a run: open or create its folder, train the rounds that remain, sum up."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from clients.engine.kernels.library import NoKernel
from flwr_baselines import plugins
from flwr_baselines.assembly.experiment import Experiment
from flwr_baselines.config.loader import to_yaml
from flwr_baselines.config.schema import Config
from flwr_baselines.continuation import require_continuable
from flwr_baselines.errors import Diverged, InputError, RunError
from flwr_baselines.figures.run import draw_curves, draw_partition
from flwr_baselines.interrupts import interruptible
from flwr_baselines.runtimes import hardware
from flwr_baselines.runtimes.engines import Simulated, Venue
from flwr_baselines.server import Listener, RoundServer
from flwr_baselines.storage import provenance
from flwr_baselines.storage.checkpoints import Checkpoints, serialise
from flwr_baselines.storage.files import to_json, write_whole
from flwr_baselines.storage.folder import FORMAT, RunFolder
from flwr_baselines.storage.trees import weights_sha256
from flwr_baselines.terminal import Display
from flwr_baselines.trackers import Trackers
from partitions import Partition


@dataclass(frozen=True)
class Sitting:
    config: Config
    folder: RunFolder | None
    """None asks for a new folder under runs/."""
    continues: bool = False
    allow_changed_code: bool = False
    progress: bool = True
    on_round: Listener | None = None


def sit(sitting: Sitting, venue: Venue | None = None) -> dict[str, Any]:
    """Returns the run's summary. Without a venue, the clients are simulated."""
    config, folder = sitting.config, sitting.folder
    with ExitStack() as stack:
        stack.enter_context(interruptible())
        device = stack.enter_context(hardware.claimed(config))
        venue = venue or Simulated(config)
        if folder is not None and sitting.continues:
            stack.enter_context(folder.locked())
            experiment = reopen(folder, config, device, venue, sitting.allow_changed_code)
        else:
            experiment = venue.assemble(config, device, None)
            folder = folder or RunFolder.fresh(_run_name(config))
            stack.enter_context(folder.locked())
            folder.require_unused()

        stack.callback(experiment.factory.engine.close)
        checkpoints = Checkpoints(folder, venue.store(folder))
        saved = stack.enter_context(closing(checkpoints)).load(device)
        done = saved.round if saved else 0
        if done > config.rounds:
            raise InputError(f"rounds: {config.rounds} is fewer than the {done} already run")
        display = stack.enter_context(Display(sitting.progress))
        if _is_finished(folder, done, config.rounds):
            summary = folder.summary()
        else:
            stack.enter_context(_faults_explained(folder))
            _prepare_folder(folder, experiment, done)
            display.announce(experiment.config, folder.path, done, venue.where)
            trackers = stack.enter_context(closing(Trackers(experiment.config, folder)))
            listeners = [display.round, trackers.log, *filter(None, [sitting.on_round])]
            with venue.connect(experiment, folder) as runtime:
                server = RoundServer(experiment, runtime, folder, checkpoints, saved, listeners)
                server.fit(config.rounds, timeout=None)
                summary = _finish(experiment, server, folder)
        display.conclude(summary, folder.path)
        return summary


def reopen(
    folder: RunFolder, config: Config, device: torch.device, venue: Venue, any_code: bool
) -> Experiment:
    """The experiment of a stored run, if its data, partition and code are still the same."""
    if not folder.provenance_file.exists() and not folder.checkpoints.exists():
        # It was killed while the folder was being set up.
        return venue.assemble(config, device, None)
    saved = folder.provenance()
    plugins.search_also([Path.cwd(), *provenance.code_folders(saved)])
    stored = None
    if folder.checkpoints.exists() and any(folder.checkpoints.glob("manifest-*")):
        try:
            stored = Partition.from_json(folder.partition_file.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{folder.partition_file} is missing or damaged ({error})") from None
    experiment = venue.assemble(config, device, stored)
    require_continuable(folder, experiment.config, complete=True)
    provenance.require_same(saved, provenance.record(experiment), folder.path, any_code)
    return experiment


def _is_finished(folder: RunFolder, done: int, rounds: int) -> bool:
    if not folder.summary_file.exists() or (summary := folder.summary())["rounds"] != done:
        return False
    return done == rounds or bool(summary["stopped_early"])


def _prepare_folder(folder: RunFolder, experiment: Experiment, done: int) -> None:
    if done:
        folder.rewind(done)
    folder.summary_file.unlink(missing_ok=True)  # It marks a run as finished.
    folder.diverged_file.unlink(missing_ok=True)
    write_whole(folder.config_file, to_yaml(experiment.config), durable=True)
    if not done:
        write_whole(folder.partition_file, experiment.partition_json, durable=True)
        if experiment.class_counts.any():
            draw_partition(
                experiment.class_counts, experiment.dataset.classes, folder.partition_figure
            )
    write_whole(folder.provenance_file, to_json(provenance.record(experiment), 2), durable=True)
    folder.rewind(done)


def _finish(experiment: Experiment, server: RoundServer, folder: RunFolder) -> dict[str, Any]:
    progress = server.scored_progress()
    facts = folder.provenance()
    summary = {
        "format": FORMAT,
        "rounds": progress.round,
        "stopped_early": progress.round < experiment.config.rounds,
        "test_accuracy": None,
        **progress.scores,
        "best": progress.best
        and {**progress.best, "test_accuracy": progress.best.get("test_accuracy")},
        "weights_sha256": weights_sha256(progress.weights),
        **{
            key: facts[key]
            for key in (
                "partition_sha256",
                "data_sha256",
                "selection",
                "tuning",
                "versions",
                "hardware",
            )
        },
        "wall_seconds": progress.seconds,
    }
    if experiment.config.runtime.profile:
        summary["profile"] = server.time_per_round()
    if experiment.settled.evaluation.personalise:
        summary["personalised"] = server.evaluator.personalise(progress.round, progress.weights)
    write_whole(folder.model_file, serialise(progress.weights), durable=True)
    if progress.best is not None:
        write_whole(folder.best_file, serialise(progress.best_weights), durable=True)
    draw_curves(folder.metrics(), folder.curves_figure)
    write_whole(folder.summary_file, to_json(summary, 2), durable=True)
    return folder.summary()


@contextmanager
def _faults_explained(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Diverged as error:
        write_whole(folder.diverged_file, f"{error}\n")
        raise
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise RunError(
            f"out of memory ({str(error).partition('.')[0] or 'host'}); lower runtime.workers, "
            "runtime.batch_clients, evaluation.batch_size or client.batch_size, "
            "or raise client.micro_batches"
        ) from error
    except NoKernel as error:
        raise RunError(
            f"runtime.conv_kernel fails on a worker: {error}; mend that, or set it to false"
        ) from error
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise RunError(f"{error.filename}: {cause}" if error.filename else cause) from error


def _run_name(config: Config) -> str:
    source = Path(config._origins.source)
    return source.stem if source.suffix else config.strategy.name.rpartition(":")[2]
