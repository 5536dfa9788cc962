"""Images that are stored as rows of numbers: their shape, the order of their values, and their label's column."""

import math

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data.arrays import Layout, slices

MIN_SIDE = 8
"""A table of 9, 12 or 16 columns is far likelier to hold points."""
PROBED_ROWS = 64


def row_shape(count: int, settings: DataSettings) -> tuple[int, int, int] | None:
    """The height, width and channels that `count` values make: the run's own, or else a square."""
    channels, height, width = settings.image_shape
    if count == height * width * channels:
        return height, width, channels
    for channels in (1, 3):
        side = math.isqrt(count // channels)
        if side >= MIN_SIDE and side * side * channels == count:
            return side, side, channels
    return next(((height, width, channels) for channels in (1, 3) if count == height * width * channels), None)


def is_label_first(rows: np.ndarray) -> bool:
    """Of the two ends of a row, the label is the one that is less like the pixel next to it."""
    first, last = np.sum([np.abs(part[:, [0, -1]] - part[:, [1, -2]]).sum(0) for part in slices(rows)], axis=0)
    return bool(first >= last)


def _roughness(images: np.ndarray) -> float:
    return sum(float(np.abs(np.diff(images, axis=axis)).mean()) for axis in (1, 2))


def row_layout(rows: np.ndarray, shape: tuple[int, int, int]) -> tuple[Layout, str]:
    """Colours are stored pixel by pixel, or plane by plane as in CIFAR-10. The right order gives smoother images."""
    height, width, channels = shape
    orders: dict[str, Layout] = {
        "pixel by pixel": lambda part: part.reshape(-1, *shape),
        "plane by plane": lambda part: part.reshape(-1, channels, height, width).transpose(0, 2, 3, 1),
    }
    probed = np.array(rows[:: max(1, len(rows) // PROBED_ROWS)])
    order = min(orders, key=lambda name: _roughness(orders[name](probed)))
    return orders[order], f", their colours {order}" if channels > 1 else ""
