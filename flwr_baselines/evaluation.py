"""Scoring the global model, and the clients' own and personalised ones."""

import math
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.protocol import Instruction, Tensors
from clients.scoring import Tally
from flwr_baselines.assembly.experiment import Experiment
from flwr_baselines.runtimes.base import Runtime


class Evaluator:
    def __init__(self, experiment: Experiment, runtime: Runtime) -> None:
        self._experiment, self._runtime = experiment, runtime
        self._metrics = experiment.factory.scoring.metrics

    def score(
        self, server_round: int, weights: Tensors, personal: bool = True
    ) -> tuple[dict[str, float], dict[int, Tally]]:
        """The scores that apply, and each client's tally on its hold-out."""
        experiment = self._experiment
        scores: dict[str, float] = {}
        holdouts: dict[int, Tally] = {}
        if experiment.has_global_model:
            holdouts = self._runtime.score_holdouts(server_round, weights)
            scores |= self._named("val", Tally.total(holdouts.values()))
            if test := experiment.factory.test:
                logits = self._runtime.predict([weights], "test")[0]
                scores |= self._named("test", Tally.of(logits, test.own_labels, self._metrics))
        if personal and experiment.has_personal_scores:
            found = self._assess(Instruction(server_round, weights, config={"own": True}))
            for split, name in (("holdout", "personal_val"), ("test", "personal_test")):
                tallies = {k: each[split] for k, each in found.items() if split in each}
                scores |= self._named(name, Tally.total(tallies.values()))
                if split == "holdout":
                    holdouts = holdouts or tallies
        return scores, holdouts

    def personalise(self, server_round: int, weights: Tensors) -> dict[str, Any]:
        """The mean over clients of hold-out accuracy, before and after."""
        instruction = Instruction(server_round, weights, config={"own": True, "personalise": True})
        found = [
            e for e in self._assess(instruction).values() if e.keys() >= {"holdout", "personalised"}
        ]
        return {
            "before": fmean(each["holdout"].accuracy for each in found) if found else None,
            "after": fmean(each["personalised"].accuracy for each in found) if found else None,
            "clients": len(found),
        }

    def client_rows(
        self, holdouts: Mapping[int, Tally], after_training: NDArray[np.int64] | None
    ) -> Iterator[dict[str, Any]]:
        """The lines of clients.jsonl."""
        experiment = self._experiment
        records = {"train": experiment.class_counts, **experiment.strategy.client_records()}
        if after_training is not None:
            records |= {"own_examples": after_training[:, 0], "own_correct": after_training[:, 1]}
        columns = {name: column.tolist() for name, column in records.items()}
        nothing, noisy = [0] * len(experiment.dataset.classes), set(experiment.noisy_clients)
        for client_id in range(experiment.strategy.clients):
            tally = holdouts.get(client_id)
            yield {
                "client": client_id,
                "examples": tally.examples.tolist() if tally else nothing,
                "correct": tally.correct.tolist() if tally else nothing,
                **{name: column[client_id] for name, column in columns.items()},
                **({"noisy": client_id in noisy} if noisy else {}),
            }

    def _assess(self, instruction: Instruction) -> dict[int, dict[str, Tally]]:
        strategy = self._experiment.strategy
        return self._runtime.assess(
            [strategy.assign(k, instruction) for k in range(strategy.clients)]
        )

    def _named(self, split: str, tally: Tally) -> dict[str, float]:
        if not tally.count:
            return {}
        scores = {"accuracy": tally.accuracy, "loss": tally.loss}
        scores |= {m.name: float(m.value(tally.statistics[m.name])) for m in self._metrics}
        return {f"{split}_{name}": v for name, v in scores.items() if math.isfinite(v)}
