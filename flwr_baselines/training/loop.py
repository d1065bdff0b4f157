"""The server's loop over rounds, which every runtime shares."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import numpy as np
from flwr.server import History, SimpleClientManager
from flwr.server import Server as FlowerServer

from clients.protocol import Tensors
from flwr_baselines.assembly.building.numerics import Determinism
from flwr_baselines.errors import Diverged, RunError
from flwr_baselines.runtimes.base import Absence, Runtime
from flwr_baselines.storage.checkpoints import Checkpoints, Progress
from flwr_baselines.storage.files import to_json, write_whole
from flwr_baselines.storage.folder import (
    ATTACK_SUCCESS,
    BYTES_TO_SCORE,
    SCORES,
    RunFolder,
    with_scores,
)
from flwr_baselines.storage.retention import StateRetention
from flwr_baselines.storage.trees import copy_tree
from flwr_baselines.training.evaluation import Evaluator
from flwr_baselines.training.link import ClientLink
from flwr_baselines.training.profile import Profile
from flwr_baselines.training.request import Listener
from strategies import RoundReport, TensorStrategy
from strategies.round import Outcome, run_round
from strategies.screening import NotFinite, first_not_finite
from strategies.server import Server
from strategies.transforms.secure_sum import LeftOver, Skipped

_log = logging.getLogger(__name__)

_RESERVED = ("round", "clients", "seconds", "bytes_", "kept", "failed", *SCORES)


class RoundLoop(FlowerServer):
    """The loop over rounds, in place of Flower's.

    Flower's loop starts at round 1, sends instructions one client at a time, and keeps every result
    in memory. This loop can start from a checkpoint, hands whole cohorts to the runtime, and
    averages updates as they arrive.
    """

    strategy: TensorStrategy

    def __init__(
        self,
        server: Server,
        runtime: Runtime,
        evaluator: Evaluator,
        folder: RunFolder,
        checkpoints: Checkpoints,
        listeners: Sequence[Listener],
        determinism: Determinism,
        keep_model: Callable[[int, Tensors], None] | None = None,
    ) -> None:
        """`keep_model` is given each round's number and weights, before the round is logged."""
        super().__init__(client_manager=SimpleClientManager(), strategy=server.strategy)
        self.server = server
        self._evaluator, self._plan = evaluator, evaluator.plan
        self._runtime, self._folder, self._checkpoints = runtime, folder, checkpoints
        self._listeners, self.determinism = listeners, determinism
        self._keep_model = keep_model
        self.profile = Profile()
        self._line: dict[str, Any] = {}
        self._result: Progress | None = None
        self._link = ClientLink(server, runtime, self._plan, self.profile)
        self._states = StateRetention(checkpoints, runtime.keep_states)

    def start_from(self, saved: Progress | None) -> None:
        self._link.start(self._folder.path)
        if saved is None:
            shape = self.strategy.clients, 2, self._plan.class_counts.shape[1]
            own = np.zeros(shape, np.int64) if self._plan.config.after_training else None
            state = copy_tree(self.server.state_dict())
            saved = Progress(0, self.strategy.weights, state, after_training=own)
        self._go_back_to(saved)
        self.progress = replace(saved, weights=self.strategy.weights)
        """The last round that is complete: what an interrupted run saves."""

    def fit(self, num_rounds: int, timeout: float | None) -> tuple[History, float]:
        """Run the rounds that remain. Metrics go to the run folder, so the history stays empty."""
        origin = time.monotonic() - self.progress.seconds
        try:
            self._checkpoints.save(self.progress)
            self._checkpoints.wait()
            for server_round in range(self.progress.round + 1, num_rounds + 1):
                if self._patience_spent(self.progress):
                    break
                self.determinism.attempt(
                    partial(self.fit_round, server_round, timeout),
                    undo=partial(self._go_back_to, self.progress),
                )
                with self.profile.phase("evaluation"):
                    progress = self._evaluated_if_due(self._snapshot())
                    if server_round == num_rounds or self._patience_spent(progress):
                        self._result = self._evaluated_as_last(progress)
                with self.profile.phase("log and checkpoint"):
                    self._complete_round(replace(progress, seconds=time.monotonic() - origin))
                    self._checkpoints.save_if_due(self.progress)
                    self._states.release(self.strategy.cohort, self.progress)
                self.profile.rounds += 1
        finally:
            # This also runs after an interrupt or an error. Only the unfinished round is lost.
            self._folder.rewind(self.progress.round)
            self._checkpoints.save(self.progress)
            self._checkpoints.wait()
            self._states.release([], self.progress)
        return History(), self.progress.seconds

    def fit_round(self, server_round: int, timeout: float | None) -> None:
        """Run one round. Repeat it if too few clients answer and absent clients come back."""
        first_try = time.monotonic()
        while True:
            started = time.monotonic()
            self._link.take_bytes()
            with self.profile.phase("sampling"):
                outcome = run_round(self.server, self._link, server_round)
            report, arrivals = outcome.report, outcome.arrivals
            needed = min(self._runtime.min_answers, len(arrivals.due) or len(report.failed))
            absent = [each.client_id for each in report.failed if isinstance(each, Absence)]
            if len(report.answered) >= needed or (arrivals.may_fail and not absent):
                break
            if any(isinstance(each, Skipped) for each in report.failed):
                break
            if not (absent and self._runtime.await_return(absent, first_try)):
                raise _too_few_answers(server_round, report, needed)
            self._go_back_to(self.progress)
        for f in report.failed:
            _log.warning("Round %d: client %d is left out: %s.", server_round, *astuple(f))
        if culprit := first_not_finite(self.strategy.weights, self.progress.weights):
            raise _diverged(server_round, f"the global {culprit} is not finite")
        for client_id, tally in self._link.take_tallies().items():
            if (table := self._after_training) is not None and tally.shape == table.shape[1:]:
                table[client_id] = tally.cpu().long().numpy()
        self._line = self._line_of(server_round, outcome, time.monotonic() - started)

    def _line_of(self, server_round: int, outcome: Outcome, seconds: float) -> dict[str, Any]:
        """The round's line of metrics, without its scores."""
        report, noted = outcome.report, outcome.arrivals.noted | outcome.privacy
        taken = {*noted, ATTACK_SUCCESS} if self._plan.scores_an_attack else set(noted)
        received, asked_down = self._link.take_bytes()
        sent = asked_down + outcome.bytes_down
        bytes_up, bytes_down = self.strategy.bytes_on_links(report, received, sent)
        line = {
            "round": server_round,
            "clients": list(self.strategy.cohort),
            **{
                f"logged_{name}" if name.startswith(_RESERVED) or name in taken else name: value
                for name, value in report.logs.items()
            },
            **noted,
            "seconds": seconds,
            "bytes_up": bytes_up,
            "bytes_down": bytes_down,
        }
        if report.kept is not None:
            line["kept"] = report.kept
        if report.failed:
            line["failed"] = [failure.client_id for failure in report.failed]
        return line

    def time_per_round(self) -> dict[str, float]:
        """The mean seconds per round in each phase, over the rounds that this call has run.

        The workers' training overlaps with the server's phases.
        """
        seconds = {**self.profile.seconds, "a worker's training": self._runtime.training_seconds}
        return {
            name: total / max(self.profile.rounds, 1) for name, total in seconds.items() if total
        }

    def _go_back_to(self, progress: Progress) -> None:
        self._after_training = copy_tree(progress.after_training)
        self._link.go_back_to(progress)

    def result(self) -> Progress:
        """The last round with all its scores. metrics.jsonl is brought up to date with them."""
        # The last round comes from a checkpoint, and may not have had a final evaluation.
        if self._result is None:
            self._result = self._evaluated(self.progress, last=True)
            self._folder.set_last_scores(self._result.scores, self._plan.scores_an_attack)
        return replace(self._result, seconds=self.progress.seconds)

    def _snapshot(self) -> Progress:
        return replace(
            self.progress,
            round=self._line["round"],
            weights=self.strategy.weights,
            strategy=copy_tree(self.server.state_dict()),
            after_training=copy_tree(self._after_training),
            scores={},
            scored=None,
        )

    def _evaluated_if_due(self, progress: Progress) -> Progress:
        every = self._plan.config.every
        return (
            self._evaluated(progress, False) if every and not progress.round % every else progress
        )

    def _evaluated_as_last(self, progress: Progress) -> Progress:
        is_best = progress.best is not None and progress.best["round"] == progress.round
        whole = progress.scores and (is_best or self._plan.config.test == "every")
        return progress if whole else self._evaluated(progress, last=True)

    def _evaluated(self, progress: Progress, last: bool) -> Progress:
        return self.determinism.attempt(partial(self._with_scores, progress, last))

    def _with_scores(self, progress: Progress, last: bool) -> Progress:
        is_best = partial(self._plan.selection.improves, best=progress.best)
        always = last or self._plan.config.test == "every"
        model, spent = (progress.scored, {}) if progress.scored else self._model_to_score(progress)
        scores, by_client = self._evaluator.score(
            progress.round, model, tests_if=None if always else is_best
        )
        rows = self._evaluator.client_rows(by_client, self._after_training)
        write_whole(self._folder.clients_file, "".join(map(to_json, rows)))
        if generations := self._evaluator.generations(progress.round, by_client):
            write_whole(self._folder.generations_file, "".join(map(to_json, generations)))
        if is_best(scores := scores | spent | progress.scores):
            best, apart = {"round": progress.round, **scores}, model is not progress.weights
            progress = replace(progress, best=best, best_weights=model, best_is_apart=apart)
        return replace(progress, scores=scores, scored=model)

    def _model_to_score(self, progress: Progress) -> tuple[Tensors, dict[str, int]]:
        """The model to evaluate, and the bytes that were sent to make it, if any.

        The strategy must be in its state from the end of the round `progress.round`.
        """
        self._link.take_bytes()
        model = self.strategy.model_to_score(progress.round)
        if model is self.strategy.weights:
            model = progress.weights
        elif culprit := first_not_finite(model, progress.weights):
            raise _diverged(progress.round, f"the {culprit} of the model to score is not finite")
        spent = zip(BYTES_TO_SCORE.values(), self._link.take_bytes(), strict=True)
        return model, {name: count for name, count in spent if count}

    def _patience_spent(self, progress: Progress) -> bool:
        evaluation = self._plan.config
        if not (evaluation.patience and progress.best and progress.scores):
            return False
        waited: int = progress.round - progress.best["round"]
        return waited >= evaluation.patience * evaluation.every

    def _complete_round(self, progress: Progress) -> None:
        line = with_scores(self._line, (self._result or progress).scores)
        if self._keep_model is not None:
            self._keep_model(progress.round, progress.weights)
        self._folder.log_round(line)
        self.progress = progress
        for listener in self._listeners:
            listener(line)


def last_logged(metrics: list[dict[str, Any]]) -> dict[str, float]:
    """The latest value of everything that the clients or the strategy have logged."""
    latest = {k: v for line in metrics for k, v in line.items() if not k.startswith(_RESERVED)}
    return {name: value for name, value in latest.items() if not isinstance(value, list)}


def _diverged(server_round: int, problem: str) -> Diverged:
    error = Diverged(
        f"round {server_round}: {problem}. If training has diverged, lower client.lr or "
        "strategy.lr, or set client.clip_norm"
    )
    error.round = server_round
    return error


def _too_few_answers(server_round: int, report: RoundReport, needed: int) -> RunError:
    first = report.failed[0]
    outcome = "every client failed"
    if report.answered:
        outcome = f"{len(report.answered)} clients answered, where {needed} are needed"
    elif isinstance(last := report.failed[-1], LeftOver):
        outcome = last.reason
    problem = f"{outcome}; client {first.client_id}: {first.reason}"
    if isinstance(first.reason, NotFinite):
        return _diverged(server_round, problem)
    if isinstance(first, Absence):
        problem += ". Once they are back, repeat the command with --resume"
    return RunError(f"round {server_round}: {problem}")
