"""The server's part in secure aggregation: it carries the messages, and removes the masks."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from pydantic import BaseModel, ValidationError

from clients.protocol import Failure, Update
from clients.transforms.fixed_point import Summand
from flwr_baselines.deployment.masking import primitives
from flwr_baselines.deployment.masking.messages import (
    MASKED,
    AskKeys,
    AskMasked,
    AskShares,
    AskUnmask,
    Keys,
    PublicKeys,
    Request,
    Shares,
)
from strategies.transforms.secure_sum import SecureSum, Skipped

T = TypeVar("T", bound=BaseModel)


class Sites(NamedTuple):
    """How the server reaches the sites. Each function sends its requests at once, in parallel."""

    ask: Callable[[Mapping[int, Request]], Iterator[tuple[int, str | Failure]]]
    train: Callable[[Mapping[int, Request]], Iterator[Update | Failure]]


class MaskedSum:
    """Runs one attempt at one round's secure sum."""

    def __init__(self, total: SecureSum, sites: Sites) -> None:
        self._sum, self._plan, self._sites = total, total.plan, sites
        self._attempt = uuid.uuid4().hex
        self._failed: dict[int, Failure] = {}

    def run(self) -> list[Update | Failure]:
        """Runs the four phases to fill the total. Returns a reply without tensors per client."""
        plan, attempt = self._plan, self._attempt
        answers = self._ask(dict.fromkeys(plan.weights, AskKeys(attempt=attempt, plan=plan)), Keys)
        keys = {k: answer.keys for k, answer in answers.items()}
        earlier = Counter(tuple(each.survivors) for each in answers.values() if each.survivors)
        bound = list(earlier.most_common(1)[0][0]) if earlier else None
        for k in keys.keys() - set(bound or keys):
            self._failed[k] = Failure(k, "it was not in this round's sum the first time")
            del keys[k]

        sealed = self._shares(keys) if len(keys) >= plan.threshold else {}
        updates = self._masked_updates(sealed) if len(sealed) >= plan.threshold else {}
        if bound is not None and sorted(updates) != bound:
            return self._skipped("not all clients of its first attempt have answered")
        if len(updates) >= plan.threshold and not self._unmask(
            keys, sorted(sealed), sorted(updates)
        ):
            return self._skipped("too few sites have helped to remove the masks")
        # A client that did nothing wrong, but whose peers dropped out, counts as left over.
        receipts = (self._failed.get(k) or updates.get(k, Update(k, {}, 0)) for k in plan.weights)
        return self._sum.concluded(list(receipts))

    def _shares(self, keys: dict[int, PublicKeys]) -> dict[int, dict[int, bytes]]:
        """Collects the encrypted shares, by sender and then by receiver."""
        answers = self._ask(
            dict.fromkeys(keys, AskShares(attempt=self._attempt, keys=keys)), Shares
        )
        for k in [k for k, answer in answers.items() if answer.by_id.keys() != keys.keys() - {k}]:
            self._failed[k] = Failure(k, "it has not sent shares for all of its peers")
            del answers[k]
        return {k: answer.by_id for k, answer in answers.items()}

    def _masked_updates(self, sealed: dict[int, dict[int, bytes]]) -> dict[int, Update]:
        requests = {
            k: AskMasked(
                attempt=self._attempt,
                sealed={sender: own[k] for sender, own in sealed.items() if sender != k},
            )
            for k in sealed
        }
        wanted = [torch.from_numpy(array) for array in self._sum.total.arrays]
        form = {name: (each.shape, each.dtype) for name, each in zip(MASKED, wanted, strict=True)}
        updates = {}
        for reply in self._sites.train(requests):
            k = reply.client_id
            if isinstance(reply, Failure):
                self._failed[k] = reply
            elif reply.examples < 1 or form != {
                n: (t.shape, t.dtype) for n, t in reply.extras.items()
            }:
                self._failed[k] = Failure(k, "its masked update has the wrong form")
            else:
                self._sum.total.add(Summand(*(reply.extras[name].numpy() for name in MASKED)))
                updates[k] = replace(reply, extras={})
        return updates

    def _unmask(self, keys: dict[int, PublicKeys], peers: list[int], survivors: list[int]) -> bool:
        """Removes the masks from the total, and returns whether that succeeded.

        A survivor that drops out during this phase stays in the sum.
        """
        dropouts, threshold = [k for k in peers if k not in survivors], self._plan.threshold
        request = AskUnmask(attempt=self._attempt, survivors=survivors, dropouts=dropouts)
        failed_before = dict(self._failed)
        answers = self._ask(dict.fromkeys(survivors, request), Shares)
        form = dict.fromkeys(peers, primitives.SECRET_BYTES)
        helpers = {
            k: answer.by_id
            for k, answer in answers.items()
            if {owner: len(share) for owner, share in answer.by_id.items()} == form
        }
        if len(helpers) < threshold:
            return False
        self._failed = failed_before
        for owner in peers:
            shares = {k: own[owner] for k, own in helpers.items()}
            secret = primitives.combine(shares, sorted(keys), threshold)
            if owner in survivors:
                primitives.apply_mask(self._sum.total, secret, adds=False)
                continue
            if primitives.public_key(secret) != keys[owner].for_masks:
                return False
            for survivor in survivors:
                agreed = primitives.agreed_secret(secret, keys[survivor].for_masks)
                primitives.apply_mask(self._sum.total, agreed, adds=owner < survivor)
        return True

    def _ask(self, requests: Mapping[int, Request], kind: type[T]) -> dict[int, T]:
        answers = {}
        for k, reply in self._sites.ask(requests):
            if isinstance(reply, Failure):
                self._failed[k] = reply
                continue
            try:
                answers[k] = kind.model_validate_json(reply)
            except ValidationError:
                self._failed[k] = Failure(k, "its part in secure aggregation cannot be read")
        return answers

    def _skipped(self, cause: str) -> list[Update | Failure]:
        """Marks every client as skipped, adding a client's own failure to its reason."""
        reasons = {k: f"; {failure.reason}" for k, failure in self._failed.items()}
        skipped = f"the round is skipped, since {cause}"
        return [Skipped(k, skipped + reasons.get(k, "")) for k in self._plan.weights]
