"""DCGAN (Radford et al., 2016) for images whose height and width are a base grid times a power of two."""

from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fastmcl.config.data import Size, height_and_width
from fastmcl.layers.sequential import FusedSequential
from fastmcl.models.grid import GridSizes, base_grid
from fastmcl.models.registry import ModelSpec, register_model

CLASS_CODE = 64
CODE_LENGTH = 0.16
"""A fixed code's, as a fraction of the noise's. A shorter one is lost in the noise, and a longer one drowns it."""


def _stage_channels(doublings: int, width: int) -> list[int]:
    """Channels at half the image's size, a quarter, and so on down to the base grid."""
    return [width * min(2**stage, 8) for stage in range(doublings)]


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear | nn.BatchNorm2d):
        nn.init.normal_(module.weight, mean=1.0 if isinstance(module, nn.BatchNorm2d) else 0.0, std=0.02)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def _class_codes(classes: int, latent: int, learned: bool) -> nn.Embedding:
    """Fixed codes are one-hot, or in random directions when the classes outnumber the code's size."""
    if learned:
        return nn.Embedding(classes, CLASS_CODE)
    codes = torch.eye(classes, CLASS_CODE) if classes <= CLASS_CODE else normalize(torch.randn(classes, CLASS_CODE))
    return nn.Embedding.from_pretrained(codes * CODE_LENGTH * latent**0.5, freeze=True)


class Generator(nn.Module):
    def __init__(
        self,
        latent: int,
        size: Size,
        channels: int,
        width: int,
        classes: int = 0,
        learned_code: bool = False,
        last_bias: bool = False,
    ) -> None:
        super().__init__()
        self.latent = latent
        self.class_codes = _class_codes(classes, latent, learned_code) if classes else None
        self.rows, self.columns, doublings = base_grid(*height_and_width(size))
        stages = _stage_channels(doublings, width)[::-1]
        # The usual transposed convolution of a 1×1 input is this matrix product.
        base_features = stages[0] * self.rows * self.columns
        self.project = nn.Linear(latent + (CLASS_CODE if classes else 0), base_features, bias=False)
        layers: list[nn.Module] = []
        for stage, (inputs, outputs) in enumerate(pairwise([*stages, channels]), start=1):
            bias = last_bias and stage == len(stages)
            layers += [nn.BatchNorm2d(inputs), nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=bias)]
        self.layers = FusedSequential(*layers)
        self.activation = nn.Tanh()
        self.apply(_initialise)

    def forward(self, noise: Tensor, classes: Tensor | None = None) -> Tensor:
        return self.activation(self.pre_activation(noise, classes))

    def pre_activation(self, noise: Tensor, classes: Tensor | None = None) -> Tensor:
        if self.class_codes is not None:
            noise = torch.cat([noise, self.class_codes(classes)], 1)
        base = self.project(noise).unflatten(1, (self.rows, self.columns, -1)).permute(0, 3, 1, 2)
        # The NHWC view would make every later layer channels-last, so it follows the weights' layout.
        return self.layers(base.contiguous() if cast(Tensor, self.layers[2].weight).is_contiguous() else base)


class Discriminator(nn.Module):
    def __init__(
        self, size: Size, channels: int, width: int, batch_norm: bool = True, classes: int = 0, first_bias: bool = False
    ) -> None:
        super().__init__()
        rows, columns, doublings = base_grid(*height_and_width(size))
        stages = _stage_channels(doublings, width)
        self.feature_count = stages[-1] * rows * columns
        self.takes_joint_batch = batch_norm  # Spectral norm takes a power iteration at each call, so it keeps two.
        self.class_gains = nn.Embedding(classes, self.feature_count) if classes else None
        layers: list[nn.Module] = []
        for stage, (inputs, outputs) in enumerate(pairwise([channels, *stages])):
            # With no bias before it, BatchNorm hides a batch's contrast, and the samples come out washed out.
            layers.append(nn.Conv2d(inputs, outputs, 4, 2, 1, bias=not batch_norm or (first_bias and stage == 0)))
            if batch_norm and stage > 0:
                layers.append(nn.BatchNorm2d(outputs))
            layers.append(nn.LeakyReLU(0.2))
        self.layers = FusedSequential(*layers)
        self.apply(_initialise)

    def forward(self, images: Tensor, classes: Tensor | None = None, first_samples: int | None = None) -> Tensor:
        """With `first_samples`, that many images and the rest each get their own BatchNorm statistics."""
        features = self.layers(images, first_samples).permute(0, 2, 3, 1).flatten(1)  # A free view in channels-last.
        if self.class_gains is None:
            return features
        # Under a linear head this is a projection discriminator: a shared output plus one for the class.
        return features * (1 + self.class_gains(classes)).to(features.dtype)


def build_discriminator(spec: ModelSpec) -> nn.Module:
    model, (channels, height, width) = spec.config.model, spec.shape
    batch_norm = model.batch_norm and not model.spectral_norm
    return Discriminator((height, width), channels, model.width, batch_norm, spec.classes, model.first_bias)


@register_model(
    "dcgan",
    sizes=GridSizes(16, 256),
    settings=(
        "engine.sub_pixel",
        "engine.triton_convolution",
        "model.conditional",
        "model.spectral_norm",
        "penalty.generator_lcnn",
        "train.recipe",
    ),
    tuned=True,
    discriminator=build_discriminator,
    inherited=("model.latent", "model.last_bias"),  # The small presets differ in these.
)
def build(spec: ModelSpec) -> tuple[nn.Module, nn.Module]:
    model, (channels, height, width) = spec.config.model, spec.shape
    learned_code = model.class_code == "learned"
    generator = Generator(
        spec.latent, (height, width), channels, model.width, spec.classes, learned_code, model.last_bias
    )
    return generator, build_discriminator(spec)
