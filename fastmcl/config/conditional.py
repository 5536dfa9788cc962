"""The settings of translation and of text to image."""

from typing import Annotated, Literal

from pydantic import Field

from fastmcl.config.values import Positive, Section, Weight


class TranslationSettings(Section):
    """DRIT's terms and its training. The preset `translation` has the published values."""

    content: Weight = 1.0
    """Weight of the encoders' term against the content discriminator."""
    cycle: Weight = 10.0
    """Weight of the cross-cycle L1."""
    reconstruction: Weight = 10.0
    """Weight of the self-reconstruction L1."""
    latent: Weight = 10.0
    """Weight of latent regression."""
    kl: Weight = 0.01
    """Weight of the attributes' KL term."""
    content_l2: Weight = 0.0
    """Weight of the content codes' mean square."""
    content_lr: Positive = 1.0
    """The content discriminator's learning rate, as a multiple of the other discriminators'."""
    content_updates: Annotated[int, Field(ge=1, le=8)] = 1
    """How many times the content discriminator is updated in a step."""
    content_clip_norm: Weight = 0.0
    """The largest norm of the content discriminator's gradient; 0 leaves it to `discriminator.clip_norm`."""
    second_discriminators: bool = False
    """Give each domain a second discriminator, for the translations with a random attribute."""
    crop: Annotated[float, Field(ge=0.5, le=1)] = 1.0
    """Train on random crops with this fraction of the side, rounded to 4 px. Samples have the whole size."""
    flip: bool = False
    """Mirror each training picture with probability ½."""


class TextSettings(Section):
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A sentence-transformers model on the hub, or its folder."""
    kl: Weight = 2.0
    """Weight of conditioning augmentation's KL term, a mean over the code's dimensions."""
    short_code: bool = False
    """Scale the caption's code to a length of about 1. At its own size it [drowns the
    noise](conditional.md#variety-for-one-condition)."""
    mode_seeking_stages: Literal["all", "last"] = "all"
    """The sizes whose images get `penalty.mode_seeking`. MSGAN's code gives it to the last alone."""
