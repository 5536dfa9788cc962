"""The settings of the discriminator's augmentation."""

from fastmcl.config.values import Count, Probability, Section


class AugmentSettings(Section):
    probability: Probability = 0.0
    """The chance of each [transform](stylegan2.md#augmentation) on each image that the discriminator sees, as in
    DiffAugment. With `augment.adaptive`, it starts here."""
    adaptive: bool = False
    """ADA: raise the probability while the discriminator overfits, and lower it otherwise."""
    target: Probability = 0.6
    """The mean sign of the real samples' expert scores above which it counts as overfitting."""
    ramp_images: Count = 500_000
    """Real images over which the probability could move by 1."""
    colour: bool = True
    """Change brightness, saturation and contrast."""
    translation: bool = True
    """Shift the image."""
    cutout: bool = True
    """Cover a square with grey."""
    flip: bool = False
    """Mirror left to right. At a high probability this [leaks](stylegan2.md#augmentation) into the samples."""

    @property
    def is_on(self) -> bool:
        return self.adaptive or self.probability > 0
