"""Which values are black and white: one rule for arrays and for images of more than 8 bits, over a whole dataset."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fastmcl.errors import UserError

Range = tuple[float, float]
BYTES: Range = (0, 255)
SIXTEEN_BITS: Range = (0, 65535)
SENSOR_WHITES = (1023, 4095, 16383)
OVERSHOOT = 0.1
"""Resizing and noise push floats past black or white by up to this fraction of white."""


class Extent(NamedTuple):
    kind: str
    """The type of the values: "float", "bool", "uint8", "uint16" and so on."""
    low: float
    high: float
    is_whole: bool

    @staticmethod
    def of(values: np.ndarray) -> "Extent":
        is_float = values.dtype.kind == "f"
        is_whole = not is_float or bool((values == np.rint(values)).all())
        return Extent("float" if is_float else values.dtype.name, float(values.min()), float(values.max()), is_whole)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).all())

    def including(self, other: "Extent") -> "Extent":
        return Extent(self.kind, min(self.low, other.low), max(self.high, other.high), self.is_whole and other.is_whole)

    def __str__(self) -> str:
        return f"{self.kind} values from {self.low:g} to {self.high:g}"


def _evident_range(extent: Extent) -> Range | None:
    kind, low, high, is_whole = extent
    if kind in ("float", "bool") and high <= 1 + OVERSHOOT:
        if low >= -OVERSHOOT:
            return 0, 1
        return (-1, 1) if -1 - OVERSHOOT <= low <= -0.5 else None
    if not is_whole:
        return BYTES if low >= -255 * OVERSHOOT and 128 <= high <= 255 * (1 + OVERSHOOT) else None
    if low < 0 or high == 1 or high > 65535:
        return None
    if high <= 255:
        return BYTES
    if high > SENSOR_WHITES[-1]:
        return SIXTEEN_BITS
    return next(((0, white) for white in SENSOR_WHITES if white / 2 < high <= white), None)


@dataclass
class Ranges:
    given: Range | None = None
    """The setting data.range."""
    chosen: dict[str, Range] = field(default_factory=dict)

    def of(self, kind: str) -> Range:
        """The range for a type of value. Until the whole dataset has been seen it is the likeliest one."""
        if kind in self.chosen:
            return self.chosen[kind]
        if kind == "uint8":
            return BYTES
        return self.given or ((0, 1) if kind in ("float", "bool") else SIXTEEN_BITS)

    def choose(self, extent: Extent, holder: str) -> None:
        """Settle the range of all the dataset's values of one type."""
        given = self.given
        # A run's range also reaches the datasets that it is compared with, where ordinary bytes must stay bytes.
        if given and extent.kind == "uint8" and not (given[0] >= 0 and extent.high <= given[1] <= 255):
            given = None
        chosen = given or _evident_range(extent)
        if chosen is None:
            raise UserError(
                f"{holder} holds {extent}, so black and white are ambiguous. "
                f"State them, as in --set 'data.range=[{extent.low:g}, {extent.high:g}]'"
            )
        self.chosen[extent.kind] = chosen


def to_bytes(levels: np.ndarray, pixel_range: Range) -> np.ndarray:
    """Values past black or white are clipped."""
    if levels.dtype == np.uint8 and pixel_range == BYTES:
        return levels
    black, white = pixel_range
    return np.rint((levels.astype(np.float32) - black) * (255 / (white - black))).clip(0, 255).astype(np.uint8)
