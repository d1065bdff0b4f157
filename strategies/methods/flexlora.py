"""FlexLoRA (Bai et al. 2024, arXiv 2402.11505).

    D = Σ p_k s_k B_k A_k = U Σ Vᵀ
    a client of rank r gets   A = the first r rows of Vᵀ,   B = U_r Σ_r / s

FlexLoRA is for clients whose LoRA adapters have different ranks, so that their factors cannot be
averaged. The server averages the adapters' full products into a matrix D. Each client then gets the
best approximation of D that its rank can hold.

Client k returns the factors A_k and B_k, its adapter has the scale s_k, and p_k is its share of the
cohort's examples. U Σ Vᵀ is the singular value decomposition of D. U_r and Σ_r are the parts for
the r largest singular values, and s is the scale of the client that receives them.

The global model holds all of D, in an adapter with room for the ranks of a whole cohort. The base
weights never change. If D has fewer directions than a client's rank, the remaining rows of A keep
their values.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clients.protocol import Tensors, Update
from clients.vector import Vector, copy_into, frozen_in
from clients.weights import pack
from strategies.base import RoundReport
from strategies.lora import LoraStrategy
from strategies.method import Method
from strategies.own_mean import RunningMean


class FlexLora(LoraStrategy):
    """FlexLoRA, which averages adapters of any ranks and cuts the result to each rank by SVD.

    Args:
        model: A network with LoRA adapters, built with `model.global_lora: stacked`.
        **options: Passed on to `ComposedStrategy`. The weighting must be "equal" or "samples". A
            filter and a server optimiser are refused.

    Raises:
        ValueError: If the model has no adapters with room for the ranks of a whole cohort, or if a
            factor is frozen or local.
    """

    takes_unlike_networks = True
    only_reads_updates = True

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, **options)
        self._views: dict[int, Tensors] = {}
        kinds = [self.rank_of(k) for k in range(len(self.client_networks) or 1)]
        of_a_cohort = np.sort(np.resize(kinds, self.clients))[-self.clients_per_round :].sum()
        for layer in self.layers:
            (room, inputs), outputs = self.weights[layer.a].shape, len(self.weights[layer.b])
            if room < min(of_a_cohort, inputs, outputs):
                raise ValueError("FlexLoRA needs an hf: model, with model.global_lora stacked")

    def choose_views(self, server_round: int, client_ids: list[int]) -> None:
        first_of_rank = {self.rank_of(k): k for k in client_ids}
        self._views = {rank: self._first_ranks(k) for rank, k in first_of_rank.items()}

    def client_view(self, server_round: int, client_id: int) -> Tensors:
        return self._views[self.rank_of(client_id)]

    def _first_ranks(self, client_id: int) -> Tensors:
        rank, view = self.rank_of(client_id), dict(self.weights)
        for whole, own in zip(self.layers, self.layers_of(client_id), strict=True):
            view[own.a] = view[own.a][:rank]
            view[own.b] = view[own.b][:, :rank] * (whole.scale / own.scale)
        return pack(view, self.layout, frozen_in(self.weights))

    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        cohort, head = list(updates), RunningMean(self.besides_factors())
        for update in cohort:
            head.add(update.tensors, self.weight_of(update))
        new = Vector.clone_of(self.weights)
        copy_into(new, head.result())
        for place, layer in enumerate(self.layers):
            scales = [self.weight_of(u) * self.layers_of(u.client_id)[place].scale for u in cohort]
            each = zip(scales, cohort, strict=True)
            b = torch.cat([s / head.total * u.tensors[layer.b].cpu().double() for s, u in each], 1)
            a = torch.cat([update.tensors[layer.a].cpu().double() for update in cohort])
            u_sigma, v = _singular_factors(b, a)
            new[layer.a][: len(v)].copy_(v)
            new[layer.b].zero_()[:, : len(v)].copy_(u_sigma / layer.scale)
        return new


def _singular_factors(b: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """Return U Σ and Vᵀ from the SVD of the product b a, without forming that product.

    The signs are chosen so that the largest entry of each row of Vᵀ is positive.
    """
    (left, of_b), (right, of_a) = torch.linalg.qr(b), torch.linalg.qr(a.T)
    u, sigma, v = torch.linalg.svd(of_b @ of_a.T, full_matrices=False)
    v = v @ right.T
    signs = v.gather(1, v.abs().argmax(1, keepdim=True)).sign()
    return left @ u * sigma * signs.T, v * signs


METHOD = Method(
    FlexLora,
    defaults={"model.global_lora": "stacked"},
    summary="The sum of the adapters, cut to each rank by SVD",
    keys=("sampler", "weighting", "mu", "terms"),
    paper="Bai et al. 2024, arXiv 2402.11505",
)
