"""Spectral normalisation of weights that have not been through its power iteration, such as a moving average's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm


class NormalisedWeight(NamedTuple):
    """A layer divides its weight by uᵀ · matrix · v."""

    matrix: Tensor
    u: Tensor
    v: Tensor

    @property
    def divisor(self) -> Tensor:
        return self.u @ self.matrix @ self.v


def normalised_weights(network: nn.Module) -> Iterator[NormalisedWeight]:
    """Those of either of PyTorch's two `spectral_norm` functions."""
    layer: Any
    for layer in network.modules():
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                weight, u, v = (getattr(layer, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
                yield NormalisedWeight(hook.reshape_weight_to_matrix(weight), u, v)
        if isinstance(layer, ParametrizationList) and any(isinstance(step, _SpectralNorm) for step in layer):
            inputs: list[Tensor] = [*layer.parameters(recurse=False)] or [*layer.buffers(recurse=False)]
            for step in layer:
                if isinstance(step, _SpectralNorm) and inputs[0].ndim > 1:
                    yield NormalisedWeight(step._reshape_weight_to_matrix(inputs[0]), step._u, step._v)
                inputs = [step.forward(*inputs)] if step is not layer[-1] else []


def _leading_vectors(matrix: Tensor) -> tuple[Tensor, Tensor]:
    if matrix.shape[0] > matrix.shape[1]:
        v, u = _leading_vectors(matrix.T)  # The smaller Gram matrix.
        return u, v
    u = torch.linalg.eigh(matrix @ matrix.T).eigenvectors[:, -1]
    return u, normalize(u @ matrix, dim=0)


@torch.no_grad()
def renormalise(network: nn.Module) -> None:
    """Set each u and v to the leading singular vectors of the weight as it stands.

    Averaged, they are shorter than 1 and belong to no weight, so the layer would divide by too little.
    """
    for weight in normalised_weights(network):
        if weight.matrix.isfinite().all():  # A diverged run is reported by whoever reads its tensors.
            u, v = _leading_vectors(weight.matrix.cpu().double())
            weight.u.copy_(u)
            weight.v.copy_(v)
