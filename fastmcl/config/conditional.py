"""The settings of translation and of text to image."""

from fastmcl.config.values import Section, Weight


class TranslationSettings(Section):
    """The weights of DRIT's terms."""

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


class TextSettings(Section):
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A sentence-transformers model on the hub, or its folder."""
    kl: Weight = 2.0
    """Weight of conditioning augmentation's KL term, a mean over the code's dimensions."""
