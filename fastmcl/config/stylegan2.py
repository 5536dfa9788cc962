"""StyleGAN2's own settings."""

from typing import Annotated, Literal

from pydantic import Field

from fastmcl.config.values import Count, Probability, Section, Weight


class StyleGan2Settings(Section):
    wide_up_to: Count = 32
    """The largest side with `model.width` channels: 32 is the paper's configuration E, and 64 its F."""
    generator_widths: list[Count] = Field(default=[])
    """[Each layer's channels](stylegan2.md#layer-widths), in place of what `model.width` gives."""
    discriminator_widths: list[Count] = Field(default=[])
    """The same for the discriminator."""
    mapping_widths: list[Count] = Field(default=[])
    """The outputs of each mapping layer, in place of `model.latent`. The last is the size of a style."""
    class_code_size: Count | Literal["auto"] = "auto"
    """The size of a class's embedding; by default `model.latent`."""
    mixing: Probability = 0.9
    """How often a training sample mixes two styles."""
    discriminator: Literal["resnet", "orig"] = "resnet"
    """Blocks with a skip connection, or without one, as NVIDIA's CIFAR-10 networks have them."""
    stddev_group: Count = 4
    """At most this many samples share a minibatch standard deviation."""
    conv_clamp: Weight = 256.0
    """The largest output of a convolution, which keeps fp16 from overflowing; 0 sets no limit."""
    discriminator_clamp: Weight | Literal["auto"] = "auto"
    """The discriminator's own limit; by default `stylegan2.conv_clamp`."""
    freeze_d: Annotated[int, Field(ge=0)] = 0
    """[FreezeD](stylegan2.md#freezed): how many of the discriminator's first layers keep the weights of
    `--init-from`."""
