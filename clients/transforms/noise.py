"""The source of privacy's noise and sampling: the run's seed, or a secret in deployment."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from clients.protocol import draw_seed, generator
from clients.vector import bytes_of, send


@dataclass
class NoiseSource:
    seed: int
    secret: bytes | None = field(default=None, repr=False)
    on_device: bool = False
    """Whether a GPU draws its own noise. A secret's noise is always drawn on the host."""

    def use_secret(self, secret: bytes) -> None:
        """From now on the draws follow from the secret, which unlike the seed no peer knows."""
        self.secret = secret

    def draw_on_device(self) -> None:
        self.on_device = True

    def generator(
        self, purpose: str, server_round: int, client_id: int = 0, hides: Iterable[Tensor] = ()
    ) -> np.random.Generator:
        """Return the generator for some noise. With a secret, it also depends on `hides`.

        `hides` are the values that the noise will hide. A round that is run again on other values
        then gets other noise. With the same noise, subtracting the two results would cancel it.
        """
        if self.secret is None:
            return generator(self.seed, purpose, server_round, client_id)
        keyed = hashlib.blake2b(f"{purpose}/{server_round}/{client_id}/".encode(), key=self.secret)
        for tensor in hides:
            keyed.update(bytes_of(tensor))
        return np.random.default_rng(int.from_bytes(keyed.digest()))

    def gaussian(self, rng: np.random.Generator, like: Tensor) -> Tensor:
        """Standard normal noise in the shape of `like`, and on its device."""
        wide = like.dtype is torch.float64
        if self.on_device and self.secret is None and like.is_cuda:
            own = torch.Generator(like.device).manual_seed(draw_seed(rng))
            dtype = torch.float64 if wide else torch.float32
            return torch.randn(like.shape, generator=own, dtype=dtype, device=like.device)
        # By NumPy, since torch's generator for a CPU keeps only 32 bits of a seed.
        drawn = rng.standard_normal(tuple(like.shape), np.float64 if wide else np.float32)
        return send(torch.from_numpy(drawn), like.device)
