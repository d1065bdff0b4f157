"""What the LoRA methods share: finding the adapters, and changing the base."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from clients.lora import LoraLayer, has_adapters, lora_layers
from clients.protocol import Assignment, Tensors, Update, bytes_in
from clients.vector import Vector, as_vector
from clients.weights import Role, pack, pack_apart
from strategies.own_mean import OwnMeanStrategy


def require_adapters(model: nn.Module, method: str) -> None:
    if not has_adapters(model):
        raise ValueError(
            f"{method} works on LoRA adapters, and this model has none; take a model hf:NAME, or "
            "add peft's adapters to your own"
        )


class LoraStrategy(OwnMeanStrategy):
    """The base class of methods that work on each LoRA adapter's product B A."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, **options)
        require_adapters(model, type(self).__name__)
        self.layers = lora_layers(model)
        """The layers of the global network that have LoRA adapters."""
        self._layers_at = [lora_layers(each.model) for each in self.client_networks] or [
            self.layers
        ]
        self.factors = {name for layer in self.layers for name in (layer.a, layer.b)}
        """The names of the tensors A and B of all adapters."""
        if any(self.layout.roles[name] is not Role.TRAINABLE for name in self.factors):
            raise ValueError(
                "it trains and sends both factors; remove model.freeze and model.local"
            )

    @property
    def clients_have_own_models(self) -> bool:
        return False

    def layers_of(self, client_id: int) -> list[LoraLayer]:
        """Return the adapted layers of a client's network, whose scale s goes with its rank."""
        return self._layers_at[self.place_of_network(client_id)]

    def rank_of(self, client_id: int) -> int:
        return len(self.update_form(client_id)[self.layers[0].a])

    def besides_factors(self) -> Vector:
        """The global model's other tensors that train, such as a classifier's head."""
        weights = as_vector(self.weights) or pack(self.weights, self.layout)
        return weights.only(set(weights) - self.factors)


class BaseChangingStrategy(LoraStrategy):
    """The base class of methods that add a low-rank matrix to the base weights in every round.

    Δ is the sum of those matrices for one adapted layer. A client catches up by receiving the
    factors of all that was added since it last answered, or Δ itself in any layer where that is
    smaller. The count of bytes sent down follows this rule.
    """

    remembered = ("added_rank", "rank_at_client")

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, **options)
        if any(layer.change not in self.weights for layer in self.layers):
            raise ValueError("it changes the base, which needs model.global_lora merged")
        self.added_rank = 0
        """The sum of the ranks of the matrices that have been added to a layer so far."""
        self.rank_at_client = np.zeros(self.clients, np.int64)
        """What `added_rank` was in the last model that each client has trained."""

    def plan(self, server_round: int) -> list[Assignment]:
        return [
            replace(
                each, download_bytes=self.bytes_of_view(each) + self._bytes_behind(each.client_id)
            )
            for each in super().plan(server_round)
        ]

    def bytes_of_view(self, assignment: Assignment) -> int:
        return bytes_in(assignment.instruction, self.layout)

    def _bytes_behind(self, client_id: int) -> int:
        missed = self.added_rank - int(self.rank_at_client[client_id])
        shapes = (self.weights[layer.change].shape for layer in self.layers)
        return 4 * sum(min(missed * (rows + columns), rows * columns) for rows, columns in shapes)

    def summed_products(self, updates: Iterator[Update], sums: Tensors) -> Iterator[Update]:
        """Pass the updates on, adding each one's weighted s · B A to `sums` under the name of Δ."""
        for update in updates:
            self.rank_at_client[update.client_id] = self.added_rank
            for layer in self.layers_of(update.client_id):
                product = product_of(update.tensors, layer) * self.weight_of(update)
                sums[layer.change] = sums.get(layer.change, 0) + product
            yield update

    def with_base_changed(self, tensors: Tensors, steps: Tensors, rank: int) -> Tensors:
        """Return the next weights, with `tensors` put in and `steps` added to each layer's Δ.

        `rank` is the highest rank that a step can have.
        """
        self.added_rank += rank
        changes = {name: (self.weights[name] + step).float() for name, step in steps.items()}
        return pack_apart({**self.weights, **tensors, **changes}, self.layout)


def product_of(tensors: Tensors, layer: LoraLayer) -> torch.Tensor:
    """s · B A, in float64."""
    return layer.scale * tensors[layer.b].double() @ tensors[layer.a].double()
