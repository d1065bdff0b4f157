"""Keeps a site's own count of the rounds that it has trained, and of the ε that they spent.

A policy's limits cover all runs that use the state folder, since it is the server that names the
runs. Without a policy, a site under DP-SGD still stops at the rounds and the ε that its own config
allows for one run.
"""

import hashlib
import json
import uuid
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from clients.protocol import Instruction
from clients.transforms.budget import Budget, Exposure
from clients.vector import bytes_of, changing
from flwr_baselines.config.schema import Config
from flwr_baselines.deployment.policy import Policy, Refusal
from flwr_baselines.storage.files import write_whole


@dataclass(frozen=True)
class Entry:
    """One round of training."""

    run: str
    process: str
    sha256: str
    """The hash of everything that determines the update."""
    multiplier: float
    """The noise multiplier, or 0 without DP-SGD."""
    exposure: Exposure


_ENTRIES = TypeAdapter(list[Entry])


def digest_of(instruction: Instruction, *context: object) -> str:
    """Hashes an instruction and `context`: whatever else decides the update, fit for JSON."""
    facts = [instruction.round, instruction.config, *context]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode())
    for tensors in (changing(instruction.tensors), instruction.extras):
        for name, tensor in sorted(tensors.items()):
            digest.update(f"{name}{tensor.shape}{tensor.dtype}".encode())
            digest.update(bytes_of(tensor))
    return digest.hexdigest()


class Spending:
    def __init__(self, folder: Path, policy: Policy, config: Config) -> None:
        self._folder, self._policy, self._process = folder, policy, uuid.uuid4().hex
        self._privacy, self._own_rounds = config.privacy, config.rounds

    @property
    def is_counted(self) -> bool:
        return self._policy.is_stated or self._privacy.protects_examples

    def enter(
        self, client_id: int, run: str, sha256: str, multiplier: float, exposure: Exposure
    ) -> None:
        """Counts a round before training, or refuses it. Repeating an identical round is free."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._file(client_id).with_suffix(".lock")):
            entries = self._read(client_id)
            if any(each.sha256 == sha256 for each in entries):
                return
            entries.append(Entry(run, self._process, sha256, multiplier, exposure))
            self._require_within_policy(entries)
            if self._privacy.protects_examples:
                self._require_within_config(self._of_run(entries, run))
            write_whole(self._file(client_id), _ENTRIES.dump_json(entries), durable=True)

    def epsilon(self, client_id: int, run: str | None) -> float | None:
        """Returns the ε spent so far, as the tightest limit counts it. None without DP-SGD."""
        if not self._privacy.protects_examples:
            return None
        if self._policy.max_epsilon is not None:
            return self._spent(self._read(client_id), self._policy.delta)
        return self._spent(self._of_run(self._read(client_id), run), self._privacy.delta)

    def _require_within_policy(self, entries: list[Entry]) -> None:
        most_rounds, most = self._policy.max_rounds, self._policy.max_epsilon
        if most_rounds is not None and len(entries) > most_rounds:
            raise Refusal(f"this site has trained the {most_rounds} rounds that its policy allows")
        if most is not None and (spent := self._spent(entries, self._policy.delta)) > most:
            raise Refusal(
                f"this round would bring ε to {spent:.3g}, and this site's policy allows {most:g}"
            )

    def _require_within_config(self, entries: list[Entry]) -> None:
        if len(entries) > self._own_rounds:
            raise Refusal(
                f"this site has trained the {self._own_rounds} rounds of DP-SGD in its own config"
            )
        most = self._privacy.epsilon
        if most is not None and self._spent(entries, self._privacy.delta) > most:
            raise Refusal(f"this site has spent the privacy.epsilon of {most:g} in its own config")

    def _of_run(self, entries: list[Entry], run: str | None) -> list[Entry]:
        """Returns the entries of this run or this process.

        A server that starts a new run with a waiting site therefore gets no new budget.
        """
        return [each for each in entries if each.run == run or each.process == self._process]

    def _spent(self, entries: list[Entry], delta: float) -> float:
        budget = Budget(delta=delta, accountant=self._privacy.accountant)
        return budget.spent_in_all([(each.multiplier, each.exposure) for each in entries])

    def _file(self, client_id: int) -> Path:
        return self._folder / f"spent-{client_id}.json"

    def _read(self, client_id: int) -> list[Entry]:
        if not (file := self._file(client_id)).exists():
            return []
        try:
            return _ENTRIES.validate_json(file.read_bytes())
        except ValidationError:
            reason = "this site's count of its rounds is damaged"
            raise Refusal(reason, f"Restore {file}") from None
