"""An image of any size through an image-to-image generator, in overlapping tiles."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastmcl.data.normalise import to_stored
from fastmcl.inference.generator import TrainedRun

TILE = 1024
"""Of the input. Tiles start at multiples of 32, so that strided layers meet the same pixels in each."""
MARGIN, BLEND = 32, 32
"""Where two tiles meet, each drops its margin, which the padding has disturbed, and the rest of the overlap fades."""
MOSAIC_PIECES, MOSAIC_PIECE = 5, 192


def _starts(side: int) -> range:
    overlap = 2 * MARGIN + BLEND
    return range(0, max(side - overlap, 1), TILE - overlap)


def _lay(piece: np.ndarray, canvas: np.ndarray, start: int, factor: int) -> None:
    """Along the first axis, over the piece before it."""
    canvas, margin, blend = canvas[start * factor :], MARGIN * factor, BLEND * factor
    if start:
        weights, fading = (
            ((np.arange(blend, dtype=np.float32) + 0.5) / blend)[:, None, None],
            slice(margin, margin + blend),
        )
        canvas[fading] = ((1 - weights) * canvas[fading] + weights * piece[fading]).round()
    own = margin + blend if start else 0
    canvas[own : len(piece)] = piece[own:]


def _mosaic(image: np.ndarray) -> np.ndarray:
    """Pieces from all over the image, at its own resolution."""

    def taken(side: int) -> np.ndarray:
        starts = np.linspace(0, side - MOSAIC_PIECE, MOSAIC_PIECES).astype(int)
        return np.arange(side) if side <= TILE else (starts[:, None] + np.arange(MOSAIC_PIECE)).ravel()

    return image[np.ix_(*map(taken, image.shape[:2]))]


@contextmanager
def _norms_as_they_first_find(generator: nn.Module) -> Iterator[bool]:
    """Layers that normalise each image keep the statistics of the first, or each tile would get its own colours."""
    kept: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def normalised(layer: Any, x: Tensor) -> Tensor:
        if layer not in kept:
            groups = getattr(layer, "num_groups", x.shape[1])
            variance, mean = torch.var_mean(x.unflatten(1, (groups, -1)), (0, 2, 3, 4), correction=0)
            kept[layer] = mean.repeat_interleave(x.shape[1] // groups), variance.repeat_interleave(x.shape[1] // groups)
        return nn.functional.batch_norm(x, *kept[layer], layer.weight, layer.bias, eps=layer.eps)

    layers = [layer for layer in generator.modules() if isinstance(layer, nn.GroupNorm | nn.InstanceNorm2d)]
    with ExitStack() as stack:
        for layer in layers:
            vars(layer)["forward"] = partial(normalised, layer)
            stack.callback(vars(layer).pop, "forward")
        yield bool(layers)


def translate(trained: TrainedRun, noise: np.ndarray, image: np.ndarray) -> np.ndarray:
    """From uint8 HWC to uint8 HWC. Memory holds the two images and one row of tiles."""

    def made(part: np.ndarray) -> np.ndarray:
        return to_stored(trained.generator(trained.on_device(noise[None]), *trained.encode(part[None])))[0].numpy(
            force=True
        )

    (height, width, _), factor = image.shape, trained.condition.factor
    if height <= TILE and width <= TILE:
        return made(image)
    result = np.empty((height * factor, width * factor, trained.shapes.sample[0]), np.uint8)
    with _norms_as_they_first_find(trained.generator) as has_norms:
        if has_norms:
            made(_mosaic(image))
        for top in _starts(height):
            rows = image[top : top + TILE]
            strip = np.empty_like(result[: len(rows) * factor])
            for left in _starts(width):
                _lay(made(rows[:, left : left + TILE]).swapaxes(0, 1), strip.swapaxes(0, 1), left, factor)
            _lay(strip, result, top, factor)
    return result
