"""StyleGAN2's own settings."""

from fastmcl.config.values import Count, Probability, Section


class StyleGan2Settings(Section):
    wide_up_to: Count = 32
    """The largest side with `model.width` channels: 32 is the paper's configuration E, and 64 its F."""
    mixing: Probability = 0.9
    """How often a training sample mixes two styles."""
