"""Between stored samples (uint8 NHWC, or the user's points) and the networks' (NCHW in [-1, 1], or standard points)."""

import numpy as np
import torch
from torch import Tensor, nn

from fastmcl.data.arrays import slices
from fastmcl.data.dataset import Shapes

CENTRE_STEPS = 16


def to_network(stored: Tensor, channels_last: bool = True) -> Tensor:
    """Anything but images is left as it is."""
    if stored.ndim != 4:
        return stored
    images = stored.permute(0, 3, 1, 2)
    if not channels_last:
        images = images.clone(memory_format=torch.contiguous_format)  # `contiguous` keeps one channel's odd strides.
    return images / 127.5 - 1


def to_stored(samples: Tensor) -> Tensor:
    if samples.ndim == 2:
        return samples if samples.dtype == torch.float64 else samples.float()
    return ((samples.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()


def point_units(points: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each coordinate's centre and scale, or nothing for points that are standard already.

    The scale is the power of two nearest to the standard deviation, so dividing by it rounds nothing.
    """
    mean = sum(rows.sum(0, np.float64) for rows in slices(points)) / len(points)
    std = np.sqrt(sum(np.square(rows - mean).sum(0) for rows in slices(points)) / len(points))
    # A constant coordinate gets the least scale that float32 can tell from it, and so stays constant.
    spread = np.where(std > 0, std, np.maximum(np.abs(mean), 1) * np.finfo(np.float32).eps)
    scale = 2 ** np.rint(np.log2(spread))
    centre = np.rint(mean / scale * CENTRE_STEPS) * scale / CENTRE_STEPS
    if (scale == 1).all() and not centre.any():
        return (), ()
    return tuple(centre.tolist()), tuple(scale.tolist())


class PointUnits(nn.Module):
    """Takes standard points to the user's units, and `standardise` takes them back."""

    centre: Tensor
    scale: Tensor

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        dtype = torch.float64 if shapes.float64 else torch.float32
        self.register_buffer("centre", torch.tensor(shapes.centre, dtype=dtype), persistent=False)
        self.register_buffer("scale", torch.tensor(shapes.scale, dtype=dtype), persistent=False)

    def forward(self, points: Tensor) -> Tensor:
        return points * self.scale + self.centre

    def standardise(self, points: Tensor) -> Tensor:
        return ((points - self.centre) / self.scale).float()


class InUserUnits(nn.Module):
    """A generator of standard points, as one of the user's."""

    def __init__(self, generator: nn.Module, units: PointUnits) -> None:
        super().__init__()
        self.generator, self.units = generator, units

    def forward(self, noise: Tensor, classes: Tensor | None = None) -> Tensor:
        return self.units(self.generator(noise) if classes is None else self.generator(noise, classes))
