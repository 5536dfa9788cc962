"""The networks' settings."""

from typing import Annotated, Literal

from pydantic import Field

from fastmcl.config.values import Count, Option, Section
from fastmcl.loss.config import MAX_HEADS


class ModelSettings(Section):
    kind: str = "dcgan"
    """`mlp` (points), `image-mlp`, `dcgan`, `stylegan2`, `drit`, `stackgan`, or [a name that you have
    registered](api.md#your-own-networks)."""
    heads: Annotated[int, Field(ge=1, le=MAX_HEADS)] = 10
    """M, up to 256: the discriminator's heads, or GMAN's separate discriminators."""
    width: Count = 64
    """The base channel count, StyleGAN2's greatest one, or the MLP's hidden size."""
    depth: Count = 3
    """The MLP's hidden layers, StyleGAN2's mapping layers, or the residual blocks of DRIT and StackGAN++."""
    latent: Count = 100
    """Size of the generator's noise."""
    spectral_norm: bool | Literal["body"] = False
    """Normalise every discriminator layer: with the heads (`true`), or without (`"body"`). In DCGAN it takes the place
    of BatchNorm."""
    batch_norm: bool = True
    """Use BatchNorm in DCGAN's discriminator. `penalty.r1` works better without it."""
    first_bias: bool = True
    """Give the first convolution of DCGAN's discriminator a bias. Without one it is blind to a batch's contrast."""
    last_bias: bool = False
    """Give the last convolution of DCGAN's generator a bias, with which it draws an even background sooner."""
    conditional: bool = False
    """Give the generator and the discriminator each sample's class."""
    class_code: Literal["fixed", "learned"] = "fixed"
    """How DCGAN's generator hears the class. A learned code drowns the noise, so that each class collapses."""
    options: dict[str, Option] = Field(default={})
    """A table of numbers, text, booleans and lists of them, which your own model gets as `spec.options`."""
