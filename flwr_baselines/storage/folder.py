"""The files of a run folder, and the guards that keep one run from harming another."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from flwr_baselines.config.loader import load_config
from flwr_baselines.config.schema import Config
from flwr_baselines.errors import InputError
from flwr_baselines.storage.files import read_lines, to_json, write_whole

FORMAT = 2
SCORES = ("val_", "test_", "personal_", "unseen_")
ATTACK_SUCCESS = "attack_success"
# The keys for the bytes that a strategy exchanges to build the model that is scored. These bytes
# also count towards the round's bytes.
BYTES_TO_SCORE = {way: f"{way}_to_score" for way in ("bytes_up", "bytes_down")}


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path = Path(path).expanduser()
        self.config_file = path / "config.yaml"
        self.partition_file = path / "partition.json"
        self.provenance_file = path / "provenance.json"
        self.data_summary_file = path / "data-summary.json"
        self.sites_file = path / "sites.json"
        self.metrics_file = path / "metrics.jsonl"
        self.clients_file = path / "clients.jsonl"
        self.generations_file = path / "generations.jsonl"
        self.summary_file = path / "summary.json"
        self.diverged_file = path / "diverged.txt"
        self.model_file = path / "model.safetensors"
        self.best_file = path / "best.safetensors"
        self.description_file = path / "model.json"
        self.own_models_file = path / "own-models.safetensors"
        self.hub_files = path / "model-files"
        self.curves_figure = path / "curves.png"
        self.partition_figure = path / "partition.png"
        self.checkpoints = path / "checkpoint"
        self.client_states = self.checkpoints / "clients"

    @classmethod
    def fresh(cls, name: str, parent: Path = Path("runs")) -> "RunFolder":
        """Returns a new folder under runs/. It is created at once, so no two runs share it."""
        stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
        with writable(parent / stem):
            parent.mkdir(exist_ok=True)
            attempts = (f"{stem}-{attempt}" if attempt > 1 else stem for attempt in count(1))
            while True:
                with suppress(FileExistsError):
                    (path := parent / next(attempts)).mkdir()
                    return cls(path)

    def further_model_file(self, name: str) -> Path:
        return self.path / f"model-{name}.safetensors"

    def round_model_file(self, server_round: int) -> Path:
        return self.path / "models" / f"round-{server_round:06d}.safetensors"

    def holds_run(self) -> bool:
        """Whether the folder holds a run, rather than just a user's own config.yaml.

        A run writes its lock file first, so that file tells the two apart from the start.
        """
        marks = (self.path / ".lock", self.provenance_file, self.checkpoints, self.metrics_file)
        return self.config_file.is_file() and any(path.exists() for path in marks)

    def has_ended(self) -> bool:
        return self.summary_file.exists() or self.diverged_file.exists()

    def has_rounds(self) -> bool:
        return self.metrics_file.exists() and self.metrics_file.stat().st_size > 0

    def require_unused(self) -> None:
        if self.holds_run():
            raise InputError(
                f"{self.path} already holds a run; continue it with `resume {self.path}` "
                "or --resume, or choose another --out"
            )
        require_absent(*(path for path in vars(self).values() if path != self.path))

    def require_run(self) -> None:
        if not self.holds_run():
            raise InputError(f"{self.path} holds no run")

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock")
        with writable(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                raise InputError(f"{self.path} is in use by a run that is still going") from None
        try:
            yield
        finally:
            lock.release()

    def config(self) -> Config:
        self.require_run()
        if self.provenance_file.exists():
            self.provenance()  # Report a newer format rather than its unknown config keys.
        return load_config(self.config_file)

    def provenance(self) -> dict[str, Any]:
        return read_versioned(self.provenance_file)

    def sites(self) -> dict[str, Any]:
        return read_versioned(self.sites_file)

    def summary(self) -> dict[str, Any]:
        return read_versioned(self.summary_file)

    def metrics(self) -> list[dict[str, Any]]:
        try:
            return read_lines(self.metrics_file)
        except ValueError as error:
            raise InputError(f"{self.metrics_file} is damaged: {error}") from None

    def log_round(self, line: dict[str, Any]) -> None:
        with self.metrics_file.open("a") as file:
            file.write(to_json(line))

    def set_last_scores(self, scores: dict[str, float], attacked: bool) -> None:
        """Replaces the scores in the last line of the metrics.

        Whether a round is evaluated depends on whether it is the last, and a resume can change
        that.
        """
        *earlier, last = self.metrics_file.read_bytes().splitlines(keepends=True)
        line = {k: v for k, v in self.metrics()[-1].items() if not k.startswith(SCORES)}
        if attacked:
            line.pop(ATTACK_SUCCESS, None)
        for way, part in BYTES_TO_SCORE.items():
            line[way] -= line.pop(part, 0)
        if (wanted := to_json(with_scores(line, scores)).encode()) != last:
            write_whole(self.metrics_file, b"".join([*earlier, wanted]), durable=True)

    def rewind(self, rounds: int) -> None:
        """Drop the metrics of rounds that will be run again."""
        with self.metrics_file.open("a+b") as file:
            file.seek(0)
            kept = [file.readline() for _ in range(rounds)]
            if not all(line.endswith(b"\n") for line in kept):
                raise InputError(
                    f"{self.metrics_file} ends before round {rounds}, where the checkpoint is"
                )
            file.truncate(sum(map(len, kept)))


def with_scores(line: dict[str, Any], scores: dict[str, float]) -> dict[str, Any]:
    sums = {way: line[way] + scores.get(part, 0) for way, part in BYTES_TO_SCORE.items()}
    return line | sums | scores


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        found = content["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged ({error})") from None
    require_known_format(found, path)
    return content


def require_known_format(found: object, path: Path) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path} is damaged: {found!r} is not the number of a format")
    if found > FORMAT:
        raise InputError(
            f"{path} has format {found}, from a newer flwr-baselines; upgrade to read it"
        )


def require_absent(*paths: Path) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise InputError(f"{path} exists and would be overwritten; choose another --out")


@contextmanager
def writable(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write to {folder}: {cause}") from None
