"""Saves and loads checkpoints: immutable files, and a manifest that is renamed into place last.

A file is written once, however many checkpoints refer to it. The frozen tensors and the best model
are shared in this way.
"""

import hashlib
import json
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import torch as safetensors

from clients import StateStore
from clients.protocol import Tensors
from clients.vector import Frozen, Vector, changing, frozen_in
from flwr_baselines.errors import InputError
from flwr_baselines.storage.files import sync, write_whole
from flwr_baselines.storage.folder import FORMAT, RunFolder, require_known_format
from flwr_baselines.storage.trees import flatten_tree, rebuild_tree
from strategies.model_file import ModelFile

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN = 30
_HOST = torch.device("cpu")
_TREES = ("strategy", "after_training")
_MODELS = "client models"


@dataclass(frozen=True)
class Progress:
    """A snapshot of a run at the end of a round. Nothing in it is changed afterwards."""

    round: int
    weights: Tensors
    strategy: dict[str, Any]
    seconds: float = 0.0
    scores: dict[str, float] = field(default_factory=dict)
    """This round's scores, only if it was evaluated on schedule.

    That way a checkpoint does not depend on the length of the run.
    """
    best: dict[str, Any] | None = None
    """The round and scores of the best evaluation so far, by validation."""
    best_weights: Tensors = field(default_factory=dict)
    """The weights of the best evaluation. Empty if their file was lost."""
    after_training: NDArray[np.int64] | None = None
    """Clients × (examples, correct answers) × classes, under each client's latest trained model."""
    scored: Tensors | None = None
    """The model that `scores` refer to. It is not checkpointed, as the strategy can rebuild it."""
    best_is_apart: bool = False
    """Whether `best_weights` differ from the `weights` of their round, and need their own file."""

    @property
    def state_versions(self) -> NDArray[np.int64]:
        versions: NDArray[np.int64] = self.strategy["state_versions"]
        return versions


@dataclass
class _Held:
    """A checkpoint that is on disk, or on its way there."""

    round: int
    state_versions: NDArray[np.int64]
    files: dict[str, dict[str, str]] = field(default_factory=dict)


class Checkpoints:
    """Writes checkpoints in the background while the next rounds train, keeping the newest two.

    `store` holds the clients' states, unless they stay at the clients' own sites.
    """

    def __init__(self, run: RunFolder, store: StateStore | None, every: int | None = None) -> None:
        self._every, self._last_saved = every, time.monotonic()
        self._run, self._folder, self._store = run, run.checkpoints, store
        self._held: list[_Held] = []
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[dict[str, dict[str, str]]] | None = None

    def load(self, device: torch.device) -> Progress | None:
        """Returns the newest intact checkpoint, or None if the run has not yet reached one."""
        manifests = sorted(self._folder.glob("manifest-*.json"), reverse=True)
        newest, faults = self._load(manifests, device, needs_best=True)
        if newest is not None:
            for fault in faults:
                _log.warning("A checkpoint is damaged (%s); using the one before it.", fault)
        elif (newest := self._load(manifests, device, needs_best=False)[0]) and newest.best:
            _log.warning(
                "The checkpoints have lost the best model so far, of round %d (%s). The run goes "
                "on, and its scores are kept.",
                *(newest.best["round"], faults[0]),
            )
        if newest is None and (manifests or self._run.has_rounds()):
            raise InputError(
                f"{self._folder} has no whole checkpoint ({'; '.join(faults) or 'it is empty'}); "
                f"to start again, run {self._run.config_file} with another --out"
            )
        return newest

    def _load(
        self, manifests: list[Path], device: torch.device, needs_best: bool
    ) -> tuple[Progress | None, list[str]]:
        """Returns the newest readable checkpoint, and the faults of any newer checkpoints."""
        newest, faults = None, list[str]()
        for path in manifests:
            try:
                progress, files = self._read(path, _HOST if newest else device, needs_best)
            except InputError:
                raise
            except (OSError, ValueError, KeyError, TypeError) as error:
                faults += [] if newest else [f"{path.name}: {error}"]
                continue
            newest = newest or progress
            self._held.insert(0, _Held(progress.round, progress.state_versions, files))
        return newest, faults

    def save(self, progress: Progress) -> None:
        """Starts writing a checkpoint. If the previous write failed, its error is raised here."""
        self.wait()
        self._last_saved = time.monotonic()
        if not self._held or self._held[-1].round != progress.round:
            self._writing = self._writer.submit(self._write, progress, self._held[-1:])
            self._held.append(_Held(progress.round, progress.state_versions))

    def wait(self) -> None:
        if self._writing is not None:
            error, writing, self._writing = self._writing.exception(), self._writing, None
            if error is not None:
                self._held.pop()
                raise error
            self._held[-1].files = writing.result()
            del self._held[:-2]

    def save_if_due(self, progress: Progress) -> None:
        """Saves if enough rounds or, without `every`, enough seconds have passed.

        If an earlier write has ended with an error, that error is raised here.
        """
        waited = time.monotonic() - self._last_saved
        if progress.round % self._every == 0 if self._every else waited >= _SECONDS_BETWEEN:
            self.save(progress)
        if self._writing is not None and self._writing.done():
            self.wait()

    def state_versions(self) -> list[NDArray[np.int64]]:
        """The client states that a resumed run might start from."""
        return [held.state_versions for held in self._held]

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, progress: Progress, earlier: list[_Held]) -> dict[str, dict[str, str]]:
        self._folder.mkdir(exist_ok=True)
        known = {f["name"]: f for held in earlier for f in held.files.values()}
        state: Tensors = {}
        model_files: list[ModelFile] = []
        trees = {name: flatten_tree(getattr(progress, name), state, model_files) for name in _TREES}
        models = {"model": (progress.round, progress.weights)}
        if progress.best is not None and (progress.best_weights or not progress.weights):
            models["best"] = progress.best["round"], progress.best_weights
        contents = {"state": (f"state-{progress.round:08d}", state)}
        for kind, (number, weights) in models.items():
            stem = "best" if kind == "best" and progress.best_is_apart else "model"
            contents[kind] = f"{stem}-{number:08d}", changing(weights)
            if frozen := frozen_in(weights):
                contents[f"{kind} frozen"] = f"frozen-{frozen.sha256[:16]}", frozen
        files = {}
        for kind, (stem, tensors) in contents.items():
            name = f"{stem}.safetensors"
            if name not in known:
                raw = serialise(tensors)
                write_whole(self._folder / name, raw, durable=True)
                known[name] = {"name": name, "sha256": hashlib.sha256(raw).hexdigest()}
            files[kind] = known[name]
        for number, each in enumerate(model_files):
            name = f"models-{progress.round:08d}-{number}.bin"
            files[f"{_MODELS} {number}"] = known[name] = self._copy(each, name)
        self._sync_others(progress.state_versions, earlier)

        body = {
            "format": FORMAT,
            "round": progress.round,
            "names": list(progress.weights),
            "files": files,
            **trees,
            "seconds": progress.seconds,
            "scores": progress.scores,
            "best": progress.best,
        }
        manifest = json.dumps({**body, "sha256": _digest(body)})
        write_whole(self._manifest(progress.round), manifest, durable=True)

        manifests = {self._manifest(n).name for n in (progress.round, *(h.round for h in earlier))}
        # Delete old manifests first, so that no manifest ever names a missing file.
        for path in sorted(self._folder.iterdir(), key=lambda path: path.suffix != ".json"):
            if path.is_file() and path.name not in manifests and path.name not in known:
                path.unlink()
        return files

    def _copy(self, models: ModelFile, name: str) -> dict[str, str]:
        digest, path = hashlib.sha256(), self._folder / name
        path.unlink(missing_ok=True)  # An earlier file of this name may still be open for reading.
        with path.open("wb") as file:
            for block in models.blocks():
                digest.update(block)
                file.write(block)
        sync(path)
        return {"name": name, "sha256": digest.hexdigest()}

    def _open(self, name: str, sha256: str) -> ModelFile:
        """Opens and verifies a model file, which stays readable even if it is later deleted."""
        models = ModelFile(file := (self._folder / name).open("rb"))
        if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            raise ValueError(f"{name} does not match its checksum")
        return models

    def _sync_others(self, versions: NDArray[np.int64], earlier: list[_Held]) -> None:
        """Flushes everything that the manifest relies on to disk, before the manifest itself."""
        if self._run.metrics_file.exists():
            sync(self._run.metrics_file)
        if self._store is not None:
            changed = versions != (earlier[0].state_versions if earlier else 0)
            for client_id in np.flatnonzero(changed & (versions > 0)).tolist():
                sync(path := self._store.path(client_id, versions[client_id]))
                sync(path.parent)
            if versions.any():
                sync(self._store.folder)
        sync(self._folder)
        sync(self._run.path)

    def _read(
        self, path: Path, device: torch.device, needs_best: bool
    ) -> tuple[Progress, dict[str, dict[str, str]]]:
        body = json.loads(path.read_bytes())
        if not isinstance(body, dict) or body.pop("sha256") != _digest(body):
            raise ValueError("it does not match its checksum")
        require_known_format(body["format"], path)
        files, names = body["files"], body["names"]

        @cache
        def read(name: str, sha256: str, kind: type[Vector] = Vector) -> Any:
            raw = (self._folder / name).read_bytes()
            if hashlib.sha256(raw).hexdigest() != sha256:
                raise ValueError(f"{name} does not match its checksum")
            if not (found := safetensors.load(raw)) or name.startswith("state-"):
                return found or kind.copy_of({})
            return kind.copy_of({each: found[each].to(device) for each in names if each in found})

        def weights(kind: str) -> Tensors:
            apart = files.get(f"{kind} frozen")
            own, frozen = read(**files[kind]), apart and read(**apart, kind=Frozen)
            held = [name for name in names if name in own or name in (frozen or ())]
            return Vector.over(held, own.parts, frozen)

        if not needs_best:
            files = {kind: file for kind, file in files.items() if not kind.startswith("best")}
        opened = [self._open(**file) for kind, file in files.items() if kind.startswith(_MODELS)]
        state = read(**files["state"])
        progress = Progress(
            weights=weights("model"),
            best_weights=weights("best") if "best" in files else {},
            best_is_apart=files.get("best", {}).get("name", "").startswith("best-"),
            **{name: body[name] for name in ("round", "seconds", "scores", "best")},
            **{name: rebuild_tree(body[name], state, device, opened) for name in _TREES},
        )
        if self._store is not None:
            for client_id in np.flatnonzero(progress.state_versions).tolist():
                self._store.load(client_id, progress.state_versions[client_id])
        return progress, files

    def _manifest(self, server_round: int) -> Path:
        return self._folder / f"manifest-{server_round:08d}.json"


def serialise(tensors: Tensors, metadata: dict[str, str] | None = None) -> bytes:
    on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.save(on_host, metadata)


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()
