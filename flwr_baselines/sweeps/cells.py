"""Checking every setting of a sweep, and naming its runs by what their results depend on.

A cell is one combination of a variant, a point of the grid and values for the tuned keys.
"""

import hashlib
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch

from flwr_baselines.assembly.building.data import remembering_datasets
from flwr_baselines.assembly.building.partition import server_per_class
from flwr_baselines.assembly.experiment import Experiment, OwnData, assemble
from flwr_baselines.assembly.refusals.checks import needs_server_set
from flwr_baselines.config import objects, plugins
from flwr_baselines.config.fields import Rule
from flwr_baselines.config.loader import building, flatten, load_config
from flwr_baselines.config.schema import Config, rule_of
from flwr_baselines.datasets.common.download import NotDownloaded
from flwr_baselines.errors import InputError
from flwr_baselines.reports.options import require_fraction
from flwr_baselines.runtimes import hardware
from flwr_baselines.runtimes.backends import Simulated
from flwr_baselines.sweeps.plan import Candidate, Plan, Row

_log = logging.getLogger(__name__)

_SERVER_SET = "partition.server_per_class"
_UNNAMED = Rule.INCIDENTAL | Rule.PATH
_SWITCHED_OFF = dict.fromkeys(("fast", "compile", "cuda_graphs", "gpu_kernels"), False)
_PLAIN = {**_SWITCHED_OFF, "batch_clients": 1, "lanes": 0, "precision": "auto"}


@dataclass(frozen=True)
class Setting:
    """One candidate of a row, checked and ready to run with any seed."""

    label: str
    config: Config
    fingerprint: str

    def run_name(self, seed: int) -> str:
        """The name of the run's folder.

        The name changes with the settings, the code and the data, so an outdated run is never
        reused.
        """
        readable = re.sub(r"[^\w=,.+-]+", "_", self.label, flags=re.ASCII).lstrip(".-")
        return f"{readable[:100]},seed={seed},{self.fingerprint}"


def prepare(plan: Plan) -> list[list[Setting]]:
    """Check every cell before any training, and return the candidates of each row."""
    cells = [(row, candidate) for row in plan.rows for candidate in row.candidates]
    with remembering_datasets(), _without_notes():
        needs = [_server_examples(_try_out(row, candidate)) for row, candidate in cells]
        settings = []
        for row, candidate in cells:
            shared = _SERVER_SET not in row.point | candidate.tuned
            config = load_config(candidate.config, {_SERVER_SET: max(needs)} if shared else {})
            experiment = _try_out(row, replace(candidate, config=config))
            label = row.label(candidate)
            settings.append(Setting(label, config, _fingerprint(label, experiment)))
    if experiment.task.main_score == "accuracy":
        require_fraction(plan.report.target)
    each = iter(settings)
    return [[next(each) for _ in row.candidates] for row in plan.rows]


def _try_out(row: Row, candidate: Candidate) -> Experiment:
    # The speed options need no trial here. A run checks them when it starts, and goes on without an
    # option that fails.
    config = load_config(candidate.config, {"runtime": _PLAIN})
    try:
        with building(config), hardware.own_device(config.runtime):
            if config.runtime.address is None:
                Simulated(config)
            try:
                experiment = assemble(config, torch.device("cpu"))
            except NotDownloaded:
                _warn_of_absent_data(config.data.name)
                experiment = assemble(config, torch.device("cpu"), own=OwnData.stand_in(config))
            else:
                if len(row.candidates) > 1 and not len(experiment.score_plan.labels["holdout"]):
                    raise InputError("tune needs validation, but partition.holdout leaves none")
    except InputError as error:
        raise InputError(f"{error} (in {row.label(candidate)})") from None
    return replace(experiment, config=candidate.config)


@cache
def _warn_of_absent_data(name: str) -> None:
    _log.warning("%s is not downloaded, so its partitions are not checked.", name)


def _server_examples(experiment: Experiment) -> int:
    if not len(experiment.dataset.labels):
        return 0
    filtered = needs_server_set(experiment.strategy)
    config, (groups, _) = experiment.config.partition, experiment.groups
    return server_per_class(config, experiment.dataset, groups, filtered)


def _fingerprint(label: str, experiment: Experiment) -> str:
    config = experiment.config
    # Defaults are left out, so that a key that a later version adds renames nothing.
    stated = flatten(config, exclude_defaults=True) | {"norm": experiment.settled.model.norm}
    files = [*experiment.user_code.values(), config.partition.file, config.model.weights]
    named = {key: v for key, v in stated.items() if key != "seed" and not rule_of(key) & _UNNAMED}
    for key in [key for key in named if objects.HOLDS_DATA.fullmatch(key)]:
        # Reading a dataset object may change its digest, so the hash of its examples is used
        # instead.
        if objects.is_given(named[key]):
            del named[key]
    hashes = [plugins.file_sha256(Path(file)) for file in files if file]
    facts = [label, named, hashes, experiment.dataset.sha256]
    facts += [devices.sha256] if (devices := experiment.server.schedule.devices) else []
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:8]


@contextmanager
def _without_notes() -> Iterator[None]:
    """Silence the warnings from assembling an experiment, since each run logs them itself."""
    logger = logging.getLogger("flwr_baselines.assembly")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
