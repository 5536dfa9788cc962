"""Taking an image other than whole and fitted: at its own size, as one half of a pair, or as tiles."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fastmcl.data.images.resize import ResizeSpec


@dataclass(frozen=True)
class OwnSize(ResizeSpec):
    """Only the channels change."""

    def part_of(self, image: Image.Image) -> tuple[Image.Image, ResizeSpec]:
        return image, ResizeSpec(image.height, image.width, self.channels)


@dataclass(frozen=True)
class Half(ResizeSpec):
    is_right: bool = False

    def part_of(self, image: Image.Image) -> tuple[Image.Image, ResizeSpec]:
        half = image.width // 2
        if not half:
            raise ValueError("it is too narrow to hold two images side by side")
        left = image.width - half if self.is_right else 0
        return image.crop((left, 0, left + half, image.height)), self


@dataclass(frozen=True)
class Tiles(ResizeSpec):
    """`count` tiles at the image's own resolution, spread over it and laid one under another."""

    count: int = 1

    def part_of(self, image: Image.Image) -> tuple[Image.Image, ResizeSpec]:
        height, width, across = self.height // self.count, self.width, math.isqrt(self.count)
        if image.height < height or image.width < width:
            raise ValueError(f"it is {image.width}×{image.height}, which is less than data.size")
        centres = (np.arange(across) + 0.5) / across
        tops, lefts = (
            (centres * whole - side / 2).clip(0, whole - side).astype(int).tolist()
            for whole, side in ((image.height, height), (image.width, width))
        )
        strip = Image.new(image.mode, (width, self.height))
        for number, (top, left) in enumerate((top, left) for top in tops for left in lefts):
            strip.paste(image.crop((left, top, left + width, top + height)), (0, number * height))
        return strip, self
