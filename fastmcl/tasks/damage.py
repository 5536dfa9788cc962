"""Small, damaged copies of images, made on the device: blur, shrinking, noise and JPEG, each by a random amount."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

LUMINANCE_STEPS = (
    (16, 11, 10, 16, 24, 40, 51, 61), (12, 12, 14, 19, 26, 58, 60, 55), (14, 13, 16, 24, 40, 57, 69, 56),
    (14, 17, 22, 29, 51, 87, 80, 62), (18, 22, 37, 56, 68, 109, 103, 77), (24, 35, 55, 64, 81, 104, 113, 92),
    (49, 64, 78, 87, 103, 121, 120, 101), (72, 92, 95, 98, 112, 100, 103, 99),
)  # fmt: skip
CHROMINANCE_STEPS = ((17, 18, 24, 47), (18, 21, 26, 66), (24, 26, 56, 99), (47, 66, 99, 99))
"""The JPEG standard's tables, at a quality of 50. The rest of the second is 99."""
TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))


def _shrinking(side: int, factor: int) -> Tensor:
    """Bicubic shrinking along one axis, as a matrix."""
    return interpolate(torch.eye(side)[None, None], (side // factor, side), mode="bicubic", antialias=True)[0, 0]


def _blurring(side: int, sigmas: Tensor) -> Tensor:
    """A Gaussian for each image, as `[N, 1, side, side]` matrices."""
    places = torch.arange(side, device=sigmas.device)
    return (-0.5 * ((places[:, None] - places) / (sigmas + 1e-3)).square()).softmax(3)


class Damage(nn.Module):
    rows: Tensor
    columns: Tensor
    cosines: Tensor
    steps: Tensor
    to_ycbcr: Tensor
    to_rgb: Tensor

    def __init__(self, size: tuple[int, int], factor: int, blur: float, noise: float, jpeg: int) -> None:
        """Each image gets up to this `blur` in pixels and this `noise` in levels, and down to this quality."""
        super().__init__()
        self.blur, self.noise, self.jpeg = blur, noise, jpeg
        cosines = (torch.arange(8)[:, None] * (torch.arange(8) + 0.5) * math.pi / 8).cos()
        chrominance = pad(torch.tensor(CHROMINANCE_STEPS), (0, 4, 0, 4), value=99)
        for name, value in {
            "rows": _shrinking(size[0], factor),
            "columns": _shrinking(size[1], factor).T.contiguous(),
            "cosines": cosines / cosines.norm(dim=1, keepdim=True),
            "steps": torch.stack([torch.tensor(LUMINANCE_STEPS), chrominance, chrominance]).float(),
            "to_ycbcr": torch.tensor(TO_YCBCR),
            "to_rgb": torch.tensor(TO_YCBCR).inverse().contiguous(),
        }.items():
            self.register_buffer(name, value, persistent=False)

    def compressed(self, images: Tensor, quality: Tensor) -> Tensor:
        """Grey or RGB levels about 0, through JPEG's rounding of each 8×8 block. Colour keeps its resolution."""
        channels, height, width = images.shape[1:]
        x = pad(images, (0, -width % 8, 0, -height % 8), mode="replicate")
        x = torch.einsum("dc,nchw->ndhw", self.to_ycbcr, x) if channels == 3 else x
        blocks = x.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
        scale = torch.where(quality < 50, 50 / quality, 2 - quality / 50)[..., None, None]
        steps = (scale * self.steps[:channels, None, None]).round().clamp(1, 255)
        kept = (self.cosines @ blocks @ self.cosines.T / steps).round() * steps
        x = (self.cosines.T @ kept @ self.cosines).transpose(3, 4).flatten(4).flatten(2, 3)[..., :height, :width]
        return torch.einsum("dc,nchw->ndhw", self.to_rgb, x) if channels == 3 else x

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            x, amounts = images.float() * 127.5, torch.rand(3, len(images), 1, 1, 1, device=images.device)
            if self.blur:
                down, across = (_blurring(side, self.blur * amounts[0]) for side in images.shape[2:])
                x = down @ x @ across.mT
            x = self.rows @ x @ self.columns
            if self.noise:
                x = x + self.noise * amounts[1] * torch.randn_like(x)
            if self.jpeg < 100:
                colours = self.compressed(x[:, :3].clamp(-127.5, 127.5), 100 - (100 - self.jpeg) * amounts[2])
                x = torch.cat([colours, x[:, 3:]], 1)
            return (x + 127.5).round().clamp(0, 255) / 127.5 - 1
