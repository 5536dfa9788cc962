"""Networks from one image to another. None normalises, so a large image gives the same in tiles as it does whole."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, leaky_relu, pixel_shuffle

from fastmcl.layers.sequential import FusedSequential
from fastmcl.models.registry import ModelSpec, register_model

MOST_WIDENING = 8


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 3, stride, 1)
    nn.init.kaiming_normal_(layer.weight, 0.2)
    return layer


def _last(inputs: int, outputs: int) -> nn.Conv2d:
    """It starts by adding nothing."""
    layer = nn.Conv2d(inputs, outputs, 3, 1, 1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _in_range(generator: nn.Module, images: Tensor) -> Tensor:
    """Training sees an overshoot, and its gradient. Behind a tanh, a run that once saturates never recovers."""
    return images if generator.training else images.clamp(-1, 1)


class UNet(nn.Module):
    """As in pix2pix, its first layer halves the image and its last doubles it: full-size features would cost most."""

    def __init__(self, latent: int, inputs: int, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        widths = [width * min(2**level, MOST_WIDENING) for level in range(depth)]
        self.first, self.noise = _convolution(inputs, width, stride=2), nn.Linear(latent, widths[-1])
        self.down = nn.ModuleList(_convolution(*pair, stride=2) for pair in pairwise(widths))
        self.middle = nn.ModuleList(_convolution(widths[-1], widths[-1]) for _ in range(2))
        self.up = nn.ModuleList(_convolution(wide, narrow) for narrow, wide in pairwise(widths))
        self.last = _last(width, 4 * outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1, bias=False)
        copying = torch.eye(inputs) if inputs == outputs else torch.full((outputs, inputs), 1 / inputs)
        self.skip.weight.data.copy_(copying[..., None, None])

    def forward(self, noise: Tensor, images: Tensor) -> Tensor:
        levels = [leaky_relu(self.first(images), 0.2)]
        for layer in self.down:
            levels.append(leaky_relu(layer(levels[-1]), 0.2))
        x = levels.pop() + self.noise(noise)[..., None, None]
        for layer in self.middle:
            x = x + leaky_relu(layer(x), 0.2)
        for layer in reversed(self.up):
            across = levels.pop()
            x = leaky_relu(cropped_like(across, _doubled(layer(x))) + across, 0.2)
        return _in_range(self, cropped_like(images, pixel_shuffle(self.last(x), 2)).float() + self.skip(images))


def _doubled(x: Tensor) -> Tensor:
    """Nearest neighbours. Compiled, `interpolate` has a slow gradient that differs from run to run."""
    pixels = x.movedim(1, -1)[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
    return pixels.flatten(3, 4).flatten(1, 2).movedim(-1, 1)


def cropped_like(other: Tensor, x: Tensor) -> Tensor:
    """Halving an odd side and doubling it again adds a pixel."""
    if not torch.compiler.is_exporting():
        return x[..., : other.shape[2], : other.shape[3]]
    for axis in (2, 3):  # An exported slice would insist that it cuts something, or that it does not.
        x = x.index_select(axis, torch.arange(other.shape[axis], device=x.device))
    return x


def bicubic(images: Tensor, factor: int) -> Tensor:
    return images if factor == 1 else interpolate(images.float(), scale_factor=factor, mode="bicubic")


class Upscaler(nn.Module):
    """It adds to the bicubic enlargement, and works at the small size until its last layer."""

    def __init__(self, latent: int, channels: int, factor: int, width: int, depth: int) -> None:
        super().__init__()
        self.factor, self.first, self.noise = factor, _convolution(channels, width), nn.Linear(latent, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(_convolution(width, width), nn.LeakyReLU(0.2), _convolution(width, width))
            for _ in range(depth)
        )
        self.last = _last(width, channels * factor**2)

    def forward(self, noise: Tensor, images: Tensor) -> Tensor:
        x = self.first(images) + 0.1 * self.noise(noise)[..., None, None]
        for block in self.blocks:
            x = x + 0.3 * block(x)
        detail = pixel_shuffle(self.last(leaky_relu(x, 0.2)), self.factor)
        return _in_range(self, bicubic(images, self.factor) + detail)


class PairDiscriminator(nn.Module):
    """Patches of an image beside its input, at a quarter and an eighth of its size."""

    def __init__(self, channels: int, factor: int, width: int) -> None:
        super().__init__()
        layers = [
            (nn.Conv2d(*pair, 4, 2, 1), nn.LeakyReLU(0.2)) for pair in pairwise([channels, width, 2 * width, 4 * width])
        ]
        self.near, self.far = FusedSequential(*layers[0], *layers[1]), FusedSequential(*layers[2])
        self.factor, self.feature_count = factor, (2 * width, 4 * width)

    def forward(self, images: Tensor, inputs: Tensor) -> list[Tensor]:
        near = self.near(torch.cat([images, bicubic(inputs, self.factor).to(images.dtype)], 1))
        return [near, self.far(near)]


SETTINGS = ("engine.triton_convolution", "model.spectral_norm")


@register_model("unet", settings=SETTINGS, task="paired", tuned=True)
def build_unet(spec: ModelSpec) -> tuple[nn.Module, nn.Module]:
    model, outputs = spec.config.model, spec.shape[0]
    inputs = spec.config.paired.input_channels or outputs
    generator = UNet(spec.latent, inputs, outputs, model.width, model.depth)
    return generator, PairDiscriminator(inputs + outputs, 1, max(1, model.width // 2))


@register_model("upscaler", settings=SETTINGS, task="upscale", tuned=True)
def build_upscaler(spec: ModelSpec) -> tuple[nn.Module, nn.Module]:
    model, channels, factor = spec.config.model, spec.shape[0], spec.config.upscale.factor
    generator = Upscaler(spec.latent, channels, factor, model.width, model.depth)
    return generator, PairDiscriminator(2 * channels, factor, max(1, model.width // 4))
