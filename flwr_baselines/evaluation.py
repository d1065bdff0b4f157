"""Scoring the global model, and the clients' personalised copies of it."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from clients.protocol import Instruction, Tensors
from clients.scoring import Tally
from flwr_baselines.assembly.experiment import Experiment
from flwr_baselines.runtimes.base import Runtime


class Evaluator:
    def __init__(self, experiment: Experiment, runtime: Runtime) -> None:
        self._experiment, self._runtime = experiment, runtime

    def score(
        self, server_round: int, weights: Tensors
    ) -> tuple[dict[str, float], dict[int, Tally]]:
        """The scores that apply, and each client's tally on its hold-out."""
        holdouts = self._runtime.score_holdouts(server_round, weights)
        scores = _named("val", Tally.total(holdouts.values()))
        if test := self._experiment.factory.test:
            logits = self._runtime.predict([weights], "test")[0]
            scores |= _named("test", Tally.of(logits, test.own_labels))
        return scores, holdouts

    def personalise(self, server_round: int, weights: Tensors) -> dict[str, Any]:
        """The mean over clients of hold-out accuracy, before and after."""
        strategy = self._experiment.strategy
        instruction = Instruction(server_round, weights, config={"personalise": True})
        assignments = [strategy.assign(k, instruction) for k in range(strategy.clients)]
        found = [
            e
            for e in self._runtime.assess(assignments).values()
            if e.keys() >= {"holdout", "personalised"}
        ]
        return {
            "before": fmean(each["holdout"].accuracy for each in found) if found else None,
            "after": fmean(each["personalised"].accuracy for each in found) if found else None,
            "clients": len(found),
        }

    def client_rows(self, holdouts: Mapping[int, Tally]) -> Iterator[dict[str, Any]]:
        """The lines of clients.jsonl."""
        experiment = self._experiment
        columns = {
            name: each.tolist() for name, each in experiment.strategy.client_records().items()
        }
        nothing, noisy = [0] * len(experiment.dataset.classes), set(experiment.noisy_clients)
        for client_id in range(experiment.strategy.clients):
            tally = holdouts.get(client_id)
            yield {
                "client": client_id,
                "train": experiment.class_counts[client_id].tolist(),
                "examples": tally.examples.tolist() if tally else nothing,
                "correct": tally.correct.tolist() if tally else nothing,
                **{name: column[client_id] for name, column in columns.items()},
                **({"noisy": client_id in noisy} if noisy else {}),
            }


def _named(split: str, tally: Tally) -> dict[str, float]:
    return {f"{split}_accuracy": tally.accuracy, f"{split}_loss": tally.loss} if tally.count else {}
