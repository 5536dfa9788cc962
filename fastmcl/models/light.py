"""A light generator, after FastGAN's (Liu et al., 2021): one convolution at each size."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, leaky_relu, normalize, pad

from fastmcl.layers.strided import triton_doubled
from fastmcl.layers.switched import Switched
from fastmcl.models import dcgan
from fastmcl.models.grid import GridSizes, base_grid
from fastmcl.models.registry import ModelSpec, register_model

WIDTHS = (8, 8, 4, 2, 1, 0.5, 0.25, 0.125, 0.125)
"""From the base grid up, as multiples of `model.width`."""
FEWEST_CHANNELS = 8
NORMALISED_STAGES, MODULATED_STAGES = 4, 3
MODULATION_GAIN, FIRST_NOISE = 0.25, 0.1


class _Coarse(nn.Module):
    """What follows a coarse convolution: BatchNorm, a scale and a shift by the latent, and noise."""

    noise_patterns: Tensor

    def __init__(self, channels: int, grid: tuple[int, int], latent: int, modulated: bool) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)
        self.modulation = nn.Linear(latent, 2 * channels) if modulated else None
        if self.modulation is not None:
            nn.init.zeros_(self.modulation.weight)
            nn.init.zeros_(self.modulation.bias)
        self.noise_strength = nn.Parameter(FIRST_NOISE * torch.randn(channels))
        # The noise is a mix of these by the latent, so that the latent alone decides an image.
        self.register_buffer("noise_patterns", torch.randn(latent, *grid))

    def forward(self, x: Tensor, latent: Tensor) -> Tensor:
        x = self.norm(x)
        if self.modulation is not None:
            gain, shift = (MODULATION_GAIN * self.modulation(latent))[:, :, None, None].chunk(2, 1)
            x = x * (1 + gain) + shift
        noise = (normalize(latent) @ self.noise_patterns.flatten(1)).view(-1, *x.shape[2:], 1)
        return x + (noise * self.noise_strength.to(noise.dtype)).permute(0, 3, 1, 2)


def _enlarging_weight(weight: Tensor) -> Tensor:
    """Nearest neighbours and then a 3×3 convolution are one transposed convolution, with 4/9 of the arithmetic."""
    taps = pad(weight.transpose(0, 1).flip(2, 3), (1, 1, 1, 1))
    rows = taps[:, :, 1:] + taps[:, :, :-1]
    return rows[..., 1:] + rows[..., :-1]


class Generator(Switched):
    def __init__(self, latent: int, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.rows, self.columns, doublings = base_grid(*shape[1:])
        widths = [max(FEWEST_CHANNELS, round(width * multiple)) for multiple in WIDTHS[: doublings + 1]]
        self.project = nn.Linear(latent, widths[0] * self.rows * self.columns, bias=False)
        self.convolutions = nn.ModuleList(
            nn.Conv2d(*pair, 3, 1, 1, bias=stage >= NORMALISED_STAGES) for stage, pair in enumerate(pairwise(widths), 1)
        )
        self.coarse = nn.ModuleList(
            _Coarse(channels, (self.rows << stage, self.columns << stage), latent, stage < MODULATED_STAGES)
            for stage, channels in enumerate(widths[:NORMALISED_STAGES])
        )
        self.to_image = nn.Conv2d(widths[-1], shape[0], 3, 1, 1)
        for layer in (self.project, *self.convolutions[:NORMALISED_STAGES], self.to_image):
            nn.init.normal_(layer.get_parameter("weight"), std=0.02)
        for layer in self.convolutions[NORMALISED_STAGES:]:  # Nothing normalises these, so they must keep the scale.
            nn.init.kaiming_normal_(layer.get_parameter("weight"), 0.2)

    def _enlarged(self, x: Tensor, layer: Any) -> Tensor:
        """A transposed convolution with weights of its own would leave a grid pattern."""
        if self.triton_convolution:
            return triton_doubled(x, _enlarging_weight(layer.weight), layer.bias)
        return layer(interpolate(x, scale_factor=2))

    def forward(self, noise: Tensor) -> Tensor:
        x = self.project(noise).unflatten(1, (self.rows, self.columns, -1)).permute(0, 3, 1, 2)
        for stage in range(len(self.convolutions) + 1):
            if stage > 0:
                x = self._enlarged(x, self.convolutions[stage - 1])
            x = leaky_relu(self.coarse[stage](x, noise) if stage < len(self.coarse) else x, 0.2)
        return self.to_image(x).float().tanh()


@register_model(
    "light",
    sizes=GridSizes(16, 1024),
    settings=("engine.triton_convolution", "model.spectral_norm", "train.recipe"),
    tuned=True,
    discriminator=dcgan.build_discriminator,
    inherited=("data.size", "model.width", "model.latent"),
)
def build(spec: ModelSpec) -> tuple[nn.Module, nn.Module]:
    """A task with no pretrained critic gets DCGAN's discriminator."""
    return Generator(spec.latent, spec.shape, spec.config.model.width), dcgan.build_discriminator(spec)
