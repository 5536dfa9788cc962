"""Text to image after StackGAN++ (Zhang et al., 2018): a tree of generators at a quarter, half and the full size."""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, relu

from fastmcl.layers.sequential import FusedSequential
from fastmcl.models import dcgan
from fastmcl.models.registry import ModelSpec, register_model

STAGES = 3
CODE_PER_WIDTH = 4


def _block(inputs: int, outputs: int) -> nn.Sequential:
    return FusedSequential(nn.Conv2d(inputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def _enlarging(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Upsample(scale_factor=2), _block(inputs, outputs))


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(_block(channels, channels), _block(channels, channels)[:-1])

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


class _Refining(nn.Module):
    def __init__(self, channels: int, code: int, depth: int) -> None:
        super().__init__()
        # Together these are a convolution over the maps joined with copies of the code, at less cost.
        self.conv, self.code = nn.Conv2d(channels, channels, 3, 1, 1, bias=False), nn.Linear(code, channels, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        self.layers = nn.Sequential(*(_Residual(channels) for _ in range(depth)), _enlarging(channels, channels // 2))

    def forward(self, x: Tensor, code: Tensor) -> Tensor:
        return self.layers(relu(self.norm(self.conv(x) + self.code(code)[..., None, None])))


class Generator(nn.Module):
    """Its noise has two parts: the image's own, and conditioning augmentation's."""

    caption_mean: Tensor
    caption_scale: Tensor

    def __init__(
        self, latent: int, embedding: int, size: int, channels: int, width: int, depth: int, short_code: bool = False
    ) -> None:
        super().__init__()
        self.code_size = CODE_PER_WIDTH * width
        self.code_gain = self.code_size**-0.5 if short_code else 1.0
        self.latent = latent + self.code_size
        self.register_buffer("caption_mean", torch.zeros(embedding))
        self.register_buffer("caption_scale", torch.ones(()))
        self.moments = nn.Linear(embedding, 2 * self.code_size)
        widths = [4 * width * 2**doubling for doubling in reversed(range((size // 16).bit_length()))]
        self.project = nn.Linear(self.latent, 16 * widths[0], bias=False)
        first = (_enlarging(inputs, inputs // 2) for inputs in widths[:-1])
        self.first = FusedSequential(nn.BatchNorm2d(widths[0]), nn.ReLU(), *first)
        self.later = nn.ModuleList(_Refining(4 * width >> stage, self.code_size, depth) for stage in range(STAGES - 1))
        self.to_images = nn.ModuleList(nn.Conv2d(4 * width >> stage, channels, 3, 1, 1) for stage in range(STAGES))

    def forward(self, noise: Tensor, embeddings: Tensor) -> Tensor:
        return self.stages(noise, embeddings)[0][-1]

    def fit_captions(self, embeddings: Tensor) -> None:
        """One set's captions are much alike, so the networks see only how they differ."""
        self.caption_mean.copy_(embeddings.mean(0))
        self.caption_scale.copy_((embeddings - self.caption_mean).square().mean().sqrt().clamp(min=1e-3))

    def standardise(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.caption_mean) / self.caption_scale

    def stages(self, noise: Tensor, embeddings: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """The images, smallest first, and the code's mean and log variance."""
        mean, log_variance = self.moments(self.standardise(embeddings)).float().chunk(2, 1)
        code = self.code_gain * (mean + (log_variance / 2).exp() * noise[:, -self.code_size :])
        base = self.project(torch.cat([noise[:, : -self.code_size], code], 1))
        maps = [self.first(base.unflatten(1, (4, 4, -1)).permute(0, 3, 1, 2))]
        for stage in self.later:
            maps.append(stage(maps[-1], code))
        return [to_image(x).tanh() for to_image, x in zip(self.to_images, maps, strict=True)], mean, log_variance


class Discriminator(nn.Module):
    """One stage's. `forward` gives the unconditional output's features, and `joint` the conditional one's from them."""

    def __init__(self, embedding: int, size: int, channels: int, width: int) -> None:
        super().__init__()
        self.body = dcgan.Discriminator(size, channels, width)
        self.feature_count = self.body.feature_count
        maps = self.feature_count // 16
        self.compress = nn.Sequential(nn.Linear(embedding, 4 * width), nn.LeakyReLU(0.2))
        self.conv, self.shift = nn.Conv2d(maps, maps, 3, 1, 1, bias=False), nn.Linear(4 * width, maps)
        self.gain = nn.Linear(4 * width, self.feature_count)
        nn.init.normal_(self.gain.weight, std=1 / width**0.5)

    def forward(self, images: Tensor) -> Tensor:
        return self.body(images)

    def joint(self, features: Tensor, embeddings: Tensor) -> Tensor:
        code, maps = self.compress(embeddings), self.conv(features.unflatten(1, (4, 4, -1)).permute(0, 3, 1, 2))
        joined = leaky_relu(maps + self.shift(code)[..., None, None], 0.2).permute(0, 2, 3, 1).flatten(1)
        # The paper only joins the code to the maps. With a product as well, it learns shapes far sooner.
        return joined * (1 + self.gain(code))


def _noise_size(spec: ModelSpec) -> int:
    return spec.latent + CODE_PER_WIDTH * spec.config.model.width


@register_model("stackgan", sizes=(32, 64, 128, 256), settings=(), task="text", tuned=True, noise_size=_noise_size)
def build(spec: ModelSpec) -> tuple[nn.Module, nn.Module]:
    """The tree of generators, and a discriminator for each stage."""
    model, (channels, size, _) = spec.config.model, spec.shape
    short_code = spec.config.text.short_code
    generator = Generator(spec.latent, spec.embedding, size, channels, model.width, model.depth, short_code)
    bodies = (Discriminator(spec.embedding, size // by, channels, 2 * model.width) for by in (4, 2, 1))
    return generator, nn.ModuleList(bodies)
