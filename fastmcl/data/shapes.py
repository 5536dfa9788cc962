"""What the networks must know about the data, and so what a checkpoint must keep of it."""

from dataclasses import dataclass, field

import numpy as np

from fastmcl.data.arrays import slices

CENTRE_STEPS = 16


@dataclass(frozen=True)
class Shapes:
    sample: tuple[int, ...]
    """`(D,)` for points, and `(C, H, W)` for images."""
    classes: tuple[str, ...] = ()
    """A class-conditional run's class names."""
    embedding: int = 0
    """The size of a caption's embedding."""
    centre: tuple[float, ...] = field(default=(), compare=False)
    scale: tuple[float, ...] = field(default=(), compare=False)
    """The networks see points as (point - centre) / scale. Both are empty where they see them as they are."""
    float64: bool = field(default=False, compare=False)
    """Whether the points lie so far from zero that float32 would lose their detail."""

    @property
    def are_points(self) -> bool:
        return len(self.sample) == 1


def point_units(points: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each coordinate's centre and scale, or nothing for points that are standard already.

    The scale is the power of two nearest to the standard deviation, so dividing by it rounds nothing.
    """
    mean = sum(rows.sum(0, np.float64) for rows in slices(points)) / len(points)
    std = np.sqrt(sum(np.square(rows - mean).sum(0) for rows in slices(points)) / len(points))
    # A constant coordinate gets the least scale that float32 can tell from it, and so stays constant.
    spread = np.where(std > 0, std, np.maximum(np.abs(mean), 1) * np.finfo(np.float32).eps)
    scale = 2 ** np.rint(np.log2(spread))
    centre = np.rint(mean / scale * CENTRE_STEPS) * scale / CENTRE_STEPS
    if (scale == 1).all() and not centre.any():
        return (), ()
    return tuple(centre.tolist()), tuple(scale.tolist())
