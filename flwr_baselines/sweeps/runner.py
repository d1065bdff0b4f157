"""Running a sweep: first the hyperparameter search, then the winners on the remaining seeds."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock

from flwr_baselines.config.loader import load_config
from flwr_baselines.datasets.common.download import without_downloads
from flwr_baselines.errors import InputError
from flwr_baselines.host.resources import usable_cores
from flwr_baselines.reports.collect import SWEEP_FILE, winner
from flwr_baselines.runtimes.ray_teams import keeping_workers
from flwr_baselines.storage.files import to_json, write_whole
from flwr_baselines.storage.folder import FORMAT, RunFolder, writable
from flwr_baselines.sweeps.cells import Setting, prepare
from flwr_baselines.sweeps.jobs import Run, run_one, side_by_side
from flwr_baselines.sweeps.plan import Plan

_log = logging.getLogger(__name__)


def list_cells(plan: Plan) -> list[str]:
    """Check every cell without downloading data, and return a line for each planned run."""
    with without_downloads():
        settings = prepare(plan)
    lines = []
    for row, candidates in zip(plan.rows, settings, strict=True):
        searched = len(candidates) > 1
        seeds = plan.tune_seeds if searched else plan.seeds
        lines += [f"{setting.label},seed={seed}" for setting in candidates for seed in seeds]
        later = [seed for seed in plan.seeds if seed not in seeds]
        name = row.label(replace(row.candidates[0], tuned={}))
        lines += [f"{name},seed={seed} with the winning values" for seed in later]
    return lines


def run_sweep(
    plan: Plan, out: Path, shard: tuple[int, int], jobs: int, progress: bool
) -> list[str]:
    """Run the sweep, and return a message for each run that failed other than by diverging."""
    if jobs > (cores := usable_cores()):
        raise InputError(f"--jobs {jobs} is more than the {cores} cores at hand")
    settings = prepare(plan)
    _write_index(plan, settings, out)

    def runs(chosen: Sequence[Setting], seeds: Sequence[int]) -> list[Run]:
        return [
            Run(f"{s.label},seed={n}", load_config(s.config, {"seed": n}), out / s.run_name(n))
            for n in seeds
            for s in chosen
        ]

    first = [
        run
        for candidates in settings
        for run in runs(candidates, plan.tune_seeds if len(candidates) > 1 else plan.seeds)
    ]
    later = [seed for seed in plan.seeds if seed not in plan.tune_seeds]
    with _executor(jobs, progress) as execute:
        faults = execute(first[(shard[0] - 1) % shard[1] :: shard[1]])
        # No shard waits for another: whichever finds a search complete runs its winner.
        winners = []
        for candidates in (candidates for candidates in settings if len(candidates) > 1):
            tried = [[RunFolder(out / s.run_name(n)) for n in plan.tune_seeds] for s in candidates]
            if (index := winner(tried, plan.report.at, when_all_ended=True)) is not None:
                winners.append(candidates[index])
        shared = [replace(run, is_shared=shard[1] > 1) for run in runs(winners, later)]
        return faults + execute(shared)


@contextmanager
def index_lock(out: Path) -> Iterator[None]:
    """Lock the sweep's index and report, which several shards may write at the same time."""
    with FileLock(out / ".sweep.lock"):
        yield


def _write_index(plan: Plan, settings: list[list[Setting]], out: Path) -> None:
    seeds = list(dict.fromkeys([*plan.seeds, *plan.tune_seeds]))
    rows = [
        {
            "variant": row.variant,
            "point": row.point,
            "candidates": [
                {"tuned": candidate.tuned, "runs": {str(seed): s.run_name(seed) for seed in seeds}}
                for candidate, s in zip(row.candidates, own, strict=True)
            ],
        }
        for row, own in zip(plan.rows, settings, strict=True)
    ]
    index = {"format": FORMAT, **vars(plan), "report": asdict(plan.report), "rows": rows}
    with writable(out):
        out.mkdir(parents=True, exist_ok=True)
        with index_lock(out):
            write_whole(out / SWEEP_FILE, to_json(index, 1), durable=True)


@contextmanager
def _executor(jobs: int, progress: bool) -> Iterator[Callable[[list[Run]], list[str]]]:
    """Yield a function that trains a list of runs and returns the messages of those that fail.

    With one job, the runs take turns on the same Ray workers. With several, each job has a process.
    """
    with keeping_workers(), ExitStack() as stack:

        def execute(runs: list[Run]) -> list[str]:
            due = [run for run in runs if not RunFolder(run.folder).has_ended()]
            if len(due) < len(runs):
                _log.info("%d of %d runs have ended already.", len(runs) - len(due), len(runs))
            if jobs > 1 and due:
                outcomes = stack.enter_context(closing(side_by_side(due, jobs)))
            else:
                outcomes = ((run, run_one(replace(run, shown=progress))) for run in due)
            faults = []
            for number, (run, (outcome, broke)) in enumerate(outcomes, 1):
                _log.info("[%d/%d] %s: %s", number, len(due), run.label, outcome)
                faults += [f"{run.label}: {outcome}"] * broke
            return faults

        yield execute
