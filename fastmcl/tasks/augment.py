"""DiffAugment's transforms (Zhao et al., 2020) of whatever a discriminator sees, with a fixed probability or with ADA,
the adaptive one of Karras et al. (2020)."""

import torch
from torch import Tensor, nn

from fastmcl.config import AugmentSettings

MOST_ADAPTIVE = 0.8
"""Beyond this the generator starts to learn the augmentations (Karras et al., 2020)."""
SIGNAL_WEIGHT = 0.25
"""The signal averages about four batches."""


def _coloured(images: Tensor, brightness: Tensor, saturation: Tensor, contrast: Tensor) -> Tensor:
    """Each change is `[N, 1, 1, 1]`, and 0 changes nothing. Alpha is no colour, and stays as it is."""
    if images.shape[3] == 4:
        return torch.cat([_coloured(images[..., :3], brightness, saturation, contrast), images[..., 3:]], 3)
    images = images + saturation * (images - images.mean(3, keepdim=True))
    return images + contrast * (images - images.mean((1, 2, 3), keepdim=True)) + brightness


def _positions(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel's row and column, to broadcast against NHWC."""
    rows, columns = (torch.arange(side, device=images.device) for side in images.shape[1:3])
    return rows[:, None, None], columns[:, None]


def _shift(amount: Tensor, reach: int) -> Tensor:
    """From [0, 1) to whole pixels, up to `reach` either way."""
    return (amount * (2 * reach + 1)).long() - reach


def _moved(images: Tensor, down: Tensor, right: Tensor, flipped: Tensor) -> Tensor:
    """Whole pixels, with grey moving in. A gather, because grid_sample lacks a second derivative."""
    (height, width), (rows, columns) = images.shape[1:3], _positions(images)
    rows, columns = rows - down, columns - right
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    sources = rows % height * width + torch.where(flipped, width - 1 - columns, columns) % width
    return (
        images.flatten(1, 2).gather(1, sources.flatten(1, 2).expand(-1, -1, images.shape[3])).view_as(images) * inside
    )


def _cut(images: Tensor, row: Tensor, column: Tensor, chosen: Tensor) -> Tensor:
    """Grey out a box of half the height and half the width, whose centre is given as fractions of them."""
    (height, width), (rows, columns) = images.shape[1:3], _positions(images)
    down, across = (rows + 0.5) / height - row, (columns + 0.5) / width - column
    return images * ~(chosen & (down.abs() < 0.25) & (across.abs() < 0.25))


class Augmenter(nn.Module):
    probability: Tensor
    signal: Tensor

    def __init__(self, settings: AugmentSettings) -> None:
        super().__init__()
        self.adaptive, self.target, self.ramp_images = settings.adaptive, settings.target, settings.ramp_images
        self.flip, self.translation = settings.flip, settings.translation
        self.colour, self.cutout = settings.colour, settings.cutout
        self.register_buffer("probability", torch.tensor(settings.probability))
        self.register_buffer("signal", torch.zeros(()))

    def forward(self, images: Tensor) -> Tensor:
        """Each transform is applied to each image with the current probability."""
        coins, amounts = torch.rand(2, 8, images.shape[0], 1, 1, 1, device=images.device)
        chosen = coins < self.probability
        x = images.permute(0, 2, 3, 1).to(torch.promote_types(images.dtype, torch.float32))
        if self.colour:
            brightness, saturation, contrast = (amounts[:3] - 0.5) * chosen[:3]
            x = _coloured(x, brightness, 2 * saturation, contrast)
        if self.translation or self.flip:
            reach_down, reach_right = (side // 8 if self.translation else 0 for side in images.shape[2:])
            down, right = _shift(amounts[3], reach_down) * chosen[3], _shift(amounts[4], reach_right) * chosen[3]
            x = _moved(x, down, right, chosen[4] & (amounts[5] < (0.5 if self.flip else 0.0)))
        if self.cutout:
            x = _cut(x, amounts[6], amounts[7], chosen[5])
        return x.permute(0, 3, 1, 2)

    def adapt(self, mean_sign: Tensor, images: int) -> None:
        """A discriminator that overfits is sure of nearly every real image, and the mean sign of its score nears 1."""
        self.signal.lerp_(mean_sign, SIGNAL_WEIGHT)
        change = (self.signal - self.target).sign() * (images / self.ramp_images)
        self.probability.copy_((self.probability + change).clamp(0, MOST_ADAPTIVE))
