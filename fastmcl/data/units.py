"""Between stored samples (uint8 NHWC, or the user's points) and the networks' (NCHW in [-1, 1], or standard points)."""

import torch
from torch import Tensor, nn

from fastmcl.data.shapes import Shapes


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
