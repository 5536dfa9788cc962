"""Unpaired translation after DRIT (Lee et al., 2018). Domain 0 is the data, and domain 1 the target."""

from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, relu

from fastmcl.models.pair_networks import cropped_like
from fastmcl.models.registry import ModelSpec, register_model

MOST_SCALES = 3
CONTENT_STRIDE = 4
"""An image comes back at its own size if its sides are multiples of this."""


def _instance_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(channels, channels)  # Unlike nn.InstanceNorm2d, it keeps channels-last.


def _normalised_conv(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), _instance_norm(outputs))


def _halving(widths: list[int]) -> nn.Sequential:
    pairs = pairwise(widths)
    return nn.Sequential(*(layer for a, b in pairs for layer in (nn.Conv2d(a, b, 3, 2, 1), nn.LeakyReLU(0.2))))


class _Residual(nn.Module):
    def __init__(self, channels: int, latent: int = 0) -> None:
        super().__init__()
        self.first, self.second = _normalised_conv(channels, channels), _normalised_conv(channels, channels)
        # The attribute joins after the normalisation, which would otherwise remove it.
        self.shift = nn.Linear(latent, channels) if latent else None

    def forward(self, x: Tensor, attribute: Tensor | None = None) -> Tensor:
        inner = self.first(x)
        return x + self.second(relu(inner if self.shift is None else inner + self.shift(attribute)[..., None, None]))


class _Enlarging(nn.Module):
    def __init__(self, inputs: int, latent: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, inputs // 2, 3, 1, 1, bias=False)
        self.shift, self.layer_norm = nn.Linear(latent, inputs // 2), nn.GroupNorm(1, inputs // 2)

    def forward(self, x: Tensor, attribute: Tensor) -> Tensor:
        return relu(self.layer_norm(self.conv(interpolate(x, scale_factor=2)) + self.shift(attribute)[..., None, None]))


class _Domain(nn.Module):
    """One domain's two encoders and its decoder."""

    def __init__(self, latent: int, channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.content = nn.Sequential(
            *(nn.Conv2d(channels, width, 7, 1, 3), nn.LeakyReLU(0.2)),
            *(_normalised_conv(width, 2 * width, 2), nn.ReLU(), _normalised_conv(2 * width, 4 * width, 2), nn.ReLU()),
            *(_Residual(4 * width) for _ in range(depth)),
        )
        self.attribute = _halving([channels, width, 2 * width, 4 * width, 4 * width])
        self.moments = nn.Linear(4 * width, 2 * latent)
        blocks = [_Residual(4 * width, latent) for _ in range(depth)]
        self.decoder = nn.ModuleList([*blocks, _Enlarging(4 * width, latent), _Enlarging(2 * width, latent)])
        self.to_image = nn.Conv2d(width, channels, 1)


class Translator(nn.Module):
    """The domains share the content encoders' last block and the decoders' first, and so one content space."""

    def __init__(self, latent: int, channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.latent, self.content_channels = latent, 4 * width
        self.reverse = False
        """Whether `forward` goes from the target back to the data."""
        self.domains = nn.ModuleList(_Domain(latent, channels, width, depth) for _ in range(2))
        self.shared_encoder, self.shared_decoder = _Residual(4 * width), _Residual(4 * width)

    def forward(self, noise: Tensor, images: Tensor) -> Tensor:
        source = int(self.reverse)
        return cropped_like(images, self.decode(1 - source, self.content(source, images), noise))

    def content(self, domain: int, images: Tensor) -> Tensor:
        content = self.shared_encoder(self._domain(domain).content(images))
        # Noise stops the content from smuggling the attribute in small signals.
        return content + torch.randn_like(content, memory_format=torch.channels_last) if self.training else content

    def attribute(self, domain: int, images: Tensor) -> tuple[Tensor, Tensor]:
        """Its mean and log variance."""
        networks = self._domain(domain)
        mean, log_variance = networks.moments(networks.attribute(images).mean((2, 3))).float().chunk(2, 1)
        return mean, log_variance

    def decode(self, domain: int, content: Tensor, attribute: Tensor) -> Tensor:
        networks, x = self._domain(domain), self.shared_decoder(content)
        for block in networks.decoder:
            x = block(x, attribute)
        return networks.to_image(x).tanh()

    def _domain(self, domain: int) -> _Domain:
        return cast(_Domain, self.domains[domain])


class ContentDiscriminator(nn.Module):
    """The logit that a content code comes from domain 1."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers, self.logit = _halving([channels] * 4), nn.Linear(channels, 1)

    def forward(self, content: Tensor) -> Tensor:
        return self.logit(self.layers(content).mean((2, 3))).float()


class PatchDiscriminator(nn.Module):
    """`[N, features, h, w]` patch features at the full size, at half of it, and so on down to 16 px or three scales."""

    def __init__(self, size: int, channels: int, width: int) -> None:
        super().__init__()
        widths = [width * 2**layer for layer in range(4 if size >= 128 else 3)]
        self.feature_count = widths[-1]
        self.scales = nn.ModuleList(_halving([channels, *widths]) for s in range(MOST_SCALES) if size >> s >= 16)

    def forward(self, images: Tensor) -> list[Tensor]:
        return [layers(avg_pool2d(images, 2**scale) if scale else images) for scale, layers in enumerate(self.scales)]


@register_model("drit", sizes=(32, 64, 128, 256, 512), settings=(), task="translation", tuned=True)
def build(spec: ModelSpec) -> tuple[nn.Module, nn.Module]:
    """The translator, and one or two pairs of discriminators. A pair has one for each domain."""
    model, (channels, size, _) = spec.config.model, spec.shape
    translator = Translator(spec.latent, channels, model.width, model.depth)
    count = 4 if spec.config.translation.second_discriminators else 2
    return translator, nn.ModuleList(PatchDiscriminator(size, channels, model.width) for _ in range(count))
