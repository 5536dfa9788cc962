"""StyleGAN2's mapping network and skip generator."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, hardtanh, rms_norm

from fastmcl.layers.low_pass import LowPass
from fastmcl.layers.switched import Switched
from fastmcl.models.registry import Inheritance, Weights
from fastmcl.models.stylegan2.equalised import Linear, activate
from fastmcl.models.stylegan2.modulated import ModulatedConv, Modulation, modulations, per_channel
from fastmcl.models.stylegan2.settings import (
    DEFAULT_SETTINGS,
    Grid,
    StyleGan2Settings,
    generator_widths,
    mapping_widths,
    resolutions,
)
from fastmcl.models.stylegan2.transfer import inherit_generator

MAPPING_LR_MULTIPLIER = 0.01
W_AVG_SAMPLES = 4096
FEWEST_W_AVG_SAMPLES = 256
"""For each of many classes."""


class _StyledLayer(nn.Module):
    fixed_noise: Tensor

    def __init__(self, latent: int, inputs: int, outputs: int, grid: Grid, clamp: float, up: bool) -> None:
        super().__init__()
        self.conv, self.clamp = ModulatedConv(latent, inputs, outputs, 3, demodulate=True, up=up), clamp
        self.noise_strength, self.bias = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(outputs))
        self.register_buffer("fixed_noise", torch.randn(grid))

    def forward(self, x: Tensor, modulation: Modulation, fresh_noise: bool) -> Tensor:
        x = self.conv(x, modulation)
        noise = (
            torch.randn(x.shape[0], 1, *x.shape[2:], dtype=self.bias.dtype, device=x.device)
            if fresh_noise
            else self.fixed_noise
        )
        return activate(x + (noise * self.noise_strength).to(x.dtype) + per_channel(self.bias, x), clamp=self.clamp)


class _Stage(nn.Module):
    """One resolution's synthesis layers, and its ToRGB layer, `to_image`."""

    def __init__(
        self, latent: int, inputs: int | None, widths: tuple[int, int], grid: Grid, channels: int, clamp: float
    ) -> None:
        super().__init__()
        first = [] if inputs is None else [_StyledLayer(latent, inputs, widths[0], grid, clamp, up=True)]
        self.layers = nn.ModuleList([*first, _StyledLayer(latent, *widths, grid, clamp, up=False)])
        self.to_image = ModulatedConv(latent, widths[1], channels, 1, demodulate=False)
        self.bias, self.clamp = nn.Parameter(torch.zeros(channels)), clamp

    def forward(
        self, x: Tensor, of_layers: list[Modulation], of_image: Modulation, fresh_noise: bool
    ) -> tuple[Tensor, Tensor]:
        for layer, modulation in zip(self.layers, of_layers, strict=False):
            x = layer(x, modulation, fresh_noise)
        image = self.to_image(x, of_image) + self.bias[:, None, None]
        return x, hardtanh(image, -self.clamp, self.clamp) if self.clamp else image


class Generator(Switched):
    w_avg: Tensor
    """The mean style, or a row for each class. `truncate` measures it."""

    def __init__(
        self,
        latent: int,
        channels: int,
        widths: dict[int, int],
        depth: int,
        mixing: float,
        grid: Grid = (4, 4),
        classes: int = 0,
        settings: StyleGan2Settings = DEFAULT_SETTINGS,
    ) -> None:
        super().__init__()
        self.latent, self.mixing, self.truncation_psi, self.resolutions = latent, mixing, 1.0, list(widths)
        code = latent if settings.class_code_size == "auto" else settings.class_code_size
        self.class_codes = nn.Parameter(torch.randn(classes, code)) if classes else None
        sizes = [latent + (code if classes else 0), *mapping_widths(latent, depth, settings)]
        self.mapping = nn.ModuleList(Linear(*pair, MAPPING_LR_MULTIPLIER) for pair in pairwise(sizes))
        style, pairs, clamp = sizes[-1], list(generator_widths(widths, settings).values()), settings.conv_clamp
        self.constant = nn.Parameter(torch.randn(1, pairs[0][0], *grid))
        inputs = [None, *(outputs for _, outputs in pairs)]
        self.stages = nn.ModuleList(
            _Stage(style, inputs[index], pair, (grid[0] << index, grid[1] << index), channels, clamp)
            for index, pair in enumerate(pairs)
        )
        self.num_ws = 2 * len(widths)  # A stage's output shares its style with the next stage's first layer.
        self.upsample = LowPass(channels, padding=1, gain=4.0, stride=2, transposed=True)
        self.activation = nn.Identity()
        self.register_buffer("w_avg", torch.zeros((classes, style) if classes else style), persistent=False)

    def forward(self, noise: Tensor, classes: Tensor | None = None, *, fresh_noise: bool = False) -> Tensor:
        """In eval mode the layers' noise inputs are fixed, unless `fresh_noise` asks for random ones."""
        images = self.synthesise(self.styles(noise, classes), fresh_noise or self.training)
        # The last layer is linear. Training sees it unclamped, so that an overshoot keeps its gradient.
        return images if self.training else images.clamp(-1, 1)

    def pre_activation(self, noise: Tensor, classes: Tensor | None = None) -> Tensor:
        return self(noise, classes)

    def inherit(self, trained: Weights, sample: tuple[int, ...]) -> Inheritance:
        return inherit_generator(self.state_dict(), self.resolutions, trained, resolutions(*sample[1:]))

    @torch.no_grad()
    def truncate(self, psi: float) -> None:
        """The truncation trick: from now on move every style towards `w_avg`. 1 leaves it; 0 gives the mean image."""
        noise = torch.randn(W_AVG_SAMPLES, self.latent, generator=torch.Generator().manual_seed(0)).to(self.w_avg)
        if self.class_codes is None:
            self.w_avg.copy_(self.map(noise).mean(0))
        else:  # A mean over all classes would pull each sample out of its own.
            noise = noise[: max(FEWEST_W_AVG_SAMPLES, W_AVG_SAMPLES // len(self.w_avg))]
            for label, mean in enumerate(self.w_avg):
                mean.copy_(self.map(noise, torch.full((len(noise),), label, device=noise.device)).mean(0))
        self.truncation_psi = psi

    def map(self, noise: Tensor, classes: Tensor | None = None) -> Tensor:
        with torch.autocast(noise.device.type, enabled=False):
            x = rms_norm(noise, [self.latent], eps=1e-8)
            if self.class_codes is not None:
                assert classes is not None
                codes = embedding(classes, self.class_codes)
                x = torch.cat([x, rms_norm(codes, [codes.shape[1]], eps=1e-8)], 1)
            for layer in self.mapping:
                x = activate(layer(x))
        return x

    def styles(self, noise: Tensor, classes: Tensor | None = None) -> Tensor:
        """`[N, layers, size]`. With style mixing, a sample may switch at some layer to a second of its class."""
        if self.class_codes is None and classes is not None:
            raise ValueError("this generator has no classes: call it with noise alone, and name `fresh_noise=`")
        if self.class_codes is not None and classes is None:
            raise ValueError(f"this generator needs each sample's class too, from 0 to {len(self.class_codes) - 1}")
        if not (self.training and self.mixing):
            style = self.map(noise, classes)
            if self.truncation_psi != 1:
                style = (self.w_avg if classes is None else self.w_avg[classes]).lerp(style, self.truncation_psi)
            return style[:, None].expand(-1, self.num_ws, -1)
        both = torch.cat([noise, torch.randn_like(noise)]), None if classes is None else classes.repeat(2)
        first, second = self.map(*both)[:, None].chunk(2)
        shape, device = (noise.shape[0], 1, 1), noise.device
        later = torch.arange(self.num_ws, device=device)[:, None] >= torch.randint(1, self.num_ws, shape, device=device)
        return torch.where(later & (torch.rand(shape, device=device) < self.mixing), second, first)

    def synthesise(self, styles: Tensor, fresh_noise: bool = True) -> Tensor:
        stages: list[Any] = list(self.stages)
        convolutions = [layer.conv for stage in stages for layer in stage.layers]
        of_layers = modulations(convolutions, styles[:, :-1], self.batch_styles)
        of_images = modulations([stage.to_image for stage in stages], styles[:, 1::2], self.batch_styles)
        x, image = stages[0](self.constant.expand(styles.shape[0], -1, -1, -1), of_layers, of_images[0], fresh_noise)
        for index in range(1, len(stages)):
            x, detail = stages[index](x, of_layers[2 * index - 1 :], of_images[index], fresh_noise)
            image = self.upsample(image) + detail
        return image
