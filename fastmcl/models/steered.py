"""Any generator, told which head to draw for, and where in that head's cluster.

An image's code is a few numbers that sum up its features. Each head has a Gaussian of codes, and an embedding.
"""

import math

import torch
from torch import Tensor, nn

from fastmcl.models.registry import Inheritance, Weights

EMBEDDING_SIZE, FIRST_EMBEDDING = 64, 0.3
EMBEDDING_GAIN = 0.3
"""At full strength a head's embedding drowns the noise, and its samples come out alike."""
LARGEST_CODE = 32
SAMPLING_SPREAD = 1.2
"""A generator's images vary less than the codes that it is asked for, so a trained one is given wider noise."""


class Steered(nn.Module):
    frequencies: Tensor
    """Each head's share of the data."""
    head_classes: Tensor
    """The class that each head's cluster lies in."""
    means: Tensor
    roots: Tensor
    """The Cholesky factor of each head's covariance."""

    def __init__(self, generator: nn.Module, heads: int, latent: int) -> None:
        """The generator's own latent is `EMBEDDING_SIZE` longer."""
        super().__init__()
        self.inner, self.code_size = generator, min(LARGEST_CODE, math.ceil(latent / 2))
        self.embeddings = nn.Embedding(heads, EMBEDDING_SIZE)
        nn.init.normal_(self.embeddings.weight, std=FIRST_EMBEDDING)
        self.register_buffer("frequencies", torch.full((heads,), 1 / heads))
        self.register_buffer("head_classes", torch.zeros(heads, dtype=torch.int64))
        self.register_buffer("means", torch.zeros(heads, self.code_size))
        self.register_buffer("roots", torch.eye(self.code_size).repeat(heads, 1, 1))

    def forward(self, noise: Tensor, heads: Tensor | None = None) -> Tensor:
        """`heads` holds int64 numbers `[N]`, or weights `[N, M]` that blend them.

        Without it the noise's last number chooses, so that each head comes as often as the data has it.
        """
        if heads is None:
            quantiles = (1 + (noise[:, -1:] / math.sqrt(2)).erf()) / 2
            heads = (quantiles > self.frequencies.cumsum(0)[:-1]).sum(1)
        # What all heads share would be a constant input, on which a generator with few heads collapses.
        centred = self.embeddings.weight - (self.frequencies[:, None] * self.embeddings.weight).sum(0)
        embeddings = _of_heads(EMBEDDING_GAIN * centred, heads).to(noise.dtype)
        noise = noise if self.training else SAMPLING_SPREAD * noise
        return self.inner(torch.cat([self.codes(noise, heads), noise[:, self.code_size :], embeddings], 1))

    def codes(self, noise: Tensor, heads: Tensor) -> Tensor:
        return _of_heads(self.means, heads) + (_of_heads(self.roots, heads) * noise[:, None, : self.code_size]).sum(2)

    def inherit(self, trained: Weights, sample: tuple[int, ...]) -> Inheritance:
        """The new data has clusters of its own, so all that belongs to the heads starts fresh."""
        own = self.inner.state_dict(prefix="inner.")
        fits = all(key in trained and trained[key].shape == tensor.shape for key, tensor in own.items())
        return Inheritance({key: trained[key] for key in own if fits}, ["layers"], [], [], is_enough=fits)


def _of_heads(table: Tensor, heads: Tensor) -> Tensor:
    return torch.tensordot(heads, table, dims=1) if heads.is_floating_point() else table.index_select(0, heads)
