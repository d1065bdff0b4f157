"""HeteroFL (Diao et al. 2021, arXiv 2010.01264).

    a client of width ρ gets the first ⌈ρ C⌉ of a layer's C channels
    each entry ← its mean over the clients that held it; an entry that nobody held stays

HeteroFL is for clients with different computing power. A weak client trains a narrow network, which
has only the fraction ρ of each layer's channels. The server averages each entry of the global
model's tensors over the clients whose networks contain it.

Under the masked loss, a client ignores the classes that it lacks, and does not count in the mean of
the head's rows for those classes. Batch norm is static. That is, before a model is evaluated, all
clients pass their examples through it to find its statistics. The scaler, which divides a layer's
outputs by the relative width, is built into each narrow network.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from clients.features import linear_head_of
from clients.methods.heterofl import BATCHES, CLASSES, HeteroFlClient, Masking, batch_norms
from clients.protocol import Instruction, Tensors, Update
from clients.vector import Vector, changing, copy_into, frozen_in, is_inexact
from clients.weights import pack
from strategies.base import RoundReport
from strategies.method import Method
from strategies.own_mean import OwnMeanStrategy, RunningMean
from strategies.parts import Weighting
from strategies.screening import find_odd_extra
from strategies.widths import Index, Slices

_log = logging.getLogger(__name__)

Masked = Annotated[bool, Field(description="Whether a client ignores the classes that it lacks.")]


class HeteroFl(OwnMeanStrategy):
    """HeteroFL, in which each client trains only as many channels as its width allows.

    Args:
        model: The global network, of which each of the `client_networks` is a part.
        masked_loss: Whether a client ignores the classes that it lacks.
        weighting: How much each client counts, either "equal" or "samples".
        **options: Passed on to `ComposedStrategy`. A filter and a server optimiser are refused.

    Raises:
        ValueError: If a client's network is not a part of `model`, or if the weighting is another
            one.
    """

    takes_unlike_networks = True
    only_reads_updates = True

    def __init__(
        self,
        model: nn.Module,
        *,
        masked_loss: Masked = True,
        weighting: str | Weighting = "equal",
        **options: Any,
    ) -> None:
        super().__init__(model, weighting=weighting, **options)
        self.masked_loss = masked_loss
        forms: dict[int, Tensors] = {
            place: each.start for place, each in self.distinct_networks.items()
        }
        self._slices = {
            p: Slices(self.weights, form) for p, form in (forms or {0: self.weights}).items()
        }
        self._head: list[str] = []
        with suppress(ValueError):  # Without a linear head, no rows belong to a class.
            path, head = linear_head_of(model)
            self._head = [name for name, _ in head.named_parameters(path)]
        statistics = (f"{n}.running_{kind}" for n in batch_norms(model) for kind in ("mean", "var"))
        self._statistics = [name for name in statistics if name in changing(self.weights)]
        self.polls = bool(self._statistics)
        self._views: Mapping[int, Tensors] = {}
        self._scored: tuple[Tensors | None, Mapping[int, Tensors]] = None, {}

    def kept_channels(self, server_round: int, channels: int, count: int) -> Tensor:
        """Choose the channels of a layer that a narrow client trains. By default, the first.

        Args:
            server_round: The number of the round, counted from 1.
            channels: The layer's number of channels in the global model.
            count: The layer's number of channels in the client's network.

        Returns:
            The indices of `count` channels.
        """
        return torch.arange(count)

    def client_settings(self, server_round: int) -> Masking:
        return Masking(self.masked_loss)

    def choose_views(self, server_round: int, client_ids: list[int]) -> None:
        places = set(map(self.place_of_network, client_ids))
        self._views = {place: self._part_of(self.weights, server_round, place) for place in places}

    def client_view(self, server_round: int, client_id: int) -> Tensors:
        return self._views[self.place_of_network(client_id)]

    def find_fault(self, update: Update) -> str | None:
        if (has_class := update.extras.get(CLASSES)) is not None and self._head:
            fits = has_class.ndim == 1 and len(has_class) <= len(self.weights[self._head[0]])
            if not fits or has_class.dtype is not torch.bool:
                return "its list of classes does not fit the model"
        return super().find_fault(update)

    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        new = Vector.clone_of(self.weights)
        floats = {name: t for name, t in changing(new).items() if is_inexact(t)}
        sums, counts = (Vector.of(floats).zeros(torch.float64) for _ in range(2))
        indices = {place: self._indices(server_round, place) for place in self._views}
        for update in updates:
            for name, index in indices[self.place_of_network(update.client_id)].items():
                values = update.tensors[name]
                if name in floats:
                    weight = self.weight_of(update) * self._rows_held(update, name)
                    sums[name][index] += weight * values.to(sums[name].dtype)
                    counts[name][index] += weight
                elif name not in (new.frozen or ()):
                    new[name][index] = torch.maximum(new[name][index], values)
        for name, old in floats.items():
            old.copy_(torch.where(counts[name] != 0, sums[name] / counts[name], old))
        return new

    def _rows_held(self, update: Update, name: str) -> Tensor | int:
        if name not in self._head or CLASSES not in update.extras:
            return 1
        tensor, has_class = update.tensors[name], update.extras[CLASSES]
        held = nn.functional.pad(has_class, (0, len(tensor) - len(has_class)))
        return held.double().view(-1, *[1] * (tensor.ndim - 1))

    def _indices(self, server_round: int, place: int) -> dict[str, Index]:
        return self._slices[place].indices(partial(self.kept_channels, server_round), self.device)

    def _part_of(self, model: Tensors, server_round: int, place: int) -> Tensors:
        if not any((indices := self._indices(server_round, place)).values()):
            return model
        part = {name: model[name][index] for name, index in indices.items()}
        return pack(part, self.layout, frozen_in(model))

    # Scoring

    @property
    def clients_have_own_models(self) -> bool:
        return bool(self.client_networks)

    def model_to_score(self, server_round: int) -> Tensors:
        return self._calibrated(self.about_global_model(server_round, self.weights))

    def network_models(self, server_round: int, model: Tensors) -> Mapping[int, Tensors]:
        if self._scored[0] is not model:
            parts = {p: self._part_of(model, server_round, p) for p in self.distinct_networks}
            for place, part in parts.items():
                if part is not model:
                    parts[place] = self._calibrated(Instruction(server_round, part, network=place))
            self._scored = model, parts
        return self._scored[1]

    def instruct_for_scores(self, server_round: int, model: Tensors) -> list[Instruction]:
        models = self.network_models(server_round, model) or {0: model}
        sent = {place: Instruction(server_round, each) for place, each in models.items()}
        return [sent[self.place_of_network(k)] for k in range(self.clients)]

    def _calibrated(self, about: Instruction) -> Tensors:
        """Return the model with batch-norm statistics averaged over all clients' batches."""
        if not self._statistics:
            return about.tensors
        mean = RunningMean({name: about.tensors[name] for name in self._statistics})
        shapes = {name: tuple(about.tensors[name].shape) for name in self._statistics}
        for answer in self.ask_clients(about.round, range(self.clients), about):
            extras = {n: t for n, t in answer.extras.items() if n in shapes or n == BATCHES}
            if fault := find_odd_extra(extras, shapes | {BATCHES: ()}):
                _log.warning(
                    "Client %d is left out of the statistics: %s.", answer.client_id, fault
                )
            elif (batches := int(extras[BATCHES])) > 0:
                mean.add(extras, batches)
        copy_into(calibrated := Vector.clone_of(about.tensors), mean.result())
        return calibrated


KEYS = ("masked_loss", "sampler", "weighting", "mu", "terms")
METHOD = Method(
    HeteroFl,
    HeteroFlClient,
    summary="A narrow client trains the first channels",
    keys=KEYS,
    paper="Diao et al. 2021, arXiv 2010.01264",
)
