"""Orthogonalised gradients (Tuddenham et al., 2022), by the Newton-Schulz iteration of Muon (Jordan et al., 2024).

A few directions dominate a layer's gradient. Evening out its singular values lets the others learn as quickly.
"""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastmcl.layers.strided import IMAGE_CHANNELS

Layers = Literal["none", "hidden", "all"]

ITERATIONS = 3
LINEAR, CUBIC, QUINTIC = 3.4445, -4.7750, 2.0315
"""Each iteration maps every singular value by this polynomial, which raises small ones and keeps the rest near 1."""
LEAST_NORM = 1e-15
"""Far below Adam's epsilon, and above the gradients whose squares would underflow."""
LAUNCH_COST = 2**30
"""The multiplications that an H100 does in the few microseconds that even the smallest matrix product takes."""


def is_orthogonalised(weight: Tensor, layers: Layers) -> bool:
    """A hidden layer has more inputs and more outputs than an image has channels."""
    if layers == "none" or weight.ndim < 2:
        return False
    return layers == "all" or min(weight.shape[:2]) > IMAGE_CHANNELS


def _newton_schulz(matrix: Tensor) -> Tensor:
    """For singular values of at most 1, and no more rows than columns."""
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC), matrix, beta=LINEAR)
    return matrix


def _padded_shape(matrices: list[Tensor]) -> tuple[int, int]:
    """Tensor cores want multiples of eight."""
    rows, columns = (-(-max(matrix.shape[axis] for matrix in matrices) // 8) * 8 for axis in (0, 1))
    return rows, columns


def _cost(matrices: list[Tensor]) -> int:
    """Of one product of a batch, in multiplications."""
    rows, columns = _padded_shape(matrices)
    return LAUNCH_COST + len(matrices) * rows * rows * columns


def _batches(matrices: list[Tensor]) -> list[list[int]]:
    """The matrices' places, grouped wherever the padding costs less than the launches that it saves."""
    batches: list[list[int]] = []
    for place in sorted(range(len(matrices)), key=lambda place: tuple(matrices[place].shape)):
        last, own = [matrices[other] for other in batches[-1]] if batches else [], [matrices[place]]
        if last and _cost(last + own) <= _cost(last) + _cost(own):
            batches[-1].append(place)
        else:
            batches.append([place])
    return batches


def _newton_schulz_together(matrices: list[Tensor]) -> list[Tensor]:
    """As one batch. Rows and columns of zeros stay zero, and change nothing else."""
    if len(matrices) == 1:
        return [_newton_schulz(matrices[0])]
    rows, columns = _padded_shape(matrices)
    batch = torch.stack([pad(x, (0, columns - x.shape[1], 0, rows - x.shape[0])) for x in matrices])
    identity = torch.eye(rows, device=batch.device)
    for _ in range(ITERATIONS):
        gram = batch @ batch.mT
        # baddbmm would first copy the whole batch.
        factor = LINEAR * identity + CUBIC * gram.float() + QUINTIC * (gram @ gram).float()
        batch = factor.to(batch.dtype) @ batch
    return [even[: x.shape[0], : x.shape[1]] for even, x in zip(batch, matrices, strict=True)]


def _as_matrix(gradient: Tensor) -> Tensor:
    """In channels-last, with no copy. It lies on its side if that makes its Gram matrix smaller."""
    matrix = gradient.movedim(1, -1).flatten(1)
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


def _shaped_like(gradient: Tensor, matrix: Tensor) -> Tensor:
    upright = matrix if len(matrix) == len(gradient) else matrix.T
    return upright.reshape(gradient.movedim(1, -1).shape).movedim(-1, 1)


def orthogonalised(
    gradients: list[Tensor], weights: list[Tensor], decay: float, precision: str, batched: bool = False
) -> list[Tensor]:
    """Each gradient with even singular values, plus `decay` times its root mean square times the weight.

    Apart from the decay it keeps its norm, so a loss scale and a lazy penalty's weight mean what they did.
    With `batched`, several gradients share each matrix product.
    """
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    matrices = [_as_matrix(gradient).float() for gradient in gradients]
    norms = [matrix.norm() for matrix in matrices]
    results = list(gradients)
    for places in _batches(matrices) if batched else [[place] for place in range(len(matrices))]:
        scaled = [(matrices[place] / norms[place].clamp(min=LEAST_NORM)).to(dtype) for place in places]
        for place, even in zip(places, _newton_schulz_together(scaled), strict=True):
            gradient, weight, even = gradients[place], weights[place], even.float()
            direction = _shaped_like(gradient, even / even.norm().clamp(min=LEAST_NORM))
            result = norms[place] * direction.add(weight, alpha=decay / math.sqrt(weight.numel()))
            results[place] = torch.empty_like(gradient).copy_(result)
    return results
