"""A site's part in secure aggregation, with the checks that it makes on the server.

A site answers each phase once. If the identical request comes again, it gives the same answer.
"""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidTag

from clients.transforms.fixed_point import Summand
from flwr_baselines.deployment.masking import primitives
from flwr_baselines.deployment.masking.messages import (
    AskKeys,
    AskMasked,
    AskShares,
    AskUnmask,
    Attempt,
    Keys,
    PublicKeys,
    Shares,
)
from flwr_baselines.deployment.masking.primitives import SECRET_BYTES
from flwr_baselines.deployment.policy import Refusal
from flwr_baselines.storage.files import sync, write_whole
from strategies.transforms.secure_sum import SumPlan


class Masker:
    """Answers the four phases for one client in one run. All its state is in its folder."""

    def __init__(self, folder: Path, client_id: int, min_sites: int) -> None:
        self._folder, self._id, self._min_sites = folder, client_id, min_sites
        self._file = folder / "attempt.json"

    def keys(self, asked: AskKeys) -> Keys:
        plan = asked.plan
        self._require_enough(plan.weights, plan)
        if min(plan.weights.values()) < 1 or not (plan.clip is None or plan.clip > 0):
            raise Refusal("every weight and the clip of a secure sum must be positive")
        attempt = self._stored()
        if attempt is None or attempt.asked != asked:
            share_secret, mask_secret, seed = (primitives.new_secret() for _ in range(3))
            attempt = Attempt(
                asked=asked, share_secret=share_secret, mask_secret=mask_secret, seed=seed
            )
            self._store(attempt)
        bound = self._bound_to(plan.round)
        return Keys(keys=_public_keys(attempt), survivors=bound and bound["survivors"])

    def shares(self, asked: AskShares) -> Shares:
        attempt = self._attempt(asked.attempt)
        if attempt.keys is None:
            plan, keys = attempt.asked.plan, asked.keys
            self._require_enough(keys, plan)
            if keys[self._id] != _public_keys(attempt):
                raise Refusal("the server has changed this site's public keys")
            distinct = {key for own in keys.values() for key in (own.for_shares, own.for_masks)}
            if len(distinct) < 2 * len(keys):
                raise Refusal("the server has sent one public key twice")
            seeds, secrets = (
                primitives.split(secret, sorted(keys), plan.threshold)
                for secret in (attempt.seed, attempt.mask_secret)
            )
            attempt.keys, attempt.held = keys, {self._id: seeds[self._id] + secrets[self._id]}
            for peer in keys.keys() - {self._id}:
                agreed = primitives.agreed_secret(attempt.share_secret, keys[peer].for_shares)
                label = _label(attempt, sender=self._id, receiver=peer)
                attempt.sealed[peer] = primitives.seal(agreed, label, seeds[peer] + secrets[peer])
            self._store(attempt)
        elif attempt.keys != asked.keys:
            raise Refusal("the server has brought a second list of public keys")
        return Shares(by_id=attempt.sealed)

    def plan(self, asked: AskMasked, server_round: int) -> SumPlan:
        """Checks the request before the site trains, and returns the plan of the sum."""
        attempt = self._attempt(asked.attempt)
        self._opened(attempt, asked)
        if attempt.asked.plan.round != server_round:
            raise Refusal("the server has asked for keys and for training in different rounds")
        return attempt.asked.plan

    def mask(self, asked: AskMasked, summand: Summand) -> None:
        """Adds this site's own mask and its pairwise masks to `summand`, in place."""
        attempt = self._attempt(asked.attempt)
        held = self._opened(attempt, asked)
        digest = hashlib.sha256(json.dumps(sorted(held)).encode())
        for array in summand.arrays:
            digest.update(array.data)
        # Two updates under the same masks would show their difference.
        if attempt.masked_sha256 not in (None, digest.hexdigest()):
            raise Refusal("the server has asked for a second update under the same masks")
        attempt.held, attempt.masked_sha256 = held, digest.hexdigest()
        self._store(attempt)
        assert attempt.keys is not None
        primitives.apply_mask(summand, attempt.seed, adds=True)
        for peer in asked.sealed:
            agreed = primitives.agreed_secret(attempt.mask_secret, attempt.keys[peer].for_masks)
            primitives.apply_mask(summand, agreed, adds=self._id < peer)

    def unmask(self, asked: AskUnmask) -> Shares:
        attempt = self._attempt(asked.attempt)
        plan, survivors = attempt.asked.plan, sorted(asked.survivors)
        if attempt.masked_sha256 is None:
            raise Refusal("the server has asked for shares before this site's update")
        if both := set(survivors) & set(asked.dropouts):
            raise Refusal(f"the server has asked for both shares of client {min(both)}")
        if sorted([*survivors, *asked.dropouts]) != sorted(attempt.held):
            raise Refusal("the server's survivors and dropouts are not this round's clients")
        self._require_enough(survivors, plan)
        # Rounds repeat bit for bit, so two sums over different clients would show their difference.
        terms = {"survivors": survivors, "weights": [*map(list, sorted(plan.weights.items()))]}
        if self._bound_to(plan.round) not in (None, terms):
            raise Refusal(
                f"the server has brought a second list of survivors for round {plan.round}"
            )
        write_whole(self._survivors_file(plan.round), json.dumps(terms), durable=True)
        of_seeds = {owner: attempt.held[owner][:SECRET_BYTES] for owner in survivors}
        of_masks = {owner: attempt.held[owner][SECRET_BYTES:] for owner in asked.dropouts}
        return Shares(by_id=of_seeds | of_masks)

    def _opened(self, attempt: Attempt, asked: AskMasked) -> dict[int, bytes]:
        """Decrypts the peers' shares, and returns all shares that this site is to hold."""
        if attempt.keys is None or not asked.sealed.keys() <= attempt.sealed.keys():
            raise Refusal("the server has brought shares from a client that has no keys")
        held = {self._id: attempt.held[self._id]}
        self._require_enough([*held, *asked.sealed], attempt.asked.plan)
        for peer, sealed in asked.sealed.items():
            agreed = primitives.agreed_secret(attempt.share_secret, attempt.keys[peer].for_shares)
            try:
                held[peer] = primitives.unseal(agreed, _label(attempt, peer, self._id), sealed)
            except (InvalidTag, ValueError):
                raise Refusal(
                    f"the shares of client {peer} were not sealed for this site"
                ) from None
        return held

    def _require_enough(self, members: Collection[int], plan: SumPlan) -> None:
        if self._id not in members or not set(members) <= plan.weights.keys():
            raise Refusal("the server's list lacks this site, or has a client outside the cohort")
        if len(members) < (least := max(plan.threshold, self._min_sites)):
            raise Refusal(
                f"this site joins no sum of fewer than {least} sites, such as {len(members)}"
            )

    def _attempt(self, name: str) -> Attempt:
        if (attempt := self._stored()) is None or attempt.asked.attempt != name:
            raise Refusal("this site has made no keys for that secure sum")
        return attempt

    def _stored(self) -> Attempt | None:
        return Attempt.model_validate_json(self._file.read_bytes()) if self._file.exists() else None

    def _store(self, attempt: Attempt) -> None:
        if not self._folder.exists():
            self._folder.mkdir(mode=0o700, parents=True)
            sync(self._folder.parent)
        write_whole(self._file, attempt.model_dump_json(), durable=True)

    def _survivors_file(self, server_round: int) -> Path:
        return self._folder / f"survivors-{server_round}.json"

    def _bound_to(self, server_round: int) -> Any:
        file = self._survivors_file(server_round)
        return json.loads(file.read_bytes()) if file.exists() else None


def _public_keys(attempt: Attempt) -> PublicKeys:
    return PublicKeys(
        for_shares=primitives.public_key(attempt.share_secret),
        for_masks=primitives.public_key(attempt.mask_secret),
    )


def _label(attempt: Attempt, sender: int, receiver: int) -> str:
    """Returns the label that authenticates a sealed share.

    It includes the plan, so two sites that were told different plans cannot open each other's
    shares.
    """
    return f"from {sender} to {receiver} in {attempt.asked.model_dump_json()}"
