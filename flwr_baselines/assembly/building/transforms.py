"""Builds a config's update transforms, its attack and its compression."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clients import Attack, Batch, Compressor, Examples, Layout, Transform
from clients.batch import for_each
from clients.examples import gather
from clients.protocol import generator
from clients.transforms.codec import Codec
from clients.transforms.flattener import Flattener
from clients.transforms.uplink import Uplink
from flwr_baselines import registry
from flwr_baselines.assembly.building.method import name_and_keys
from flwr_baselines.config import plugins
from flwr_baselines.config.fields import Named
from flwr_baselines.config.updates import AttackConfig, CompressionConfig, Updates
from flwr_baselines.errors import KeyProblem
from partitions import Partition


def build_uplink(
    config: Updates, model: nn.Module, layout: Layout, clients: int, seed: int
) -> Uplink | None:
    attacked, compressed = config.attack.is_on, config.compression.up != "none"
    if not (attacked or compressed or config.transforms):
        return None
    flattener, device = Flattener.trainable(model, layout), next(model.parameters()).device
    own = [_build(each, "transforms", {}, Transform) for each in config.transforms]
    uplink = Uplink(
        flattener, device, seed, own, codec=build_codec(config.compression, "up", flattener)
    )
    if not attacked:
        return uplink
    attackers = _attackers(config.attack, clients, seed)
    return replace(uplink, attack=build_attack(config.attack), attackers=attackers)


def build_attack(config: AttackConfig) -> Attack:
    attack: Attack = _build(
        {"name": config.name, **config.further}, "attack", registry.ATTACKS, Attack
    )
    return attack


def build_codec(config: CompressionConfig, way: str, flattener: Flattener) -> Codec | None:
    if (named := getattr(config, way)) == "none":
        return None
    compressor = _build(named, key := f"compression.{way}", registry.COMPRESSORS, Compressor)
    with plugins.blamed_on(key):
        feedback = config.error_feedback
        return Codec(compressor, flattener, None if feedback == "auto" else feedback)


def poisoned(
    uplink: Uplink, pool: Examples, partition: Partition, classes: int
) -> dict[int, Examples]:
    """Returns each attacker's poisoned training examples, stored in one separate pool."""
    if (attack := uplink.attack) is None or type(attack).poison is Attack.poison:
        return {}
    shares = {k: partition.clients[k].train for k in sorted(uplink.attackers)}
    if not (shares := {k: rows for k, rows in shares.items() if len(rows)}):
        return {}
    with plugins.blamed_on("attack"):
        batches = [
            attack.poison(_stored(pool, rows), classes, generator(uplink.seed, "poison", 0, k))
            for k, rows in shares.items()
        ]
        if [len(batch.labels) for batch in batches] != list(map(len, shares.values())):
            raise ValueError("its `poison` must give as many examples as it gets")
    rows = np.concatenate(list(shares.values()))
    own = _as_examples(batches, pool)
    own = replace(own, lengths=None if pool.lengths is None else pool.lengths[rows])
    ends = np.cumsum([len(each) for each in shares.values()])
    places = np.split(np.arange(len(rows)), ends[:-1])
    return {k: replace(own, indices=each) for k, each in zip(shares, places, strict=True)}


def triggered(uplink: Uplink, test: Examples) -> Examples | None:
    if (attack := uplink.attack) is None or type(attack).trigger is Attack.trigger:
        return None
    with plugins.blamed_on("attack"):
        batch = attack.trigger(_stored(test, np.arange(len(test))))
    if batch is None:
        return None
    return replace(_as_examples([batch], test), indices=np.arange(len(batch.labels)), lengths=None)


def _stored(pool: Examples, rows: Any) -> Batch:
    def taken(tensor: Tensor) -> Tensor:
        return gather(tensor, torch.tensor(rows, device=tensor.device)).cpu()

    return Batch(for_each(pool.inputs, taken), taken(pool.labels))


def _as_examples(batches: list[Batch], like: Examples) -> Examples:
    def joined(tensors: list[Tensor], model: Tensor) -> Tensor:
        layout = torch.channels_last if model.ndim == 4 else torch.contiguous_format
        return torch.cat(tensors).to(model.device).contiguous(memory_format=layout)

    if isinstance(like.inputs, Tensor):
        inputs: Any = joined([batch.inputs for batch in batches], like.inputs)
    else:
        inputs = {n: joined([b.inputs[n] for b in batches], t) for n, t in like.inputs.items()}
    return replace(like, inputs=inputs, labels=joined([b.labels for b in batches], like.labels))


def _attackers(config: AttackConfig, clients: int, seed: int) -> Collection[int]:
    """Draws the attackers' ids. Raising `attack.share` adds attackers and keeps the others."""
    if not (count := round(config.share * clients)):
        raise KeyProblem(
            "attack.share", f"{config.share:g} of {clients} clients rounds to no attacker"
        )
    return frozenset(generator(seed, "attackers").permutation(clients)[:count].tolist())


def _build(named: Named, key: str, ours: dict[str, str], base: type) -> Any:
    name, keys = name_and_keys(named)
    made = plugins.construct(plugins.resolve(ours.get(name, name), key), key, keys)
    if not isinstance(made, base):
        raise KeyProblem(key, f"{name} is not a subclass of clients.{base.__name__}")
    return made
