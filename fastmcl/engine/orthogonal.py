"""Orthogonalised gradients (Tuddenham et al., 2022), by the Newton-Schulz iteration of Muon (Jordan et al., 2024).

A few directions dominate a layer's gradient. Evening out its singular values lets the others learn as quickly.
"""

import math
from typing import Literal

import torch
from torch import Tensor

Layers = Literal["none", "hidden", "all"]

ITERATIONS = 3
LINEAR, CUBIC, QUINTIC = 3.4445, -4.7750, 2.0315
"""Each iteration maps every singular value by this polynomial, which raises small ones and keeps the rest near 1."""
IMAGE_CHANNELS = 4
LEAST_NORM = 1e-15
"""Far below Adam's epsilon, and above the gradients whose squares would underflow."""


def is_orthogonalised(weight: Tensor, layers: Layers) -> bool:
    """A hidden layer has more inputs and more outputs than an image has channels."""
    if layers == "none" or weight.ndim < 2:
        return False
    return layers == "all" or min(weight.shape[:2]) > IMAGE_CHANNELS


def _newton_schulz(matrix: Tensor) -> Tensor:
    """For singular values of at most 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _newton_schulz(matrix.T).T  # The smaller Gram matrix.
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC), matrix, beta=LINEAR)
    return matrix


def _orthogonalised(gradient: Tensor, weight: Tensor, decay: float, dtype: torch.dtype) -> Tensor:
    rows = gradient.movedim(1, -1)  # In channels-last, a matrix with no copy.
    matrix = rows.flatten(1).float()
    norm = matrix.norm()
    even = _newton_schulz((matrix / norm.clamp(min=LEAST_NORM)).to(dtype)).float()
    direction = (even / even.norm().clamp(min=LEAST_NORM)).reshape(rows.shape).movedim(-1, 1)
    result = norm * direction.add(weight, alpha=decay / math.sqrt(weight.numel()))
    return torch.empty_like(gradient).copy_(result)


def orthogonalised(gradients: list[Tensor], weights: list[Tensor], decay: float, precision: str) -> list[Tensor]:
    """Each gradient with even singular values, plus `decay` times its root mean square times the weight.

    Apart from the decay it keeps its norm, so a loss scale and a lazy penalty's weight mean what they did.
    """
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    return [_orthogonalised(*pair, decay, dtype) for pair in zip(gradients, weights, strict=True)]
