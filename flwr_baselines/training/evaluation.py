"""Scoring the global model, the clients' own models and their personalised models."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from hashlib import sha256
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from clients import InstructionTuning
from clients.protocol import FOR_SCORES, Assignment, Instruction, Tensors
from clients.scoring import Tally
from flwr_baselines.assembly.building.scores import ScorePlan, named_scores
from flwr_baselines.runtimes.base import Runtime
from flwr_baselines.storage.folder import ATTACK_SUCCESS
from strategies.server import Server

_GENERATIONS_KEPT = 100


@dataclass
class ByClient:
    """The tallies behind an evaluation's scores."""

    holdouts: dict[int, Tally] = field(default_factory=dict)
    tests: dict[int, Tally] = field(default_factory=dict)
    """The tally of each client's own model on that client's test data."""
    unseen: dict[str, Tally] = field(default_factory=dict)
    test_outputs: Tensor | None = None
    """The global model's outputs on the test set, in the task's condensed form."""


class Evaluator:
    def __init__(self, server: Server, runtime: Runtime, plan: ScorePlan) -> None:
        self._server, self._strategy = server, server.strategy
        self._runtime, self.plan = runtime, plan
        self._briefed: tuple[int, list[Instruction]] | None = None

    def score(
        self,
        server_round: int,
        weights: Tensors,
        personal: bool = True,
        tests_if: Callable[[dict[str, float]], bool] | None = None,
    ) -> tuple[dict[str, float], ByClient]:
        """The scores that apply, and each client's part in them.

        `tests_if` decides from the other scores whether the test set is worth scoring.
        """
        scores: dict[str, float] = {}
        own: dict[str, float] = {}
        by_client = ByClient()
        if self.plan.has_global_model:
            by_client.holdouts = self._runtime.score_holdouts(server_round, weights)
            scores |= self._named("val", Tally.total(by_client.holdouts.values()))
        if personal and self.plan.has_personal_scores:
            found = self._assess(server_round, weights)
            for split, name in (("holdout", "personal_val"), ("test", "personal_test")):
                tallies = {k: each[split] for k, each in found.items() if split in each}
                own |= self._named(name, Tally.total(tallies.values()))
                own |= self._by_network(name, tallies)
                if split == "holdout":
                    by_client.holdouts = by_client.holdouts or tallies
                else:
                    by_client.tests = tallies
        labels, wanted = self.plan.labels["test"], tests_if is None or tests_if(scores | own)
        if self.plan.has_global_model and len(labels) and wanted:
            by_client.test_outputs = self._runtime.predict([weights], "test")[0]
            scores |= self._test_scores(by_client.test_outputs)
            models = self._strategy.network_models(server_round, weights) if personal else {}
            for place, model in models.items():
                outputs = by_client.test_outputs
                if model is not weights:
                    outputs = self._runtime.predict([model], "test", place)[0]
                scores |= self._with_name_of(place, self._test_scores(outputs))
            if self.plan.scores_an_attack:
                said = self._runtime.predict([weights], "triggered")[0].argmax(-1)
                scores[ATTACK_SUCCESS] = float(
                    (said == self.plan.labels["triggered"]).double().mean()
                )
        if self.plan.unseen and wanted:
            by_client.unseen = self._score_unseen(weights)
            own |= self._named("unseen", Tally.total(by_client.unseen.values()))
        return scores | own, by_client

    def _test_scores(self, outputs: Tensor) -> dict[str, float]:
        labels, metrics = self.plan.labels["test"], self.plan.scoring.metrics
        (tally,) = self.plan.task.tally_examples(outputs, labels, [len(labels)], metrics)
        return self._named("test", tally)

    def _by_network(self, split: str, tallies: dict[int, Tally]) -> dict[str, float]:
        """Score each network over the clients that use it, if clients have their own models."""
        strategy, scores = self._strategy, dict[str, float]()
        if strategy.clients_have_own_models or not self.plan.has_global_model:
            for place in strategy.distinct_networks:
                own = (t for k, t in tallies.items() if strategy.place_of_network(k) == place)
                scores |= self._with_name_of(place, self._named(split, Tally.total(own)))
        return scores

    def _with_name_of(self, place: int, scores: dict[str, float]) -> dict[str, float]:
        network = self._strategy.client_networks[place].name
        return {f"{name}_{network}": value for name, value in scores.items()}

    def _score_unseen(self, weights: Tensors) -> dict[str, Tally]:
        """Tally each unseen client separately, so that its statistics come from its data alone."""
        sizes, metrics = list(self.plan.unseen.values()), self.plan.scoring.metrics
        outputs = self._runtime.predict([weights], "unseen")[0].split(sizes)
        each = zip(self.plan.unseen, outputs, self.plan.labels["unseen"].split(sizes), strict=True)
        return {
            name: self.plan.task.tally_examples(rows, labels, [len(labels)], metrics)[0]
            for name, rows, labels in each
        }

    def personalise(self, server_round: int, weights: Tensors) -> dict[str, Any]:
        """Personalise each client's model, and return the mean hold-out score before and after."""
        tallies = self._assess(server_round, weights, personalise=True).values()
        found = [each for each in tallies if each.keys() >= {"holdout", "personalised"}]
        task = self.plan.task
        pairs = [
            [task.scores_of_tally(e[when])[task.main_score] for when in ("holdout", "personalised")]
            for e in found
        ]
        pairs = [pair for pair in pairs if all(map(math.isfinite, pair))]
        before, after = map(fmean, zip(*pairs, strict=True)) if pairs else (None, None)
        return {"before": before, "after": after, "clients": len(pairs)}

    def unscored(self) -> list[int]:
        """The clients that the latest scores do not cover."""
        return self._runtime.unscored()

    def states_sha256(self) -> str | None:
        """A hash of the clients' states, which the hash of the weights does not cover."""
        versions = {k: v for k, v in enumerate(self._strategy.state_versions.tolist()) if v}
        each = self._runtime.state_hashes(versions)
        return None if None in each else sha256(str([*versions, *each]).encode()).hexdigest()

    def client_rows(
        self, by_client: ByClient, after_training: NDArray[np.int64] | None
    ) -> Iterator[dict[str, Any]]:
        """The lines of clients.jsonl."""
        records = {"train": self.plan.class_counts, **self._server.client_records()}
        if after_training is not None:
            records |= {"own_examples": after_training[:, 0], "own_correct": after_training[:, 1]}
        columns = {name: column.tolist() for name, column in records.items()}
        by_class = self.plan.task.target_kind.has_classes
        nothing, noisy = (
            [0] * (self.plan.class_counts.shape[1] if by_class else 1),
            set(self.plan.noisy_clients),
        )
        sizes = self.plan.class_counts.sum(axis=1)
        if self._strategy.sizes is not None:  # The server has no counts of a site's own data.
            sizes = np.where(sizes > 0, sizes, self._strategy.sizes)
        names, networks = self.plan.site_names, self._strategy.client_networks
        for client_id in range(self._strategy.clients):
            tally = by_client.holdouts.get(client_id)
            yield {
                "client": client_id,
                **({"name": names[client_id]} if client_id in names else {}),
                "size": int(sizes[client_id]),
                **({"network": networks[client_id % len(networks)].name} if networks else {}),
                **self._with_count("test", by_client.tests.get(client_id)),
                "examples": tally.examples.tolist() if tally else nothing,
                "correct": tally.correct.tolist() if tally else nothing,
                **({} if by_class else {"loss": tally.loss if tally and tally.count else None}),
                **{name: column[client_id] for name, column in columns.items()},
                **({"noisy": client_id in noisy} if noisy else {}),
            }
        for name, tally in by_client.unseen.items():
            yield {"client": None, "name": name, "size": 0, **self._with_count("unseen", tally)}

    def generations(self, server_round: int, by_client: ByClient) -> list[dict[str, Any]]:
        """The lines of generations.jsonl: the first test examples, with the model's answers."""
        task, test = self.plan.task, self.plan.splits["test"]
        if not isinstance(task, InstructionTuning) or by_client.test_outputs is None:
            return []
        answers = task.generated_texts(by_client.test_outputs[:_GENERATIONS_KEPT])
        inputs, labels = test.inputs[: len(answers)], test.labels[: len(answers)]
        each = zip(task.prompts(inputs, labels), task.references(labels), answers, strict=True)
        return [
            {
                "round": server_round,
                "prompt": task.decode(prompt),
                "response": wanted,
                "generated": said,
            }
            for prompt, wanted, said in each
        ]

    def _with_count(self, split: str, tally: Tally | None) -> dict[str, float]:
        return {f"{split}_examples": tally.count, **self._named(split, tally)} if tally else {}

    def own_model_assignments(self, server_round: int, weights: Tensors) -> list[Assignment]:
        """For each client, the assignment from which it builds its own model.

        The instructions of the latest evaluation are reused if they are from this round.
        """
        if self._briefed is None or self._briefed[0] != server_round:
            self._brief(server_round, weights)
        assert self._briefed is not None
        return [self._strategy.assign(k, each) for k, each in enumerate(self._briefed[1])]

    def _brief(self, server_round: int, weights: Tensors) -> list[Instruction]:
        self._briefed = server_round, self._strategy.instruct_for_scores(server_round, weights)
        return self._briefed[1]

    def _assess(
        self, server_round: int, weights: Tensors, **asked: bool
    ) -> dict[int, dict[str, Tally]]:
        """Score each client's own model.

        Clients that share one instruction object still share one after the scoring keys are added.
        """
        given, sent = self._brief(server_round, weights), {}
        for key, each in {id(instruction): instruction for instruction in given}.items():
            config = {FOR_SCORES + name: value for name, value in each.config.items()}
            sent[key] = replace(each, config={"own": True, **asked, **config})
        assignments = [self._strategy.assign(k, sent[id(each)]) for k, each in enumerate(given)]
        return self._runtime.assess(assignments)

    def _named(self, split: str, tally: Tally) -> dict[str, float]:
        return named_scores(split, tally, self.plan.task, self.plan.scoring.metrics)
